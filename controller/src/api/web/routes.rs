//! The table of all HTTP routes and their access levels. The router, the request limiter, the
//! metrics and the route coverage test all use this table.

use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::handler::Handler;
use axum::http::Method;
use axum::routing::{self, MethodRouter};

use super::assets::add_security_headers;
use super::error::PageError;
use super::{badge, data, files, forms, monitoring, pages, preview, rest, sign_in};
use crate::api::{ApiError, ApiState};
use crate::github::CALLBACK_PATH;
use Access::{HandlerVerified, Public, Reader, Token};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Requires no authentication.
    Public,
    /// Requires no session, but the handler verifies a credential in the request, such as a
    /// signature.
    HandlerVerified,
    /// Requires a token or a session, unless the repository is configured as public.
    Reader,
    /// Requires a token or a session.
    Token,
}

impl Access {
    pub fn allows_anonymous(self) -> bool {
        matches!(self, Public | HandlerVerified)
    }
}

pub struct Route {
    pub method: Method,
    pub path: &'static str,
    pub access: Access,
    /// Overrides the default size limit of the request body.
    pub(crate) max_bytes: Option<usize>,
    handler: MethodRouter<Arc<ApiState>>,
}

pub static ROUTES: LazyLock<Vec<Route>> = LazyLock::new(|| {
    let webhook = post("/github/webhook", HandlerVerified, rest::receive_webhook);
    vec![
        get("/healthz", Public, async || "ok\n"),
        get("/sign-in", Public, sign_in::show_form),
        post("/sign-in", HandlerVerified, sign_in::sign_in_with_token),
        get("/sign-in/github", Public, sign_in::redirect_to_github),
        get(CALLBACK_PATH, Public, sign_in::handle_github_callback),
        post("/sign-out", Public, sign_in::sign_out),
        Route { max_bytes: Some(rest::MAX_WEBHOOK_BYTES), ..webhook },
        get(PREVIEW_PATH, HandlerVerified, preview::serve_file),
        get("/", Reader, pages::show_runs),
        get("/runs/{run}", Reader, pages::show_run),
        get("/runs/{run}/jobs/{job}", Reader, pages::show_job),
        get("/runs/{run}/jobs/{job}/log", Reader, files::get_log),
        get("/runs/{run}/artifacts/{id}", Reader, files::download_artifact),
        get("/runs/{run}/artifacts/{id}/preview", Reader, preview::redirect_to_preview),
        get("/workflows/{owner}/{name}/{*path}", Reader, pages::show_workflow),
        get("/compare", Reader, pages::show_comparison),
        get("/badges/{owner}/{name}/{*path}", Reader, badge::render_badge),
        get("/api/runs", Reader, data::list_runs),
        get("/api/runs/{run}", Reader, data::get_run),
        get("/api/runs/{run}/timing", Reader, data::get_timing),
        get("/api/runs/{run}/jobs/{job}/lines", Reader, files::get_log_lines),
        get("/api/workflows/{owner}/{name}/{*path}", Reader, data::get_workflow_trend),
        get("/api/compare", Reader, data::compare_runs),
        get("/fleet", Token, pages::show_fleet),
        get("/api/fleet", Token, data::get_fleet),
        get("/api/audit", Token, monitoring::list_audit_entries),
        get("/metrics", Token, monitoring::get_metrics),
        get("/caches/{owner}/{name}", Token, pages::show_caches),
        post("/caches/{owner}/{name}", Token, forms::delete_caches),
        get("/api/repos/{owner}/{name}/caches", Token, rest::list_caches),
        delete("/api/repos/{owner}/{name}/caches", Token, rest::delete_caches),
        delete("/api/runs/{run}", Token, rest::delete_run),
        delete("/api/runs/{run}/logs", Token, rest::delete_logs),
        post("/runs/{run}/{action}", Token, forms::handle_run_action),
        post("/dispatch", Token, forms::dispatch_workflow),
        post("/fleet/orders", Token, forms::handle_runner_action),
        post(
            "/api/repos/{owner}/{name}/workflows/{workflow}/dispatches",
            Token,
            rest::dispatch_workflow,
        ),
    ]
});

/// The path of the only route that sets a different content security policy.
const PREVIEW_PATH: &str = "/previews/{pass}/{*path}";

fn get<T: 'static>(
    path: &'static str,
    access: Access,
    handler: impl Handler<T, Arc<ApiState>>,
) -> Route {
    Route { method: Method::GET, path, access, max_bytes: None, handler: routing::get(handler) }
}

fn post<T: 'static>(
    path: &'static str,
    access: Access,
    handler: impl Handler<T, Arc<ApiState>>,
) -> Route {
    Route { method: Method::POST, path, access, max_bytes: None, handler: routing::post(handler) }
}

fn delete<T: 'static>(
    path: &'static str,
    access: Access,
    handler: impl Handler<T, Arc<ApiState>>,
) -> Route {
    Route {
        method: Method::DELETE,
        path,
        access,
        max_bytes: None,
        handler: routing::delete(handler),
    }
}

/// Builds the router for `ROUTES`. The security headers are also added to the responses of the
/// middleware.
pub fn build_router(
    state: &Arc<ApiState>,
    add_middleware: impl Fn(Router, Option<&'static Route>) -> Router,
) -> Router {
    let add_header_layer =
        |router: Router| router.layer(axum::middleware::map_response(add_security_headers));
    let routers = ROUTES.iter().map(|route| {
        let router = Router::new().route(route.path, route.handler.clone());
        let router = add_middleware(router.with_state(state.clone()), Some(route));
        if route.path == PREVIEW_PATH { router } else { add_header_layer(router) }
    });
    let fallback_router =
        Router::new().fallback(async || PageError(ApiError::not_found("page not found")));
    routers
        .fold(Router::new(), Router::merge)
        .merge(add_header_layer(add_middleware(fallback_router, None)))
}
