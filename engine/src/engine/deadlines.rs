//! The lease timeout of disconnected runners and the queue timeout of cells.

use chrono::{DateTime, TimeDelta, Utc};
use gridci_proto::{CellKey, RunnerId};

use super::Engine;

/// Returns `time + duration`, or the latest representable time on overflow.
pub fn add_saturating(time: DateTime<Utc>, duration: TimeDelta) -> DateTime<Utc> {
    time.checked_add_signed(duration).unwrap_or(DateTime::<Utc>::MAX_UTC)
}

/// Returns the earliest lease timeout and its runner.
pub fn get_lease_deadline(engine: &Engine) -> Option<(DateTime<Utc>, &RunnerId)> {
    let (disconnected_at, runner) = engine.shared.placement.get_oldest_disconnect()?;
    Some((add_saturating(*disconnected_at, engine.shared.config.lease_timeout), runner))
}

/// Returns the earliest queue timeout and its cell. Controller downtime does not count as queue
/// time.
pub fn get_queue_deadline(engine: &Engine) -> Option<(DateTime<Utc>, CellKey)> {
    let (queued_at, key) = engine.shared.placement.get_oldest_queued_cell()?;
    Some((
        add_saturating(queued_at.max(engine.started_at), engine.shared.config.queue_timeout),
        key,
    ))
}

pub fn find_timed_out_runner(engine: &Engine) -> Option<RunnerId> {
    let (deadline, runner) = get_lease_deadline(engine)?;
    (deadline <= engine.shared.now).then(|| runner.clone())
}

pub fn find_timed_out_cell(engine: &Engine) -> Option<CellKey> {
    let (deadline, key) = get_queue_deadline(engine)?;
    (deadline <= engine.shared.now).then_some(key)
}
