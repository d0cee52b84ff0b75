//! Enforces GitHub's content creation limits of 80 requests per minute and 500 per hour. Every
//! write is counted, because GitHub does not document whether check runs are exempt. Each priority
//! has lower limits than the one above it, which reserves capacity for the higher priorities.

use std::collections::VecDeque;

use chrono::{DateTime, TimeDelta, Utc};

use super::model::{CheckConclusion, SUMMARY_SLOT};
use super::sender::PendingWrite;
use crate::storage::db::github::triggers::Trigger;

/// Margin for network latency: GitHub counts a write on arrival, after its local timestamp.
const LATENCY_MARGIN: TimeDelta = TimeDelta::seconds(2);
/// The interval between writes that GitHub recommends.
const MIN_WRITE_INTERVAL: TimeDelta = TimeDelta::seconds(1);
const MIN_SUMMARY_PROGRESS_INTERVAL: TimeDelta = TimeDelta::seconds(30);

/// The priority of a write, in descending order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WritePriority {
    FinalSummary,
    FirstSummary,
    /// A check that reports why a workflow did not start.
    StandaloneCheck,
    FailedJob,
    /// The job has finished, but its check is still shown as incomplete.
    StaleJob,
    /// Any user can cause an unlimited number of these, so they rank below all writes that block a
    /// merge.
    ApprovalRequest,
    SummaryProgress,
    OtherJob,
    JobProgress,
}

impl WritePriority {
    pub fn classify_write(trigger: &Trigger, write: &PendingWrite) -> Self {
        if let Some(standalone_check) = &trigger.details.standalone_check {
            return if standalone_check.is_approval_request {
                Self::ApprovalRequest
            } else {
                Self::StandaloneCheck
            };
        }
        let PendingWrite { desired_check, sent_check } = write;
        let is_incomplete = !sent_check.status.is_empty() && !sent_check.is_completed();
        match (desired_check.slot == SUMMARY_SLOT, desired_check.status.conclusion()) {
            (true, Some(_)) => Self::FinalSummary,
            (true, None) if sent_check.status != desired_check.status.as_str() => {
                Self::FirstSummary
            }
            (true, None) => Self::SummaryProgress,
            (false, Some(CheckConclusion::Failure | CheckConclusion::ActionRequired)) => {
                Self::FailedJob
            }
            (false, Some(_)) if is_incomplete => Self::StaleJob,
            (false, Some(_)) => Self::OtherJob,
            (false, None) => Self::JobProgress,
        }
    }

    /// Returns `(hourly_limit, minute_limit)`. A write of this priority is delayed while the write
    /// count of the last hour or minute is at the limit.
    fn get_limits(self) -> (usize, usize) {
        match self {
            Self::FinalSummary => (495, 78),
            Self::FirstSummary => (460, 60),
            Self::StandaloneCheck | Self::FailedJob | Self::StaleJob => (420, 55),
            Self::ApprovalRequest => (380, 50),
            Self::OtherJob => (340, 50),
            Self::SummaryProgress => (250, 50),
            Self::JobProgress => (120, 50),
        }
    }
}

/// Rate limiter for one account. Stores the timestamps of the recent writes.
#[derive(Default)]
pub struct WriteRateLimiter(VecDeque<DateTime<Utc>>);

impl WriteRateLimiter {
    pub fn record_write(&mut self, now: DateTime<Utc>) {
        self.0.push_back(now);
        if self.0.len() > WritePriority::FinalSummary.get_limits().0 {
            self.0.pop_front();
        }
    }

    /// Returns the earliest time for a write with `priority` to a check that was last written at
    /// `written_at`.
    pub fn get_next_write_time(
        &self,
        priority: WritePriority,
        written_at: DateTime<Utc>,
        now: DateTime<Utc>,
    ) -> DateTime<Utc> {
        let get_window_end = |count: usize, window: TimeDelta| {
            self.0.len().checked_sub(count).map_or(now, |index| self.0[index] + window)
        };
        let (hourly_limit, minute_limit) = priority.get_limits();
        let earliest_time = match priority {
            // Exempt from `MIN_WRITE_INTERVAL`, because several runs may finish simultaneously.
            WritePriority::FinalSummary => now,
            WritePriority::SummaryProgress => get_window_end(1, MIN_WRITE_INTERVAL)
                .max(written_at + MIN_SUMMARY_PROGRESS_INTERVAL),
            _ => get_window_end(1, MIN_WRITE_INTERVAL),
        };
        earliest_time
            .max(get_window_end(hourly_limit, TimeDelta::hours(1) + LATENCY_MARGIN))
            .max(get_window_end(minute_limit, TimeDelta::minutes(1) + LATENCY_MARGIN))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::github::checks::model::{CheckStatus, DesiredCheck};
    use crate::github::checks::standalone;

    #[test]
    fn approval_requests_do_not_starve_higher_priorities() {
        let desired_check = DesiredCheck {
            slot: SUMMARY_SLOT.into(),
            status: CheckStatus::Completed(CheckConclusion::Failure),
            ..DesiredCheck::default()
        };
        let write = PendingWrite { desired_check, sent_check: Default::default() };
        let [approval_request, standalone_check, final_summary] = [
            Some(standalone::build_approval_request_check("o/r", "1")),
            Some(standalone::build_conflict_check()),
            None,
        ]
        .map(|standalone_check| {
            let mut trigger = Trigger::default();
            trigger.details.standalone_check = standalone_check;
            WritePriority::classify_write(&trigger, &write)
        });
        assert!(final_summary < standalone_check && standalone_check < approval_request);

        let (mut limiter, start) = (WriteRateLimiter::default(), DateTime::UNIX_EPOCH);
        assert_eq!(
            limiter.get_next_write_time(approval_request, start, start),
            start,
            "the first write must not be delayed"
        );
        for now in (0..7200).map(|step| start + TimeDelta::milliseconds(500) * step) {
            if limiter.get_next_write_time(approval_request, start, now) <= now {
                limiter.record_write(now);
            }
            assert!(limiter.get_next_write_time(final_summary, start, now) <= now);
            let delay = limiter.get_next_write_time(standalone_check, start, now) - now;
            assert!(delay <= TimeDelta::seconds(1));
        }
    }
}
