//! Cancellation by a user, by `fail-fast` or by a concurrency group.

use gridci_proto::stop::Kind;
use gridci_proto::{CellKey, CellNumber, Conclusion, Stop};

use super::{RunContext, completion};
use crate::Effect;
use crate::graph::needs;
use crate::model::{CancelRequest, NodeId, Phase};
use crate::state::Task;

impl CancelRequest {
    pub fn to_stop(&self, key: CellKey) -> Effect {
        let kind = if self.is_forced { Kind::Force } else { Kind::Cancel };
        Effect::Stop(Stop { key: Some(key.into()), kind: kind.into(), reason: self.reason.clone() })
    }
}

pub fn cancel_cell(context: &mut RunContext, number: CellNumber, mut cancel: CancelRequest) {
    let Some(cell) = context.graph.cells.get(&number) else { return };
    let needs_update = cell
        .state
        .cancel
        .as_ref()
        .is_none_or(|previous_cancel| cancel.is_forced && !previous_cancel.is_forced);
    if cell.phase == Phase::Done || !needs_update {
        return;
    }
    let has_started = cell.phase == Phase::Running;
    let runner = cell.state.runner_id.clone();
    // A cell that has not started has no cleanup steps to run, so it is force-cancelled.
    cancel.is_forced |= !has_started;
    context.update_cell(number, |cell| cell.state.cancel = Some(cancel.clone()));
    if let Some(call) = context.graph.calls.get(&number) {
        for job in 0..call.nodes.len() {
            cancel_job(context, NodeId { caller: number, job }, &cancel);
        }
    } else if let Some(runner) = runner {
        context.shared.push_effect(runner, cancel.to_stop(context.get_cell_key(number)));
    } else {
        completion::finish_cell(context, number, Conclusion::Cancelled, Some(cancel.reason));
    }
}

/// Cancels job `id`. As on GitHub, the job's `if` is re-evaluated, and the job continues if the
/// condition is true.
fn cancel_job(context: &mut RunContext, id: NodeId, cancel: &CancelRequest) {
    if context.graph.is_blocked(id) {
        if cancel.is_forced {
            completion::finish_unexpanded_job(
                context,
                id,
                Conclusion::Cancelled,
                cancel.reason.clone(),
            );
        }
    } else if context.graph.is_paired(id) && !cancel.is_forced {
        let condition = &context.graph.get_job(id).condition;
        let should_stop = |&number: &CellNumber| {
            context.get_cell(number).phase != Phase::Blocked
                && condition.evaluate(&needs::build_cell_scope(context.graph, number)) != Ok(true)
        };
        for number in
            Vec::from_iter(context.graph.get_node(id).cells.iter().copied().filter(should_stop))
        {
            context.enqueue_task(Task::CancelCell(number, cancel.clone()));
        }
    } else if cancel.is_forced
        || context.graph.get_job(id).condition.evaluate(&needs::build_job_scope(context.graph, id))
            != Ok(true)
    {
        cancel_cells(context, id, cancel);
    }
}

fn cancel_cells(context: &mut RunContext, id: NodeId, cancel: &CancelRequest) {
    for number in context.graph.get_node(id).cells.clone() {
        context.enqueue_task(Task::CancelCell(number, cancel.clone()));
    }
}

pub fn apply_fail_fast(context: &mut RunContext, number: CellNumber) {
    let cell = context.get_cell(number);
    let id = cell.state.node;
    let is_enabled = cell.state.strategy.is_some_and(|strategy| strategy.fail_fast);
    let has_failed = cell.conclusion == Conclusion::Failure && !cell.state.continue_on_error;
    if is_enabled && has_failed && !context.graph.get_node(id).has_failed_fast {
        let reason = format!("fail-fast: {} failed", cell.name);
        context.graph.get_node_mut(id).has_failed_fast = true;
        cancel_cells(context, id, &CancelRequest { is_forced: false, reason });
    }
}
