//! The page that lists the runs.

use askama::Template;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::Response;
use chrono::{DateTime, Utc};
use gridci_common::now;
use gridci_proto::{Run, RunId};
use gridci_report::prelude::*;

use super::format::{
    abbreviate_commit, format_duration, format_timestamp_ms, format_workflow_path,
};
use super::{Layout, render_page};
use crate::api::web::SharedState;
use crate::api::web::error::PageError;
use crate::api::web::extractors::Viewer;
use crate::api::web::queries::{PaginationQuery, RUNS_PER_PAGE};

#[derive(Template)]
#[template(path = "runs.html")]
struct RunsPage {
    layout: Layout,
    runs: Vec<Run>,
    /// The `before` query parameter of the next page, if there is one.
    next_cursor: Option<RunId>,
    now: DateTime<Utc>,
}

pub async fn show_runs(
    State(state): SharedState,
    viewer: Viewer,
    Query(PaginationQuery { before_id }): Query<PaginationQuery>,
) -> Result<Response, PageError> {
    let layout = Layout::from_viewer(&viewer, before_id.is_none());
    let queries = &state.services.queries;
    let mut runs = queries.list_runs(viewer.principal, before_id, RUNS_PER_PAGE + 1).await?;
    let has_next_page = runs.len() > RUNS_PER_PAGE;
    runs.truncate(RUNS_PER_PAGE);
    let next_cursor = runs.last().map(|run| RunId(run.id)).filter(|_| has_next_page);
    Ok(render_page(StatusCode::OK, &RunsPage { layout, runs, next_cursor, now: now() }))
}
