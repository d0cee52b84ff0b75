//! Limits on the controller resources that one caller can use, especially before authentication.

mod anonymous_connections;
mod body;
mod rate;
mod rejection;
mod request_limiter;
mod token_cache;

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use gridci_common::settings::deserialize_duration;
use serde::Deserialize;

pub use anonymous_connections::{AnonymousConnections, Peer};
pub use request_limiter::RequestLimiter;

pub const MAX_HEADER_BYTES: usize = 64 << 10;

/// The `limits` section of the configuration.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Limits {
    /// Maximum requests per second for one token.
    pub token_rate: NonZeroU32,
    /// Maximum requests per second without a valid token from one address.
    pub address_rate: NonZeroU32,
    /// Maximum number of connections that have not presented a valid token. `anonymous_timeout`
    /// limits their lifetime.
    pub anonymous_connections: NonZeroUsize,
    #[serde(deserialize_with = "deserialize_duration")]
    pub anonymous_timeout: Duration,
    /// Timeout for receiving the body of an HTTP request.
    #[serde(deserialize_with = "deserialize_duration")]
    pub body_timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
#[error("limits.{key} must be greater than 0s")]
pub struct ZeroTimeoutError {
    key: &'static str,
}

impl Limits {
    pub(super) fn validate(&self) -> Result<(), ZeroTimeoutError> {
        let timeouts =
            [("anonymous-timeout", self.anonymous_timeout), ("body-timeout", self.body_timeout)];
        match timeouts.into_iter().find(|(_, timeout)| timeout.is_zero()) {
            Some((key, _)) => Err(ZeroTimeoutError { key }),
            None => Ok(()),
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            token_rate: const { NonZeroU32::new(10_000).unwrap() },
            address_rate: const { NonZeroU32::new(100).unwrap() },
            anonymous_connections: const { NonZeroUsize::new(4096).unwrap() },
            anonymous_timeout: Duration::from_secs(30),
            body_timeout: Duration::from_secs(30),
        }
    }
}
