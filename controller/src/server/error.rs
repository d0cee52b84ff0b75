//! The errors that stop a controller or prevent it from starting.

use std::io;
use std::path::PathBuf;

use gridci_common::RandomError;
use tokio::task::JoinError;

use super::config::ConfigError;
use super::tls::TlsError;
use crate::github::SetupError;
use crate::storage::StorageError;

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(
        "{} belongs to a deployment on PostgreSQL or S3; use `gridci submit`, or another --data-dir",
        directory.display()
    )]
    RemoteStorage { directory: PathBuf },
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: String, cause: io::Error },
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error(transparent)]
    GitHub(SetupError),
    #[error(transparent)]
    Random(#[from] RandomError),
    #[error(transparent)]
    Task(#[from] JoinError),
}

/// Unwraps a storage error, so that a database outage is always a [`ServerError::Storage`].
impl From<SetupError> for ServerError {
    fn from(error: SetupError) -> Self {
        match error {
            SetupError::Storage(cause) => Self::Storage(cause),
            _ => Self::GitHub(error),
        }
    }
}
