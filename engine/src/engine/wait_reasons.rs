//! Explains why the cells of a run have not started.

use std::collections::HashMap;

use gridci_proto::CellNumber;
use gridci_report::format::format_duration;
use itertools::Itertools;

use crate::graph::{Graph, pairing};
use crate::model::{Cell, Phase};
use crate::scheduling::placement::{WaitKind, explain_wait};
use crate::state::SharedState;

/// The reason why a cell has not started.
#[derive(Clone, Debug)]
pub struct WaitReason {
    pub message: String,
    /// True if no connected runner and no launcher can serve the cell's request.
    pub is_unservable: bool,
}

/// Returns the wait reasons of the queued cells and of the blocked cells of paired jobs.
pub fn list_wait_reasons(graph: &Graph, shared: &SharedState) -> HashMap<CellNumber, WaitReason> {
    let queue_timeout = format_duration(shared.config.queue_timeout);
    let mut waits_by_request = HashMap::new();
    let queued_cells = graph.cells.values().filter(|cell| cell.phase == Phase::Queued);
    let queued_cells = queued_cells.sorted_by_key(|cell| cell.state.rank);
    let queue_reasons = queued_cells.map(|Cell { number, state, .. }| {
        let request = (
            &state.labels,
            &state.inferred_gpus,
            state.requires_exclusive_host,
            state.is_containerized,
        );
        let (wait, preceding_count) = waits_by_request
            .entry(request)
            .and_modify(|(_, preceding_count)| *preceding_count += 1)
            .or_insert_with(|| (explain_wait(&shared.placement, state), 0));
        let message = match wait.kind {
            WaitKind::Capacity if *preceding_count > 0 => {
                format!("{wait}, after {preceding_count} of this run's jobs")
            }
            WaitKind::Capacity | WaitKind::LauncherFailing => wait.to_string(),
            WaitKind::Unservable => format!("{wait}; the job fails after waiting {queue_timeout}"),
        };
        (*number, WaitReason { message, is_unservable: wait.kind == WaitKind::Unservable })
    });
    let pairing_reasons = pairing::list_pairing_wait_reasons(graph)
        .map(|(number, message)| (number, WaitReason { message, is_unservable: false }));
    queue_reasons.chain(pairing_reasons).collect()
}
