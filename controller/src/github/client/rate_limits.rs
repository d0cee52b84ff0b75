//! Tracks the rate limits that GitHub has reported, so that no request is sent before they reset.

use std::collections::HashMap;
use std::sync::Mutex;

use chrono::{DateTime, TimeDelta, Utc};
use gridci_common::lock_mutex;
use http::StatusCode;

use super::Caller;
use super::error::{ApiError, ErrorResponse};

/// The delay that GitHub recommends after a rate limit response without a reset time.
const DEFAULT_DELAY: TimeDelta = TimeDelta::minutes(1);

/// The reset time of each caller's rate limit.
#[derive(Default)]
pub struct RateLimits(Mutex<HashMap<Caller, DateTime<Utc>>>);

impl RateLimits {
    /// Fails if `caller` is rate limited at `now`.
    pub fn check_caller(&self, caller: Caller, now: DateTime<Utc>) -> Result<(), ApiError> {
        match lock_mutex(&self.0).get(&caller) {
            Some(&reset_time) if reset_time > now => Err(ApiError::RateLimited(reset_time - now)),
            _ => Ok(()),
        }
    }

    /// Records the rate limit that `response` reports. Returns false if it reports none.
    pub fn record_response(
        &self,
        caller: Caller,
        response: &ErrorResponse,
        now: DateTime<Utc>,
    ) -> bool {
        let Some(reset_time) = parse_reset_time(response, now) else { return false };
        lock_mutex(&self.0).insert(caller, reset_time);
        true
    }
}

fn parse_reset_time(response: &ErrorResponse, now: DateTime<Utc>) -> Option<DateTime<Utc>> {
    let ErrorResponse { status, headers, message, .. } = response;
    if !matches!(*status, StatusCode::FORBIDDEN | StatusCode::TOO_MANY_REQUESTS) {
        return None;
    }
    let parse_header = |name| headers.get(name)?.to_str().ok()?.parse::<u32>().ok().map(i64::from);
    let retry_time = parse_header("retry-after").map(|seconds| now + TimeDelta::seconds(seconds));
    let reset_time = parse_header("x-ratelimit-reset")
        .filter(|_| parse_header("x-ratelimit-remaining") == Some(0))
        .and_then(|seconds| DateTime::from_timestamp(seconds, 0));
    // Only the message identifies a secondary rate limit that has status 403 and no headers.
    let is_rate_limited =
        *status == StatusCode::TOO_MANY_REQUESTS || message.contains("rate limit");
    retry_time.or(reset_time).or(is_rate_limited.then(|| now + DEFAULT_DELAY))
}
