//! The wire contract: the messages and services of `gridci.proto`, their limits and their ids.

mod ids;
pub mod names;

use std::fmt;

use chrono::{DateTime, TimeDelta, Utc};

pub use generated::*;
pub use ids::{CellKey, CellNumber, RunId, RunnerId};

mod generated {
    tonic::include_proto!("gridci.v1");
}

/// The path of every RPC, such as `/gridci.v1.Runs/Submit`.
pub const RPC_PATHS: &[&str] = include!(concat!(env!("OUT_DIR"), "/calls.rs"));

/// The protocol version. Increment it whenever a runner and a controller of different versions
/// could misinterpret each other's messages.
pub const PROTOCOL_VERSION: u32 = 3;

/// A `GITHUB_TOKEN` is valid for one hour. It is renewed before a step if its remaining lifetime is
/// below this threshold.
pub const TOKEN_RENEWAL_THRESHOLD: std::time::Duration = std::time::Duration::from_secs(55 * 60);

pub const MAX_LOG_BYTES: u64 = 10_000_000_000;

/// Larger than GitHub's maximum event payload of 25 MB.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// The latest time that RFC 3339 can represent, 9999-12-31T23:59:59.999Z, in Unix milliseconds.
const MAX_UNIX_MS: i64 = 253_402_300_799_999;

/// Converts the Unix milliseconds of a message or a database column to a time.
///
/// The result is clamped to the years 1970 to 9999, so that no value from a peer can make later
/// arithmetic overflow.
pub fn decode_timestamp(unix_ms: i64) -> DateTime<Utc> {
    DateTime::from_timestamp_millis(unix_ms.clamp(0, MAX_UNIX_MS)).unwrap_or_default()
}

/// Converts the milliseconds of a message or a database column to a duration, clamped to about
/// 8,000 years in either direction for the same reason as [`decode_timestamp`].
pub fn decode_duration(milliseconds: i64) -> TimeDelta {
    TimeDelta::milliseconds(milliseconds.clamp(-MAX_UNIX_MS, MAX_UNIX_MS))
}

impl fmt::Display for JobKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}-{}", self.run, self.job)
    }
}

/// Implements `Debug` without fields for messages that contain secrets, which must not be logged.
macro_rules! impl_redacted_debug {
    ($($name:ident),*) => {$(
        impl fmt::Debug for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}

impl_redacted_debug!(Assignment, Credential, GitHubToken, Secret, Submission);

impl Gpu {
    pub const NVIDIA: &str = "nvidia";
    pub const AMD: &str = "amd";

    pub fn is_nvidia(&self) -> bool {
        self.vendor == Self::NVIDIA
    }
}

impl Source {
    /// Returns the commits and tags that an object store must contain, with their history.
    pub fn list_tips(&self) -> Vec<String> {
        let additional_tips =
            self.refs.values().chain(&self.submodule_commits).chain(&self.lfs_commit);
        let mut tips: Vec<_> = additional_tips.chain([&self.commit]).cloned().collect();
        tips.sort();
        tips.dedup();
        tips
    }
}

impl Status {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Completed => "completed",
        }
    }
}

impl Conclusion {
    pub fn as_str(self) -> Option<&'static str> {
        match self {
            Self::None => None,
            Self::Success => Some("success"),
            Self::Failure => Some("failure"),
            Self::Cancelled => Some("cancelled"),
            Self::Skipped => Some("skipped"),
        }
    }

    pub fn from_name(name: Option<&str>) -> Self {
        let conclusions = [Self::Success, Self::Failure, Self::Cancelled, Self::Skipped];
        conclusions.into_iter().find(|conclusion| conclusion.as_str() == name).unwrap_or_default()
    }
}
