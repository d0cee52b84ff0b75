//! The clock for token expiry, rate limits and timestamps. It follows the system time until a test
//! freezes or advances it.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use chrono::{DateTime, SecondsFormat, Utc};

pub const MINUTE_MS: i64 = 60_000;
pub const HOUR_MS: i64 = 60 * MINUTE_MS;

#[derive(Clone, Default)]
pub struct Clock(Arc<Mutex<ClockState>>);

#[derive(Default)]
struct ClockState {
    frozen_ms: Option<i64>,
    offset_ms: i64,
}

impl Clock {
    pub fn now_ms(&self) -> i64 {
        let state = self.lock_state();
        state.frozen_ms.unwrap_or_else(get_system_time_ms) + state.offset_ms
    }

    pub fn freeze(&self) {
        self.lock_state().frozen_ms.get_or_insert_with(get_system_time_ms);
    }

    pub fn advance(&self, duration: Duration) {
        self.lock_state().offset_ms += duration.as_millis() as i64;
    }

    fn lock_state(&self) -> MutexGuard<'_, ClockState> {
        self.0.lock().expect("the clock mutex is not poisoned")
    }
}

pub fn get_system_time_ms() -> i64 {
    Utc::now().timestamp_millis()
}

/// Formats `time_ms` in whole seconds, as GitHub does, so several events can share a timestamp.
pub fn format_timestamp_ms(time_ms: i64) -> String {
    let time = DateTime::from_timestamp_millis(time_ms)
        .expect("`time_ms` is within the range of `DateTime`");
    time.to_rfc3339_opts(SecondsFormat::Secs, true)
}
