//! Serves the data of each page as JSON, or its main table as CSV with `?format=csv`.

use axum::extract::{Path, Query, State};
use axum::response::Response;
use chrono::{DateTime, TimeDelta, Utc};
use gridci_common::now;
use gridci_lang::Value as Matrix;
use gridci_proto::{Job, Run, RunId};
use gridci_report::format::format_timestamp_ms;
use gridci_report::prelude::*;
use gridci_report::timing::{Timing, trend};
use serde_json::{Value, json};

use super::SharedState;
use super::error::JsonError;
use super::export::FormatQuery;
use super::extractors::Viewer;
use super::queries::{BranchQuery, CompareQuery, PaginationQuery, RUNS_PER_PAGE};

pub async fn list_runs(
    State(state): SharedState,
    viewer: Viewer,
    Query(pagination): Query<PaginationQuery>,
    Query(format): Query<FormatQuery>,
) -> Result<Response, JsonError> {
    let queries = &state.services.queries;
    let runs = queries.list_runs(viewer.principal, pagination.before_id, RUNS_PER_PAGE).await?;
    let summaries = Value::from_iter(runs.iter().map(Run::to_summary_json));
    Ok(format.build_response(&summaries, Value::clone))
}

pub async fn get_run(
    State(state): SharedState,
    viewer: Viewer,
    Path(run): Path<RunId>,
    Query(format): Query<FormatQuery>,
) -> Result<Response, JsonError> {
    let (run, now) = (state.services.queries.get_run(&viewer.principal, run).await?, now());
    let build_rows = |_: &_| run.jobs.iter().map(|job| build_job_row(job, now)).collect();
    Ok(format.build_response(&run.to_json(now), build_rows))
}

/// Builds the CSV row of `job`. `gridci simulate` and `gridci import` read the first two columns.
fn build_job_row(job: &Job, now: DateTime<Utc>) -> Value {
    let to_seconds = |duration: TimeDelta| duration.num_milliseconds() as f64 / 1000.0;
    let mut row = json!({
        "job": job.name,
        "seconds": job.compute_run_time(now).map(to_seconds),
        "result": job.state_name(),
        "queue_seconds": job.compute_queue_time(now).map(to_seconds),
        "started_at": job.started_at.map(format_timestamp_ms),
        "runner": job.runner,
        "gpus": job.gpus.len(),
        "attempt": job.attempt,
        "cause": job.causes().first().map(FormatLine::format_line),
    });
    let matrix = serde_json::from_str::<Matrix>(&job.matrix_json).unwrap_or_default();
    for (axis, value) in matrix.entries() {
        row[format!("matrix.{axis}")] = value.to_label().into();
    }
    row
}

pub async fn get_timing(
    State(state): SharedState,
    viewer: Viewer,
    Path(run): Path<RunId>,
    Query(format): Query<FormatQuery>,
) -> Result<Response, JsonError> {
    let run = state.services.queries.get_run(&viewer.principal, run).await?;
    let timing = Timing::from_run(&run, &state.settings.prices, now());
    Ok(format.build_response(&timing, build_effect_rows))
}

/// Builds one CSV row for each value of each matrix axis.
fn build_effect_rows(timing: &Timing) -> Value {
    let mut rows = Vec::new();
    for matrix in &timing.matrices {
        for axis in &matrix.axes {
            rows.extend(axis.values.iter().map(|value| {
                json!({
                    "job": matrix.job,
                    "axis": axis.name,
                    "value": value.value,
                    "mean_ms": value.mean_ms,
                    "effect": value.effect,
                })
            }));
        }
    }
    rows.into()
}

pub async fn get_workflow_trend(
    State(state): SharedState,
    viewer: Viewer,
    Path(workflow): Path<(String, String, String)>,
    Query(query): Query<BranchQuery>,
    Query(format): Query<FormatQuery>,
) -> Result<Response, JsonError> {
    let (_, trend) = query.load_trend(&state.services.queries, &viewer.principal, workflow).await?;
    Ok(format.build_response(&trend, |trend| json!(trend.runs)))
}

pub async fn compare_runs(
    State(state): SharedState,
    viewer: Viewer,
    Query(query): Query<CompareQuery>,
    Query(format): Query<FormatQuery>,
) -> Result<Response, JsonError> {
    let (before_run, after_run) =
        query.load_runs(&state.services.queries, &viewer.principal).await?;
    let changes = trend::compare_runs(&before_run, &after_run, now());
    Ok(format.build_response(&changes, |changes| json!(changes)))
}

pub async fn get_fleet(
    State(state): SharedState,
    viewer: Viewer,
    Query(format): Query<FormatQuery>,
) -> Result<Response, JsonError> {
    viewer.require_fleet_access()?;
    let fleet = state.services.fleet.get_status().await?;
    Ok(format.build_response(&fleet, |fleet| json!(fleet.hosts)))
}
