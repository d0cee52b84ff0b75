//! Approval of the cells whose environment has required reviewers.

use gridci_proto::{CellNumber, RunId};

use super::{RunContext, admission};
use crate::model::{Cell, Phase};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ApprovalError {
    #[error("run {0} is not in progress")]
    RunNotActive(RunId),
    #[error("no job of run {0} waits for approval")]
    NoPendingApproval(RunId),
    #[error("only {} may approve this job", reviewers.join(" or "))]
    NotAReviewer { reviewers: Vec<String> },
}

/// See [`Engine::approve_cells`](crate::Engine::approve_cells).
pub fn approve_cells(
    context: &mut RunContext,
    cell_filter: Option<CellNumber>,
    is_authorized: impl Fn(&[String]) -> bool,
) -> Result<(), ApprovalError> {
    let graph = &*context.graph;
    let is_pending = |cell: &&Cell| {
        cell.phase == Phase::Waiting
            && cell.state.awaits_approval
            && cell_filter.is_none_or(|number| number == cell.number)
    };
    let (mut approved_cells, mut error) = (Vec::new(), None);
    for cell in graph.cells.values().filter(is_pending) {
        let reviewers =
            graph.get_protection(&cell.state).map_or(&[][..], |protection| &protection.reviewers);
        if is_authorized(reviewers) {
            approved_cells.push(cell.number);
        } else if error.is_none() {
            error = Some(ApprovalError::NotAReviewer { reviewers: reviewers.to_vec() });
        }
    }
    if approved_cells.is_empty() {
        return Err(error.unwrap_or(ApprovalError::NoPendingApproval(context.run)));
    }
    for number in approved_cells {
        context.update_cell(number, |cell| cell.state.awaits_approval = false);
        admission::acquire_concurrency_groups(context, number);
    }
    Ok(())
}
