//! Collects counts for the metrics. Visits each run and runner once, and does not iterate over
//! queued cells.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};

use super::{Placement, RunnerState};

type Counts = BTreeMap<&'static str, usize>;

/// A snapshot of the numbers of runs, jobs, runners and GPUs.
#[derive(Default)]
pub struct SchedulerStats {
    pub run_count: usize,
    /// This field and the next two are keyed by job kind: `gpu` or `cpu`.
    pub queued_jobs: Counts,
    pub running_jobs: Counts,
    pub oldest_queued_at: BTreeMap<&'static str, DateTime<Utc>>,
    /// This field and the next are keyed by state.
    pub runners: Counts,
    pub gpus: Counts,
}

impl SchedulerStats {
    pub const JOB_KINDS: [&str; 2] = ["cpu", "gpu"];
    pub const RUNNER_STATES: [&str; 6] = [
        RunnerState::Connected.as_str(),
        RunnerState::Disconnected.as_str(),
        RunnerState::ShuttingDown.as_str(),
        RunnerState::Paused.as_str(),
        RunnerState::Drained.as_str(),
        RunnerState::Quarantined.as_str(),
    ];
    pub const GPU_STATES: [&str; 4] = ["free", "leased", "quarantined", "unavailable"];

    fn get_job_kind(needs_gpus: bool) -> &'static str {
        Self::JOB_KINDS[usize::from(needs_gpus)]
    }

    pub(crate) fn collect(placement: &Placement, run_count: usize) -> Self {
        let mut stats = Self { run_count, ..Self::default() };
        for ((needs_gpus, _), shares) in &placement.shares {
            let kind = Self::get_job_kind(*needs_gpus);
            for share in shares.values() {
                *stats.queued_jobs.entry(kind).or_default() += share.queued_count as usize;
                *stats.running_jobs.entry(kind).or_default() += share.running_count as usize;
            }
        }
        for (request, queue) in &placement.queues {
            let Some((queued_at, _)) = queue.get_oldest_entry() else { continue };
            let kind = Self::get_job_kind(request.gpus > 0);
            let oldest_queued_at = stats.oldest_queued_at.entry(kind).or_insert(queued_at);
            *oldest_queued_at = queued_at.min(*oldest_queued_at);
        }
        for runner in placement.runners.values() {
            *stats.runners.entry(runner.get_state().0.as_str()).or_default() += 1;
            for gpu in &runner.hardware.gpus {
                let state = if runner.restrictions.quarantined_gpus.contains_key(&gpu.id) {
                    "quarantined"
                } else if !runner.is_gpu_free(gpu) {
                    "leased"
                } else if runner.accepts_jobs() {
                    "free"
                } else {
                    "unavailable"
                };
                *stats.gpus.entry(state).or_default() += 1;
            }
        }
        stats
    }
}
