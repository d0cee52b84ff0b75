//! Finds the paired cells of a cell. With `needs-cell`, a cell depends only on the cells with the
//! same values on the pairing's axes.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use gridci_lang::Value;
use gridci_lang::pairing::{Pairing, compute_pairing_key};
use gridci_proto::CellNumber;
use itertools::Itertools;

use super::Graph;
use super::needs::Outcome;
use crate::model::{Cell, NodeId, Phase};

/// The cells of one job that have equal values on a list of axes. All paired cells query the same
/// group, so the results are cached.
#[derive(Default)]
pub struct CellGroup {
    cells: Vec<CellNumber>,
    /// The length of the prefix of `cells` that is known to have finished.
    finished_count: AtomicUsize,
    /// The cached outcome, and whether any cell's `if` was evaluated at job level rather than
    /// individually.
    pub(super) outcome: OnceLock<(Outcome, bool)>,
}

impl Deref for CellGroup {
    type Target = [CellNumber];

    fn deref(&self) -> &[CellNumber] {
        &self.cells
    }
}

/// Returns the cells of job `id` that have the same values as `matrix` on `axes`, if any.
pub fn find_matching_cells(
    graph: &Graph,
    id: NodeId,
    axes: &[String],
    matrix: &Value,
) -> Option<Arc<CellGroup>> {
    let node = graph.get_node(id);
    let mut indexes = node.groups_by_axes.borrow_mut();
    let index = indexes.entry(axes.to_vec()).or_insert_with(|| {
        let cells = node.cells.iter().copied().filter(|_| graph.is_expanded(id));
        let groups = cells
            .into_group_map_by(|number| compute_pairing_key(&graph.cells[number].matrix, axes));
        let create_group = |cells| Arc::new(CellGroup { cells, ..CellGroup::default() });
        groups.into_iter().map(|(key, cells)| (key, create_group(cells))).collect()
    });
    index.get(&compute_pairing_key(matrix, axes)).cloned()
}

/// Returns the cells of job `need` that `cell` depends on, or `None` if it depends on the
/// entire job, e.g. because no cell matches.
pub fn find_paired_cells(graph: &Graph, cell: &Cell, need: usize) -> Option<Arc<CellGroup>> {
    let id = cell.state.node;
    let Pairing { axes, .. } = graph
        .get_node(id)
        .pairings
        .iter()
        .find(|pairing| pairing.dependency == need)
        .filter(|_| graph.is_expanded(id))?;
    find_matching_cells(graph, NodeId { job: need, ..id }, axes, &cell.matrix)
}

pub fn is_group_finished(graph: &Graph, group: &CellGroup) -> bool {
    let remaining_cells = &group[group.finished_count.load(Relaxed)..];
    let finished_count = remaining_cells
        .iter()
        .take_while(|number| graph.cells[number].phase == Phase::Done)
        .count();
    group.finished_count.fetch_add(finished_count, Relaxed);
    finished_count == remaining_cells.len()
}

/// Returns the wait reason of each blocked cell of a paired job.
pub fn list_pairing_wait_reasons(graph: &Graph) -> impl Iterator<Item = (CellNumber, String)> {
    let mut reason_cache = HashMap::new();
    let blocked_cells = graph.cells.values().filter(|cell| {
        cell.phase == Phase::Blocked
            && cell.number != CellNumber::ROOT
            && graph.is_paired(cell.state.node)
    });
    blocked_cells.map(move |cell| {
        let (id, get_first_paired_cell) =
            (cell.state.node, |&need| Some(find_paired_cells(graph, cell, need)?[0]));
        let cache_entry = reason_cache
            .entry((id, graph.get_job(id).needs.iter().map(get_first_paired_cell).collect_vec()));
        (cell.number, cache_entry.or_insert_with(|| format_wait_reason(graph, cell)).clone())
    })
}

fn format_wait_reason(graph: &Graph, cell: &Cell) -> String {
    const MAX_LISTED_NAMES: usize = 3;
    let id = cell.state.node;
    let mut names = Vec::new();
    for need in graph.get_job(id).needs.iter().map(|&job| NodeId { job, ..id }) {
        if let Some(group) = find_paired_cells(graph, cell, need.job) {
            let paired_cells = group.iter().map(|&number| graph.get_cell(number));
            names.extend(
                paired_cells.filter(|cell| cell.phase != Phase::Done).map(|cell| &cell.name),
            );
        } else if graph.get_node(need).outcome.is_none() {
            names.push(&graph.get_job(need).id);
        }
    }
    let listed_names = names.iter().take(MAX_LISTED_NAMES).join(", ");
    match names.len() {
        0 => "waiting for its workflow to start".into(),
        1..=MAX_LISTED_NAMES => format!("waiting for {listed_names}"),
        count => format!("waiting for {listed_names} and {} more", count - MAX_LISTED_NAMES),
    }
}
