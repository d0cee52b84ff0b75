//! The gRPC session with the controller, which reconnects after every failure.

use std::sync::Arc;
use std::time::Duration;

use backon::BackoffBuilder;
use gridci_proto::fleet_client::FleetClient;
use gridci_proto::{
    Empty, Enrolment, FromRunner, Hardware, Hello, HelloResponse, MAX_MESSAGE_BYTES,
    PROTOCOL_VERSION, RunnerId, from_runner, stop, to_runner,
};
use gridci_transport::{Bearer, describe_status};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;
use tonic::{Code, Status};

use super::RunnerAuth;
use super::credential::{ControllerAccess, EnrolmentError};
use super::leases::LeaseManager;
use super::sender::SessionSender;
use crate::client::BACKOFF;
use crate::host::disk::DiskMonitor;
use crate::job::{JobLease, StopMode, StopReason};

/// The constant properties that a runner announces to the controller.
pub(super) struct RunnerProfile {
    pub id: RunnerId,
    pub name: String,
    pub labels: Vec<String>,
    pub slots: u32,
    pub hardware: Hardware,
    pub is_ephemeral: bool,
    pub is_trusted_only: bool,
    /// True for the runner of `gridci run`, which matches any plain label.
    pub is_local: bool,
}

/// A permanent error, after which the runner does not reconnect.
#[derive(Debug, thiserror::Error)]
pub(super) enum SessionError {
    #[error("{address} rejected this runner: {reason}")]
    Rejected { address: String, reason: String },
    #[error(
        "{address} rejected this runner: its credential was revoked; give it a new runner token to join again"
    )]
    CredentialRevoked { address: String },
    #[error("{address} does not implement gridci's runner service; check the controller's URL")]
    UnsupportedServer { address: String },
    /// The credential is invalid or cannot be stored.
    #[error("{0:#}")]
    Credential(anyhow::Error),
}

impl SessionError {
    fn from_status(address: String, status: &Status, has_credential: bool) -> Self {
        match status.code() {
            // The status for an unknown method has no message.
            Code::Unimplemented => Self::UnsupportedServer { address },
            Code::Unauthenticated if has_credential => Self::CredentialRevoked { address },
            _ => Self::Rejected { address, reason: describe_status(status) },
        }
    }
}

/// A runner's connection to the controller.
pub(super) struct Session {
    pub profile: RunnerProfile,
    access: ControllerAccess,
    sender: Arc<SessionSender>,
    leases: Arc<LeaseManager>,
    disk_monitor: Option<Arc<DiskMonitor>>,
    /// Becomes true when the controller first accepts the runner.
    pub is_accepted: watch::Sender<bool>,
    /// Cancelled when the runner stops accepting jobs.
    pub drain_token: CancellationToken,
    /// Cancelled when the controller has acknowledged the drain and assigns no more jobs.
    drain_acknowledged: CancellationToken,
}

impl Session {
    pub fn new(
        profile: RunnerProfile,
        access: ControllerAccess,
        sender: Arc<SessionSender>,
        leases: Arc<LeaseManager>,
        disk_monitor: Option<Arc<DiskMonitor>>,
    ) -> Self {
        let (is_accepted, drain_token, drain_acknowledged) = Default::default();
        Self {
            profile,
            access,
            sender,
            leases,
            disk_monitor,
            is_accepted,
            drain_token,
            drain_acknowledged,
        }
    }

    /// Enrols the host if necessary, and checks once that the controller accepts its credential.
    pub async fn verify_access(&self, channel: Channel) -> anyhow::Result<()> {
        let status = match self.obtain_bearer().await {
            Ok(bearer) => match FleetClient::new(bearer.wrap_channel(channel)).ping(Empty {}).await
            {
                Ok(_) => return Ok(()),
                Err(status) => status,
            },
            Err(EnrolmentError::Rpc(status)) => status,
            Err(EnrolmentError::Credential(error)) => return Err(error),
        };
        let is_transport_error = std::error::Error::source(&status).is_some();
        Err(if is_transport_error {
            status.into()
        } else {
            self.build_rejection(&status, false).into()
        })
    }

    /// Maintains the session. Returns only after a permanent error.
    pub async fn run(&self) -> SessionError {
        let mut bearer = None;
        let mut delays = BACKOFF.build();
        let mut last_message = String::new();
        loop {
            let status = match &bearer {
                Some(bearer) => {
                    let result = self.process_stream(bearer).await;
                    result.err().unwrap_or_else(|| {
                        Status::unavailable("the controller closed the connection")
                    })
                }
                None => match self.obtain_bearer().await {
                    Ok(new_bearer) => {
                        bearer = Some(new_bearer);
                        continue;
                    }
                    Err(EnrolmentError::Rpc(status)) => status,
                    Err(EnrolmentError::Credential(error)) => {
                        return SessionError::Credential(error);
                    }
                },
            };
            if self.sender.disconnect() {
                delays = BACKOFF.build();
                last_message.clear();
            }
            if is_permanent(&status) {
                return self.build_rejection(&status, bearer.is_some());
            }
            let message = describe_status(&status);
            if message != last_message {
                tracing::warn!("{}: {message}; trying again", self.access.address);
                last_message = message;
            }
            tokio::time::sleep(delays.next().unwrap_or_default()).await;
        }
    }

    /// Stops accepting jobs, and notifies the controller.
    pub fn start_draining(&self) {
        self.drain_token.cancel();
        self.sender.send_draining();
    }

    /// If connected, notifies the controller of the drain and waits up to `timeout` for its
    /// acknowledgement.
    pub async fn request_drain_acknowledgement(&self, timeout: Duration) {
        if self.sender.is_connected() {
            self.sender.send_draining();
            let _ = tokio::time::timeout(timeout, self.drain_acknowledged.cancelled()).await;
        }
    }

    async fn obtain_bearer(&self) -> Result<Bearer, EnrolmentError> {
        let RunnerProfile { id, name, is_ephemeral, .. } = &self.profile;
        let enrolment = Enrolment {
            runner_id: id.to_string(),
            name: name.clone(),
            is_ephemeral: *is_ephemeral,
        };
        self.access.obtain_bearer(enrolment).await
    }

    fn build_rejection(&self, status: &Status, has_credential: bool) -> SessionError {
        let has_credential =
            has_credential || matches!(self.access.auth, RunnerAuth::Credential(_));
        SessionError::from_status(self.access.address.to_string(), status, has_credential)
    }

    fn build_hello(&self) -> Hello {
        let profile = &self.profile;
        let pause_reason = self.disk_monitor.as_ref().map(|monitor| monitor.get_pause_reason());
        Hello {
            protocol_version: PROTOCOL_VERSION,
            runner_id: profile.id.to_string(),
            name: profile.name.clone(),
            labels: profile.labels.clone(),
            matches_any_plain_label: profile.is_local,
            slots: profile.slots,
            hardware: Some(profile.hardware.clone()),
            is_ephemeral: profile.is_ephemeral,
            is_trusted_only: profile.is_trusted_only,
            is_draining: self.drain_token.is_cancelled(),
            pause_reason: pause_reason.unwrap_or_default(),
            active_jobs: self
                .leases
                .list_leases()
                .iter()
                .map(|lease| lease.info.key.into())
                .collect(),
        }
    }

    /// Opens one stream to the controller, and handles its messages until it ends.
    async fn process_stream(&self, bearer: &Bearer) -> Result<(), Status> {
        let (stream, receiver) = mpsc::unbounded_channel();
        let hello = from_runner::Message::Hello(self.build_hello().into());
        let _ = stream.send(FromRunner { message: Some(hello) });
        let mut client =
            FleetClient::new(bearer.wrap_channel(self.access.address.create_channel()))
                .max_decoding_message_size(2 * MAX_MESSAGE_BYTES);
        let mut responses =
            client.attend(UnboundedReceiverStream::new(receiver)).await?.into_inner();
        while let Some(response) = responses.message().await? {
            if let Some(message) = response.message {
                self.handle_message(message, &stream);
            }
        }
        Ok(())
    }

    fn handle_message(
        &self,
        message: to_runner::Message,
        stream: &mpsc::UnboundedSender<FromRunner>,
    ) {
        let find_lease = |key: Option<gridci_proto::JobKey>| self.leases.find_lease(key?.into());
        match message {
            to_runner::Message::HelloResponse(response) => {
                self.resume_session(&response, stream.clone())
            }
            to_runner::Message::Assignment(assignment) => {
                if self.leases.accept_assignment(*assignment) && self.profile.is_ephemeral {
                    self.drain_token.cancel();
                }
            }
            to_runner::Message::Acknowledgement(acknowledgement) => {
                if let Some(lease) = find_lease(acknowledgement.key) {
                    lease.outbox.acknowledge_reports(acknowledgement.number);
                }
            }
            to_runner::Message::Stop(stop) => match (stop.kind(), find_lease(stop.key)) {
                (stop::Kind::Revoke, _) => {
                    self.leases.revoke_lease(stop.key.unwrap_or_default().into())
                }
                (stop::Kind::Force, Some(lease)) => {
                    lease.stop(StopReason::Requested(stop.reason), StopMode::Forced)
                }
                (_, Some(lease)) => {
                    lease.stop(StopReason::Requested(stop.reason), StopMode::Graceful)
                }
                (_, None) => {}
            },
            to_runner::Message::DrainAcknowledgement(_) => {
                // The controller also sends this to a launched runner that did not request a drain.
                self.drain_token.cancel();
                self.drain_acknowledged.cancel();
            }
        }
    }

    /// Starts sending through `stream`, and resends the state that the controller may lack.
    fn resume_session(&self, response: &HelloResponse, stream: mpsc::UnboundedSender<FromRunner>) {
        response.revoked_jobs.iter().for_each(|&key| self.leases.revoke_lease(key.into()));
        self.sender.connect(stream);
        // The pause reason and the drain state may have changed since `Hello` was sent.
        match &self.disk_monitor {
            Some(disk_monitor) => disk_monitor.resend_pause_reason(),
            None => self.sender.send_pause_reason(String::new()),
        }
        if self.drain_token.is_cancelled() {
            self.sender.send_draining();
        }
        self.leases.list_leases().iter().for_each(|lease| lease.outbox.resend_reports());

        let RunnerProfile { name, slots, hardware, labels, .. } = &self.profile;
        tracing::info!(
            "connected to {} as {}, with {slots} slots, {} GPUs and the labels {}",
            self.access.address,
            if response.name.is_empty() { name } else { &response.name },
            hardware.gpus.len(),
            labels.join(", ")
        );
        self.is_accepted.send_replace(true);
    }
}

fn is_permanent(status: &Status) -> bool {
    matches!(
        status.code(),
        Code::Unauthenticated
            | Code::PermissionDenied
            | Code::FailedPrecondition
            | Code::Unimplemented
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rejection_depends_on_status_code_and_credential() {
        let convert_status = |status, has_credential| {
            SessionError::from_status(String::new(), &status, has_credential)
        };
        assert!(matches!(
            convert_status(Status::unimplemented(""), true),
            SessionError::UnsupportedServer { .. }
        ));
        assert!(matches!(
            convert_status(Status::unauthenticated("expired"), true),
            SessionError::CredentialRevoked { .. }
        ));
        assert!(matches!(
            convert_status(Status::unauthenticated("expired"), false),
            SessionError::Rejected { reason, .. } if reason == "expired"
        ));
    }
}
