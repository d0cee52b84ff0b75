//! The handlers and the context types for the templates in `templates/`. Askama escapes all values.

mod caches;
mod compare;
mod fleet;
mod format;
mod job;
mod run;
mod run_list;
mod timeline;
mod workflow;

use askama::Template;
use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};

use super::extractors::Viewer;
use crate::auth::Role;
pub use caches::show_caches;
pub use compare::show_comparison;
pub use fleet::show_fleet;
pub use format::encode_path;
pub use job::show_job;
pub use run::{render_timing_page, show_run};
pub use run_list::show_runs;
pub use workflow::show_workflow;

/// The context for `base.html`, the layout that all pages share.
#[derive(Default)]
pub struct Layout {
    /// True if a controller serves the page, so that links work. False for a standalone page.
    pub is_served: bool,
    /// The user name next to the sign-out button. An empty string shows the sign-in link instead.
    pub user: Option<String>,
    pub is_admin: bool,
    /// True if the page refreshes itself periodically.
    pub is_live: bool,
}

impl Layout {
    pub fn without_user() -> Self {
        Self { is_served: true, ..Self::default() }
    }

    fn from_viewer(viewer: &Viewer, is_live: bool) -> Self {
        let user = viewer.authenticated_principal.as_ref().map(|principal| {
            principal.github_user.as_ref().map_or(&principal.name, |user| &user.login).clone()
        });
        Self {
            is_served: true,
            user: Some(user.unwrap_or_default()),
            is_admin: viewer.principal.role == Role::Admin,
            is_live,
        }
    }
}

#[derive(Template)]
#[template(path = "error.html")]
pub struct ErrorPage<'a> {
    pub layout: Layout,
    pub message: &'a str,
}

pub fn render_page(status: StatusCode, page: &impl Template) -> Response {
    page.render().map_or_else(
        |_| StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        |html| (status, Html(html)).into_response(),
    )
}
