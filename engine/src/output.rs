//! The result of applying events to an engine.

use chrono::{DateTime, Utc};
use gridci_proto::{
    Acknowledgement, Assignment, CellKey, HelloResponse, Report, RunId, RunnerId, Stop,
};
use indexmap::IndexMap;

use crate::model::{Cell, Phase, StoredRunner};

/// The writes to commit, and the effects to perform after the commit.
#[derive(Default)]
pub struct Output {
    /// The latest state of each modified cell, or `None` for a deleted cell.
    pub cells: IndexMap<CellKey, Option<Cell>>,
    /// The cells that have started or finished, for metrics and logging.
    pub phase_transitions: Vec<(CellKey, Phase)>,
    pub writes: Vec<Write>,
    /// Each effect with the id of its destination runner.
    pub effects: Vec<(RunnerId, Effect)>,
}

/// A database write other than a cell update.
pub enum Write {
    Report(Report),
    /// Marks the in-progress steps of a lost job as finished at the given time.
    AbortSteps(CellKey, DateTime<Utc>),
    DeleteSecrets(RunId),
    Runner(StoredRunner),
}

/// A message to send to a runner after the commit.
pub enum Effect {
    HelloResponse(HelloResponse),
    Assign(Box<Assignment>),
    Acknowledge(Acknowledgement),
    Stop(Stop),
    AcknowledgeDrain,
}
