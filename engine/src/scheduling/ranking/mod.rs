//! Computes the order in which the cells of a run should start, and estimates its finish time.

mod builder;
pub mod history;
mod schedule_model;
mod search;

use std::collections::HashSet;

use chrono::{DateTime, Utc};
use gridci_proto::{CellNumber, RunId};
use itertools::Itertools;

use super::placement::Placement;
use crate::graph::Graph;
use crate::model::{Cell, Phase};
use builder::ScheduleModelBuilder;
use schedule_model::{ScheduleModel, SimulationState};

/// Maximum number of cells per job that are prioritized to cover all axis values.
const MAX_COVERAGE_CELLS: usize = 16;

/// Selects how the cells of a run are ranked.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum RankingMode {
    #[default]
    History,
    /// Like `History`, but with a tenth of the search budget, for interactive requests.
    Approximate,
    File,
}

/// Sorts `cell_numbers` by preference: cells that failed in their last run, cells with a new
/// axis value, a small set that covers all axis values, then the rest in file order.
pub fn sort_by_preference(graph: &Graph, cell_numbers: &mut [CellNumber]) {
    let mut coverage_cells = HashSet::new();
    for (_, cells) in &cell_numbers
        .iter()
        .map(|&number| graph.get_cell(number))
        .filter(|cell| cell.matrix.entries().nth(1).is_some())
        .chunk_by(|cell| cell.state.node)
    {
        let cells =
            cells.map(|cell| (cell.number, history::list_axis_values(&cell.matrix))).collect_vec();
        let mut covered_values = HashSet::new();
        for _ in 0..MAX_COVERAGE_CELLS {
            let count_new_values = |values: &[(String, String)]| {
                values.iter().filter(|value| !covered_values.contains(value)).count()
            };
            let Some((number, values)) = cells
                .iter()
                .rev()
                .max_by_key(|(_, values)| count_new_values(values))
                .filter(|(_, values)| count_new_values(values) > 0)
            else {
                break;
            };
            covered_values.extend(values);
            coverage_cells.insert(*number);
        }
    }
    let history = &graph.history;
    cell_numbers.sort_by_cached_key(|&number| {
        (
            !history.has_failed(graph.get_cell(number)),
            !history.has_new_axis_value(graph.get_cell(number)),
            !coverage_cells.contains(&number),
        )
    });
}

/// Reorders `cell_numbers`, which must be sorted by preference, to minimize the makespan of `run`.
pub fn optimize_order(
    run: RunId,
    graph: &Graph,
    placement: &Placement,
    now: DateTime<Utc>,
    mode: RankingMode,
    cell_numbers: &mut [CellNumber],
) {
    let ScheduleModelBuilder { mut model, task_indexes, .. } =
        ScheduleModelBuilder::new(run, graph, placement, now);
    let mut preferred_order = Vec::new();
    for number in &*cell_numbers {
        let Some(&task) = task_indexes.get(number) else { continue };
        let cell = &graph.cells[number];
        model.tasks[task].is_urgent =
            graph.history.has_failed(cell) || graph.history.has_new_axis_value(cell);
        preferred_order.push(task);
    }
    let preferred_ranks = search::compute_ranks(preferred_order, model.tasks.len());
    let ranks = search::optimize_ranks(&model, preferred_ranks, mode == RankingMode::Approximate);
    cell_numbers.sort_by_key(|number| task_indexes.get(number).map(|&task| ranks[task]));
}

/// The remaining work of a run at one time. It does not borrow from the engine, so it can be
/// simulated on another thread.
pub struct ScheduleSnapshot {
    model: ScheduleModel,
    ranks: Vec<u32>,
    now: DateTime<Utc>,
}

impl ScheduleSnapshot {
    /// Returns `None` without history or while a cell's wait is unpredictable, e.g. for an
    /// approval.
    pub(crate) fn new(
        run: RunId,
        graph: &Graph,
        placement: &Placement,
        now: DateTime<Utc>,
    ) -> Option<Self> {
        let is_unpredictable = |cell: &Cell| {
            cell.phase == Phase::Waiting
                && (cell.number == CellNumber::ROOT || cell.state.awaits_approval)
        };
        if graph.history.get_median_duration().is_none()
            || graph.cells.values().any(is_unpredictable)
        {
            return None;
        }
        let builder = ScheduleModelBuilder::new(run, graph, placement, now);
        let mut ranks = vec![0; builder.model.tasks.len()];
        for (number, &task) in &builder.task_indexes {
            ranks[task] = graph.cells[number].state.rank;
        }
        (!builder.has_unservable_request).then_some(Self { model: builder.model, ranks, now })
    }

    /// Simulates the remaining work and returns the run's estimated finish time.
    pub fn estimate_finish(&self) -> DateTime<Utc> {
        let makespan_ms = self.model.simulate(&self.ranks, &mut SimulationState::default());
        self.now + gridci_proto::decode_duration(makespan_ms)
    }
}
