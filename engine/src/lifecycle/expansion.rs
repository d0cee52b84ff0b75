//! Turns workflows into jobs, and the matrix of each job into cells.

use gridci_lang::Expansion;
use gridci_lang::expr::Scope;
use gridci_lang::plan::{CellLimitError, MAX_CELLS_IN_RUN};
use gridci_lang::workflow::Concurrency;
use gridci_proto::CellNumber;
use itertools::Itertools;

use super::{CellError, RunContext, admission, completion, ranking, tuning};
use crate::graph::{Graph, needs};
use crate::model::{Cell, CellKind, CellState, NodeId};

pub fn start_run(context: &mut RunContext) {
    let state = CellState { inputs: context.graph.spec.inputs.clone(), ..CellState::default() };
    context.add_cell(Cell {
        attempt: 1,
        queued_at: Some(context.shared.now),
        state,
        ..Cell::default()
    });
    match instantiate_call(context, CellNumber::ROOT) {
        Ok(()) => admission::acquire_concurrency_groups(context, CellNumber::ROOT),
        Err(error) => completion::fail_cell(context, CellNumber::ROOT, error),
    }
}

/// Adds the jobs of the workflow that `caller` calls. They start once `caller` holds its
/// concurrency groups.
pub fn instantiate_call(context: &mut RunContext, caller: CellNumber) -> Result<(), CellError> {
    let bundle = context.graph.bundle.clone();
    let file = &bundle.files
        [context.graph.get_callee_index(caller).ok_or(CellError::MissingCalledWorkflow)?];
    let scope = context.graph.build_workflow_scope(&context.get_cell(caller).state.inputs);
    let concurrency = Concurrency::evaluate(&file.workflow.concurrency, &scope);
    admission::add_concurrency_group(
        context,
        caller,
        concurrency.map_err(|problem| CellError::from_problem(file, problem))?,
    )?;
    if context.graph.cells.len() + file.workflow.jobs.len() > MAX_CELLS_IN_RUN {
        return Err(CellLimitError.into());
    }
    context.graph.add_call(caller);
    context.update_cell(caller, |cell| cell.kind = CellKind::Call);

    let included_jobs = context.graph.spec.selection.compute_included_jobs(&file.workflow);
    for (index, job) in file.workflow.jobs.iter().enumerate() {
        if caller == CellNumber::ROOT && !included_jobs[index] {
            continue;
        }
        let id = NodeId { caller, job: index };
        context.graph.get_call_mut(caller).unfinished_count += 1;
        let needs = job.needs.iter().map(|&need| &file.workflow.jobs[need].id).join(", ");
        let reason = if needs.is_empty() {
            "waiting for its workflow to start".into()
        } else {
            format!("waiting for {needs}")
        };
        context.add_cell(Cell { reason: Some(reason), ..build_placeholder(context.graph, id) });
        // Expands early so that clients can display the cells. An error is reported only later,
        // if the job's `if` is true.
        if !job.has_deferred_matrix() {
            let _ = expand_matrix(context, id, &needs::build_job_scope(context.graph, id));
        }
        tuning::record_predicted_gpu_requests(context, id);
    }
    Ok(())
}

/// Replaces the placeholder of job `id` with one cell per selected matrix combination.
pub fn expand_matrix(context: &mut RunContext, id: NodeId, scope: &Scope) -> Result<(), CellError> {
    let bundle = context.graph.bundle.clone();
    let file = &bundle.files[context.graph.calls[&id.caller].file_index];
    let job = &file.workflow.jobs[id.job];
    let expansion =
        job.expand_matrix(scope).map_err(|problem| CellError::from_problem(file, problem))?;
    let selected_indexes = match select_pairwise_cells(context.graph, id) {
        Some(kept_indexes) => kept_indexes,
        None if id.caller == CellNumber::ROOT => {
            context.graph.spec.selection.select_cells(&job.id, &expansion.cells)?
        }
        None => (0..expansion.cells.len()).collect(),
    };
    if context.graph.cells.len() + selected_indexes.len() > MAX_CELLS_IN_RUN {
        return Err(CellLimitError.into());
    }
    let placeholder = context.get_cell(context.graph.get_node(id).cells[0]).clone();
    let build_name = |graph: &Graph, index: usize| {
        let name =
            job.format_cell_name(&expansion.cells[index], &expansion.build_scope(index, scope));
        qualify_name(graph, id, name.as_deref().unwrap_or(job.get_base_name()))
    };
    if context.graph.calls[&id.caller].pairwise.is_some() {
        let omitted_indexes = (0..expansion.cells.len())
            .filter(|index| selected_indexes.binary_search(index).is_err());
        record_omitted_cells(
            context,
            placeholder.position.clone(),
            omitted_indexes.map(|index| build_name(context.graph, index)).collect(),
        );
    }
    context.graph.get_node_mut(id).clear_groups();
    // A single cell inherits the rank of its caller, because re-ranking the run for every call
    // would be slow.
    let rank = if selected_indexes.len() == 1 { context.get_cell(id.caller).state.rank } else { 0 };
    for &index in &selected_indexes {
        let cell = Cell {
            position: format!("{}{index:05}/", placeholder.position),
            name: build_name(context.graph, index),
            matrix: expansion.cells[index].matrix.clone(),
            state: CellState {
                strategy: Some(expansion.get_strategy(index)),
                rank,
                ..placeholder.state.clone()
            },
            ..placeholder.clone()
        };
        if index == selected_indexes[0] {
            context.update_cell(placeholder.number, |first_cell| *first_cell = cell);
            if rank == 0 {
                context.shared.unranked_runs.insert(context.run);
            } else {
                ranking::update_estimate(context, placeholder.number);
            }
        } else {
            context.add_cell(cell);
        }
    }
    Ok(())
}

/// Returns the indexes of the cells that pairwise reduction keeps, or `None` if it does not
/// apply.
fn select_pairwise_cells(graph: &mut Graph, id: NodeId) -> Option<Vec<usize>> {
    let mut pairwise = graph.get_call_mut(id.caller).pairwise.take()?;
    let expand_job = |job: usize| -> Option<Expansion> {
        let other_id =
            Some(NodeId { job, ..id }).filter(|&other_id| graph.can_evaluate_matrix(other_id))?;
        graph.get_job(other_id).expand_matrix(&needs::build_job_scope(graph, other_id)).ok()
    };
    let kept_indexes =
        pairwise.select_cells(&graph.bundle, graph.get_file(id.caller), id.job, &expand_job);
    graph.get_call_mut(id.caller).pairwise = Some(pairwise);
    kept_indexes
}

/// Returns a cell that represents job `id` before its matrix is expanded.
pub fn build_placeholder(graph: &Graph, id: NodeId) -> Cell {
    let (caller, job) = (graph.get_cell(id.caller), graph.get_job(id));
    Cell {
        position: format!("{}{:05}.", caller.position, id.job),
        attempt: caller.attempt,
        job_id: if id.caller == CellNumber::ROOT {
            job.id.clone()
        } else {
            format!("{}/{}", caller.job_id, job.id)
        },
        name: qualify_name(graph, id, job.get_base_name()),
        state: CellState { node: id, rank: caller.state.rank, ..CellState::default() },
        ..Cell::default()
    }
}

/// Prefixes `name` with the name of the caller of job `id`, if the job is in a called workflow.
pub fn qualify_name(graph: &Graph, id: NodeId, name: &str) -> String {
    if id.caller == CellNumber::ROOT {
        name.to_owned()
    } else {
        format!("{} / {name}", graph.get_cell(id.caller).name)
    }
}

/// Replaces the names of the omitted cells of the job at `job_position`.
pub fn record_omitted_cells(context: &mut RunContext, job_position: String, names: Vec<String>) {
    if !names.is_empty() {
        context.update_cell(CellNumber::ROOT, |root| {
            drop(root.state.omitted_cells.insert(job_position, names))
        });
    } else if context.get_cell(CellNumber::ROOT).state.omitted_cells.contains_key(&job_position) {
        context.update_cell(CellNumber::ROOT, |root| {
            drop(root.state.omitted_cells.remove(&job_position))
        });
    }
}
