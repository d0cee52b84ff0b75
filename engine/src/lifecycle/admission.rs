//! Moves ready cells to the queue: applies `max-parallel`, then acquires each concurrency group in
//! order.

use gridci_lang::workflow::Concurrency;
use gridci_proto::{CellKey, CellNumber};

use super::{CellError, RunContext};
use crate::model::{CancelRequest, Cell, NodeId, Phase};
use crate::scheduling::concurrency::{GroupKey, JoinOutcome};
use crate::state::Task;

/// Admits throttled cells of job `id` up to its `max-parallel` limit. Cells are admitted in
/// file order, which staged deployments rely on.
pub fn admit_cells(context: &mut RunContext, id: NodeId) {
    while let Some(&number) = context.graph.get_node(id).throttled_cells.first() {
        let cell = context.get_cell(number);
        let max_parallel = cell.state.get_max_parallel();
        let is_caller_waiting = context.get_cell(id.caller).phase != Phase::Running;
        // A cancelled reusable workflow call remains throttled until its jobs have finished.
        if context.graph.get_node(id).active_count >= max_parallel
            || cell.state.cancel.is_some()
            || is_caller_waiting
        {
            break;
        }
        acquire_concurrency_groups(context, number);
    }
}

pub fn add_concurrency_group(
    context: &mut RunContext,
    number: CellNumber,
    concurrency: Option<Concurrency>,
) -> Result<(), CellError> {
    let Some(concurrency) = concurrency else { return Ok(()) };
    let holds_group = |cell: &Cell| {
        cell.state
            .concurrency_groups
            .iter()
            .any(|other_concurrency| other_concurrency.group == concurrency.group)
    };
    if holds_group(context.get_cell(number)) || context.graph.iter_callers(number).any(holds_group)
    {
        return Err(CellError::Deadlock { group: concurrency.group });
    }
    context.update_cell(number, |cell| cell.state.concurrency_groups.push(concurrency));
    Ok(())
}

/// Joins the cell's next concurrency group, or starts the cell if it holds all of its groups.
pub fn acquire_concurrency_groups(context: &mut RunContext, number: CellNumber) {
    let state = &context.get_cell(number).state;
    if state.awaits_approval {
        let reason = format!(
            "waiting for approval to use the environment '{}'",
            state.environment.as_deref().unwrap_or_default()
        );
        return context.update_cell(number, |cell| {
            (cell.phase, cell.reason) = (Phase::Waiting, Some(reason))
        });
    }
    let Some(concurrency) = state.concurrency_groups.get(state.acquired_group_count).cloned()
    else {
        return start_cell(context, number);
    };
    let (key, now) = (context.get_cell_key(number), context.shared.now);
    let reason = Some(format!("waiting for the concurrency group '{}'", concurrency.group));
    context.update_cell(number, |cell| {
        (cell.phase, cell.reason, cell.state.group_joined_at) = (Phase::Waiting, reason, now)
    });

    let (spec, groups) = (&context.graph.spec, &mut context.shared.concurrency_groups);
    let outcome = groups.join(GroupKey::new(spec, &concurrency), key, &concurrency, spec.is_stale);
    let (cancelled_cells, cause) = match outcome {
        JoinOutcome::Stale => (vec![key], "a run for a newer push has already started".into()),
        JoinOutcome::QueueFull => (vec![key], "its queue is full".into()),
        JoinOutcome::Joined { is_holder, displaced_cells } => {
            if is_holder {
                context.enqueue_task(Task::GrantGroup(number));
            }
            (displaced_cells, format!("superseded by run {}", context.run))
        }
    };
    for CellKey { run, cell } in cancelled_cells {
        let reason = format!("cancelled in the concurrency group '{}': {cause}", concurrency.group);
        let cancel = CancelRequest { is_forced: false, reason };
        context.shared.tasks.push_back((run, Task::CancelCell(cell, cancel)));
    }
}

/// Grants cell `number` the concurrency group that it is waiting for, after it became the first
/// member.
pub fn grant_group(context: &mut RunContext, number: CellNumber) {
    let cell = context.get_cell(number);
    if cell.phase == Phase::Waiting && cell.state.cancel.is_none() {
        context.update_cell(number, |cell| cell.state.acquired_group_count += 1);
        acquire_concurrency_groups(context, number);
    }
}

fn start_cell(context: &mut RunContext, number: CellNumber) {
    let Some(call) = context.graph.calls.get(&number) else { return enqueue_cell(context, number) };
    for job in 0..call.nodes.len() {
        let id = NodeId { caller: number, job };
        context.enqueue_task(Task::EvaluateJob(id));
        // Cells that are being re-run have already passed their job's `if`, so they only need
        // admission.
        if !context.graph.get_node(id).throttled_cells.is_empty() {
            context.enqueue_task(Task::AdmitCells(id));
        }
    }
    context.update_cell(number, |cell| (cell.phase, cell.reason) = (Phase::Running, None));
}

pub fn enqueue_cell(context: &mut RunContext, number: CellNumber) {
    debug_assert_ne!(number, CellNumber::ROOT);
    let now = context.shared.now;
    context.update_cell(number, |cell| {
        (cell.phase, cell.queued_at) = (Phase::Queued, Some(now));
        cell.reason =
            Some(format!("waiting for a runner with the labels {}", cell.state.labels.join(", ")));
    });
    context
        .shared
        .placement
        .enqueue_cell(context.get_cell_key(number), &context.graph.cells[&number]);
}
