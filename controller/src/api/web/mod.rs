//! The web pages and the HTTP API.
//!
//! [`routes`] lists all routes. Read-only handlers take an [`extractors::Viewer`], form handlers
//! take an [`extractors::Actor`], and handlers for API clients take an [`extractors::ApiClient`].

mod app_setup;
mod assets;
mod badge;
mod data;
mod error;
mod export;
mod extractors;
mod files;
mod forms;
mod markdown;
mod monitoring;
mod pages;
mod preview;
mod queries;
mod rest;
mod routes;
mod session;
mod sign_in;

use std::sync::Arc;

use axum::extract::State;

use super::ApiState;
pub use app_setup::serve_app_setup;
pub use pages::render_timing_page;
pub(super) use routes::build_router;
pub use routes::{Access, ROUTES, Route};
pub use session::get_credential_digest;

type SharedState = State<Arc<ApiState>>;
