//! The reasons why a step or a job fails.

use crate::exec::ExecError;
use crate::log::LogError;
use crate::steps::StepError;

/// A step failure that the runner writes to the log.
#[derive(Debug, thiserror::Error)]
pub(super) enum StepFailure {
    #[error("the step timed out")]
    Timeout,
    /// The message is GitHub's, which the diagnosis rules recognize.
    #[error("Process completed with exit code {0}.")]
    ExitCode(i32),
    #[error(transparent)]
    Error(StepError),
}

impl StepFailure {
    pub fn is_timeout(&self) -> bool {
        matches!(self, Self::Timeout | Self::Error(StepError::Exec(ExecError::NoOutput { .. })))
    }
}

/// The first top-level step of a job that failed.
#[derive(Debug, thiserror::Error)]
#[error("'{name}' failed{detail}")]
pub(super) struct FailedStep {
    pub name: String,
    pub detail: FailureDetail,
}

/// The best available explanation of a step's failure. The message continues "'NAME' failed".
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum FailureDetail {
    /// The message of a step timeout or a no-output timeout.
    #[error(": {0}")]
    Timeout(String),
    /// The message of the step's last error annotation.
    #[error(": {0}")]
    Annotation(String),
    #[error(" with exit code {0}")]
    ExitCode(i32),
    #[error("")]
    Unknown,
}

/// The reason for a job's `failure` conclusion.
#[derive(Debug, thiserror::Error)]
pub(super) enum JobFailure {
    #[error(transparent)]
    Step(FailedStep),
    #[error(transparent)]
    Log(LogError),
    /// An error outside the job's steps.
    #[error("{0:#}")]
    Other(anyhow::Error),
}

impl JobFailure {
    pub fn is_timeout(&self) -> bool {
        matches!(self, Self::Step(FailedStep { detail: FailureDetail::Timeout(_), .. }))
    }
}
