//! Finishes cells, and propagates their results to their jobs and to the enclosing workflow calls.

use gridci_proto::{CellNumber, Conclusion};

use super::{CellError, RunContext, cancellation, evaluation, expansion};
use crate::Write;
use crate::graph::needs;
use crate::model::{Cell, NodeId, Phase};
use crate::scheduling::concurrency::GroupKey;
use crate::state::Task;

/// Finishes cell `number` from any phase, and releases its resources and concurrency groups.
pub fn finish_cell(
    context: &mut RunContext,
    number: CellNumber,
    conclusion: Conclusion,
    reason: Option<String>,
) {
    let key = context.get_cell_key(number);
    let cell = &context.graph.cells[&number];
    let (id, groups) = (cell.state.node, GroupKey::list_for_cell(&context.graph.spec, cell));
    context.shared.placement.release_cell(key, cell);
    let now = context.shared.now;
    context.update_cell(number, |cell| {
        (cell.phase, cell.conclusion, cell.reason) = (Phase::Done, conclusion, reason);
        cell.current_step = None;
        cell.finished_at.get_or_insert(now);
    });
    for group in groups {
        if let Some(next_holder) = context.shared.concurrency_groups.leave(&group, key) {
            context.shared.tasks.push_back((next_holder.run, Task::GrantGroup(next_holder.cell)));
        }
    }
    if number == CellNumber::ROOT {
        return context.shared.output.writes.push(Write::DeleteSecrets(context.run));
    } else if context.graph.get_node(id).unfinished_count == 0 {
        context.enqueue_task(Task::FinalizeJob(id));
    } else {
        cancellation::apply_fail_fast(context, number);
        context.enqueue_task(Task::AdmitCells(id));
    }
    evaluation::notify_paired_cells(context, number);
}

pub fn fail_cell(context: &mut RunContext, number: CellNumber, error: CellError) {
    finish_cell(context, number, Conclusion::Failure, Some(error.to_string()));
}

/// Finishes job `id` before any of its cells has been prepared. The job is listed as one entry
/// under its plain name.
pub fn finish_unexpanded_job(
    context: &mut RunContext,
    id: NodeId,
    conclusion: Conclusion,
    reason: String,
) {
    let cells = context.graph.get_node(id).cells.clone();
    cells[1..].iter().rev().for_each(|&number| context.delete_cell(number));
    let placeholder = expansion::build_placeholder(context.graph, id);
    context.update_cell(cells[0], |cell| {
        *cell = Cell { number: cell.number, attempt: cell.attempt, ..placeholder }
    });
    context.graph.get_node_mut(id).clear_groups();
    let position = context.get_cell(cells[0]).position.clone();
    expansion::record_omitted_cells(context, position, Vec::new());
    finish_cell(context, cells[0], conclusion, Some(reason));
}

/// Stores the result of job `id` if its last cell has finished, and notifies its dependents.
pub fn finalize_job(context: &mut RunContext, id: NodeId) {
    if !needs::can_finalize_job(context.graph, id) {
        return;
    }
    needs::store_job_outcome(context.graph, id);
    for dependent in
        context.graph.get_job(id).dependants.clone().into_iter().map(|job| NodeId { job, ..id })
    {
        if needs::can_finalize_job(context.graph, dependent) {
            context.enqueue_task(Task::FinalizeJob(dependent));
        } else if context.get_cell(id.caller).phase == Phase::Running {
            context.enqueue_task(Task::EvaluateJob(dependent));
        }
    }
    context.graph.get_call_mut(id.caller).unfinished_count -= 1;
    if context.graph.calls[&id.caller].unfinished_count == 0 {
        finalize_call(context, id.caller);
    }
}

fn finalize_call(context: &mut RunContext, caller: CellNumber) {
    let (mut conclusion, jobs) = needs::compute_call_result(context.graph, caller);
    let state = &context.get_cell(caller).state;
    let mut reason = state.cancel.as_ref().map(|cancel| cancel.reason.clone());
    match conclusion {
        Conclusion::Failure if caller != CellNumber::ROOT => {}
        _ if reason.is_some() => conclusion = Conclusion::Cancelled,
        Conclusion::Skipped if caller == CellNumber::ROOT => conclusion = Conclusion::Success,
        _ => {}
    }
    let file = context.graph.get_file(caller);
    if let Some(interface) =
        file.workflow.triggers.call_interface.as_ref().filter(|_| caller != CellNumber::ROOT)
    {
        match interface.evaluate_outputs(
            &context.graph.build_workflow_scope(&state.inputs).with_context("jobs", jobs),
        ) {
            Ok(outputs) => context.update_cell(caller, |cell| cell.outputs = outputs),
            Err(problem) => {
                (conclusion, reason) =
                    (Conclusion::Failure, Some(CellError::from_problem(file, problem).to_string()));
                // Stores the reason on the root cell, because no listed job would explain the
                // failure.
                let reason = reason.clone();
                context.update_cell(CellNumber::ROOT, |root| root.reason = reason);
            }
        }
    }
    let reason = reason.or_else(|| context.get_cell(caller).reason.clone());
    finish_cell(context, caller, conclusion, reason);
}
