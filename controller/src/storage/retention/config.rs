//! The `retention` section of the controller's configuration.

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use gridci_common::settings::{deserialize_duration, deserialize_size};
use gridci_proto::decode_duration;
use serde::Deserialize;

use crate::storage::db::expiry::{BlobKind, RetentionLimits};

/// The default retention period, which is the same as GitHub's.
const DEFAULT_MAX_AGE: TimeDelta = TimeDelta::days(90);
const DEFAULT_MAX_CACHE_AGE: TimeDelta = TimeDelta::days(7);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RetentionConfig {
    logs: RetentionRule,
    artifacts: RetentionRule,
    caches: RetentionRule,
    sources: SourceRule,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct SourceRule {
    /// The retention period of git objects. Defaults to that of the logs.
    #[serde(deserialize_with = "deserialize_duration")]
    age: Option<Duration>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RetentionRule {
    #[serde(deserialize_with = "deserialize_duration")]
    age: Option<Duration>,
    /// Maximum total size in bytes, across all repositories.
    #[serde(deserialize_with = "deserialize_size")]
    size: Option<u64>,
}

impl RetentionRule {
    fn compute_limits(&self, default_age: TimeDelta, now: DateTime<Utc>) -> RetentionLimits {
        RetentionLimits {
            cutoff: now - self.age.map_or(default_age, clamp_age),
            max_bytes: self.size.unwrap_or(u64::MAX).min(i64::MAX as u64),
        }
    }
}

impl RetentionConfig {
    /// Returns the time after its last use at which a cache entry expires.
    pub fn get_cache_idle_ttl(&self) -> TimeDelta {
        self.caches.age.map_or(DEFAULT_MAX_CACHE_AGE, clamp_age)
    }

    pub(super) fn compute_limits(&self, kind: BlobKind, now: DateTime<Utc>) -> RetentionLimits {
        match kind {
            BlobKind::Artifacts => self.artifacts.compute_limits(DEFAULT_MAX_AGE, now),
            BlobKind::Caches => self.caches.compute_limits(DEFAULT_MAX_CACHE_AGE, now),
        }
    }

    pub(super) fn compute_log_limits(&self, now: DateTime<Utc>) -> RetentionLimits {
        self.logs.compute_limits(DEFAULT_MAX_AGE, now)
    }

    pub(super) fn compute_source_cutoff(&self, now: DateTime<Utc>) -> DateTime<Utc> {
        now - self.sources.age.or(self.logs.age).map_or(DEFAULT_MAX_AGE, clamp_age)
    }
}

/// Converts a configured `age` to a value that can be subtracted from a time without overflow.
fn clamp_age(age: Duration) -> TimeDelta {
    decode_duration(age.as_millis().try_into().unwrap_or(i64::MAX))
}
