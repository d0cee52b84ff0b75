//! The errors of a job's bulk transfers.

use std::io;

use gridci_proto::MAX_LOG_BYTES;
use gridci_proto::names::ArtifactNameError;
use gridci_report::format::format_size;

use super::artifacts::MAX_ARTIFACTS_PER_JOB;
use super::caches::{MAX_KEY_LENGTH, MAX_KEYS, MAX_VERSION_BYTES};
use crate::runs::QueryError;
use crate::storage::StorageError;
use crate::storage::uploads::UploadError;

#[derive(Debug, thiserror::Error)]
pub enum JobError {
    #[error("the job's lease has ended")]
    LeaseEnded,
    #[error(transparent)]
    Invalid(#[from] InvalidRequest),
    #[error("a log is limited to {}", format_size(MAX_LOG_BYTES))]
    LogTooLarge,
    /// This error is retryable: the runner retains the log and retries until disk space is available.
    #[error(transparent)]
    LogWrite(io::Error),
    #[error("a job is limited to {MAX_ARTIFACTS_PER_JOB} artifacts")]
    TooManyArtifacts,
    #[error(
        "the run already has an artifact called '{name}'; choose another name, or set overwrite"
    )]
    ArtifactExists { name: String },
    #[error("another job has saved the key {key}")]
    CacheExists { key: String },
    #[error("the cache entry no longer exists")]
    CacheNotFound,
    #[error(transparent)]
    Query(#[from] QueryError),
    #[error(transparent)]
    Upload(#[from] UploadError),
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error(transparent)]
    Blob(io::Error),
    #[error("{0:#}")]
    Internal(anyhow::Error),
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidRequest {
    #[error("the first message of an artifact upload must be its header")]
    MissingArtifactHeader,
    #[error("the first message of a cache upload must be its header")]
    MissingCacheHeader,
    #[error("a request to resume an upload must contain the upload's header")]
    MissingResumeHeader,
    #[error(transparent)]
    ArtifactName(ArtifactNameError),
    #[error("an upload's id must be 32 hexadecimal digits")]
    UploadId,
    #[error("a cache's version is limited to {MAX_VERSION_BYTES} bytes")]
    CacheVersion,
    #[error(
        "a cache request must have 1 to {MAX_KEYS} keys, each of 1 to {MAX_KEY_LENGTH} characters and without a comma"
    )]
    CacheKeys,
}
