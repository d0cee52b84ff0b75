//! The errors of git operations.

use std::io;
use std::path::PathBuf;

use crate::store::{MAX_DIRECTORY_BYTES, MAX_TEXT_BYTES};

pub(crate) type Result<T, E = GitError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum GitError {
    #[error("cannot start git; is it installed? {0}")]
    Spawn(io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Command(#[from] CommandError),
    #[error("cannot parse the output of git {command}: '{output}'")]
    UnexpectedOutput { command: &'static str, output: String },

    #[error("'{0}' is not a repository name of the form owner/name")]
    InvalidRepositoryName(String),
    #[error("'{0}' is not a branch, tag or commit")]
    InvalidRef(String),
    #[error("'{0}' is not a full commit id")]
    InvalidCommitId(String),
    #[error("the submodule at '{url}' is neither on {server} nor public")]
    ForbiddenSubmoduleUrl { url: String, server: String },

    /// The remote repository or commit does not exist, or is not visible with the credential.
    #[error(transparent)]
    RemoteNotFound(CommandError),
    /// A transfer failed for any other reason, such as a network outage, so a retry may succeed.
    #[error(transparent)]
    RemoteUnavailable(CommandError),
    #[error("{url} has no tag or branch '{git_ref}'")]
    RefNotFound { url: String, git_ref: String },

    #[error("the file '{path}' does not exist in commit {commit}")]
    FileNotFound { commit: String, path: String },
    #[error("the file is larger than the limit of {} MiB", MAX_TEXT_BYTES >> 20)]
    FileTooLarge,
    #[error("the file's directory exceeds the limit of {} MiB", MAX_DIRECTORY_BYTES >> 20)]
    DirectoryTooLarge,
    #[error("the file is not UTF-8 text")]
    InvalidUtf8,

    #[error("the pack lacks objects that its commits need")]
    IncompletePack,
    #[error("the shallow boundary is not a list of commits")]
    InvalidShallowBoundary,

    #[error("{} is not in a git working tree: {cause}", .directory.display())]
    NotInWorkTree { directory: PathBuf, cause: Box<GitError> },
    #[error("the repository's path contains a line break")]
    LineBreakInPath,
    #[error("this repository uses SHA-256 object names, which GitHub and gridci do not support")]
    UnsupportedObjectFormat,

    #[error("this partial clone lacks objects, and has no promisor remote")]
    NoPromisorRemote,
    #[error(
        "cannot fetch {object_count} objects that this partial clone lacks from {remote}: {cause}"
    )]
    PromisorFetch { remote: String, object_count: usize, cause: Box<GitError> },
    #[error("the partial clone's remote did not send the object {0}")]
    PromisedObjectMissing(String),
}

impl GitError {
    /// Returns true if a local `git` command exited with `exit_code`.
    pub(crate) fn has_exit_code(&self, exit_code: i32) -> bool {
        matches!(self, Self::Command(error) if error.exit_code == Some(exit_code))
    }
}

/// A `git` command that exited with a failure status.
#[derive(Debug, thiserror::Error)]
#[error("git {command} failed: {stderr}")]
pub struct CommandError {
    pub(crate) command: String,
    pub(crate) stderr: String,
    pub(crate) exit_code: Option<i32>,
}

/// A failure to store a pack. `E` is the error type of the input stream.
#[derive(Debug, thiserror::Error)]
pub enum PackError<E> {
    #[error("{0:#}")]
    Input(E),
    #[error(transparent)]
    Git(#[from] GitError),
}
