//! Computes trends over a workflow's runs: durations, failures, regressions and flaky cells.

use chrono::{DateTime, TimeDelta, Utc};
use gridci_proto::{Conclusion, Job, Run};
use itertools::Itertools;
use serde::Serialize;

use super::compute_median;
use crate::format::format_timestamp_ms;
use crate::status::{JobExt, RunExt, sum_durations};

/// One attempt of a cell, with the durations that a trend aggregates.
pub struct Attempt {
    pub name: String,
    pub conclusion: Conclusion,
    pub is_latest: bool,
    pub is_lost: bool,
    pub run_time: TimeDelta,
    pub queue_time: TimeDelta,
}

/// A regression exceeds the median of up to `BASELINE_RUN_COUNT` comparable earlier runs by both
/// thresholds, and persists in the next run.
const MIN_REGRESSION_RATIO: f64 = 0.15;
const MIN_REGRESSION_MS: i64 = 1000;
const BASELINE_RUN_COUNT: usize = 5;

#[derive(Serialize)]
pub struct Trend {
    /// True if the runs were submitted from working trees rather than triggered by GitHub.
    #[serde(rename = "submitted")]
    pub is_submitted: bool,
    /// Sorted oldest first.
    pub runs: Vec<TrendPoint>,
    /// The fraction of failed runs among the runs that succeeded or failed.
    pub failure_rate: Option<f64>,
    #[serde(rename = "flaky")]
    pub flaky_cells: Vec<FlakyCell>,
}

#[derive(Serialize)]
pub struct TrendPoint {
    pub id: u64,
    pub sha: String,
    #[serde(rename = "ref")]
    pub git_ref: String,
    pub title: String,
    pub created_at: String,
    pub result: &'static str,
    #[serde(rename = "jobs")]
    pub job_count: usize,
    pub failed_jobs: usize,
    pub machine_ms: i64,
    pub wall_ms: Option<i64>,
    pub queue_ms: Option<i64>,
    /// The relative increase in machine time: 0.2 means 20%.
    pub regression: Option<f64>,
}

/// A cell that both failed and succeeded on the same commit.
#[derive(Serialize)]
pub struct FlakyCell {
    pub name: String,
    #[serde(rename = "commits")]
    pub commit_count: usize,
    pub last_run: u64,
}

impl Trend {
    /// Computes the trend from `runs`, newest first, each with the attempts of its cells.
    pub fn from_runs(runs: &[(Run, Vec<Attempt>)], now: DateTime<Utc>) -> Self {
        let build_point = |(run, attempts): &(Run, Vec<Attempt>)| {
            let iter_latest_attempts = || attempts.iter().filter(|attempt| attempt.is_latest);
            let sum_ms = |get_duration: fn(&Attempt) -> TimeDelta| {
                sum_durations(iter_latest_attempts().map(get_duration)).num_milliseconds()
            };
            TrendPoint {
                id: run.id,
                sha: run.commit.clone(),
                git_ref: run.git_ref.clone(),
                title: run.title.clone(),
                created_at: format_timestamp_ms(run.created_at),
                result: run.state_name(),
                job_count: iter_latest_attempts().count(),
                failed_jobs: iter_latest_attempts()
                    .filter(|attempt| attempt.conclusion == Conclusion::Failure)
                    .count(),
                machine_ms: sum_ms(|attempt| attempt.run_time),
                wall_ms: (!run.is_untimed).then(|| run.compute_wall_time(now).num_milliseconds()),
                queue_ms: (!run.is_untimed).then(|| sum_ms(|attempt| attempt.queue_time)),
                regression: None,
            }
        };
        let mut points = runs.iter().rev().map(build_point).collect_vec();
        let conclusions = runs.iter().rev().map(|(run, _)| run.conclusion()).collect_vec();
        // Only successful runs with the same ref and job count are comparable.
        let series = (0..points.len())
            .filter(|&index| conclusions[index] == Conclusion::Success)
            .into_group_map_by(|&index| (points[index].git_ref.clone(), points[index].job_count));
        for indexes in series.into_values() {
            let durations_ms = indexes.iter().map(|&index| points[index].machine_ms).collect_vec();
            for (position, increase) in find_regressions(&durations_ms) {
                points[indexes[position]].regression = Some(increase);
            }
        }
        let count_runs =
            |expected| conclusions.iter().filter(|&&conclusion| conclusion == expected).count();
        let (failed_count, passed_count) =
            (count_runs(Conclusion::Failure), count_runs(Conclusion::Success));
        Self {
            is_submitted: false,
            failure_rate: (failed_count + passed_count > 0)
                .then(|| failed_count as f64 / (failed_count + passed_count) as f64),
            flaky_cells: find_flaky_cells(runs),
            runs: points,
        }
    }
}

/// Returns the index and the relative increase of each regression in `durations_ms`, which must be
/// sorted oldest first.
fn find_regressions(durations_ms: &[i64]) -> Vec<(usize, f64)> {
    let (mut regressions, mut baseline_start) = (Vec::new(), 0);
    for (index, &duration_ms) in durations_ms.iter().enumerate() {
        let baseline =
            &durations_ms[baseline_start.max(index.saturating_sub(BASELINE_RUN_COUNT))..index];
        let baseline_ms = compute_median(baseline.iter().copied());
        let threshold_ms =
            MIN_REGRESSION_MS.max((baseline_ms as f64 * MIN_REGRESSION_RATIO) as i64);
        let exceeds_baseline = |duration_ms: &i64| duration_ms - baseline_ms > threshold_ms;
        if baseline.len() >= 2 && durations_ms[index..].iter().take(2).all(exceeds_baseline) {
            regressions.push((index, duration_ms as f64 / baseline_ms.max(1) as f64 - 1.0));
            baseline_start = index;
        }
    }
    regressions
}

fn find_flaky_cells(runs: &[(Run, Vec<Attempt>)]) -> Vec<FlakyCell> {
    // Excludes runs that were imported from durations only, because they have no real commit.
    let attempts = runs.iter().filter(|(run, _)| !run.is_untimed).flat_map(|(run, attempts)| {
        attempts
            .iter()
            .filter(|attempt| !attempt.is_lost)
            .map(move |attempt| ((&attempt.name, &run.commit), (attempt.conclusion, run.id)))
    });
    let has_conclusion = |results: &[(Conclusion, u64)], expected| {
        results.iter().any(|(conclusion, _)| *conclusion == expected)
    };
    let flaky_results = attempts.into_group_map().into_iter().filter(|(_, results)| {
        has_conclusion(results, Conclusion::Failure) && has_conclusion(results, Conclusion::Success)
    });
    let runs_by_name =
        flaky_results.map(|((name, _), results)| (name, results[0].1)).into_group_map();
    let flaky_cells = runs_by_name.into_iter().map(|(name, runs)| FlakyCell {
        name: name.clone(),
        commit_count: runs.len(),
        last_run: runs.into_iter().max().unwrap_or_default(),
    });
    flaky_cells
        .sorted_by(|a, b| (b.commit_count, &a.name).cmp(&(a.commit_count, &b.name)))
        .collect()
}

/// The result and duration of one cell in two runs.
#[derive(Serialize)]
pub struct CellChange {
    pub name: String,
    pub result_before: Option<&'static str>,
    pub result_after: Option<&'static str>,
    pub before_ms: Option<i64>,
    pub after_ms: Option<i64>,
}

impl CellChange {
    pub fn get_before_and_after(&self) -> [(Option<&'static str>, Option<i64>); 2] {
        [(self.result_before, self.before_ms), (self.result_after, self.after_ms)]
    }

    pub fn compute_difference_ms(&self) -> Option<i64> {
        Some(self.after_ms? - self.before_ms?)
    }
}

/// Compares two runs. Cells are matched by name, and duplicate names by order. The largest change
/// is first.
pub fn compare_runs(old_run: &Run, new_run: &Run, now: DateTime<Utc>) -> Vec<CellChange> {
    let mut unmatched_jobs = old_run.jobs.iter().rev().into_group_map_by(|job| &job.name);
    let pairs = new_run
        .jobs
        .iter()
        .map(|job| (&job.name, unmatched_jobs.get_mut(&job.name).and_then(Vec::pop), Some(job)))
        .collect_vec();
    let removed_jobs = unmatched_jobs
        .into_values()
        .flatten()
        .sorted_by_key(|job| &job.position)
        .map(|job| (&job.name, Some(job), None));
    let compute_run_ms = |job: &Job| Some(job.compute_run_time(now)?.num_milliseconds());
    let changes =
        pairs.into_iter().chain(removed_jobs).map(|(name, old_job, new_job)| CellChange {
            name: name.clone(),
            result_before: old_job.map(|job| job.state_name()),
            result_after: new_job.map(|job| job.state_name()),
            before_ms: old_job.and_then(compute_run_ms),
            after_ms: new_job.and_then(compute_run_ms),
        });
    changes
        .sorted_by_key(|change| {
            (
                change.result_before == change.result_after,
                -change.compute_difference_ms().unwrap_or(0).abs(),
            )
        })
        .collect()
}
