//! The page that compares the cells of two runs.

use askama::Template;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::Response;
use chrono::{DateTime, Utc};
use gridci_common::now;
use gridci_proto::Run;
use gridci_report::prelude::*;
use gridci_report::timing::trend::{CellChange, compare_runs};

use super::format::{
    abbreviate_commit, format_duration, format_duration_ms, format_optional_duration_ms,
    format_signed_percent, format_workflow_path,
};
use super::{Layout, render_page};
use crate::api::web::SharedState;
use crate::api::web::error::PageError;
use crate::api::web::extractors::Viewer;
use crate::api::web::queries::CompareQuery;

#[derive(Template)]
#[template(path = "compare.html")]
struct ComparePage {
    layout: Layout,
    changes: Vec<CellChange>,
    runs: [Run; 2],
    now: DateTime<Utc>,
}

pub async fn show_comparison(
    State(state): SharedState,
    viewer: Viewer,
    Query(query): Query<CompareQuery>,
) -> Result<Response, PageError> {
    let (before_run, after_run) =
        query.load_runs(&state.services.queries, &viewer.principal).await?;
    let now = now();
    let page = ComparePage {
        layout: Layout::from_viewer(&viewer, false),
        changes: compare_runs(&before_run, &after_run, now),
        runs: [before_run, after_run],
        now,
    };
    Ok(render_page(StatusCode::OK, &page))
}

/// Formats the absolute and the relative difference in run time, such as `+3s (+10%)`.
fn format_change(change: &CellChange) -> String {
    let Some((difference_ms, before_ms)) = change.compute_difference_ms().zip(change.before_ms)
    else {
        return String::new();
    };
    format!(
        "{}{} ({})",
        if difference_ms < 0 { "−" } else { "+" },
        format_duration_ms(difference_ms.abs()),
        format_signed_percent(difference_ms as f64 / before_ms.max(1) as f64)
    )
}
