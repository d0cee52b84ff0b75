//! Small facilities that the controller, the runner and the command line all use.

mod digest;
mod random;
pub mod settings;

use std::sync::{Mutex, MutexGuard, PoisonError};

use chrono::{DateTime, SubsecRound, Utc};

pub use digest::{Sha256, compute_repository_key, compute_sha256};
pub use random::{RandomError, generate_random_bytes, generate_random_hex};

/// Returns the current time, truncated to the millisecond precision of the database and the wire
/// format, so that a stored time compares equal to its original.
pub fn now() -> DateTime<Utc> {
    Utc::now().trunc_subsecs(3)
}

/// Returns the current time in Unix milliseconds, for a field of a gRPC message.
pub fn now_ms() -> i64 {
    Utc::now().timestamp_millis()
}

/// Locks `mutex`, ignoring poisoning. Use it only for state that a panic cannot leave inconsistent.
pub fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
