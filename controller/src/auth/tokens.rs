//! Generates, lists and revokes access tokens.

use gridci_common::{RandomError, compute_sha256, generate_random_hex, now};
use gridci_transport::pin;

use super::{PatternError, Principal, Role, validate_patterns};
use crate::storage::db::{audit, tokens};
use crate::storage::{Storage, StorageError, tls};

#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    #[error(transparent)]
    InvalidPattern(#[from] PatternError),
    #[error("only a token with the user role can be limited to repositories")]
    UnexpectedRepositories,
    #[error(transparent)]
    Storage(#[from] StorageError),
}

/// Creates and returns a token; only its SHA-256 is stored. Generates a name if `principal` has
/// none.
pub fn create_token(storage: &Storage, mut principal: Principal) -> Result<String, TokenError> {
    validate_patterns(&principal.repositories)?;
    if principal.role != Role::User && !principal.repositories.is_empty() {
        return Err(TokenError::UnexpectedRepositories);
    }
    let token = generate_pinned_token(storage, principal.role)?;
    let digest = compute_sha256(token.as_bytes());
    if principal.name.is_empty() {
        principal.name = format!("{}-{}", principal.role.as_str(), &digest[..6]);
    }
    let actor = audit::get_shell_user();
    storage.database.write(|db| {
        tokens::insert(db, &digest, &principal, None, now())?;
        audit::record_entry(db, &actor, "token.create", &principal.to_string(), now())
    })?;
    Ok(token)
}

pub fn list_tokens(storage: &Storage) -> Result<Vec<Principal>, TokenError> {
    Ok(storage.database.read(tokens::list)?)
}

/// Revokes the token `name` and the credentials of the hosts that enrolled with it.
pub fn revoke_token(storage: &Storage, name: &str) -> Result<(), TokenError> {
    Ok(storage.database.write(|db| {
        tokens::delete(db, name)?;
        audit::record_entry(db, &audit::get_shell_user(), "token.revoke", name, now())
    })?)
}

/// Generates a token that includes the fingerprint of the deployment's certificate, with which its
/// holder can authenticate the controller. Does not store the token.
pub fn generate_pinned_token(storage: &Storage, role: Role) -> Result<String, StorageError> {
    let chain = tls::read_certificate_chain(&tls::get_or_create_certificate(storage)?.certificate)?;
    Ok(pin::append_fingerprint(&generate_token(role)?, &chain[0]))
}

pub(super) fn generate_token(role: Role) -> Result<String, RandomError> {
    Ok(format!("gridci_{}_{}", role.as_str(), generate_random_hex::<24>()?))
}
