//! Serializes the data of a page as JSON or CSV.

use axum::Json;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Deserialize)]
pub struct FormatQuery {
    #[serde(default)]
    format: Format,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    #[default]
    Json,
    Csv,
}

impl FormatQuery {
    /// Responds with `data` as JSON, or with the rows that `to_rows` extracts from it as CSV.
    pub fn build_response<T: Serialize>(
        &self,
        data: &T,
        to_rows: impl FnOnce(&T) -> Value,
    ) -> Response {
        match self.format {
            Format::Json => Json(data).into_response(),
            Format::Csv => (
                [
                    (header::CONTENT_TYPE, "text/csv; charset=utf-8"),
                    (header::CONTENT_DISPOSITION, "attachment; filename=gridci.csv"),
                ],
                to_csv(&to_rows(data)),
            )
                .into_response(),
        }
    }
}

/// Serializes `rows`, a JSON array of objects, as CSV.
fn to_csv(rows: &Value) -> Vec<u8> {
    let rows = rows.as_array().map_or(&[][..], Vec::as_slice);
    let column_names =
        rows.iter().filter_map(Value::as_object).flat_map(|row| row.keys()).unique().collect_vec();
    // Text fields are quoted, so that a parser that splits on semicolons cannot find a formula
    // inside one.
    let mut writer =
        csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(Vec::new());
    let _ = writer.write_record(column_names.iter().map(|name| escape_formula(name)));
    for row in rows {
        let _ = writer.write_record(column_names.iter().map(|name| format_field(&row[name])));
    }
    writer.into_inner().unwrap_or_default()
}

fn format_field(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => escape_formula(text),
        value => value.to_string(),
    }
}

/// Prevents formula injection: a spreadsheet evaluates a field that starts with one of these
/// characters.
fn escape_formula(text: &str) -> String {
    if text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r']) {
        format!("'{text}")
    } else {
        text.to_owned()
    }
}
