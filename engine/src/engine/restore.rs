//! Rebuilds the in-memory state from the stored runs after a restart.

use std::collections::BTreeMap;

use gridci_proto::{CellKey, RunId};

use crate::graph::Graph;
use crate::history::History;
use crate::model::{self, Cell, Phase, RunSecrets, Spec};
use crate::scheduling::concurrency::GroupKey;
use crate::state::SharedState;

/// A run as loaded from the store.
pub struct StoredRun {
    pub id: RunId,
    pub spec: Spec,
    pub secrets: RunSecrets,
    pub history: History,
    /// Sorted by position.
    pub cells: Vec<Cell>,
}

impl StoredRun {
    /// Returns `None` if the cells are inconsistent with the workflow.
    pub(super) fn into_graph(self) -> Option<Graph> {
        let bundle = model::load_bundle(&self.spec.workflows, self.spec.tuning.as_deref());
        Graph::restore(self.spec.into(), bundle, self.secrets, self.history, self.cells)
    }
}

/// Restores the leases, the queues and the concurrency groups from the cells of `runs`.
pub fn restore_shared_state(shared: &mut SharedState, runs: &BTreeMap<RunId, Graph>) {
    let is_admitted = |cell: &&Cell| {
        (Phase::Waiting..Phase::Done).contains(&cell.phase) && !cell.state.awaits_approval
    };
    let mut members = Vec::new();
    for (&run, graph) in runs {
        for cell in graph.cells.values().filter(is_admitted) {
            let (key, state) = (CellKey { run, cell: cell.number }, &cell.state);
            let joined_groups =
                state.concurrency_groups.iter().take(state.acquired_group_count + 1);
            for (index, concurrency) in joined_groups.enumerate() {
                let is_waiting = index == state.acquired_group_count;
                let group = GroupKey::new(&graph.spec, concurrency);
                members.push((is_waiting, state.group_joined_at, key, group));
            }
            match (&state.runner_id, &cell.runner) {
                (Some(id), Some(name)) => {
                    shared.placement.restore_lease(key, state, id, name, shared.now)
                }
                _ if cell.phase == Phase::Queued => shared.placement.enqueue_cell(key, cell),
                _ => {}
            }
        }
    }
    // Each group's holder comes first, followed by the waiting members in the order of joining.
    members.sort();
    for (_, _, key, group) in members {
        shared.concurrency_groups.restore_member(group, key);
    }
}
