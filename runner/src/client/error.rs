//! The errors of calls to the controller, and the policy for retrying them.

use std::error::Error;
use std::io;
use std::time::Duration;

use backon::ExponentialBuilder;
use gridci_git::{GitError, PackError};
use gridci_transport::transfer::DownloadError;
use gridci_transport::{InvalidTokenError, describe_status};
use tonic::{Code, Status};

/// The delays between attempts to reach the controller: 25 to 50 ms at first, doubling up to 1 to
/// 2 s, without a limit on attempts. Jitter prevents runners that were disconnected simultaneously
/// from reconnecting simultaneously.
pub const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(25))
    .with_max_delay(Duration::from_secs(1))
    .with_jitter()
    .without_max_times();

/// A failure of a [`JobClient`](super::JobClient) call.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// The controller is unreachable, or has rejected the call.
    #[error("{}", describe_status(.0))]
    Rpc(Status),
    #[error(transparent)]
    InvalidToken(#[from] InvalidTokenError),
    #[error("the download is corrupt: its SHA-256 is {actual}, not {expected}")]
    DigestMismatch { expected: String, actual: String },
    /// A local file cannot be read or written.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The fetched source cannot be stored.
    #[error(transparent)]
    Git(#[from] GitError),
}

impl ClientError {
    /// Returns true if the call failed in transport, so that repeating it may succeed.
    pub fn is_retryable(&self) -> bool {
        let Self::Rpc(status) = self else { return false };
        status.source().is_some()
            || matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Cancelled)
    }

    /// Returns true if the controller discarded an upload because its data stream ended early.
    pub fn is_upload_aborted(&self) -> bool {
        matches!(self, Self::Rpc(status) if status.code() == Code::Aborted)
    }
}

impl From<Status> for ClientError {
    fn from(status: Status) -> Self {
        Self::Rpc(status)
    }
}

impl From<DownloadError> for ClientError {
    fn from(error: DownloadError) -> Self {
        match error {
            DownloadError::Status(status) => Self::Rpc(status),
            DownloadError::DigestMismatch { expected, actual } => {
                Self::DigestMismatch { expected, actual }
            }
            DownloadError::Io(error) => Self::Io(error),
        }
    }
}

impl From<PackError<Status>> for ClientError {
    fn from(error: PackError<Status>) -> Self {
        match error {
            PackError::Input(status) => Self::Rpc(status),
            PackError::Git(error) => Self::Git(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use backon::BackoffBuilder;

    use super::*;

    #[test]
    fn only_transport_failures_are_retryable() {
        let interrupted_download = DownloadError::Status(Status::unavailable(""));
        assert!(ClientError::from(interrupted_download).is_retryable());
        assert!(ClientError::from(PackError::Input(Status::cancelled(""))).is_retryable());
        assert!(!ClientError::from(Status::permission_denied("")).is_retryable());
        assert!(!ClientError::from(io::Error::other("the disk is full")).is_retryable());
    }

    #[test]
    fn backoff_doubles_up_to_two_seconds() {
        let min_delays_ms = [25, 50, 100, 200, 400, 800].into_iter().chain([1000; 100]);
        let mut delays = BACKOFF.build();
        for min_delay_ms in min_delays_ms {
            let delay_ms = delays.next().unwrap().as_millis();
            assert!((min_delay_ms - 1..=2 * min_delay_ms).contains(&delay_ms), "{delay_ms}");
        }
    }
}
