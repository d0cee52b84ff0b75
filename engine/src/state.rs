//! The engine state that is shared by all runs.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use gridci_proto::{CellKey, CellNumber, Fault, RunId, RunnerId};
use indexmap::IndexMap;

use crate::model::{CancelRequest, Cell, NodeId, RunnerRestrictions, StoredRunner};
use crate::scheduling::concurrency::ConcurrencyGroups;
use crate::scheduling::fault_detector::FaultDetector;
use crate::scheduling::placement::Placement;
use crate::{Effect, EngineConfig, Output, Write};

#[derive(Default)]
pub struct SharedState {
    pub config: EngineConfig,
    pub now: DateTime<Utc>,
    pub placement: Placement,
    pub fault_detector: FaultDetector,
    pub concurrency_groups: ConcurrencyGroups,
    pub tasks: VecDeque<(RunId, Task)>,
    /// The runs that have unranked cells.
    pub unranked_runs: BTreeSet<RunId>,
    /// The modified cells, which become `Output::cells`.
    pub modified_cells: IndexMap<CellKey, Option<Arc<Cell>>>,
    pub output: Output,
}

/// A follow-up action on a run, processed after the current change.
pub enum Task {
    EvaluateJob(NodeId),
    EvaluateCells(NodeId, Vec<CellNumber>),
    AdmitCells(NodeId),
    GrantGroup(CellNumber),
    CancelCell(CellNumber, CancelRequest),
    FinalizeJob(NodeId),
}

impl SharedState {
    pub fn push_effect(&mut self, runner: RunnerId, effect: Effect) {
        self.output.effects.push((runner, effect));
    }

    pub fn take_output(&mut self) -> Output {
        let modified_cells = std::mem::take(&mut self.modified_cells).into_iter();
        let cells = modified_cells.map(|(key, cell)| (key, cell.map(Arc::unwrap_or_clone)));
        Output { cells: cells.collect(), ..std::mem::take(&mut self.output) }
    }

    /// Applies `update` to the restrictions of runner `id`, and marks them for writing.
    pub fn update_restrictions<T>(
        &mut self,
        id: &RunnerId,
        update: impl FnOnce(&mut RunnerRestrictions) -> T,
    ) -> T {
        let (result, stored_runner) = self.placement.update_runner(id, |runner| {
            let result = update(&mut runner.restrictions);
            let (name, restrictions) = (runner.name.clone(), runner.restrictions.clone());
            (result, StoredRunner { id: id.clone(), name, restrictions })
        });
        if !self.config.is_fleet_fixed {
            self.output.writes.push(Write::Runner(stored_runner));
        }
        result
    }

    /// Quarantines the GPU in a `fault` reported by runner `id`, and drains the host if the fault
    /// requires it.
    pub fn apply_gpu_fault(&mut self, id: &RunnerId, fault: &Fault) {
        self.update_restrictions(id, |restrictions| {
            restrictions
                .quarantined_gpus
                .entry(fault.gpu.clone())
                .or_insert_with(|| fault.reason.clone());
            if fault.drains_host {
                restrictions.drain_reason = Some(format!(
                    "it needs a restart because of a fault of {}: {}",
                    fault.gpu, fault.reason
                ));
            }
        });
    }
}
