//! Mutable access to one run and to the shared engine state for the duration of one update.

use std::sync::Arc;

use gridci_proto::{CellKey, CellNumber, RunId};

use crate::graph::Graph;
use crate::model::{Cell, Phase};
use crate::state::{SharedState, Task};

pub struct RunContext<'a> {
    pub run: RunId,
    pub graph: &'a mut Graph,
    pub shared: &'a mut SharedState,
}

impl RunContext<'_> {
    pub fn get_cell_key(&self, cell: CellNumber) -> CellKey {
        CellKey { run: self.run, cell }
    }

    pub fn get_cell(&self, number: CellNumber) -> &Cell {
        self.graph.get_cell(number)
    }

    /// Enqueues a follow-up `task`. Using a queue instead of recursion bounds the stack depth for
    /// long dependency chains.
    pub fn enqueue_task(&mut self, task: Task) {
        self.shared.tasks.push_back((self.run, task));
    }

    /// Applies `update` to cell `number`, maintains the job's counters, and marks the cell for
    /// writing. All cell mutations must use this method.
    pub fn update_cell(&mut self, number: CellNumber, update: impl FnOnce(&mut Cell)) {
        let Some(cell) = self.graph.cells.get_arc_mut(number) else { return };
        let pending_write =
            self.shared.modified_cells.entry(CellKey { run: self.run, cell: number }).or_default();
        // Drops the pending reference first, because `Arc::make_mut` would otherwise clone the
        // cell.
        *pending_write = None;
        let old_phase = cell.phase;
        update(Arc::make_mut(cell));
        *pending_write = Some(cell.clone());
        let (new_phase, node) = (cell.phase, cell.state.node);
        if old_phase == Phase::Done && number != CellNumber::ROOT {
            self.graph.get_node_mut(node).clear_groups();
        }
        if old_phase != new_phase && new_phase >= Phase::Running {
            self.shared.output.phase_transitions.push((self.get_cell_key(number), new_phase));
        }
        if old_phase != new_phase && number != CellNumber::ROOT {
            self.graph.get_node_mut(node).update_counts(number, old_phase, false);
            self.graph.get_node_mut(node).update_counts(number, new_phase, true);
        }
    }

    pub fn add_cell(&mut self, cell: Cell) -> CellNumber {
        let number = self.graph.next_number;
        self.graph.next_number.0 += 1;
        self.graph.insert_cell(Cell { number, ..cell });
        if self.get_cell(number).state.rank == 0 {
            self.shared.unranked_runs.insert(self.run);
        }
        self.update_cell(number, |_| ());
        number
    }

    /// Removes cell `number` from the graph and from the store.
    pub fn delete_cell(&mut self, number: CellNumber) {
        self.graph.remove_cell(number);
        self.shared.modified_cells.insert(self.get_cell_key(number), None);
    }
}
