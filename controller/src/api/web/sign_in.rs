//! Exchanges a token or a GitHub OAuth code for a session cookie, which is valid only for the web
//! pages.

use std::sync::Arc;

use askama::Template;
use axum::Form;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use chrono::TimeDelta;
use gridci_common::{compute_sha256, generate_random_hex, now};
use serde::Deserialize;

use super::SharedState;
use super::error::PageError;
use super::pages::{Layout, encode_path, render_page};
use super::session::{
    SESSION_COOKIE, SESSION_LIFETIME, create_session, delete_session, get_cookie, is_same_origin,
};
use crate::api::{ApiError, ApiState, Settings};
use crate::auth::{Authenticator, Principal};
use crate::storage::Storage;
use crate::storage::db::{audit, tokens};

/// Binds the OAuth callback to the browser that started the flow, and stores the path to redirect
/// to afterwards.
const OAUTH_STATE_COOKIE: &str = "gridci_sign_in";
const OAUTH_STATE_LIFETIME: TimeDelta = TimeDelta::minutes(10);
const SIGN_IN_AUDIT_ACTION: &str = "session.start";

#[derive(Template)]
#[template(path = "sign_in.html")]
struct SignInPage<'a> {
    layout: Layout,
    next_path: &'a str,
    error_message: &'a str,
    has_github: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct SignInParameters {
    token: String,
    /// The path to redirect to after the sign-in.
    #[serde(rename = "next")]
    next_path: String,
    code: String,
    state: String,
}

/// Authenticates the token with `digest`, which must be a user or admin token.
pub async fn authenticate_client(
    authenticator: &Authenticator,
    digest: String,
) -> Result<Principal, ApiError> {
    let principal = authenticator.authenticate(digest).await?;
    if !principal.role.is_client() {
        let message = format!("a {} token cannot access the web pages", principal.role.as_str());
        return Err(ApiError::unauthenticated(message));
    }
    Ok(principal)
}

/// Renders the sign-in page with the status 401. An empty `error_message` is not shown.
pub fn render_sign_in_page(state: &ApiState, next_path: &str, error_message: &str) -> Response {
    let has_github =
        state.github.as_ref().is_some_and(|github| github.sign_in.build_url("").is_some());
    let page = SignInPage { layout: Layout::without_user(), next_path, error_message, has_github };
    ([(header::WWW_AUTHENTICATE, "Bearer")], render_page(StatusCode::UNAUTHORIZED, &page))
        .into_response()
}

pub async fn show_form(State(state): SharedState) -> Response {
    (StatusCode::OK, render_sign_in_page(&state, "/", "")).into_response()
}

pub async fn sign_in_with_token(
    State(state): SharedState,
    headers: HeaderMap,
    Form(form): Form<SignInParameters>,
) -> Result<Response, PageError> {
    require_same_origin(&headers)?;
    let digest = compute_sha256(form.token.trim().as_bytes());
    let actor = match authenticate_client(&state.authenticator, digest.clone()).await {
        Ok(principal) => principal.name,
        Err(error) => return Ok(render_sign_in_page(&state, &form.next_path, &error.to_string())),
    };
    let audit_write = state.storage.write(move |db| {
        audit::record_entry(db, &actor, SIGN_IN_AUDIT_ACTION, "with a token", now())
    });
    audit_write.await?;
    start_session(&state, &digest, &form.next_path).await
}

pub async fn redirect_to_github(
    State(state): SharedState,
    Query(query): Query<SignInParameters>,
) -> Result<Response, PageError> {
    let oauth_state = generate_random_hex::<16>().map_err(ApiError::internal)?;
    let url = state.require_github()?.sign_in.build_url(&oauth_state).ok_or_else(|| {
        ApiError::not_found("signing in with GitHub requires a GitHub App and public-url")
    })?;
    let value = format!("{oauth_state}.{}", hex::encode(query.next_path));
    let cookie = format_cookie(&state.settings, OAUTH_STATE_COOKIE, &value, OAUTH_STATE_LIFETIME);
    Ok(redirect_with_cookie(&url, cookie))
}

pub async fn handle_github_callback(
    State(state): SharedState,
    headers: HeaderMap,
    Query(query): Query<SignInParameters>,
) -> Result<Response, PageError> {
    let Some(next_path) = verify_oauth_state(&headers, &query.state) else {
        let message = "the GitHub sign-in has expired, or was started in another browser";
        return Ok(render_sign_in_page(&state, "/", message));
    };
    let principal = match state.require_github()?.sign_in.authenticate_user(&query.code).await {
        Ok(principal) => principal,
        Err(error) => return Ok(render_sign_in_page(&state, &next_path, &error.to_string())),
    };
    if principal.repositories.is_empty() {
        let message = format!("{} cannot read any repository of this deployment", principal.name);
        return Ok(render_sign_in_page(&state, &next_path, &message));
    }
    let digest = store_github_principal(&state.storage, principal).await?;
    start_session(&state, &digest, &next_path).await
}

/// Returns the redirect path in the state cookie, or `None` unless its state is `oauth_state`.
fn verify_oauth_state(headers: &HeaderMap, oauth_state: &str) -> Option<String> {
    let (expected_state, next_path) = get_cookie(headers, OAUTH_STATE_COOKIE)?.split_once('.')?;
    (expected_state == oauth_state && !oauth_state.is_empty())
        .then(|| String::from_utf8(hex::decode(next_path).unwrap_or_default()).unwrap_or_default())
}

/// Stores the `principal` of a GitHub user under a random digest, and returns the digest. It
/// matches no token, so the principal is usable only through a session cookie.
async fn store_github_principal(
    storage: &Arc<Storage>,
    mut principal: Principal,
) -> Result<String, ApiError> {
    let digest = generate_random_hex::<32>().map_err(ApiError::internal)?;
    let login = principal.name;
    principal.name = format!("github:{login}:{}", &digest[..8]);
    let insertion = storage.write(move |db| {
        tokens::delete_expired_sessions(db, now())?;
        tokens::insert(db, &digest, &principal, None, now())?;
        audit::record_entry(db, &login, SIGN_IN_AUDIT_ACTION, "with GitHub", now())?;
        Ok(digest)
    });
    Ok(insertion.await?)
}

pub async fn sign_out(
    State(state): SharedState,
    headers: HeaderMap,
) -> Result<Response, PageError> {
    require_same_origin(&headers)?;
    delete_session(&state.storage, &headers).await?;
    let expired_cookie = format_cookie(&state.settings, SESSION_COOKIE, "", TimeDelta::zero());
    Ok(redirect_with_cookie("/", expired_cookie))
}

fn require_same_origin(headers: &HeaderMap) -> Result<(), ApiError> {
    is_same_origin(headers).then_some(()).ok_or_else(|| {
        ApiError::permission_denied("cross-origin sign-in and sign-out requests are not allowed")
    })
}

/// Creates a session for the token with `digest`, and redirects to `next_path` if it is local.
async fn start_session(
    state: &ApiState,
    digest: &str,
    next_path: &str,
) -> Result<Response, PageError> {
    let is_local_path = next_path.starts_with('/')
        && !next_path.starts_with("//")
        && next_path.chars().all(|character| character.is_ascii_graphic() && character != '\\');
    let value = create_session(&state.storage, digest).await?;
    let cookie = format_cookie(&state.settings, SESSION_COOKIE, &value, SESSION_LIFETIME);
    Ok(redirect_with_cookie(if is_local_path { next_path } else { "/" }, cookie))
}

/// Formats the value of a `Set-Cookie` header.
fn format_cookie(settings: &Settings, name: &str, value: &str, lifetime: TimeDelta) -> String {
    let max_age = lifetime.num_seconds();
    let secure_attribute = if settings.uses_https { "; Secure" } else { "" };
    format!("{name}={value}; Max-Age={max_age}; Path=/; HttpOnly; SameSite=Lax{secure_attribute}")
}

fn redirect_with_cookie(location: &str, cookie: String) -> Response {
    ([(header::SET_COOKIE, cookie)], Redirect::to(location)).into_response()
}
