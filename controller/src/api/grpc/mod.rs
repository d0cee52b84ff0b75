//! The gRPC services. Each handler first authenticates the kind of token that it requires.

mod fleet;
mod jobs;
mod runs;
mod streams;

use std::sync::Arc;

use axum::response::Response;
use gridci_proto::fleet_server::FleetServer;
use gridci_proto::jobs_server::JobsServer;
use gridci_proto::runs_server::RunsServer;
use gridci_proto::{CellKey, MAX_MESSAGE_BYTES, RPC_PATHS};
use http::HeaderMap;
use http::request::Parts;
use tonic::Status;

use super::{ApiError, ApiState, get_bearer_digest, get_bearer_token};
use crate::auth::verify_job_token;
use crate::storage::keys::Keys;
use fleet::FleetService;
use jobs::JobsService;
use runs::RunsService;

const RPC_PATH_PREFIX: &str = "/gridci.v1.";
const JOBS_PATH_PREFIX: &str = "/gridci.v1.Jobs/";

/// The credential that a gRPC request presents.
pub enum RpcCredential {
    /// A job token whose signature is valid. The job's lease has not been checked.
    Job(CellKey),
    /// The SHA-256 of a client or runner token, which has not been validated.
    TokenDigest(String),
}

impl RpcCredential {
    /// Reads the kind of credential that the requested service accepts.
    pub fn from_request(parts: &Parts, keys: &Keys) -> Result<Self, ApiError> {
        if parts.uri.path().starts_with(JOBS_PATH_PREFIX) {
            authenticate_job(keys, &parts.headers).map(Self::Job)
        } else {
            get_bearer_digest(&parts.headers).map(Self::TokenDigest)
        }
    }
}

pub(super) fn build_router(state: &Arc<ApiState>) -> axum::Router {
    let fleet_server = FleetServer::new(FleetService::new(state));
    let runs_server = RunsServer::new(RunsService { state: state.clone() });
    tonic::service::Routes::from(axum::Router::new())
        .add_service(fleet_server.max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(JobsServer::new(JobsService::new(state)))
        .add_service(runs_server.max_decoding_message_size(MAX_MESSAGE_BYTES))
        .into_axum_router()
}

pub fn is_rpc_path(path: &str) -> bool {
    path.starts_with(RPC_PATH_PREFIX)
}

/// Returns the name of the RPC at `path`, such as `Runs/Submit`, or `None` if no such RPC exists.
pub fn get_rpc_name(path: &str) -> Option<&'static str> {
    RPC_PATHS.iter().find(|rpc_path| **rpc_path == path)?.strip_prefix(RPC_PATH_PREFIX)
}

/// Builds the response to a call that is rejected before it reaches its service.
pub fn build_error_response(error: ApiError) -> Response {
    Status::from(error).into_http()
}

/// Builds the response to a call that exceeds a rate limit. gRPC maps HTTP 429 to `Unavailable`,
/// which runners retry.
pub fn build_rate_limit_response(message: String) -> Response {
    let mut status = Status::unavailable(message);
    status.metadata_mut().insert("retry-after", 1_u32.into());
    status.into_http()
}

/// Verifies the job token in `headers` and returns the job's key. Does not check the job's lease.
fn authenticate_job(keys: &Keys, headers: &HeaderMap) -> Result<CellKey, ApiError> {
    Ok(verify_job_token(keys, get_bearer_token(headers)?)?)
}
