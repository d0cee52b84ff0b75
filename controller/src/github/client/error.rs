//! The errors of requests to GitHub.

use std::error::Error;

use chrono::TimeDelta;
use gridci_report::format::format_duration;
use http::{HeaderMap, StatusCode};

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    /// A 4xx response that a retry cannot resolve.
    #[error(transparent)]
    Rejected(Box<ErrorResponse>),
    /// A server error, a rate limit or an authentication failure.
    #[error(transparent)]
    Unavailable(Box<ErrorResponse>),
    #[error(
        "GitHub's rate limit is exceeded and resets in {}",
        format_duration(*.0)
    )]
    RateLimited(TimeDelta),
    #[error("cannot reach {base_url} for {request_line}: {}", find_root_cause(.cause))]
    Unreachable { base_url: String, request_line: String, cause: reqwest::Error },
    /// Never permanent, because the request that needs the token has not been sent.
    #[error(transparent)]
    TokenUnavailable(Box<ApiError>),
    #[error("cannot decode GitHub's response: {0}")]
    InvalidResponse(Box<dyn Error + Send + Sync>),
    #[error("GitHub rejected the authorization code: {0}")]
    AuthorizationCodeRejected(String),
    #[error("cannot create the HTTP client for GitHub: {}", find_root_cause(.0))]
    HttpClient(reqwest::Error),
    #[error("the GitHub App's private key is invalid: {0}")]
    InvalidPrivateKey(octocrab::jsonwebtoken::errors::Error),
    #[error("cannot complete a request to GitHub: {}", find_root_cause(.0.as_ref()))]
    Other(Box<dyn Error + Send + Sync>),
}

impl ApiError {
    /// Returns true if a retry cannot resolve the error.
    pub fn is_permanent(&self) -> bool {
        matches!(self, Self::Rejected(_))
    }
}

impl From<octocrab::Error> for ApiError {
    fn from(error: octocrab::Error) -> Self {
        match error {
            // octocrab boxes the errors of the transport.
            octocrab::Error::Service { source, .. } => {
                source.downcast().map_or_else(Self::Other, |error| *error)
            }
            octocrab::Error::Json { source, .. } => Self::InvalidResponse(source.into()),
            octocrab::Error::Serde { source, .. } => Self::InvalidResponse(source.into()),
            error => Self::Other(error.into()),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("GitHub answered {request_line} with {status}: {message}")]
pub struct ErrorResponse {
    pub(super) request_line: String,
    pub(super) status: StatusCode,
    pub(super) headers: HeaderMap,
    pub(super) message: String,
}

impl ErrorResponse {
    pub(super) fn is_authentication_failure(&self) -> bool {
        // Only the message distinguishes a suspended installation from a missing permission.
        self.status == StatusCode::UNAUTHORIZED
            || (self.status == StatusCode::FORBIDDEN && self.message.contains("suspended"))
    }
}

fn find_root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a dyn Error {
    error.source().map_or(error, find_root_cause)
}
