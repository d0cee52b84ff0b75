//! The page that shows a workflow's trend over its recent runs.

use askama::Template;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::Response;
use gridci_lang::Workflow;
use gridci_proto::{Run, RunId};
use gridci_report::format::shorten_ref;
use gridci_report::timing::compute_median;
use gridci_report::timing::trend::{Trend, TrendPoint};

use super::format::{
    abbreviate_commit, encode_path, format_css_percent, format_duration_ms,
    format_optional_duration_ms, format_signed_percent, format_workflow_path,
};
use super::{Layout, render_page};
use crate::api::web::SharedState;
use crate::api::web::error::PageError;
use crate::api::web::extractors::Viewer;
use crate::api::web::queries::BranchQuery;
use crate::storage::db::runs;
use crate::storage::{Storage, StorageError};

#[derive(Template)]
#[template(path = "workflow.html")]
struct WorkflowPage {
    layout: Layout,
    latest_run: Run,
    trend: Trend,
    branch: String,
    can_write: bool,
    /// The workflow's input names, or `None` if the viewer cannot dispatch it.
    input_names: Option<Vec<String>>,
}

/// A bar chart with one duration for each run.
struct Chart {
    title: &'static str,
    median_ms: i64,
    max_ms: i64,
    durations_ms: Vec<i64>,
}

pub async fn show_workflow(
    State(state): SharedState,
    viewer: Viewer,
    Path(workflow): Path<(String, String, String)>,
    Query(query): Query<BranchQuery>,
) -> Result<Response, PageError> {
    let (latest_run, trend) =
        query.load_trend(&state.services.queries, &viewer.principal, workflow).await?;
    let can_write = viewer.can_write(&latest_run.repository);
    let input_names = if can_write && state.github.is_some() {
        let run = RunId(latest_run.id);
        state.storage.run_blocking(move |storage| load_input_names(storage, run)).await?
    } else {
        None
    };
    let page = WorkflowPage {
        layout: Layout::from_viewer(&viewer, false),
        branch: query.branch.unwrap_or_default(),
        latest_run,
        trend,
        can_write,
        input_names,
    };
    Ok(render_page(StatusCode::OK, &page))
}

/// Returns the input names of the workflow of `run`, or `None` if it has no `workflow_dispatch`
/// trigger.
fn load_input_names(storage: &Storage, run: RunId) -> Result<Option<Vec<String>>, StorageError> {
    let spec = storage.database.read(|db| runs::load_spec(db, run))?;
    Ok(spec.and_then(|spec| {
        let (_, source) = spec.workflows.first()?;
        Workflow::parse(source).ok()?.triggers.list_dispatch_input_names()
    }))
}

impl WorkflowPage {
    fn build_charts(&self) -> Vec<Chart> {
        let build_chart = |title, get_value: fn(&TrendPoint) -> Option<i64>| {
            let runs = &self.trend.runs;
            let median_ms = compute_median(
                runs.iter().filter(|point| point.result == "success").filter_map(get_value),
            );
            Some(Chart {
                title,
                median_ms,
                max_ms: runs.iter().filter_map(get_value).max()?,
                durations_ms: runs.iter().map(|point| get_value(point).unwrap_or(0)).collect(),
            })
        };
        [
            build_chart("Machine time", |point| Some(point.machine_ms)),
            build_chart("Wall time", |point| point.wall_ms),
            build_chart("Queue time", |point| point.queue_ms),
        ]
        .into_iter()
        .flatten()
        .collect()
    }

    /// Returns the ID of the run that precedes `point` on the same ref.
    fn find_previous_run(&self, point: &TrendPoint) -> Option<u64> {
        self.trend
            .runs
            .iter()
            .rfind(|candidate| candidate.id < point.id && candidate.git_ref == point.git_ref)
            .map(|candidate| candidate.id)
    }

    /// Returns, for each run, the percentage of failures in the last ten results up to that run.
    fn compute_failure_rates(&self) -> Vec<i64> {
        let runs = &self.trend.runs;
        let compute_rate = |end_index: usize| {
            let results = runs[..=end_index]
                .iter()
                .rev()
                .filter(|point| matches!(point.result, "success" | "failure"))
                .take(10);
            let (failure_count, total_count) =
                results.fold((0, 0), |(failure_count, total_count), point| {
                    (failure_count + i64::from(point.result == "failure"), total_count + 1)
                });
            100 * failure_count / total_count.max(1)
        };
        (0..runs.len()).map(compute_rate).collect()
    }
}
