//! Authenticates tokens, and decides which repositories their holders may access.

mod authenticator;
mod job_tokens;
mod repositories;
mod tokens;

use crate::storage::StorageError;
pub use crate::storage::db::tokens::{GitHubUser, Principal, Role};
pub use authenticator::Authenticator;
pub use job_tokens::{sign_job_token, verify_job_token};
pub use repositories::{PatternError, matches_any_pattern, validate_patterns};
pub use tokens::{create_token, generate_pinned_token, list_tokens, revoke_token};

/// A request has failed authentication or authorization.
#[derive(Debug, thiserror::Error)]
pub enum AuthError {
    #[error("this controller does not know the token; create one with `gridci token create`")]
    UnknownToken,
    #[error("the token has expired")]
    ExpiredToken,
    #[error("this call requires a job token")]
    InvalidJobToken,
    #[error(
        "this token has no access to {repository}; create one with `gridci token create --role user --repo {repository}`"
    )]
    RepositoryDenied { repository: String },
    #[error(transparent)]
    Storage(#[from] StorageError),
}
