//! The errors of the GitHub integration.

use std::time::Duration;

use gridci_common::RandomError;
use gridci_git::GitError;

use super::client::ApiError;
use super::events::ScheduleError;
use crate::auth::PatternError;
use crate::storage::StorageError;
use crate::storage::blobs::GitStoreError;

pub type Result<T, E = GitHubError> = std::result::Result<T, E>;

/// An error while handling an event or a request, or while publishing a check.
#[derive(Debug, thiserror::Error)]
pub enum GitHubError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(transparent)]
    Git(#[from] GitError),
    #[error(transparent)]
    GitStore(#[from] GitStoreError),
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error(transparent)]
    Random(#[from] RandomError),
    #[error(transparent)]
    Schedule(#[from] ScheduleError),
    /// A re-run or an approval failed for a reason other than the state of its run.
    #[error(transparent)]
    Command(Box<dyn std::error::Error + Send + Sync>),
    #[error("timed out after {}s", .0.as_secs())]
    Timeout(Duration),
    #[error("gridci cannot access {0} on GitHub; check that the App is installed there")]
    RepositoryNotAccessible(String),
    #[error("the repository has no default branch")]
    NoDefaultBranch,
    #[error("the head of pull request {0} changed while its event was handled")]
    PullRequestChanged(u64),
    #[error("GitHub has not created the merge commit of pull request {0} yet")]
    MergeCommitPending(u64),
    #[error("cannot read a workflow that {path} calls: {reason}")]
    ReusableWorkflowUnavailable { path: String, reason: String },
    #[error("the dispatch started no run")]
    NoRunStarted,
    #[error("trigger {0} does not exist in the database")]
    TriggerNotFound(u64),
    #[error("signing in with GitHub requires a GitHub App")]
    NoApp,
    #[error(transparent)]
    Rejected(#[from] Rejection),
}

/// A reason why an event or a request can never succeed.
#[derive(Debug, thiserror::Error)]
pub enum Rejection {
    #[error("{0} is not among the repositories that the operator has allowed")]
    RepositoryNotAllowed(String),
    #[error("the event's payload is invalid: {0}")]
    InvalidPayload(serde_json::Error),
    #[error("{repository} has no branch or tag '{name}'")]
    RefNotFound { repository: String, name: String },
    #[error("the deployment's ref {0:?} is not a branch or tag")]
    DeploymentRefNotFound(String),
    #[error("the deployment's commit {sha:?} is not in the repository's own history of {name:?}")]
    DeploymentCommitNotInRef { sha: String, name: String },
    #[error(
        "{git_ref} has no workflow '{workflow}' in {directory} that may run and has 'on: workflow_dispatch'"
    )]
    WorkflowNotDispatchable { git_ref: String, workflow: String, directory: String },
    /// The workflow is invalid or cannot run. Contains the text of its standalone check.
    #[error("{0}")]
    WorkflowNotStarted(String),
    #[error("{0} has no write access")]
    NoWriteAccess(String),
    #[error("the check with external ID {0:?} does not belong to this deployment")]
    UnknownCheck(String),
    #[error("no commit {sha} of {repository} waits for approval; specify all 40 digits of its ID")]
    ApprovalNotRequested { repository: String, sha: String },
}

impl GitHubError {
    /// Returns true if a retry cannot resolve the error.
    pub fn is_permanent(&self) -> bool {
        match self {
            Self::Api(error) => error.is_permanent(),
            error => matches!(error, Self::Rejected(_)),
        }
    }
}

/// An error while creating, changing or loading the connection to GitHub.
#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error(transparent)]
    InvalidPattern(#[from] PatternError),
    #[error("'{0}' is not a URL that starts with https:// or http://")]
    InvalidUrl(String),
    #[error("standard input must contain only the token")]
    InvalidToken,
    #[error("github-url is {configured_url}, but this deployment is connected to {connected_url}")]
    ServerMismatch { configured_url: String, connected_url: String },
    #[error("the deployment is not connected to GitHub; run `gridci github setup`")]
    NotConnected,
    #[error(
        "{pattern} is covered by {owner}/*; remove that too, and add the repositories to retain"
    )]
    PatternCovered { pattern: String, owner: String },
    #[error("{pattern} is not among the connected repositories: {}", .connected_patterns.join(", "))]
    PatternNotConnected { pattern: String, connected_patterns: Vec<String> },
}
