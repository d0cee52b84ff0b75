//! Authentication and authorization of callers.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use itertools::Itertools;
use serde_json::Value;

use crate::app;
use crate::http::{HandlerResult, Reply, Request, get_string};
use crate::state::{Repository, ServerState};

pub type Permissions = BTreeMap<String, String>;

/// Parses a JSON object of permissions and adds `metadata: read`, which GitHub always grants.
pub fn parse_permissions(object: &Value) -> Permissions {
    let requested_permissions = object.as_object().into_iter().flatten();
    let requested_permissions =
        requested_permissions.map(|(name, level)| (name.clone(), get_string(level).to_owned()));
    [("metadata".to_owned(), "read".to_owned())].into_iter().chain(requested_permissions).collect()
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum AccessLevel {
    None,
    Read,
    Write,
    Admin,
}

impl AccessLevel {
    pub fn from_name(name: &str) -> Self {
        match name {
            "read" => Self::Read,
            "write" => Self::Write,
            "admin" => Self::Admin,
            _ => Self::None,
        }
    }

    pub fn from_permissions(permissions: &Permissions, name: &str) -> Self {
        permissions.get(name).map_or(Self::None, |level| Self::from_name(level))
    }
}

/// An installation token.
#[derive(Clone, Debug)]
pub struct Token {
    pub value: String,
    /// Repository names without their owner. `None` selects all repositories of the installation.
    pub repositories: Option<Vec<String>>,
    pub permissions: BTreeMap<String, String>,
    pub is_revoked: bool,
    pub installation_id: u64,
    pub expires_ms: i64,
}

pub enum Caller {
    Anonymous,
    App,
    Installation(Token),
    User(String),
}

impl Caller {
    pub fn from_rest_request(state: &ServerState, request: &Request) -> HandlerResult<Self> {
        let caller = match parse_authorization_header(request) {
            None => Some(Self::Anonymous),
            Some((scheme, secret)) => match scheme.as_str() {
                "bearer" if is_app_jwt(state, secret) == Some(true) => Some(Self::App),
                "bearer" | "token" => Self::from_token(state, secret),
                _ => None,
            },
        };
        caller.ok_or_else(|| Reply::error(401, "Bad credentials"))
    }

    pub fn from_git_request(state: &ServerState, request: &Request) -> Option<Self> {
        let (_, base64_credentials) =
            parse_authorization_header(request).filter(|(scheme, _)| scheme == "basic")?;
        let user_and_password =
            String::from_utf8(BASE64_STANDARD.decode(base64_credentials).ok()?).ok()?;
        Self::from_token(state, user_and_password.split_once(':')?.1)
    }

    fn from_token(state: &ServerState, secret: &str) -> Option<Self> {
        if let Some(login) = state.personal_tokens.get(secret) {
            return Some(Self::User(login.clone()));
        }
        let token = state.tokens.iter().find(|token| token.value == secret)?;
        let is_valid = !token.is_revoked && state.clock.now_ms() < token.expires_ms;
        is_valid.then(|| Self::Installation(token.clone()))
    }

    pub fn get_login(&self, state: &ServerState) -> String {
        match self {
            Self::User(login) => login.clone(),
            _ => state.get_bot_login(),
        }
    }

    /// Returns the account whose rate limit a call counts against. All tokens of an installation
    /// share one account.
    pub fn get_rate_limit_account(&self) -> String {
        match self {
            Self::Anonymous => "anonymous".to_owned(),
            Self::App => "app".to_owned(),
            Self::Installation(token) => format!("installation {}", token.installation_id),
            Self::User(login) => format!("user {login}"),
        }
    }

    pub fn can_access(&self, state: &ServerState, repository: &Repository) -> bool {
        match self {
            Self::Anonymous | Self::App => false,
            Self::Installation(token) => {
                state.find_installation(repository) == Some(token.installation_id)
                    && token
                        .repositories
                        .as_ref()
                        .is_none_or(|names| names.contains(&repository.name))
            }
            Self::User(login) => repository.get_permission(login) != "none",
        }
    }

    pub fn authorize(
        &self,
        state: &ServerState,
        repo: &str,
        permission: &str,
        required_level: AccessLevel,
    ) -> HandlerResult<()> {
        // GitHub responds with 404 for a private repository that the caller cannot access.
        let repository =
            state.repositories.get(repo).filter(|repository| self.can_access(state, repository));
        let repository = repository.ok_or_else(Reply::not_found)?;
        let granted_level = match (self, permission) {
            (Self::Installation(token), _) => {
                AccessLevel::from_permissions(&token.permissions, permission)
            }
            // Only Apps can write checks, while any user with read access can comment.
            (_, "checks") => AccessLevel::Read,
            (_, "issues") => AccessLevel::Write,
            _ => AccessLevel::from_name(repository.get_permission(&self.get_login(state))),
        };
        if granted_level >= required_level { Ok(()) } else { Err(self.build_denial_reply()) }
    }

    pub fn build_denial_reply(&self) -> Reply {
        match self {
            Self::Anonymous => Reply::error(401, "Requires authentication"),
            Self::User(_) => Reply::error(403, "Resource not accessible by personal access token"),
            _ => Reply::error(403, "Resource not accessible by integration"),
        }
    }
}

fn parse_authorization_header(request: &Request) -> Option<(String, &str)> {
    let (scheme, secret) = request.get_header("authorization")?.split_once(' ')?;
    Some((scheme.to_lowercase(), secret))
}

/// Returns whether `jwt` is a valid JWT of the App, or `None` if it is malformed or no App is
/// registered.
fn is_app_jwt(state: &ServerState, jwt: &str) -> Option<bool> {
    let app = &state.registration.as_ref()?.app;
    let parts = jwt.split('.').map(|part| BASE64_URL_SAFE_NO_PAD.decode(part).ok());
    let (header, claims, signature) = parts.collect_tuple()?;
    let header: Value = serde_json::from_slice(&header?).ok()?;
    let claims: Value = serde_json::from_slice(&claims?).ok()?;
    // Clients sign with the system time, even if a test has frozen or advanced the fake clock.
    let (issuer, now) = (&claims["iss"], crate::clock::get_system_time_ms() / 1000);
    let app_id = app.id.to_string();
    Some(
        header["alg"] == "RS256"
            && app::is_signature_valid(jwt.rsplit_once('.')?.0.as_bytes(), &signature?)
            && (*issuer == app.id || *issuer == app_id || *issuer == app.client_id)
            && claims["iat"].as_i64()? <= now
            && (now + 1..=now + 600).contains(&claims["exp"].as_i64()?),
    )
}
