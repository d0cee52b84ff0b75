//! Extractors that authenticate a request by its bearer token or session cookie.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::{FromRequestParts, Path};
use axum::http::request::Parts;
use axum::http::{Method, header};
use axum::response::{IntoResponse, Response};

use super::error::JsonError;
use super::session::{get_credential_digest, is_session_stored};
use super::sign_in::{authenticate_client, render_sign_in_page};
use crate::api::{ApiError, ApiState, get_bearer_digest};
use crate::auth::{Principal, Role, matches_any_pattern};

/// A client with read access, which may be anonymous.
pub struct Viewer {
    /// The effective permissions, including the repositories configured as public.
    pub principal: Principal,
    /// The authenticated principal, or `None` for an anonymous client.
    pub authenticated_principal: Option<Principal>,
}

/// An authenticated client whose request is same-origin or has a bearer token.
pub struct Actor(pub Principal);

/// A client authenticated by a bearer token. Cookies are ignored, which prevents cross-site request
/// forgery.
pub struct ApiClient(pub Principal);

impl FromRequestParts<Arc<ApiState>> for Viewer {
    type Rejection = Response;

    async fn from_request_parts(
        parts: &mut Parts,
        state: &Arc<ApiState>,
    ) -> Result<Self, Response> {
        let public_repositories = &state.settings.public_repositories;
        let error = match authenticate_request(parts, state).await {
            Ok(Some(principal)) => return Ok(Self::new(Some(principal), public_repositories)),
            result => result.err(),
        };
        let viewer = Self::new(None, public_repositories);
        if !parts.headers.contains_key(header::AUTHORIZATION)
            && is_resource_public(parts, state, &viewer.principal).await
        {
            Ok(viewer)
        } else {
            // Private and nonexistent resources get the same response.
            Err(reject_request(parts, state, error))
        }
    }
}

impl FromRequestParts<Arc<ApiState>> for Actor {
    type Rejection = Response;

    async fn from_request_parts(
        parts: &mut Parts,
        state: &Arc<ApiState>,
    ) -> Result<Self, Response> {
        match authenticate_request(parts, state).await {
            Ok(Some(principal)) => Ok(Self(principal)),
            result => Err(reject_request(parts, state, result.err())),
        }
    }
}

impl FromRequestParts<Arc<ApiState>> for ApiClient {
    type Rejection = JsonError;

    async fn from_request_parts(
        parts: &mut Parts,
        state: &Arc<ApiState>,
    ) -> Result<Self, JsonError> {
        let digest = get_bearer_digest(&parts.headers)?;
        Ok(Self(state.authenticator.authenticate(digest).await?))
    }
}

impl Viewer {
    pub fn new(authenticated_principal: Option<Principal>, public_repositories: &[String]) -> Self {
        let mut principal = authenticated_principal
            .clone()
            .unwrap_or_else(|| Principal::new(String::new(), Role::User));
        principal.repositories.extend_from_slice(public_repositories);
        Self { principal, authenticated_principal }
    }

    /// Returns true if the viewer has write access to `repository`. Pages show their forms only in
    /// that case.
    pub fn can_write(&self, repository: &str) -> bool {
        let Some(principal) = &self.authenticated_principal else { return false };
        match &principal.github_user {
            Some(user) => matches_any_pattern(repository, &user.writable_repositories),
            None => principal.can_access(repository),
        }
    }

    pub fn require_fleet_access(&self) -> Result<(), ApiError> {
        match self.principal.role {
            Role::Admin => Ok(()),
            _ => Err(ApiError::admin_required("viewing the fleet")),
        }
    }
}

/// Returns true if the `anonymous_principal` may read the run or the repository in the request's
/// path. Other pages, except for the fleet, are public if any repository is.
async fn is_resource_public(
    parts: &mut Parts,
    state: &ApiState,
    anonymous_principal: &Principal,
) -> bool {
    let parameters = Path::<HashMap<String, String>>::from_request_parts(parts, &()).await;
    let parameters = parameters.map(|path| path.0).unwrap_or_default();
    if let Some(run) = parameters.get("run").and_then(|run| run.parse().ok()) {
        let authorization = state.services.queries.authorize(anonymous_principal, run).await;
        // The conversion logs an internal error.
        authorization.map_err(ApiError::from).is_ok()
    } else if let Some((owner, name)) = parameters.get("owner").zip(parameters.get("name")) {
        anonymous_principal.can_access(&format!("{owner}/{name}"))
    } else {
        !anonymous_principal.repositories.is_empty() && !parts.uri.path().ends_with("/fleet")
    }
}

/// Returns the request's principal, or `None` if it has no credential.
async fn authenticate_request(
    parts: &Parts,
    state: &ApiState,
) -> Result<Option<Principal>, ApiError> {
    let Some(digest) = get_credential_digest(parts, &state.storage.keys) else { return Ok(None) };
    if !parts.headers.contains_key(header::AUTHORIZATION)
        && !is_session_stored(&state.storage, &parts.headers).await?
    {
        return Err(ApiError::unauthenticated("this session has ended"));
    }
    authenticate_client(&state.authenticator, digest).await.map(Some)
}

/// Responds with 401 and the message of `error`, as JSON or on the sign-in page. `error` is `None`
/// if the request has no credential.
fn reject_request(parts: &Parts, state: &ApiState, error: Option<ApiError>) -> Response {
    if parts.uri.path().starts_with("/api/") {
        let error = error.map_or_else(ApiError::missing_token, ApiError::unauthenticated);
        return JsonError(error).into_response();
    }
    let next_path = parts.uri.path_and_query().filter(|_| parts.method == Method::GET);
    let error_message = error.map(|error| error.to_string()).unwrap_or_default();
    render_sign_in_page(state, next_path.map_or("/", |path| path.as_str()), &error_message)
}
