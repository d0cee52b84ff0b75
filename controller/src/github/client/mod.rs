//! Client for GitHub's REST API. Requests are not retried, and are not sent while the caller is
//! rate limited.
//!
//! [`Client`] authenticates requests and classifies their errors. The submodules define the
//! endpoints. Each uses octocrab's typed call, unless its comment says what that call lacks.

pub mod actions;
pub mod apps;
pub mod check_runs;
mod error;
mod models;
mod rate_limits;
mod repository;
mod transport;
pub mod users;

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use chrono::TimeDelta;
use gridci_common::lock_mutex;
use octocrab::auth::AppAuth;
use octocrab::{AuthState, EncodingKey, Octocrab, Page};
use percent_encoding::{NON_ALPHANUMERIC, PercentEncode, utf8_percent_encode};
use serde::de::DeserializeOwned;

use super::clock::Clock;
use apps::InstallationToken;
pub use error::ApiError;
pub use models::{PullRequest, RepositoryFields, User, WithJson, deserialize_or_default};
use rate_limits::RateLimits;
pub use repository::{CommitStatus, PullRequestCache, RepositoryClient};
use transport::Transport;

const MIN_TOKEN_LIFETIME: TimeDelta = TimeDelta::minutes(10);
const PAGE_SIZE: u8 = 100;
const MAX_PAGES: usize = 100;

/// The account ID of a client that authenticates with a user's token.
pub const USER_ACCOUNT: u64 = 0;

/// The identity that a request is authenticated as. Rate limits apply per caller.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Caller {
    Anonymous,
    App,
    /// An App installation ID, or [`USER_ACCOUNT`].
    Account(u64),
}

enum Authentication {
    Anonymous,
    UserToken(String),
    App {
        /// Authenticates as the App with a JWT.
        octocrab: Box<Octocrab>,
        /// The cached token of each installation.
        tokens: Mutex<HashMap<u64, InstallationToken>>,
    },
}

#[derive(Clone)]
pub struct Client {
    transport: Transport,
    /// Sends requests without credentials.
    octocrab: Octocrab,
    authentication: Arc<Authentication>,
    rate_limits: Arc<RateLimits>,
    clock: Clock,
}

impl Client {
    /// Creates an anonymous client for the GitHub server whose web URL is `server_url`.
    pub fn new(server_url: &str, clock: Clock) -> Result<Self, ApiError> {
        let transport = Transport::new(server_url)?;
        Ok(Self {
            octocrab: transport.build_octocrab(AuthState::None),
            transport,
            authentication: Authentication::Anonymous.into(),
            rate_limits: Arc::default(),
            clock,
        })
    }

    /// Returns a client for the same server that authenticates with a user's access token.
    pub fn with_user_token(&self, token: &str) -> Self {
        self.with_authentication(Authentication::UserToken(token.to_owned()))
    }

    /// Returns a client for the same server that authenticates as an App and its installations.
    pub fn with_app(&self, app_id: u64, private_key_pem: &str) -> Result<Self, ApiError> {
        let key = EncodingKey::from_rsa_pem(private_key_pem.as_bytes())
            .map_err(ApiError::InvalidPrivateKey)?;
        let auth_state = AuthState::App(AppAuth { app_id: app_id.into(), key });
        let octocrab = self.transport.build_octocrab(auth_state).into();
        Ok(self.with_authentication(Authentication::App { octocrab, tokens: Mutex::default() }))
    }

    fn with_authentication(&self, authentication: Authentication) -> Self {
        Self { authentication: authentication.into(), rate_limits: Arc::default(), ..self.clone() }
    }

    pub fn is_app(&self) -> bool {
        matches!(*self.authentication, Authentication::App { .. })
    }

    /// Returns a token with all permissions of `account`, or `""` if the client is anonymous.
    ///
    /// octocrab's installation client is not used, because it repeats a request after a 401
    /// response and reads the system clock.
    pub async fn get_token(&self, account: u64) -> Result<String, ApiError> {
        let tokens = match &*self.authentication {
            Authentication::Anonymous => return Ok(String::new()),
            Authentication::UserToken(token) => return Ok(token.clone()),
            Authentication::App { tokens, .. } => tokens,
        };
        let cached_token = lock_mutex(tokens).get(&account).cloned();
        if let Some(token) =
            cached_token.filter(|token| token.expires_at - (self.clock)() > MIN_TOKEN_LIFETIME)
        {
            return Ok(token.value);
        }
        let token = apps::create_token(self, account, None)
            .await
            .map_err(|error| ApiError::TokenUnavailable(error.into()))?;
        lock_mutex(tokens).insert(account, token.clone());
        Ok(token.value)
    }

    /// Returns the octocrab instance that authenticates as the App, if there is one.
    fn get_app_octocrab(&self) -> &Octocrab {
        match &*self.authentication {
            Authentication::App { octocrab, .. } => octocrab,
            _ => &self.octocrab,
        }
    }

    /// Calls `request` with an octocrab instance that authenticates as `caller`.
    async fn call_as<T, F: Future<Output = octocrab::Result<T>>>(
        &self,
        caller: Caller,
        request: impl FnOnce(Octocrab) -> F,
    ) -> Result<T, ApiError> {
        let octocrab = match caller {
            Caller::Anonymous => self.octocrab.clone(),
            Caller::App => self.get_app_octocrab().clone(),
            Caller::Account(account) => {
                self.octocrab.user_access_token(self.get_token(account).await?)?
            }
        };
        self.execute_request(caller, request(octocrab)).await
    }

    /// Awaits `request` unless `caller` is rate limited, and classifies an error response.
    async fn execute_request<T>(
        &self,
        caller: Caller,
        request: impl Future<Output = octocrab::Result<T>>,
    ) -> Result<T, ApiError> {
        self.rate_limits.check_caller(caller, (self.clock)())?;
        let response = match request.await.map_err(ApiError::from) {
            Err(ApiError::Rejected(response)) => response,
            result => return result,
        };
        if self.rate_limits.record_response(caller, &response, (self.clock)()) {
            return Err(ApiError::Unavailable(response));
        }
        if caller == Caller::Anonymous || !response.is_authentication_failure() {
            return Err(ApiError::Rejected(response));
        }
        // A new token, a corrected clock or the end of a suspension resolves this error.
        if let (Caller::Account(account), Authentication::App { tokens, .. }) =
            (caller, &*self.authentication)
        {
            lock_mutex(tokens).remove(&account);
        }
        Err(ApiError::Unavailable(response))
    }

    async fn get<T: octocrab::FromResponse>(
        &self,
        caller: Caller,
        path: &str,
    ) -> Result<T, ApiError> {
        self.call_as(caller, |octocrab| async move { octocrab.get(path, None::<&()>).await }).await
    }

    /// Returns the items of all pages of `path`.
    async fn list_items<T: DeserializeOwned>(
        &self,
        caller: Caller,
        path: &str,
    ) -> Result<Vec<T>, ApiError> {
        let first_page = self.get(caller, &add_page_size(path)).await?;
        self.collect_pages(caller, first_page, |_| false).await
    }

    /// Returns the items of `page` and the pages after it, up to but excluding the first item for
    /// which `should_stop` returns true.
    async fn collect_pages<T: DeserializeOwned>(
        &self,
        caller: Caller,
        mut page: Page<T>,
        should_stop: impl Fn(&T) -> bool,
    ) -> Result<Vec<T>, ApiError> {
        let mut items = Vec::new();
        for page_number in 1..=MAX_PAGES {
            for item in page.take_items() {
                if should_stop(&item) {
                    return Ok(items);
                }
                items.push(item);
            }
            match page.next.as_ref().and_then(|url| self.transport.strip_base_url(url)) {
                Some(path) if page_number < MAX_PAGES => page = self.get(caller, &path).await?,
                _ => break,
            }
        }
        Ok(items)
    }
}

fn add_page_size(path: &str) -> String {
    format!("{path}{}per_page={PAGE_SIZE}", if path.contains('?') { '&' } else { '?' })
}

/// Percent-encodes `text` for use as a path segment or a query value.
pub fn percent_encode(text: &str) -> PercentEncode<'_> {
    utf8_percent_encode(text, NON_ALPHANUMERIC)
}
