//! The error type of all storage operations.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gridci_common::RandomError;

use super::config::ConfigError;
use super::db::DatabaseError;
use super::keys::KeyError;

pub type Result<T, E = StorageError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum StorageError {
    #[error(transparent)]
    Database(#[from] DatabaseError),
    #[error("cannot open the database {location}: {cause}")]
    OpenDatabase { location: String, cause: Box<Self> },
    /// The operation requires that no controller is the leader.
    #[error("a controller is using the database; stop it first")]
    DatabaseInUse,
    #[error(
        "it has format {format}, from a newer gridci; this version supports formats up to {latest_format}"
    )]
    UnsupportedFormat { format: usize, latest_format: usize },
    /// A write was rejected because its epoch is no longer the current one.
    #[error("another controller has become the leader")]
    TermEnded,
    /// The driver thread has exited.
    #[error("the controller is stopping")]
    Stopping,
    /// The request's batch failed. The commit may have succeeded with only its response lost.
    #[error("the controller cannot write its database: {0}")]
    CommitFailed(Arc<Self>),
    #[error("another controller is serving {}", root.display())]
    AlreadyServed { root: PathBuf },
    #[error("a token named '{name}' already exists")]
    DuplicateToken { name: String },
    #[error("no token is named '{name}'")]
    UnknownToken { name: String },
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Key(#[from] KeyError),
    #[error(transparent)]
    Random(#[from] RandomError),
    #[error("cannot {operation} {}: {cause}", path.display())]
    File { operation: &'static str, path: PathBuf, cause: io::Error },
    /// A failure that is only logged or displayed, such as stored data that cannot be decoded.
    #[error("{0:#}")]
    Other(anyhow::Error),
}

impl StorageError {
    /// Returns a `map_err` argument that adds `operation` and `path` to an I/O error.
    pub(super) fn for_file(operation: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { operation, path: path.to_owned(), cause }
    }

    /// Returns true if the error comes from the database, as opposed to a failure to decode stored
    /// data.
    pub fn is_database_error(&self) -> bool {
        matches!(self.get_root_cause(), Self::Database(_))
    }

    /// Returns true if the cause is the database's state, such as a full disk, and not the
    /// statement or its parameters.
    pub fn is_outage(&self) -> bool {
        matches!(self.get_root_cause(), Self::Database(error) if error.is_outage())
    }

    pub fn is_database_in_use(&self) -> bool {
        matches!(self.get_root_cause(), Self::DatabaseInUse)
    }

    /// Returns true if a [`Writer`](super::writer::Writer) request has failed for a reason that is
    /// independent of the request, so that the client may retry it.
    pub fn is_unavailable(&self) -> bool {
        matches!(self, Self::Stopping | Self::CommitFailed(_))
    }

    /// Returns the innermost `StorageError`, so that added context does not change how an error is
    /// classified.
    fn get_root_cause(&self) -> &Self {
        match self {
            Self::OpenDatabase { cause, .. } => cause.get_root_cause(),
            Self::Other(error) => error.downcast_ref().map_or(self, Self::get_root_cause),
            _ => self,
        }
    }
}

impl From<rusqlite::Error> for StorageError {
    fn from(error: rusqlite::Error) -> Self {
        DatabaseError::Sqlite(error).into()
    }
}

impl From<tokio_postgres::Error> for StorageError {
    fn from(error: tokio_postgres::Error) -> Self {
        DatabaseError::Postgres(error).into()
    }
}

macro_rules! impl_from_opaque_errors {
    ($($error:ty),*) => {$(
        impl From<$error> for StorageError {
            fn from(error: $error) -> Self {
                Self::Other(error.into())
            }
        }
    )*};
}

impl_from_opaque_errors!(
    anyhow::Error,
    io::Error,
    serde_json::Error,
    std::num::ParseIntError,
    std::string::FromUtf8Error,
    tokio::task::JoinError
);

#[cfg(test)]
mod tests {
    use rusqlite::ffi;

    use super::*;

    fn create_sqlite_error(code: i32) -> StorageError {
        rusqlite::Error::SqliteFailure(ffi::Error::new(code), None).into()
    }

    #[test]
    fn added_context_does_not_change_error_classification() {
        let wrappers: [fn(StorageError) -> StorageError; 3] = [
            |error| error,
            |error| StorageError::OpenDatabase { location: "test".into(), cause: error.into() },
            |error| anyhow::Error::new(error).context("cannot load the run").into(),
        ];
        for wrap_error in wrappers {
            assert!(wrap_error(create_sqlite_error(ffi::SQLITE_FULL)).is_outage());
            let constraint_error = wrap_error(create_sqlite_error(ffi::SQLITE_CONSTRAINT));
            assert!(constraint_error.is_database_error() && !constraint_error.is_outage());
            assert!(wrap_error(StorageError::DatabaseInUse).is_database_in_use());
            assert!(!wrap_error(KeyError::Decryption.into()).is_database_error());
        }
    }
}
