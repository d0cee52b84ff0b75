//! The page for one attempt of a cell.

use askama::Template;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use chrono::{DateTime, TimeDelta, Utc};
use gridci_common::now;
use gridci_proto::{
    CellNumber, Findings, GpuSample, GpuUsage, Job, Phase, Run, RunId, Step, decode_timestamp,
};
use gridci_report::failure_groups::build_repro_command;
use gridci_report::prelude::*;
use itertools::Itertools;

use super::format::{format_css_percent, format_duration, format_duration_ms, format_size};
use super::{Layout, render_page};
use crate::api::ApiError;
use crate::api::web::error::PageError;
use crate::api::web::extractors::Viewer;
use crate::api::web::{SharedState, markdown};
use crate::storage::SERVE_OWNER;

#[derive(Template)]
#[template(path = "job.html")]
struct JobPage<'a> {
    layout: Layout,
    run: &'a Run,
    job: &'a Job,
    findings: Findings,
    attempts: Vec<&'a Job>,
    summary_html: String,
    repro_command: String,
    can_write: bool,
    now: DateTime<Utc>,
}

/// The period in which a step or a phase ran, relative to the start of its job.
struct Interval {
    offset: TimeDelta,
    duration: TimeDelta,
}

pub async fn show_job(
    State(state): SharedState,
    viewer: Viewer,
    Path((run_id, CellNumber(number))): Path<(RunId, CellNumber)>,
) -> Result<Response, PageError> {
    let queries = &state.services.queries;
    let is_server_run = queries.authorize(&viewer.principal, run_id).await?.owner == SERVE_OWNER;
    let run = &queries.get_run(&viewer.principal, run_id).await?;
    let job = run
        .find_job(number)
        .ok_or_else(|| ApiError::not_found(format!("run {run_id} has no job {number}")))?;
    let is_live = job.finished_at.is_none() && run.finished_at.is_none();
    let is_latest_attempt = run.jobs.iter().any(|latest_job| latest_job.number == number);
    let attempts = run.earlier_attempts.iter().chain(&run.jobs);
    let page = JobPage {
        layout: Layout::from_viewer(&viewer, is_live),
        findings: job.findings.clone().unwrap_or_default(),
        attempts: attempts.filter(|attempt| attempt.position == job.position).collect(),
        summary_html: markdown::to_html(&job.summary),
        repro_command: build_repro_command(run, job),
        can_write: is_server_run && is_latest_attempt && viewer.can_write(&run.repository),
        now: now(),
        run,
        job,
    };
    Ok(render_page(StatusCode::OK, &page))
}

impl JobPage<'_> {
    fn build_interval(&self, start: DateTime<Utc>, end: DateTime<Utc>) -> Interval {
        let job_start = self.job.started_at.map_or(start, decode_timestamp);
        Interval { offset: start - job_start, duration: end - start }
    }

    /// Returns `None` if `step` has not started.
    fn get_step_interval(&self, step: &Step) -> Option<Interval> {
        let end = step.finished_at.map_or(self.now, decode_timestamp);
        Some(self.build_interval(decode_timestamp(step.started_at?), end))
    }

    fn get_phase_interval(&self, phase: &Phase) -> Interval {
        self.build_interval(decode_timestamp(phase.started_ms), decode_timestamp(phase.ended_ms))
    }

    fn format_bar_style(&self, interval: &Interval) -> String {
        let run_time = self.job.compute_run_time(self.now).unwrap_or_default();
        let total_ms = run_time.max(interval.offset + interval.duration).num_milliseconds();
        format!(
            "left: {}; width: {}",
            format_css_percent(interval.offset.num_milliseconds(), total_ms),
            format_css_percent(interval.duration.num_milliseconds(), total_ms)
        )
    }

    /// Returns the phases that started during `step`.
    fn list_phases(&self, step: &Step) -> Vec<&Phase> {
        let is_in_step = |phase: &&Phase| {
            self.job
                .steps
                .iter()
                .rfind(|step| step.started_at.is_some_and(|start| start <= phase.started_ms))
                .is_some_and(|last_step| last_step.number == step.number)
        };
        self.findings.phases.iter().filter(is_in_step).collect()
    }

    /// Returns the SVG polyline points for the utilization and the memory usage of `gpu`, scaled to
    /// a 100x100 view box.
    fn build_gpu_polylines(&self, gpu: &GpuUsage) -> [String; 2] {
        let find_max = |get_value: fn(&GpuSample) -> Option<u64>| {
            gpu.samples.iter().filter_map(get_value).max().unwrap_or(0).max(1) as f64
        };
        let (duration_ms, peak_memory) =
            (find_max(|sample| Some(sample.at_ms)), find_max(|sample| sample.memory_mib));
        let build_polyline = |get_fraction: &dyn Fn(&GpuSample) -> Option<f64>| {
            let format_point = |sample: &GpuSample| {
                Some(format!(
                    "{:.1},{:.0}",
                    100.0 * sample.at_ms as f64 / duration_ms,
                    100.0 - 100.0 * get_fraction(sample)?
                ))
            };
            gpu.samples.iter().filter_map(format_point).join(" ")
        };
        [
            build_polyline(&|sample| Some(f64::from(sample.busy_percent?) / 100.0)),
            build_polyline(&|sample| Some(sample.memory_mib? as f64 / peak_memory)),
        ]
    }
}
