//! Re-runs finished cells and everything that depends on them.

mod plan;

use gridci_lang::Value;
use gridci_proto::{CellNumber, Conclusion, RunId};
use itertools::Itertools;

use super::{RunContext, admission, expansion, preparation};
use crate::graph::needs;
use crate::model::{Cell, CellKind, CellState, NodeId, Phase};
use crate::state::Task;
use plan::RerunPlan;

/// The same limit as on GitHub.
const MAX_RERUNS: u32 = 50;

/// Selects the cells to re-run.
pub enum RerunSelection {
    All,
    /// The cells that failed or were cancelled.
    Failed,
    /// The cells that match a job id, a cell name or a cell number.
    Job(String),
}

/// The reason why a run cannot be re-run. In the messages, "it" is the run.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RerunError {
    #[error("run {0} is not in progress")]
    RunNotActive(RunId),
    #[error("its stored jobs do not match its workflow")]
    InconsistentRun,
    #[error("a run can be re-run at most {MAX_RERUNS} times")]
    TooManyAttempts,
    #[error("run {run} has no job with the id, name or number '{selector}'")]
    NoMatchingJob { run: RunId, selector: String },
    #[error("no job of run {0} has failed")]
    NoFailedJob(RunId),
    #[error("run {0} has no job")]
    NoJobs(RunId),
    #[error("{name} has not ended")]
    JobNotFinished { name: String },
    #[error("the dependent job {name} must also be re-run, but has not ended")]
    DependentNotFinished { name: String },
    #[error("it is still being cancelled")]
    CancellationInProgress,
}

/// Starts new attempts of the cells in `selection`. On error, no state is changed.
pub fn start_rerun(
    context: &mut RunContext,
    selection: &RerunSelection,
    actor: &str,
) -> Result<(), RerunError> {
    let RerunPlan { cells, jobs, invalidated_jobs } =
        plan::plan_rerun(context.run, context.graph, selection)?;
    let now = context.shared.now;
    context.update_cell(CellNumber::ROOT, |root| {
        (root.attempt, root.state.triggering_actor) = (root.attempt + 1, Some(actor.to_owned()));
        if root.phase == Phase::Done {
            (root.queued_at, root.started_at) = (Some(now), None);
        }
    });
    let was_finished = context.get_cell(CellNumber::ROOT).phase == Phase::Done;
    invalidated_jobs.into_iter().for_each(|id| reopen_job(context, id));
    jobs.iter().for_each(|&id| restart_job(context, id));
    let cells_by_job =
        cells.into_iter().into_group_map_by(|&number| context.get_cell(number).state.node);
    for (id, numbers) in cells_by_job.into_iter().sorted() {
        restart_cells(context, id, numbers);
    }
    for id in jobs {
        // Otherwise the job is evaluated once its caller holds its concurrency groups.
        if context.get_cell(id.caller).phase == Phase::Running {
            context.enqueue_task(Task::EvaluateJob(id));
        }
    }
    if was_finished {
        admission::acquire_concurrency_groups(context, CellNumber::ROOT);
    }
    Ok(())
}

/// Replaces all cells of job `id` with a placeholder that waits for the job's `needs`.
fn restart_job(context: &mut RunContext, id: NodeId) {
    reopen_job(context, id);
    if let Some(pairwise) = &mut context.graph.get_call_mut(id.caller).pairwise {
        pairwise.clear_selections();
    }
    let old_cells = context.graph.get_node(id).cells.clone();
    let last_attempt = old_cells.iter().map(|&number| context.get_cell(number).attempt).max();
    old_cells.into_iter().rev().for_each(|number| drop(supersede_cell(context, number)));
    context.add_cell(Cell {
        attempt: last_attempt.unwrap_or(0) + 1,
        reason: Some("waiting for its dependencies to be re-run".into()),
        ..expansion::build_placeholder(context.graph, id)
    });
}

/// Replaces the cells `numbers` of job `id` with new attempts.
fn restart_cells(context: &mut RunContext, id: NodeId, numbers: Vec<CellNumber>) {
    reopen_job(context, id);
    let add_attempt = |number| {
        let Cell { position, attempt, job_id, name, matrix, state, .. } =
            supersede_cell(context, number)?;
        let state = CellState { node: id, strategy: state.strategy, ..CellState::default() };
        let attempt = attempt + 1;
        Some(context.add_cell(Cell {
            position,
            attempt,
            job_id,
            name,
            matrix,
            state,
            ..Cell::default()
        }))
    };
    let attempts = numbers.into_iter().filter_map(add_attempt).collect();
    if context.graph.is_paired(id) {
        context.enqueue_task(Task::EvaluateCells(id, attempts));
    } else {
        let scope = needs::build_job_scope(context.graph, id);
        preparation::prepare_cells(context, id, attempts, &scope);
    }
}

/// Clears the result of job `id` and of each enclosing workflow call.
fn reopen_job(context: &mut RunContext, id: NodeId) {
    let node = context.graph.get_node_mut(id);
    node.has_failed_fast = false;
    if node.outcome.take().is_some() {
        context.graph.get_call_mut(id.caller).unfinished_count += 1;
    }
    if context.get_cell(id.caller).phase != Phase::Done {
        return;
    }
    context.update_cell(id.caller, |caller| {
        (caller.phase, caller.conclusion, caller.reason) =
            (Phase::Throttled, Conclusion::None, None);
        (caller.finished_at, caller.outputs) = (None, Value::Null);
        (caller.state.cancel, caller.state.acquired_group_count) = (None, 0);
    });
    if id.caller != CellNumber::ROOT {
        let parent_id = context.get_cell(id.caller).state.node;
        reopen_job(context, parent_id);
        context.enqueue_task(Task::AdmitCells(parent_id));
    }
}

/// Marks cell `number` and the cells of the workflow that it calls as superseded, and removes
/// them from the graph.
fn supersede_cell(context: &mut RunContext, number: CellNumber) -> Option<Cell> {
    let nested_nodes = context.graph.calls.get(&number).into_iter().flat_map(|call| &call.nodes);
    for nested_cell in nested_nodes.flat_map(|node| node.cells.iter().rev().copied()).collect_vec()
    {
        supersede_cell(context, nested_cell);
    }
    context.graph.calls.remove(&number);
    context.update_cell(number, |cell| cell.kind = CellKind::Superseded);
    context.graph.remove_cell(number)
}
