//! A fake GitHub server for gridci's tests. Its REST API, git over HTTP and webhooks share one
//! state.
//!
//! It uses the URL layout of GitHub Enterprise Server, with web and git at [`GitHub::url`] and REST
//! under `/api/v3`. A test performs user actions and inspects the results that a user would see.
//! Invalid use panics.

mod app;
mod auth;
mod checks;
mod clock;
mod faults;
mod git;
mod http;
mod limits;
mod openapi;
mod pulls;
mod pushes;
mod rest;
mod server;
mod sign_in;
mod smart_http;
mod state;
#[cfg(test)]
mod tests;
mod toolkit;
mod user_actions;
mod webhooks;

use std::sync::{Arc, MutexGuard};
use std::time::Duration;

pub use app::App;
pub use auth::Token;
pub use checks::{Check, Status};
pub use toolkit::load_webhook_examples;
pub use webhooks::{DeliveryOrder, sign_payload};

use clock::Clock;
use faults::FaultInjector;
use server::Server;
use state::{ServerState, SharedState};

pub struct GitHub {
    server: Server,
    state: SharedState,
    clock: Clock,
}

impl GitHub {
    /// Starts the server on a free loopback port. It runs until the value is dropped.
    pub fn start() -> Self {
        openapi::load_description();
        let clock = Clock::default();
        let (server, state) = Server::start(clock.clone());
        Self { server, state, clock }
    }

    pub fn url(&self) -> String {
        self.server.url.clone()
    }

    pub fn now_ms(&self) -> i64 {
        self.clock.now_ms()
    }

    pub fn freeze_clock(&self) {
        self.clock.freeze();
    }

    pub fn advance_clock(&self, duration: Duration) {
        self.clock.advance(duration);
    }

    pub fn create_clock_fn(&self) -> Arc<dyn Fn() -> i64 + Send + Sync> {
        let clock = self.clock.clone();
        Arc::new(move || clock.now_ms())
    }

    /// Returns every check run on the commit `sha`, oldest first.
    pub fn list_checks(&self, repo: &str, sha: &str) -> Vec<Check> {
        self.lock_state().repository(repo).list_checks(sha).cloned().collect()
    }

    /// Returns the latest check run called `name`, which is the one that GitHub displays.
    pub fn find_latest_check(&self, repo: &str, sha: &str, name: &str) -> Option<Check> {
        self.list_checks(repo, sha).into_iter().rfind(|check| check.name == name)
    }

    /// Returns every status of the commit `sha`, oldest first.
    pub fn list_statuses(&self, repo: &str, sha: &str) -> Vec<Status> {
        self.lock_state().repository(repo).statuses.get(sha).cloned().unwrap_or_default()
    }

    /// Returns all installation tokens that have been created, oldest first.
    pub fn list_tokens(&self) -> Vec<Token> {
        self.lock_state().tokens.clone()
    }

    /// Sets the lifetime of installation tokens that are created after this call.
    pub fn set_token_lifetime(&self, lifetime: Duration) {
        self.lock_state().token_lifetime_ms = lifetime.as_millis() as i64;
    }

    /// While `is_down` is true, REST and git respond with 503. Webhooks are still sent.
    pub fn set_outage(&self, is_down: bool) {
        self.lock_state().is_down = is_down;
    }

    /// Sets a `(path_substring, status)` rule: REST and git respond with `status` to every request
    /// whose path contains `path_substring`.
    pub fn set_path_rejection(&self, rejection: Option<(&str, u16)>) {
        self.lock_state().path_rejection =
            rejection.map(|(path_substring, status)| (path_substring.to_owned(), status));
    }

    /// Fails `error_percent` of the REST calls before they are handled, and drops the reply of
    /// another `lost_reply_percent` after they are handled.
    pub fn set_faults(&self, seed: u64, error_percent: u8, lost_reply_percent: u8) {
        self.lock_state().faults = FaultInjector { seed, error_percent, lost_reply_percent };
    }

    pub fn enforce_rate_limits(&self) {
        self.lock_state().rate_limiter.is_enforced = true;
    }

    /// Returns the number of calls that a rate limit rejected.
    pub fn count_rate_limit_errors(&self) -> usize {
        self.lock_state().rate_limiter.error_count
    }

    /// Returns the method and path of every REST call, without the `/api/v3` prefix and the query.
    pub fn list_requests(&self) -> Vec<(String, String)> {
        self.lock_state().requests.clone()
    }

    /// Returns the requests that violated an API rule, each with the reason.
    pub fn list_violations(&self) -> Vec<String> {
        self.lock_state().violations.clone()
    }

    fn lock_state(&self) -> MutexGuard<'_, ServerState> {
        self.state.lock()
    }
}
