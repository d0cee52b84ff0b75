//! The temporary HTTP server of `gridci github setup`, whose one page creates a GitHub App from a
//! manifest.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use askama::Template;
use axum::Router;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use gridci_common::{RandomError, generate_random_hex};
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::pages::{Layout, render_page};
use crate::github::{AppSetup, SetupError};
use crate::storage::Storage;

const CALLBACK_SUFFIX: &str = "/done";

#[derive(Debug, thiserror::Error)]
pub enum SetupServerError {
    #[error(transparent)]
    Setup(#[from] SetupError),
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error(transparent)]
    Random(#[from] RandomError),
}

struct SetupState {
    setup: AppSetup,
    storage: Arc<Storage>,
    /// The URL of the page. Its path is random, so other users of the host cannot guess it.
    page_url: String,
    /// The `state` parameter that GitHub must return to the callback.
    csrf_token: String,
    /// Receives the App's installation URL, which stops the server.
    install_url: watch::Sender<String>,
}

#[derive(Template)]
#[template(path = "github_setup.html")]
struct SetupPage<'a> {
    layout: Layout,
    setup: &'a AppSetup,
    action: String,
    manifest: String,
}

#[derive(Deserialize)]
struct CallbackQuery {
    code: String,
    state: String,
}

/// Serves the setup page on `address` until a user has created the App, and passes the page's URL
/// to `on_listening`. Returns the App's installation URL.
pub async fn serve_app_setup(
    setup: AppSetup,
    storage: Arc<Storage>,
    address: SocketAddr,
    on_listening: impl FnOnce(&str),
) -> Result<String, SetupServerError> {
    let setup = setup.validate()?;
    let to_listen_error = |cause| SetupServerError::Listen { address, cause };
    let listener = TcpListener::bind(address).await.map_err(to_listen_error)?;
    let path = format!("/{}", generate_random_hex::<16>()?);
    let (install_url, mut install_url_receiver) = watch::channel(String::new());
    let state = Arc::new(SetupState {
        setup,
        storage,
        page_url: format!("http://{}{path}", listener.local_addr().map_err(to_listen_error)?),
        csrf_token: generate_random_hex::<16>()?,
        install_url,
    });
    on_listening(&state.page_url);
    let router = Router::new()
        .route(&path, get(show_form))
        .route(&format!("{path}{CALLBACK_SUFFIX}"), get(handle_callback))
        .with_state(state.clone());
    axum::serve(listener, router)
        .with_graceful_shutdown(async move { _ = install_url_receiver.changed().await })
        .await
        .map_err(to_listen_error)?;
    Ok(state.install_url.borrow().clone())
}

async fn show_form(State(state): State<Arc<SetupState>>) -> Response {
    let page = SetupPage {
        layout: Layout::default(),
        setup: &state.setup,
        action: state.setup.build_form_url(&state.csrf_token),
        manifest: state.setup.build_manifest(&format!("{}{CALLBACK_SUFFIX}", state.page_url)),
    };
    render_page(StatusCode::OK, &page)
}

async fn handle_callback(
    State(state): State<Arc<SetupState>>,
    Query(query): Query<CallbackQuery>,
) -> Response {
    if query.state != state.csrf_token {
        let message = "the state parameter does not match that of the setup form\n";
        return (StatusCode::BAD_REQUEST, message).into_response();
    }
    match state.setup.create_app(&state.storage, &query.code).await {
        Ok(install_url) => {
            state.install_url.send_replace(install_url.clone());
            Redirect::to(&install_url).into_response()
        }
        Err(error) => (StatusCode::BAD_REQUEST, format!("{error}\n")).into_response(),
    }
}
