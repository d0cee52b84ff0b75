//! Parses a table of job names and durations, in the delimited formats that spreadsheets export.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use chrono::TimeDelta;
use itertools::Itertools;

use crate::input::read_text;

const MAX_SECONDS: f64 = 366.0 * 24.0 * 3600.0;
const NAME_HEADINGS: [&str; 4] = ["job", "jobname", "name", "cell"];
/// Recognized headings of the duration column, each with its unit in seconds for values that have
/// no unit.
const TIME_HEADINGS: [(&str, f64); 12] = [
    ("seconds", 1.0),
    ("secs", 1.0),
    ("minutes", 60.0),
    ("time", 1.0),
    ("times", 1.0),
    ("timeseconds", 1.0),
    ("runtime", 1.0),
    ("runtimes", 1.0),
    ("runtimeseconds", 1.0),
    ("duration", 1.0),
    ("durations", 1.0),
    ("durationseconds", 1.0),
];

/// Returns the name and the duration of each job in the file at `path`.
pub fn read_times(path: &Path) -> Result<Vec<(String, TimeDelta)>> {
    parse_times(&read_text(path)?).with_context(|| path.display().to_string())
}

fn parse_times(text: &str) -> Result<Vec<(String, TimeDelta)>> {
    let tables =
        [b'\t', b';', b',', b'|'].map(|separator| (separator, parse_rows(text, separator)));
    let table_with_header = tables.iter().find_map(|(separator, rows)| {
        Some((*separator, rows, rows.iter().find_position(|(_, row)| find_columns(row).is_some())?))
    });
    let (separator, rows, (name_column, time_column, unit), column_count) = match table_with_header
    {
        Some((separator, rows, (index, (_, headings)))) => (
            separator,
            &rows[index + 1..],
            find_columns(headings).unwrap_or_default(),
            headings.len(),
        ),
        None => {
            let is_data_row = |(_, row): &(u64, Vec<String>)| {
                row.len() == 2 && parse_seconds(&row[1], 1.0, b',').is_ok()
            };
            let headerless_table =
                tables.iter().find(|(_, rows)| rows.first().is_some_and(is_data_row));
            let (separator, rows) =
                headerless_table.context("no row has the headings 'job' and 'seconds'")?;
            (*separator, &rows[..], (0, 1, 1.0), 2)
        }
    };
    let mut durations = Vec::new();
    for (line, row) in rows.iter().filter(|(_, row)| find_columns(row).is_none()) {
        let get_field = |column: usize| row.get(column).map_or("", String::as_str);
        ensure!(
            row.len() <= column_count,
            "line {line} has more fields than the headings; put a name or a time with a '{}' in double quotes",
            separator as char
        );
        if !get_field(name_column).eq_ignore_ascii_case("total") {
            let seconds =
                parse_seconds(get_field(time_column), unit, separator).map_err(|reason| {
                    anyhow!("line {line}: the time '{}' {reason}", get_field(time_column))
                })?;
            let duration = TimeDelta::milliseconds((seconds * 1000.0).round() as i64);
            durations.push((get_field(name_column).to_owned(), duration));
        }
    }
    ensure!(!durations.is_empty(), "the table contains no job");
    Ok(durations)
}

/// Returns the non-empty rows of `text`, each with its line number and without trailing empty
/// fields.
fn parse_rows(text: &str, separator: u8) -> Vec<(u64, Vec<String>)> {
    let reader = csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(text.as_bytes());
    let rows = reader.into_records().flatten().map(|record| {
        let mut fields = record.iter().map(str::to_owned).collect_vec();
        fields.truncate(
            fields
                .iter()
                .rposition(|field| !field.is_empty())
                .map_or(0, |last_index| last_index + 1),
        );
        (record.position().map_or(0, csv::Position::line), fields)
    });
    rows.filter(|(_, fields)| !fields.is_empty()).collect()
}

/// If `row` is a header row, returns the name column's index, the duration column's index, and the
/// duration unit in seconds.
fn find_columns(row: &[String]) -> Option<(usize, usize, f64)> {
    let normalized_headings = row
        .iter()
        .map(|heading| heading.to_lowercase().replace(|c: char| !c.is_alphabetic(), ""))
        .collect_vec();
    let find_column = |heading: &str| {
        normalized_headings.iter().position(|normalized_heading| normalized_heading == heading)
    };
    let (time_column, unit) =
        TIME_HEADINGS.iter().find_map(|(heading, unit)| Some((find_column(heading)?, *unit)))?;
    Some((NAME_HEADINGS.into_iter().find_map(find_column)?, time_column, unit))
}

fn parse_seconds(text: &str, unit: f64, separator: u8) -> Result<f64> {
    let text = &strip_thousands_separators(text);
    // In semicolon-separated files, a comma is the decimal separator and a dot is the thousands
    // separator.
    let number_separators: &[char] = if separator == b';' { &[',', '.'] } else { &[','] };
    if text.split_once(number_separators).is_some_and(|(integer_part, suffix)| {
        (1..=3).contains(&integer_part.len())
            && integer_part != "0"
            && suffix.len() == 3
            && suffix.parse::<u32>().is_ok()
    }) {
        bail!(
            "has an ambiguous decimal or thousands separator; write it without the separator, or with a unit"
        );
    }
    let text = text.replace(',', ".").to_lowercase();
    let seconds =
        match text.split(':').map(str::parse::<f64>).collect::<Result<Vec<_>, _>>().as_deref() {
            Ok([number]) => number * unit,
            Ok([hours, minutes, seconds]) if !text.contains('-') => {
                hours * 3600.0 + minutes * 60.0 + seconds
            }
            Ok([_, _]) => bail!("could be minutes or hours; write it as 16m 58s or 0:16:58"),
            _ => {
                humantime::parse_duration(&text).map_or(f64::NAN, |duration| duration.as_secs_f64())
            }
        };
    ensure!(
        (0.0..MAX_SECONDS).contains(&seconds),
        "is neither a number of seconds nor a duration such as 16m 58s, or is a year or longer"
    );
    Ok(seconds)
}

/// Removes unambiguous thousands separators, as in `1,011.5`, `1.011,5` and `1 011`.
fn strip_thousands_separators(text: &str) -> String {
    let thousands_separator =
        [',', '.', ' ', '\u{a0}', '\u{202f}', '\''].into_iter().find(|&separator| {
            let decimal_index =
                text.rfind([',', '.']).filter(|&index| !text[index..].starts_with(separator));
            let groups = text[..decimal_index.unwrap_or(text.len())].split(separator).collect_vec();
            let is_unambiguous =
                groups.len() > 2 || decimal_index.is_some() || ![',', '.'].contains(&separator);
            is_unambiguous
                && groups.len() > 1
                && groups[1..].iter().all(|group| group.len() == 3)
                && groups.concat().bytes().all(|byte| byte.is_ascii_digit())
        });
    thousands_separator.map_or_else(|| text.to_owned(), |separator| text.replace(separator, ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn export_formats_parse_to_same_durations() {
        let expected = [("test (a, b)", 1_018_000), ("lint", 4_500)]
            .map(|(name, duration_ms)| (name.to_owned(), TimeDelta::milliseconds(duration_ms)));
        for text in [
            "job,seconds\n\"test (a, b)\",1018\nlint,4.5",
            "sep=;\r\nRun 2661, all jobs\r\n\r\nRun time;Job;\r\n16m 58s;test (a, b);\r\n;;\r\n4,5;lint;\r\n1h;Total\r\n",
            "Name\tDuration (s)\tResult\rtest (a, b)\t0:16:58\tok\rlint\t4s 500ms\tok",
            "\"test (a, b)\",1018\nlint,4.5\n",
            "job,seconds\n\"test (a, b)\",\"1,018.0\"\nlint,4.5",
            "job;seconds\ntest (a, b);1.018,00\nlint;4,5",
            "job;seconds\ntest (a, b);1\u{a0}018\nlint;4,5",
        ] {
            assert_eq!(parse_times(text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn ambiguous_durations_are_rejected_with_line_number() {
        for (row, expected_message) in [
            ("a,\"1,018\"", "thousands"),
            ("a,16:58", "minutes or hours"),
            ("a,-3", "neither"),
            ("a,", "neither"),
            ("a (b, c),3", "more fields"),
        ] {
            let error_message =
                parse_times(&format!("job,seconds\n{row}")).unwrap_err().to_string();
            assert!(
                error_message.starts_with("line 2") && error_message.contains(expected_message),
                "{error_message}"
            );
        }
    }
}
