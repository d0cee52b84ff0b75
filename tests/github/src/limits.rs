//! GitHub's primary and secondary rate limits. Where the documentation is ambiguous, the stricter
//! interpretation applies: points are summed over all endpoints, and every check or status write
//! counts as content creation.

use std::collections::BTreeMap;

use crate::clock::{HOUR_MS, MINUTE_MS};
use crate::http::{HandlerResult, Reply};

const REQUESTS_PER_HOUR: u32 = 5000;

#[derive(Clone, Copy, PartialEq)]
pub enum RequestKind {
    Read,
    Write,
    Content,
}

struct SecondaryLimit {
    window_ms: i64,
    max_weight: u32,
    get_weight: fn(RequestKind) -> u32,
}

const SECONDARY_LIMITS: [SecondaryLimit; 3] = [
    SecondaryLimit { window_ms: MINUTE_MS, max_weight: 900, get_weight: RequestKind::get_points },
    SecondaryLimit {
        window_ms: MINUTE_MS,
        max_weight: 80,
        get_weight: RequestKind::count_content_creations,
    },
    SecondaryLimit {
        window_ms: HOUR_MS,
        max_weight: 500,
        get_weight: RequestKind::count_content_creations,
    },
];

impl RequestKind {
    fn get_points(self) -> u32 {
        if self == Self::Read { 1 } else { 5 }
    }

    fn count_content_creations(self) -> u32 {
        (self == Self::Content).into()
    }
}

impl SecondaryLimit {
    /// Returns the time until a call of `kind` fits in the sliding window, or `None` if it fits at
    /// `now_ms`.
    fn compute_wait_ms(
        &self,
        calls: &[(i64, RequestKind)],
        kind: RequestKind,
        now_ms: i64,
    ) -> Option<i64> {
        let mut total_weight = (self.get_weight)(kind);
        let mut recent_calls =
            calls.iter().rev().take_while(|(time_ms, _)| time_ms + self.window_ms > now_ms);
        let (blocking_call_ms, _) = recent_calls.find(|(_, earlier_kind)| {
            total_weight += (self.get_weight)(*earlier_kind);
            total_weight > self.max_weight
        })?;
        Some(blocking_call_ms + self.window_ms - now_ms)
    }
}

#[derive(Default)]
pub struct RateLimiter {
    pub is_enforced: bool,
    pub error_count: usize,
    usage_by_account: BTreeMap<String, AccountUsage>,
}

#[derive(Default)]
struct AccountUsage {
    request_count: u32,
    reset_seconds: i64,
    calls: Vec<(i64, RequestKind)>,
}

impl RateLimiter {
    /// Counts a call against `account`, or rejects it without counting it.
    pub fn admit_request(
        &mut self,
        account: &str,
        kind: RequestKind,
        now_ms: i64,
    ) -> HandlerResult<()> {
        if !self.is_enforced {
            return Ok(());
        }
        let usage = self.usage_by_account.entry(account.to_owned()).or_default();
        usage.record_request(kind, now_ms).inspect_err(|_| self.error_count += 1)
    }

    /// Adds the `x-ratelimit-*` headers to `reply`. A 304 reply does not count against the primary
    /// limit.
    pub fn add_rate_limit_headers(&mut self, account: &str, reply: Reply) -> Reply {
        let Some(usage) = self.usage_by_account.get_mut(account) else { return reply };
        usage.request_count -= u32::from(reply.status == 304);
        reply
            .with_header("x-ratelimit-limit", REQUESTS_PER_HOUR)
            .with_header("x-ratelimit-remaining", REQUESTS_PER_HOUR - usage.request_count)
            .with_header("x-ratelimit-used", usage.request_count)
            .with_header("x-ratelimit-reset", usage.reset_seconds)
            .with_header("x-ratelimit-resource", "core")
    }
}

impl AccountUsage {
    fn record_request(&mut self, kind: RequestKind, now_ms: i64) -> HandlerResult<()> {
        if now_ms / 1000 >= self.reset_seconds {
            (self.request_count, self.reset_seconds) = (0, (now_ms + HOUR_MS) / 1000);
        }
        if self.request_count == REQUESTS_PER_HOUR {
            return Err(Reply::error(403, "API rate limit exceeded"));
        }
        let wait_ms = |limit: &SecondaryLimit| limit.compute_wait_ms(&self.calls, kind, now_ms);
        if let Some(wait_ms) = SECONDARY_LIMITS.iter().filter_map(wait_ms).max() {
            let error_reply = Reply::error(429, "You have exceeded a secondary rate limit");
            return Err(error_reply.with_header("retry-after", (wait_ms + 999) / 1000));
        }
        self.request_count += 1;
        self.calls.push((now_ms, kind));
        Ok(())
    }
}
