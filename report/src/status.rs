//! Derives the state names and the durations of runs and jobs.

use chrono::{DateTime, TimeDelta, Utc};
use gridci_proto::{Job, Run, decode_duration, decode_timestamp};

use crate::format::shorten_ref;

pub trait RunExt {
    /// Returns the name of the conclusion, or of the status if there is no conclusion yet.
    fn state_name(&self) -> &'static str;

    /// Returns the short name of the run's branch or tag.
    fn ref_name(&self) -> &str;

    fn compute_wall_time(&self, now: DateTime<Utc>) -> TimeDelta;

    /// Returns the sum of the jobs' run times.
    fn compute_total_time(&self, now: DateTime<Utc>) -> TimeDelta;
}

impl RunExt for Run {
    fn state_name(&self) -> &'static str {
        self.conclusion().as_str().unwrap_or(self.status().as_str())
    }

    fn ref_name(&self) -> &str {
        shorten_ref(&self.git_ref)
    }

    fn compute_wall_time(&self, now: DateTime<Utc>) -> TimeDelta {
        compute_elapsed_time(self.started_at, self.finished_at, now)
    }

    fn compute_total_time(&self, now: DateTime<Utc>) -> TimeDelta {
        sum_durations(self.jobs.iter().filter_map(|job| job.compute_run_time(now)))
    }
}

pub trait JobExt {
    /// Returns `lost`, the name of the conclusion, or the name of the status if there is no
    /// conclusion yet.
    fn state_name(&self) -> &'static str;

    fn compute_run_time(&self, now: DateTime<Utc>) -> Option<TimeDelta>;

    fn compute_queue_time(&self, now: DateTime<Utc>) -> Option<TimeDelta>;
}

impl JobExt for Job {
    fn state_name(&self) -> &'static str {
        if self.is_lost {
            "lost"
        } else {
            self.conclusion().as_str().unwrap_or(self.status().as_str())
        }
    }

    fn compute_run_time(&self, now: DateTime<Utc>) -> Option<TimeDelta> {
        match self.started_at {
            Some(start_ms) => Some(compute_elapsed_time(start_ms, self.finished_at, now)),
            None => self.imported_ms.map(decode_duration),
        }
    }

    fn compute_queue_time(&self, now: DateTime<Utc>) -> Option<TimeDelta> {
        Some(compute_elapsed_time(self.queued_at?, self.started_at.or(self.finished_at), now))
    }
}

/// Returns the non-negative time from `start_ms` to `end_ms`, or to `now` if `end_ms` is `None`.
fn compute_elapsed_time(start_ms: i64, end_ms: Option<i64>, now: DateTime<Utc>) -> TimeDelta {
    (end_ms.map_or(now, decode_timestamp) - decode_timestamp(start_ms)).max(TimeDelta::zero())
}

/// Returns the sum of `durations`. Saturates, because runners report the underlying times.
pub(crate) fn sum_durations(durations: impl Iterator<Item = TimeDelta>) -> TimeDelta {
    let add_duration =
        |sum: TimeDelta, duration| sum.checked_add(&duration).unwrap_or(TimeDelta::MAX);
    durations.fold(TimeDelta::zero(), add_duration)
}
