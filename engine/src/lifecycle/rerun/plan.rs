//! Determines the cells and jobs that a re-run affects, without changing the run.

use std::collections::{BTreeMap, BTreeSet};

use gridci_proto::{CellNumber, Conclusion, RunId};
use itertools::Itertools;

use super::{MAX_RERUNS, RerunError, RerunSelection};
use crate::graph::{Graph, pairing};
use crate::model::{Cell, CellKind, NodeId, Phase};

/// The cells and jobs that a re-run affects.
#[derive(Default)]
pub struct RerunPlan {
    /// Cells that are re-run individually, without re-evaluating their job's `if`.
    pub cells: BTreeSet<CellNumber>,
    /// Jobs that restart from waiting for their `needs`.
    pub jobs: BTreeSet<NodeId>,
    /// Jobs with `needs-cell` whose job-level result is invalidated.
    pub invalidated_jobs: Vec<NodeId>,
}

/// For each job that gets a new result, the affected cells, or `None` for all cells.
type ChangedJobs = BTreeMap<NodeId, Option<BTreeSet<CellNumber>>>;

pub fn plan_rerun(
    run: RunId,
    graph: &Graph,
    selection: &RerunSelection,
) -> Result<RerunPlan, RerunError> {
    if graph.get_cell(CellNumber::ROOT).attempt > MAX_RERUNS {
        return Err(RerunError::TooManyAttempts);
    }
    let (mut plan, mut changed_jobs) = (RerunPlan::default(), ChangedJobs::new());
    for cell in select_cells(run, graph, selection)? {
        if matches!(selection, RerunSelection::All) || cell.state.strategy.is_none() {
            plan.jobs.insert(cell.state.node);
            changed_jobs.insert(cell.state.node, None);
        } else {
            plan.cells.insert(cell.number);
        }
        for cell in graph.iter_cell_and_callers(cell.number) {
            mark_changed(&mut changed_jobs, cell.state.node, &[cell.number]);
        }
    }
    for caller in changed_jobs.keys().map(|id| id.caller).dedup().collect_vec() {
        for &job in &graph.get_file(caller).workflow.topological_order {
            propagate_changes(graph, NodeId { caller, job }, &mut changed_jobs, &mut plan);
        }
    }
    let job_cells = plan.jobs.iter().flat_map(|&id| &graph.get_node(id).cells);
    let mut cells = job_cells.chain(&plan.cells).map(|&number| graph.get_cell(number));
    if let Some(cell) = cells.find(|cell| cell.phase != Phase::Done) {
        return Err(RerunError::DependentNotFinished { name: cell.name.clone() });
    }
    remove_nested_entries(graph, &mut plan);
    Ok(plan)
}

/// Returns the cells that match `selection`, provided that they can be re-run.
fn select_cells<'a>(
    run: RunId,
    graph: &'a Graph,
    selection: &RerunSelection,
) -> Result<Vec<&'a Cell>, RerunError> {
    let is_selected = |cell: &&Cell| match selection {
        RerunSelection::All => cell.state.node.caller == CellNumber::ROOT,
        RerunSelection::Failed => {
            cell.kind == CellKind::Current
                && matches!(cell.conclusion, Conclusion::Failure | Conclusion::Cancelled)
        }
        RerunSelection::Job(selector) => cell.matches_selector(selector),
    };
    let cells = graph.cells.values().filter(|cell| cell.number != CellNumber::ROOT);
    let cells = cells.filter(is_selected).collect_vec();
    if cells.is_empty() {
        return Err(match selection {
            RerunSelection::All => RerunError::NoJobs(run),
            RerunSelection::Failed => RerunError::NoFailedJob(run),
            RerunSelection::Job(selector) => {
                RerunError::NoMatchingJob { run, selector: selector.clone() }
            }
        });
    }
    if let Some(cell) = cells.iter().find(|cell| cell.phase != Phase::Done) {
        return Err(RerunError::JobNotFinished { name: cell.name.clone() });
    }
    let is_being_cancelled = |cell: &Cell| cell.phase != Phase::Done && cell.state.cancel.is_some();
    if cells.iter().flat_map(|cell| graph.iter_callers(cell.number)).any(is_being_cancelled) {
        return Err(RerunError::CancellationInProgress);
    }
    Ok(cells)
}

fn mark_changed(changed_jobs: &mut ChangedJobs, id: NodeId, numbers: &[CellNumber]) {
    if let Some(cells) = changed_jobs.entry(id).or_insert(Some(BTreeSet::new())) {
        cells.extend(numbers);
    }
}

/// Adds the cells of job `id` that must be re-run because of `changed_jobs` to `plan`.
fn propagate_changes(
    graph: &Graph,
    id: NodeId,
    changed_jobs: &mut ChangedJobs,
    plan: &mut RerunPlan,
) {
    // A job that is still blocked will read the new results when it is evaluated.
    if graph.get_node(id).cells.is_empty() || (graph.is_blocked(id) && !graph.is_paired(id)) {
        return;
    }
    for need in graph.get_job(id).needs.iter().map(|&job| NodeId { job, ..id }) {
        let Some(cells) = changed_jobs.get(&need).cloned() else { continue };
        if !graph.is_paired(id) || graph.matrix_depends_on(id, graph.get_job(need)) {
            plan.jobs.insert(id);
            changed_jobs.insert(id, None);
            return;
        }
        let is_affected = |number: &CellNumber| {
            let paired_cells = pairing::find_paired_cells(graph, graph.get_cell(*number), need.job)
                .zip(cells.as_ref());
            graph.get_cell(*number).phase != Phase::Blocked
                && paired_cells.is_none_or(|(paired_cells, cells)| {
                    paired_cells.iter().any(|paired_number| cells.contains(paired_number))
                })
        };
        let affected_cells =
            graph.get_node(id).cells.iter().copied().filter(is_affected).collect_vec();
        plan.cells.extend(&affected_cells);
        plan.invalidated_jobs.push(id);
        mark_changed(changed_jobs, id, &affected_cells);
    }
}

/// Removes the entries of `plan` that are replaced anyway, because their job or an enclosing
/// workflow call restarts.
fn remove_nested_entries(graph: &Graph, plan: &mut RerunPlan) {
    let (jobs, cells) = (plan.jobs.clone(), plan.cells.clone());
    let is_replaced = |number: CellNumber| {
        graph.iter_cell_and_callers(number).any(|cell| jobs.contains(&cell.state.node))
            || graph.iter_callers(number).any(|caller| cells.contains(&caller.number))
    };
    let is_caller_kept = |id: &NodeId| !cells.contains(&id.caller) && !is_replaced(id.caller);
    plan.jobs.retain(is_caller_kept);
    plan.invalidated_jobs.retain(is_caller_kept);
    plan.cells.retain(|&number| !is_replaced(number));
}
