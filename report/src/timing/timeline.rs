//! Computes which job occupied each runner and GPU over time, and the critical path that determined
//! the wall time.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use gridci_proto::{Job, Run};
use itertools::Itertools;
use serde::Serialize;

use crate::status::RunExt;

/// Tolerance for clock skew between a runner and the controller.
const CLOCK_SKEW_MS: i64 = 250;

/// The timeline of a run. The times in `rows` are relative to `started_at`.
#[derive(Serialize)]
pub struct Timeline {
    pub started_at: i64,
    #[serde(rename = "ms")]
    pub duration_ms: i64,
    pub rows: Vec<Row>,
    /// Job numbers in chronological order. Each job waited for the preceding one, either as a
    /// dependency or for its machine.
    pub critical_path: Vec<u32>,
}

#[derive(Serialize)]
pub struct Row {
    pub runner: String,
    pub gpu: Option<String>,
    pub bars: Vec<Bar>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Bar {
    pub number: u32,
    pub queued_ms: i64,
    pub start_ms: i64,
    pub end_ms: i64,
}

impl Timeline {
    /// Builds the timeline since the run was last started. Returns `None` if no job has a start
    /// time.
    pub fn from_run(run: &Run, now: DateTime<Utc>) -> Option<Self> {
        let jobs = run
            .jobs
            .iter()
            .chain(&run.earlier_attempts)
            .filter(|job| job.finished_at.is_none_or(|end| end >= run.started_at));
        let build_bar = |job: &Job| {
            let (start, to_offset) = (job.started_at?, |time: i64| (time - run.started_at).max(0));
            Some(Bar {
                number: job.number,
                queued_ms: to_offset(job.queued_at.unwrap_or(start).min(start)),
                start_ms: to_offset(start),
                end_ms: to_offset(job.finished_at.unwrap_or(now.timestamp_millis()).max(start)),
            })
        };
        let bars = jobs
            .filter_map(|job| Some((job, build_bar(job)?)))
            .sorted_by_key(|(_, bar)| bar.start_ms)
            .collect_vec();
        let mut rows_by_resource = BTreeMap::<_, Vec<Vec<Bar>>>::new();
        for (job, bar) in &bars {
            let runner = job.runner.clone().unwrap_or_default();
            for gpu in job.gpus.iter().cloned().map(Some).chain(job.gpus.is_empty().then_some(None))
            {
                let resource_rows = rows_by_resource.entry((runner.clone(), gpu)).or_default();
                match resource_rows
                    .iter_mut()
                    .find(|row| row.last().is_some_and(|last_bar| last_bar.end_ms <= bar.start_ms))
                {
                    Some(row) => row.push(*bar),
                    None => resource_rows.push(vec![*bar]),
                }
            }
        }
        let rows = rows_by_resource.into_iter().flat_map(|((runner, gpu), resource_rows)| {
            resource_rows.into_iter().map(move |bars| Row {
                runner: runner.clone(),
                gpu: gpu.clone(),
                bars,
            })
        });
        let rows = rows.sorted_by_cached_key(|row| {
            (
                row.runner
                    .trim_end_matches(|character: char| character.is_ascii_digit())
                    .to_owned(),
                row.runner.len(),
            )
        });
        let duration_ms = bars
            .iter()
            .map(|(_, bar)| bar.end_ms)
            .max()?
            .max(run.compute_wall_time(now).num_milliseconds())
            .max(1);
        Some(Self {
            started_at: run.started_at,
            duration_ms,
            rows: rows.collect(),
            critical_path: find_critical_path(&bars),
        })
    }
}

/// Returns the critical path by traversing backwards from the last job to finish through the job
/// whose completion allowed each one to start.
fn find_critical_path(bars: &[(&Job, Bar)]) -> Vec<u32> {
    let bars_by_end = bars.iter().sorted_by_key(|(_, bar)| bar.end_ms).collect_vec();
    let find_predecessor = |&&(job, bar): &&(&Job, Bar)| {
        let iter_ended_before = |time: i64| {
            bars_by_end[..bars_by_end.partition_point(|(_, other_bar)| other_bar.end_ms <= time)]
                .iter()
                .rev()
                .filter(|(_, other_bar)| other_bar.start_ms < bar.start_ms)
                .copied()
        };
        let shares_machine = |other_job: &Job| {
            other_job.runner == job.runner
                && (job.gpus.is_empty() || job.gpus.iter().any(|gpu| other_job.gpus.contains(gpu)))
        };
        let machine_predecessor = iter_ended_before(bar.start_ms)
            .take_while(|(_, other_bar)| other_bar.end_ms > bar.queued_ms)
            .find(|(other_job, _)| shares_machine(other_job));
        machine_predecessor.or_else(|| iter_ended_before(bar.queued_ms).next()).or_else(|| {
            iter_ended_before(bar.queued_ms + CLOCK_SKEW_MS)
                .find(|(other_job, _)| other_job.id != job.id)
        })
    };
    let mut path = std::iter::successors(bars_by_end.last().copied(), find_predecessor)
        .map(|(job, _)| job.number)
        .collect_vec();
    path.reverse();
    path
}
