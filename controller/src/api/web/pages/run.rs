//! The page for one run, which is also exported as a standalone HTML file.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use askama::Template;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use chrono::{DateTime, TimeDelta, Utc};
use gridci_common::now;
use gridci_engine::simulation::TuningSuggestion;
use gridci_proto::{Conclusion, Job, Run, RunId, Step, decode_timestamp};
use gridci_report::prelude::*;
use gridci_report::timing::{MatrixTiming, Prices, Timeline, Timing};
use indexmap::IndexSet;
use itertools::Itertools;

use super::format::{
    abbreviate_commit, format_css_percent, format_duration, format_duration_ms,
    format_optional_duration, format_optional_duration_ms, format_signed_percent, format_size,
    format_timestamp_ms, format_workflow_path, to_sort_key,
};
use super::timeline::{MAX_TIMELINE_ROWS, build_queue_chart, build_ticks, format_bar_style};
use super::{Layout, render_page};
use crate::api::web::SharedState;
use crate::api::web::error::PageError;
use crate::api::web::extractors::Viewer;
use crate::runs::suggest_tuning;
use crate::storage::db::reports;
use crate::storage::{SERVE_OWNER, Storage, StorageError};

/// The minimum relative effect of an axis value that the page reports as a finding.
const MIN_REPORTED_EFFECT: f64 = 0.1;

#[derive(Template)]
#[template(path = "run.html")]
struct RunPage<'a> {
    layout: Layout,
    run: &'a Run,
    timing: Timing,
    suggestion: Option<TuningSuggestion>,
    can_write: bool,
    can_delete: bool,
    now: DateTime<Utc>,
    max_run_time: TimeDelta,
    jobs: HashMap<u32, &'a Job>,
    critical_path: HashSet<u32>,
    job_ids: IndexSet<&'a String>,
}

pub async fn show_run(
    State(state): SharedState,
    viewer: Viewer,
    Path(run_id): Path<RunId>,
) -> Result<Response, PageError> {
    let queries = &state.services.queries;
    let is_server_run = queries.authorize(&viewer.principal, run_id).await?.owner == SERVE_OWNER;
    let run = queries.get_run(&viewer.principal, run_id).await?;
    let (suggestion, run) =
        state.storage.run_blocking(|storage| Ok((suggest_tuning(storage, &run), run))).await?;
    let has_write_access = viewer.can_write(&run.repository);
    let layout = Layout::from_viewer(&viewer, run.finished_at.is_none());
    let page = RunPage {
        can_write: has_write_access && is_server_run,
        can_delete: has_write_access && run.finished_at.is_some(),
        ..RunPage::new(layout, &run, &state.settings.prices, suggestion)
    };
    Ok(render_page(StatusCode::OK, &page))
}

#[derive(Debug, thiserror::Error)]
pub enum TimingPageError {
    #[error("{} has no run {run}", directory.display())]
    RunNotFound { directory: PathBuf, run: RunId },
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error(transparent)]
    Template(#[from] askama::Error),
}

/// Renders the page of a run as one HTML file that works without a controller.
pub fn render_timing_page(
    storage: &Storage,
    run_id: RunId,
    prices: &Prices,
) -> Result<String, TimingPageError> {
    let Some(run) = storage.database.read(|db| reports::load_run(db, run_id))? else {
        return Err(TimingPageError::RunNotFound { directory: storage.root.clone(), run: run_id });
    };
    Ok(RunPage::new(Layout::default(), &run, prices, suggest_tuning(storage, &run)).render()?)
}

impl<'a> RunPage<'a> {
    fn new(
        layout: Layout,
        run: &'a Run,
        prices: &Prices,
        suggestion: Option<TuningSuggestion>,
    ) -> Self {
        let now = now();
        let timing = Timing::from_run(run, prices, now);
        let run_times = run.jobs.iter().filter_map(|job| job.compute_run_time(now));
        let attempts = run.jobs.iter().chain(&run.earlier_attempts);
        let critical_path = timing.timeline.iter().flat_map(|timeline| &timeline.critical_path);
        Self {
            max_run_time: run_times.max().unwrap_or_default(),
            jobs: attempts.map(|job| (job.number, job)).collect(),
            critical_path: critical_path.copied().collect(),
            job_ids: run.jobs.iter().map(|job| &job.id).collect(),
            can_write: false,
            can_delete: false,
            layout,
            run,
            timing,
            suggestion,
            now,
        }
    }

    fn get_job(&self, number: &u32) -> &Job {
        self.jobs[number]
    }

    /// Returns the URL of the page of `job`, or the anchor of its table row if there are no job
    /// pages.
    fn format_job_url(&self, job: &Job) -> String {
        if self.layout.is_served && !self.run.is_untimed {
            format!("/runs/{}/{}", self.run.id, job.format_page_path())
        } else {
            format!("#job-{}", job.number)
        }
    }

    fn format_bar_width(&self, job: &Job) -> String {
        let run_time = job.compute_run_time(self.now).unwrap_or_default();
        format_css_percent(run_time.num_milliseconds(), self.max_run_time.num_milliseconds())
    }

    fn compute_time_until(&self, unix_ms: &i64) -> TimeDelta {
        decode_timestamp(*unix_ms) - self.now
    }

    /// Returns `None` if `step` has not started.
    fn compute_step_duration(&self, step: &Step) -> Option<TimeDelta> {
        let end = step.finished_at.map_or(self.now, decode_timestamp);
        Some(end - decode_timestamp(step.started_at?))
    }

    fn is_outlier(&self, job: &Job) -> bool {
        self.timing.outliers.iter().any(|outlier| outlier.number == job.number)
    }

    fn has_failures(&self) -> bool {
        self.run
            .jobs
            .iter()
            .any(|job| matches!(job.conclusion(), Conclusion::Failure | Conclusion::Cancelled))
    }

    fn is_awaiting_approval(&self) -> bool {
        self.run.jobs.iter().any(|job| job.awaits_approval)
    }

    /// Returns `(count, state)` for each job state, most frequent first, e.g. `58 success, 2
    /// failure`.
    fn count_job_states(&self) -> Vec<(usize, &'static str)> {
        self.run
            .jobs
            .iter()
            .map(Job::state_name)
            .sorted()
            .dedup_with_count()
            .sorted()
            .rev()
            .collect()
    }

    fn format_job_details(&self, job: &Job) -> String {
        let attempt = (job.attempt > 1).then(|| format!("attempt {}", job.attempt));
        let reason = job
            .causes()
            .first()
            .map(FormatLine::format_line)
            .or(job.reason.clone())
            .or(job.format_current_step());
        attempt.into_iter().chain(reason).chain(job.format_summary_items()).join(" · ")
    }

    /// Returns `(job, slowest value, effect)` for up to six axes whose effect is at least
    /// `MIN_REPORTED_EFFECT`, largest first.
    fn list_largest_effects(&self) -> Vec<(&str, String, f64)> {
        let axes = self
            .timing
            .matrices
            .iter()
            .filter(|matrix| matrix.median_ms >= 1000)
            .flat_map(|matrix| matrix.axes.iter().map(move |axis| (matrix, axis)));
        let slowest_values = axes.filter_map(|(matrix, axis)| {
            let (value, effect) = axis
                .values
                .iter()
                .filter_map(|value| Some((&value.value, value.effect?)))
                .max_by(|left, right| left.1.total_cmp(&right.1))?;
            (effect >= MIN_REPORTED_EFFECT)
                .then(|| (&*matrix.job, format!("{} {value}", axis.name), effect))
        });
        slowest_values.sorted_by(|left, right| right.2.total_cmp(&left.2)).take(6).collect()
    }

    /// Returns the CSS style of a bar that extends left from the centre for a negative `effect`,
    /// and right otherwise.
    fn format_effect_style(&self, matrix: &MatrixTiming, effect: &f64) -> String {
        let scale = matrix
            .axes
            .iter()
            .flat_map(|axis| &axis.values)
            .filter_map(|value| value.effect)
            .fold(0.25, |max_effect, axis_effect| axis_effect.abs().max(max_effect));
        format!(
            "width: {:.1}%; {}: 50%",
            50.0 * effect.abs() / scale,
            if *effect < 0.0 { "right" } else { "left" }
        )
    }

    /// Returns the hue index of `job`. All cells of a workflow job have the same hue.
    fn get_hue_index(&self, job: &Job) -> usize {
        self.job_ids.get_index_of(&job.id).unwrap_or(0) % 4
    }

    fn build_queue_chart(&self, timeline: &Timeline) -> (String, i64) {
        build_queue_chart(timeline, self.jobs.values().copied(), self.now)
    }
}
