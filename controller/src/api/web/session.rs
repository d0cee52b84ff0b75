//! Browser sessions. A session cookie is a signed `DIGEST.EXPIRY`, where `DIGEST` is the SHA-256 of
//! a token. It is valid only while the database has a row for it.

use std::sync::Arc;

use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, header};
use chrono::TimeDelta;
use gridci_common::{compute_sha256, now};
use gridci_proto::decode_timestamp;

use crate::api::get_bearer_digest;
use crate::storage::db::{Connection, audit, sessions, tokens};
use crate::storage::keys::Keys;
use crate::storage::{Storage, StorageError};

pub const SESSION_COOKIE: &str = "gridci_session";
pub const SESSION_LIFETIME: TimeDelta = TimeDelta::days(30);
const SIGNATURE_PURPOSE: &str = "session";

/// Stores a session for the token with `digest`, and returns the value of its cookie.
pub async fn create_session(storage: &Arc<Storage>, digest: &str) -> Result<String, StorageError> {
    let expires_at = now() + SESSION_LIFETIME;
    let claim = format!("{digest}.{}", expires_at.timestamp_millis());
    let cookie = storage.keys.sign(SIGNATURE_PURPOSE, &claim);
    let session_digest = compute_sha256(cookie.as_bytes());
    storage.write(move |db| sessions::insert(db, &session_digest, expires_at, now())).await?;
    Ok(cookie)
}

/// Returns true if the session of the cookie in `headers` is stored.
pub async fn is_session_stored(
    storage: &Arc<Storage>,
    headers: &HeaderMap,
) -> Result<bool, StorageError> {
    let cookie = get_cookie(headers, SESSION_COOKIE).unwrap_or_default();
    let session_digest = compute_sha256(cookie.as_bytes());
    storage.read(move |db| sessions::exists(db, &session_digest)).await
}

/// Deletes the session of the cookie in `headers`, if there is one, and records the sign-out in the
/// audit log.
pub async fn delete_session(
    storage: &Arc<Storage>,
    headers: &HeaderMap,
) -> Result<(), StorageError> {
    let cookie = get_cookie(headers, SESSION_COOKIE).unwrap_or_default();
    let Some((digest, _)) = verify_cookie(&storage.keys, cookie) else { return Ok(()) };
    let (session_digest, digest) = (compute_sha256(cookie.as_bytes()), digest.to_owned());
    let delete_row = move |db: &Connection| match (
        sessions::delete(db, &session_digest)?,
        tokens::find(db, &digest)?,
    ) {
        (true, Some(principal)) => {
            let actor = principal.github_user.map_or(principal.name, |user| user.login);
            audit::record_entry(db, &actor, "session.end", "signed out", now())
        }
        _ => Ok(()),
    };
    storage.write(delete_row).await
}

/// Returns the SHA-256 of the bearer token, or, without an `Authorization` header, the token digest
/// in the session cookie.
pub fn get_credential_digest(parts: &Parts, keys: &Keys) -> Option<String> {
    if parts.headers.contains_key(header::AUTHORIZATION) {
        return get_bearer_digest(&parts.headers).ok();
    }
    let cookie = get_cookie(&parts.headers, SESSION_COOKIE).filter(|_| is_cookie_allowed(parts))?;
    let (digest, expires_at_ms) = verify_cookie(keys, cookie)?;
    (decode_timestamp(expires_at_ms.parse().ok()?) > now()).then(|| digest.to_owned())
}

/// Verifies the signature of a session `cookie`, and returns its token digest and its expiry time.
fn verify_cookie<'a>(keys: &Keys, cookie: &'a str) -> Option<(&'a str, &'a str)> {
    keys.verify(SIGNATURE_PURPOSE, cookie)?.split_once('.')
}

/// Returns true for a same-origin request or a top-level navigation, such as a link from a GitHub
/// check.
fn is_cookie_allowed(parts: &Parts) -> bool {
    let is_navigation = parts.method == Method::GET
        && get_header(&parts.headers, "sec-fetch-dest") == Some("document");
    is_navigation || is_same_origin(&parts.headers)
}

/// Returns true unless `headers` indicate a cross-origin request. Browsers send `Sec-Fetch-Site`
/// only over TLS or to loopback, and `Origin` with every form submission.
pub fn is_same_origin(headers: &HeaderMap) -> bool {
    match (get_header(headers, "sec-fetch-site"), get_header(headers, "origin")) {
        (Some(fetch_site), _) => matches!(fetch_site, "same-origin" | "none"),
        (None, Some(origin)) => origin
            .split_once("://")
            .is_some_and(|(_, host)| Some(host) == get_header(headers, "host")),
        (None, None) => true,
    }
}

fn get_header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

pub fn get_cookie<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let lines = headers.get_all(header::COOKIE).iter().filter_map(|line| line.to_str().ok());
    lines
        .flat_map(|line| line.split(';'))
        .find_map(|cookie| cookie.trim().strip_prefix(name)?.strip_prefix('='))
}
