//! Ranks the cells of a run.
//!
//! Each cell is ranked when it is created, by a search with a bounded budget. Dispatching then only
//! takes the first entry of a sorted queue.

use gridci_lang::CellTuning;
use gridci_proto::CellNumber;
use itertools::Itertools;

use super::{RunContext, tuning};
use crate::RankingMode;
use crate::model::Phase;
use crate::scheduling::ranking::{optimize_order, sort_by_preference};

/// A run with more pending cells than this is re-ranked only when at least a quarter of them are
/// unranked.
const FULL_RERANK_LIMIT: usize = 1000;

/// Ranks the cells that have not started.
pub fn rank_cells(context: &mut RunContext) {
    let mut pending_cells = context
        .graph
        .cells
        .values()
        .filter(|cell| cell.number != CellNumber::ROOT && cell.phase < Phase::Running)
        .map(|cell| cell.number)
        .collect_vec();
    let unranked_count =
        pending_cells.iter().filter(|&&number| context.get_cell(number).state.rank == 0).count();
    if pending_cells.len() > FULL_RERANK_LIMIT && unranked_count * 4 < pending_cells.len() {
        return;
    }
    pending_cells.sort_by(|&a, &b| context.get_cell(a).position.cmp(&context.get_cell(b).position));
    let mode = context.shared.config.ranking_mode;
    if mode != RankingMode::File {
        sort_by_preference(context.graph, &mut pending_cells);
        if context.graph.history.get_median_duration().is_some() {
            pending_cells.iter().for_each(|&number| update_estimate(context, number));
            let (placement, now) = (&context.shared.placement, context.shared.now);
            optimize_order(context.run, context.graph, placement, now, mode, &mut pending_cells);
        }
    }
    for (number, rank) in pending_cells.into_iter().zip(1..) {
        if context.get_cell(number).state.rank != rank {
            context.shared.placement.rerank_cell(
                context.get_cell_key(number),
                &context.graph.cells[&number],
                rank,
            );
            context.update_cell(number, |cell| cell.state.rank = rank);
        }
    }
}

/// Updates the estimated duration of cell `number` and, while it is blocked, its predicted
/// labels.
pub fn update_estimate(context: &mut RunContext, number: CellNumber) {
    let cell = context.get_cell(number);
    let estimate = context.graph.history.estimate_duration(cell);
    let predicted_tuning =
        (cell.phase == Phase::Blocked).then(|| tuning::predict_tuning(context, number)).flatten();
    let is_unchanged = |tuning: &CellTuning| {
        tuning.labels == cell.state.labels && tuning.inferred_gpus == cell.state.inferred_gpus
    };
    if estimate == cell.state.estimate && predicted_tuning.as_ref().is_none_or(is_unchanged) {
        return;
    }
    context.update_cell(number, |cell| {
        cell.state.estimate = estimate;
        if let Some(tuning) = predicted_tuning {
            (cell.state.labels, cell.state.inferred_gpus) = (tuning.labels, tuning.inferred_gpus);
        }
    });
}
