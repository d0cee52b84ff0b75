//! The source of a job's timestamps.

use std::time::Instant;

use chrono::{DateTime, TimeDelta, Utc};

/// A smaller difference between two hosts' clocks is more likely network delay than skew.
const MIN_SKEW: TimeDelta = TimeDelta::seconds(1);

/// Reads the wall clock once and then advances monotonically, so that an adjustment of the wall
/// clock changes none of the job's durations.
#[derive(Clone, Copy)]
pub struct JobClock {
    start_time: DateTime<Utc>,
    start_instant: Instant,
}

impl JobClock {
    /// Starts at `controller_time` if this host's clock differs from it, so that the timestamps of
    /// all runners are comparable.
    pub fn start(controller_time: Option<DateTime<Utc>>) -> Self {
        let local_time = gridci_common::now();
        let corrected_time = controller_time.filter(|&time| (time - local_time).abs() > MIN_SKEW);
        Self { start_time: corrected_time.unwrap_or(local_time), start_instant: Instant::now() }
    }

    pub fn now(&self) -> DateTime<Utc> {
        self.start_time + self.start_instant.elapsed()
    }

    /// Returns the current time in Unix milliseconds, for a protobuf message.
    pub fn now_ms(&self) -> i64 {
        self.now().timestamp_millis()
    }
}

impl Default for JobClock {
    fn default() -> Self {
        Self::start(None)
    }
}
