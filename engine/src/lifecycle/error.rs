//! The errors that fail a cell before it is queued.

use gridci_lang::plan::CellLimitError;
use gridci_lang::request::LabelError;
use gridci_lang::{File, Problem, SelectionError};

/// The reason why a job or a cell cannot run. The message becomes the cell's `reason`.
#[derive(Debug, thiserror::Error)]
pub enum CellError {
    #[error("{origin}, {problem}")]
    Workflow { origin: String, problem: Problem },
    #[error("the tuning file, {0}")]
    Tuning(Problem),
    #[error(transparent)]
    TooManyCells(#[from] CellLimitError),
    #[error(transparent)]
    InvalidSelection(#[from] SelectionError),
    #[error(transparent)]
    InvalidLabel(#[from] LabelError),
    #[error("the called workflow was not sent with the run")]
    MissingCalledWorkflow,
    #[error(
        "deadlock: the job's workflow or one of its callers holds the concurrency group '{group}'"
    )]
    Deadlock { group: String },
    #[error("the environment '{environment}' does not allow {git_ref}")]
    RefNotAllowed { environment: String, git_ref: String },
    #[error("runs-on requests '{label}', but gridci's runners are Linux")]
    UnsupportedOs { label: String },
    #[error("gridci does not support 'snapshot', which builds an image for GitHub-hosted runners")]
    UnsupportedSnapshot,
}

impl CellError {
    /// Returns the error for `problem`, which occurred in the workflow `file`.
    pub fn from_problem(file: &File, problem: Problem) -> Self {
        Self::Workflow { origin: file.origin.to_string(), problem }
    }
}
