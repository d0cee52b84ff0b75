//! The `Fleet` service, with which a runner enrols and opens its session.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use gridci_common::now_ms;
use gridci_proto::fleet_server::Fleet;
use gridci_proto::{Credential, Empty, Enrolment, FromRunner, HelloResponse, ToRunner};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::metadata::MetadataMap;
use tonic::{Request, Response, Status, Streaming};

use super::streams::ResponseStream;
use crate::api::{ApiError, ApiState, get_bearer_digest};
use crate::auth::{Authenticator, Principal, Role};
use crate::runs::{RunnerSessions, enrol_runner};
use crate::storage::Storage;

pub struct FleetService {
    authenticator: Authenticator,
    storage: Arc<Storage>,
    sessions: RunnerSessions,
}

impl FleetService {
    pub fn new(state: &ApiState) -> Self {
        Self {
            authenticator: state.authenticator.clone(),
            storage: state.storage.clone(),
            sessions: state.services.sessions.clone(),
        }
    }

    /// Authenticates a runner token, and returns its principal and its SHA-256.
    async fn authenticate_runner(
        &self,
        metadata: &MetadataMap,
    ) -> Result<(Principal, String), ApiError> {
        let digest = get_bearer_digest(metadata.as_ref())?;
        let principal = self.authenticator.authenticate(digest.clone()).await?;
        if principal.role != Role::Runner {
            return Err(ApiError::permission_denied(format!(
                "a runner needs a runner token, but this token's role is {}",
                principal.role.as_str()
            )));
        }
        Ok((principal, digest))
    }
}

#[tonic::async_trait]
impl Fleet for FleetService {
    type AttendStream = ResponseStream<ToRunner>;

    async fn enrol(&self, request: Request<Enrolment>) -> Result<Response<Credential>, Status> {
        let (principal, digest) = self.authenticate_runner(request.metadata()).await?;
        let token = enrol_runner(&self.storage, principal, digest, request.into_inner()).await?;
        Ok(Response::new(Credential { token }))
    }

    async fn ping(&self, request: Request<Empty>) -> Result<Response<HelloResponse>, Status> {
        self.authenticate_runner(request.metadata()).await?;
        Ok(Response::new(HelloResponse {
            controller_time_ms: now_ms(),
            ..HelloResponse::default()
        }))
    }

    async fn attend(
        &self,
        request: Request<Streaming<FromRunner>>,
    ) -> Result<Response<Self::AttendStream>, Status> {
        let (metadata, _, mut inbound_stream) = request.into_parts();
        let (principal, digest) = self.authenticate_runner(&metadata).await?;
        let first_message = inbound_stream.message().await?;
        let later_messages = tokio_stream::StreamExt::map_while(inbound_stream, Result::ok);
        let receiver =
            self.sessions.open_session(principal, digest, first_message, later_messages)?;
        Ok(Response::new(UnboundedReceiverStream::new(receiver).err_into().boxed()))
    }
}
