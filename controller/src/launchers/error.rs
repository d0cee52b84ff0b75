//! The errors of launcher settings and of cluster operations.

use std::io;
use std::path::PathBuf;
use std::process::ExitStatus;

use gridci_engine::MAX_LAUNCHED_RUNNERS;
use gridci_lang::request::LabelError;
use gridci_transport::AddressError;
use http::StatusCode;

use super::backend::BACKEND_TIMEOUT;
use super::settings::MAX_NAME_LENGTH;
use crate::storage::StorageError;

/// An error in the `launchers:` section of the controller's configuration.
#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error("two launchers are called '{0}'")]
    DuplicateName(String),
    #[error("the launcher '{name}': {cause}")]
    InvalidLauncher { name: String, cause: InvalidSetting },
}

/// An error in the settings of one launcher.
#[derive(Debug, thiserror::Error)]
pub enum InvalidSetting {
    #[error("`name` must consist of 1 to {MAX_NAME_LENGTH} lower-case letters, digits and '-'")]
    Name,
    #[error("max is limited to {MAX_LAUNCHED_RUNNERS}")]
    Max,
    #[error(transparent)]
    Label(#[from] LabelError),
    #[error("a plain label cannot contain a comma")]
    CommaInLabel,
    #[error("it needs `url`, at which its runners reach this controller")]
    MissingUrl,
    #[error(transparent)]
    Url(#[from] AddressError),
    #[error("it needs either `slurm: {{}}` or `kubernetes`")]
    BackendCount,
    #[error("the sbatch option '{0}' must have the form --name=value")]
    SlurmOption(String),
    #[error("'{0}' is not a valid namespace name")]
    Namespace(String),
    #[error("outside a pod, it needs `server` and `token-file`")]
    MissingServer,
    #[error("`server` must be an https:// URL")]
    InsecureServer,
    #[error("with `server`, it needs `token-file`")]
    MissingTokenFile,
    #[error(transparent)]
    TokenFile(#[from] TokenFileError),
    #[error(transparent)]
    CaFile(Box<StorageError>),
    #[error("cannot create the Kubernetes client: {0}")]
    HttpClient(HttpError),
}

/// A failed cluster operation.
#[derive(Debug, thiserror::Error)]
pub enum BackendError {
    #[error("cannot find the path of the controller's executable: {0}")]
    CurrentExecutable(io::Error),
    #[error("cannot build the batch script: {0}")]
    Script(shlex::QuoteError),
    #[error("cannot run {executable}: {cause}")]
    Process { executable: String, cause: io::Error },
    #[error("{program} timed out after {BACKEND_TIMEOUT:?}")]
    CommandTimeout { program: &'static str },
    #[error("{program} failed ({status}): {stderr}")]
    CommandFailed { program: &'static str, status: ExitStatus, stderr: String },
    #[error(transparent)]
    TokenFile(#[from] TokenFileError),
    #[error("cannot reach Kubernetes: {0}")]
    Unreachable(HttpError),
    #[error("Kubernetes returned {status}: {message}")]
    RequestRejected { status: StatusCode, message: String },
    #[error("Kubernetes returned an invalid list: {0}")]
    InvalidList(serde_json::Error),
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {cause}", path.display())]
pub struct TokenFileError {
    pub path: PathBuf,
    pub cause: io::Error,
}

/// A `reqwest` error whose message includes its chain of causes, and not the request's URL.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct HttpError(anyhow::Error);

impl From<reqwest::Error> for HttpError {
    fn from(error: reqwest::Error) -> Self {
        Self(error.without_url().into())
    }
}

/// The reason why a runner could not be started.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error(transparent)]
    Backend(#[from] BackendError),
}
