//! The errors of a simulation.

use gridci_lang::plan::CellLimitError;

use super::replay::MAX_MACHINES;
use crate::submission::SubmissionError;

#[derive(Debug, thiserror::Error)]
pub enum SimulationError {
    #[error(transparent)]
    InvalidSubmission(#[from] SubmissionError),
    #[error(transparent)]
    TooManyCells(#[from] CellLimitError),
    #[error(
        "a matrix of this workflow is known only at run time; simulate a stored run of it with --run"
    )]
    DeferredMatrix,
    #[error("none of the names in the durations matches a job; `gridci plan` lists the names")]
    NoMatchingJob,
    #[error("no duration is recorded for '{name}' or for any other cell of its job")]
    MissingDuration { name: String },
    #[error("'{name}' cannot run: {reason}")]
    CellFailed { name: String, reason: String },
    #[error("the run has no recorded machines; specify them with --fleet")]
    EmptyFleet,
    #[error("a simulated fleet is limited to {MAX_MACHINES} machines")]
    FleetTooLarge,
}
