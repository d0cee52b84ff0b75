//! A per-job HTTP endpoint for the artifact and cache clients of the actions toolkit.
//!
//! It implements their Twirp and blob protocols, forwards requests to the controller, and stops
//! when the job ends.

mod blobs;
mod twirp;

use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use gridci_common::{compute_sha256, generate_random_hex};
use gridci_proto::CellKey;
use serde_json::json;
use tokio::task::JoinSet;

use crate::client::{ClientError, JobClient};
use crate::log::Console;
use crate::sys::Env;
use crate::workspace::Workspace;

/// The job that a toolkit endpoint serves.
#[derive(Clone)]
pub struct ToolkitOptions {
    pub key: CellKey,
    pub job_client: JobClient,
    pub console: Console,
    /// A private directory for the Unix socket and for uploads in progress.
    pub staging_directory: PathBuf,
    /// True if the job has the permission `id-token: write`.
    pub requires_id_token: bool,
}

/// A job's toolkit endpoint and its listeners. Each is created on first use, and stops on drop.
pub struct Toolkit {
    options: ToolkitOptions,
    endpoint: Option<Arc<Endpoint>>,
    servers: JoinSet<std::io::Result<()>>,
    loopback_port: Option<u16>,
    /// The path of the Unix socket inside the job's containers.
    socket_path: Option<String>,
}

/// The state that the request handlers share.
struct Endpoint {
    token: String,
    key: CellKey,
    job_client: JobClient,
    console: Console,
    staging_directory: PathBuf,
    /// The transfers, keyed by the random id in their URL, which is their only credential.
    transfers: Mutex<HashMap<String, blobs::Transfer>>,
}

impl Toolkit {
    pub fn new(options: ToolkitOptions) -> Self {
        Self {
            options,
            endpoint: None,
            servers: JoinSet::new(),
            loopback_port: None,
            socket_path: None,
        }
    }

    fn get_or_create_endpoint(&mut self) -> Result<Arc<Endpoint>> {
        let endpoint = match &self.endpoint {
            Some(endpoint) => endpoint,
            None => self.endpoint.insert(Arc::new(Endpoint::new(self.options.clone())?)),
        };
        Ok(endpoint.clone())
    }

    /// Listens on the host's loopback interface, and returns the port.
    pub async fn listen_on_loopback(&mut self) -> Result<u16> {
        if let Some(port) = self.loopback_port {
            return Ok(port);
        }
        let router = build_router(self.get_or_create_endpoint()?);
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let port = listener.local_addr()?.port();
        self.servers.spawn(axum::serve(listener, router).into_future());
        Ok(*self.loopback_port.insert(port))
    }

    /// Listens on a Unix socket in `workspace`, and returns its path inside the job's containers.
    pub fn listen_on_socket(&mut self, workspace: &Workspace) -> Result<String> {
        if let Some(socket_path) = &self.socket_path {
            return Ok(socket_path.clone());
        }
        let router = build_router(self.get_or_create_endpoint()?);
        // Bind through a file descriptor, because a socket path is limited to 107 bytes.
        let directory = std::fs::File::open(&self.options.staging_directory)?;
        let private_path = PathBuf::from(format!("/proc/self/fd/{}/socket", directory.as_raw_fd()));
        let listener = tokio::net::UnixListener::bind(&private_path)?;
        std::fs::set_permissions(&private_path, std::fs::Permissions::from_mode(0o666))?;
        let socket = workspace.move_into_workspace(&private_path, "_toolkit.sock")?;
        self.servers.spawn(axum::serve(listener, router).into_future());
        Ok(self.socket_path.insert(socket.to_container_path()).clone())
    }

    /// Returns the environment variables with which an action connects to the endpoint through the
    /// loopback `port`.
    pub fn build_variables(&mut self, port: u16) -> Result<Env> {
        let url = format!("http://127.0.0.1:{port}/");
        let token = self.get_or_create_endpoint()?.token.clone();
        let mut variables = vec![
            ("ACTIONS_RESULTS_URL", url.clone()),
            ("ACTIONS_RUNTIME_TOKEN", token.clone()),
            ("ACTIONS_CACHE_SERVICE_V2", "true".into()),
        ];
        if self.options.requires_id_token {
            variables.extend([
                ("ACTIONS_ID_TOKEN_REQUEST_URL", format!("{url}id-token?api-version=2.0")),
                ("ACTIONS_ID_TOKEN_REQUEST_TOKEN", token),
            ]);
        }
        Ok(variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
    }
}

fn build_router(endpoint: Arc<Endpoint>) -> Router {
    Router::new()
        .route("/twirp/{service}/{method}", post(twirp::handle_call))
        // The Azure client requires three path segments: account, container and blob.
        .route(
            "/gridci/blobs/{id}",
            get(blobs::handle_download)
                .put(blobs::handle_upload)
                .layer(DefaultBodyLimit::disable()),
        )
        .route("/id-token", get(reject_id_token_request))
        .with_state(endpoint)
}

/// An error response that the clients display and do not retry.
struct ApiError(StatusCode, String);

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        Self(StatusCode::BAD_REQUEST, format!("{error:#}"))
    }
}

impl From<ClientError> for ApiError {
    fn from(error: ClientError) -> Self {
        Self(StatusCode::BAD_REQUEST, error.to_string())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let code = self.0.canonical_reason().unwrap_or_default().to_lowercase().replace(' ', "_");
        (self.0, axum::Json(json!({ "code": code, "msg": self.1, "message": self.1 })))
            .into_response()
    }
}

impl Endpoint {
    /// Creates an endpoint with a new token, and masks the token in the job's log.
    fn new(options: ToolkitOptions) -> Result<Self> {
        let ToolkitOptions { key, job_client, console, staging_directory, .. } = options;
        // The artifact client parses the token as a JWT, without verifying it, to read the run and
        // job ids.
        let encode_segment =
            |claims: serde_json::Value| BASE64_URL_SAFE_NO_PAD.encode(claims.to_string());
        let token = [
            encode_segment(json!({ "typ": "JWT", "alg": "HS256" })),
            encode_segment(json!({ "scp": format!("Actions.Results:{}:{}", key.run, key.cell) })),
            generate_random_hex::<32>()?,
        ]
        .join(".");
        console.add_masks([token.as_str()]);
        Ok(Self { token, key, job_client, console, staging_directory, transfers: Mutex::default() })
    }

    fn authenticate(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let authorization = headers
            .get(header::AUTHORIZATION)
            .and_then(|header| header.to_str().ok()?.split_once(' '));
        // Compare digests so that the comparison time does not depend on the token.
        match authorization.is_some_and(|(_, token)| {
            compute_sha256(token.as_bytes()) == compute_sha256(self.token.as_bytes())
        }) {
            true => Ok(()),
            false => Err(ApiError(
                StatusCode::UNAUTHORIZED,
                "the request does not carry this job's ACTIONS_RUNTIME_TOKEN".into(),
            )),
        }
    }
}

async fn reject_id_token_request(
    State(endpoint): State<Arc<Endpoint>>,
    headers: HeaderMap,
) -> ApiError {
    let reason =
        "this step requested an OIDC token, which gridci does not issue; use a secret instead";
    endpoint.authenticate(&headers).err().unwrap_or_else(|| {
        endpoint.console.fail_step(reason);
        ApiError(StatusCode::FORBIDDEN, reason.into())
    })
}
