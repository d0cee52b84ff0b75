//! The errors of runner enrolment, sessions and administrative commands.

use gridci_engine::ManageRunnerError;
use gridci_proto::PROTOCOL_VERSION;

use crate::auth::AuthError;
use crate::storage::StorageError;

#[derive(Debug, thiserror::Error)]
pub enum FleetError {
    /// The runner, or the quarantined GPU, does not exist.
    #[error(transparent)]
    NotFound(ManageRunnerError),
    #[error(transparent)]
    Storage(#[from] StorageError),
}

/// The reason why a runner cannot enrol or connect, or why its session was closed.
#[derive(Debug, thiserror::Error)]
pub enum SessionError {
    #[error("the first message of a session must be Hello")]
    MissingHello,
    #[error(transparent)]
    Unsupported(#[from] UnsupportedRunner),
    #[error(transparent)]
    Denied(#[from] CredentialMisuse),
    #[error("this runner {reason}")]
    Revoked { reason: String },
    #[error("the same runner has connected again")]
    Replaced,
    #[error(transparent)]
    Auth(AuthError),
    #[error(transparent)]
    Storage(#[from] StorageError),
}

/// A property of a runner that this controller does not support.
#[derive(Debug, thiserror::Error)]
pub enum UnsupportedRunner {
    #[error(
        "the runner uses protocol {0} and the controller uses {PROTOCOL_VERSION}; upgrade the older one"
    )]
    ProtocolVersion(u32),
    #[error("a runner is limited to {max_count} GPUs")]
    TooManyGpus { max_count: usize },
    #[error("a runner's name and id are limited to {max_bytes} bytes")]
    NameTooLong { max_bytes: usize },
}

/// An operation that a valid runner token or credential does not permit.
#[derive(Debug, thiserror::Error)]
pub enum CredentialMisuse {
    #[error("a host's credential cannot enrol another host")]
    AlreadyEnrolled,
    #[error("another runner has used this launch's token")]
    LaunchTokenClaimed,
    #[error("a launch's token must be exchanged for a credential")]
    LaunchTokenNotExchanged,
    #[error("this credential belongs to another host")]
    OtherHost,
}
