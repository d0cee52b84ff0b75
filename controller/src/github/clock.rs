//! The injectable clock, and the delays that the background tasks share.

use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};
use tokio::sync::Notify;

/// Returns the current time. Tests inject a simulated clock.
pub type Clock = Arc<dyn Fn() -> DateTime<Utc> + Send + Sync>;

/// How long a background task without pending work waits for a notification.
pub const IDLE_INTERVAL: TimeDelta = TimeDelta::hours(1);

/// Returns the exponential backoff after `failure_count` failures, from 1 second to 1 minute. It is
/// a function of the count, and not a `backon` iterator, because the count is stored.
pub fn compute_backoff(failure_count: u32) -> TimeDelta {
    TimeDelta::seconds((1 << failure_count.min(6)).min(60))
}

/// Waits until `notify` is notified or `timeout` has elapsed.
pub async fn wait_for_notification(notify: &Notify, timeout: TimeDelta) {
    let _ = tokio::time::timeout(timeout.to_std().unwrap_or_default(), notify.notified()).await;
}
