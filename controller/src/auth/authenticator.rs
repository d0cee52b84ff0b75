//! Resolves an access token to its principal.

use std::collections::HashMap;
use std::sync::Arc;

use gridci_common::{compute_sha256, now};

use super::tokens::generate_token;
use super::{AuthError, Principal, Role};
use crate::storage::db::tokens;
use crate::storage::{Storage, StorageError};

#[derive(Clone)]
pub struct Authenticator(TokenSource);

#[derive(Clone)]
enum TokenSource {
    Database(Arc<Storage>),
    /// The principals of a `gridci run`, by the SHA-256 of their tokens.
    Memory(Arc<HashMap<String, Principal>>),
}

impl Authenticator {
    /// Creates an authenticator that accepts the tokens in the database.
    pub fn new(storage: Arc<Storage>) -> Self {
        Self(TokenSource::Database(storage))
    }

    /// Creates an authenticator for `gridci run`. It accepts only the two tokens returned with it:
    /// a client token and a runner token, both named `actor`.
    pub fn new_private(actor: &str) -> Result<(Self, String, String), StorageError> {
        let client_token = generate_token(Role::Admin)?;
        let runner_token = generate_token(Role::Runner)?;
        let principals =
            [(&client_token, Role::Admin), (&runner_token, Role::Runner)].map(|(token, role)| {
                (compute_sha256(token.as_bytes()), Principal::new(actor.to_owned(), role))
            });
        Ok((Self(TokenSource::Memory(Arc::new(principals.into()))), client_token, runner_token))
    }

    /// Returns the principal of the token whose SHA-256 is `digest`.
    pub async fn authenticate(&self, digest: String) -> Result<Principal, AuthError> {
        let principal = match &self.0 {
            TokenSource::Database(storage) => {
                let lookup = storage.run_blocking_limited(move |storage| {
                    storage.database.read(|db| tokens::find(db, &digest))
                });
                lookup.await?
            }
            TokenSource::Memory(principals) => principals.get(&digest).cloned(),
        };
        let principal = principal.ok_or(AuthError::UnknownToken)?;
        if principal.expires_at.is_some_and(|expires_at| expires_at <= now()) {
            return Err(AuthError::ExpiredToken);
        }
        Ok(principal)
    }
}
