//! Caches the result of token validation for the request limiter.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use gridci_common::lock_mutex;
use tokio::sync::Semaphore;

use crate::api::ApiError;
use crate::auth::Authenticator;

/// Limits concurrent token lookups, so that requests with invalid tokens cannot exhaust the
/// database connections.
const MAX_CONCURRENT_LOOKUPS: usize = 4;
const CACHE_TTL: Duration = Duration::from_secs(60);

pub struct TokenCache {
    authenticator: Authenticator,
    lookup_permits: Semaphore,
    valid_digests: Mutex<DigestSet>,
}

struct DigestSet {
    digests: HashSet<String>,
    created_at: Instant,
}

impl DigestSet {
    fn new() -> Self {
        Self { digests: HashSet::new(), created_at: Instant::now() }
    }
}

impl TokenCache {
    pub fn new(authenticator: Authenticator) -> Self {
        Self {
            authenticator,
            lookup_permits: Semaphore::new(MAX_CONCURRENT_LOOKUPS),
            valid_digests: Mutex::new(DigestSet::new()),
        }
    }

    /// Returns `digest` if its token is valid. Success is cached for at most `CACHE_TTL`, but the
    /// route authenticates again, so an expired or revoked token is rejected immediately.
    pub async fn verify_token(&self, digest: String) -> Result<String, ApiError> {
        if !self.contains(&digest) {
            let _permit = self.lookup_permits.acquire().await;
            self.authenticator.authenticate(digest.clone()).await?;
            lock_mutex(&self.valid_digests).digests.insert(digest.clone());
        }
        Ok(digest)
    }

    fn contains(&self, digest: &str) -> bool {
        let mut valid_digests = lock_mutex(&self.valid_digests);
        if valid_digests.created_at.elapsed() > CACHE_TTL {
            *valid_digests = DigestSet::new();
        }
        valid_digests.digests.contains(digest)
    }
}
