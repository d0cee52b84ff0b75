//! The controller's network interfaces: the [`grpc`] services and the [`web`] routes.
//!
//! A handler authenticates its caller, converts the request to domain types and calls a service in
//! [`ApiState`]. [`error`] maps the service's errors to gRPC codes and HTTP statuses.

mod error;
pub mod grpc;
pub mod request_metrics;
pub mod web;

use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use gridci_common::compute_sha256;
use gridci_report::timing::Prices;
use http::HeaderMap;
use http::header::AUTHORIZATION;

use crate::auth::Authenticator;
use crate::github::GitHub;
use crate::runs::Services;
use crate::storage::Storage;
use crate::storage::writer::Writer;
pub use error::ApiError;

pub struct Settings {
    /// Patterns of the repositories whose pages need no authentication.
    pub public_repositories: Vec<String>,
    /// Patterns of the repositories whose badges need no authentication.
    pub public_badges: Vec<String>,
    pub prices: Prices,
    /// True if browsers connect over HTTPS, so that cookies get the `Secure` attribute.
    pub uses_https: bool,
    /// A directory on the file system whose usage `/metrics` reports.
    pub disk_directory: PathBuf,
}

/// The services and settings that the handlers use.
pub struct ApiState {
    pub settings: Settings,
    pub storage: Arc<Storage>,
    pub writer: Writer,
    pub authenticator: Authenticator,
    pub services: Services,
    /// `None` until `gridci github` has connected the deployment to GitHub.
    pub github: Option<GitHub>,
}

impl ApiState {
    fn require_github(&self) -> Result<&GitHub, ApiError> {
        self.github.as_ref().ok_or_else(ApiError::github_not_connected)
    }
}

/// Builds the router for all gRPC services and web routes.
///
/// `add_middleware` is called for each web route, and with `None` for the gRPC services and for the
/// handler of unknown paths.
pub fn build_router(
    state: &Arc<ApiState>,
    add_middleware: impl Fn(Router, Option<&'static web::Route>) -> Router,
) -> Router {
    add_middleware(grpc::build_router(state), None).merge(web::build_router(state, add_middleware))
}

fn get_bearer_token(headers: &HeaderMap) -> Result<&str, ApiError> {
    let header = headers.get(AUTHORIZATION).and_then(|header| header.to_str().ok());
    header.and_then(|header| header.strip_prefix("Bearer ")).ok_or_else(ApiError::missing_token)
}

/// Returns the SHA-256 of the bearer token in `headers`.
fn get_bearer_digest(headers: &HeaderMap) -> Result<String, ApiError> {
    Ok(compute_sha256(get_bearer_token(headers)?.as_bytes()))
}
