//! Evaluates the `if` of a job when its `needs` have finished. With `needs-cell`, each cell is
//! evaluated individually when its paired cells have finished.

use gridci_lang::expr::Scope;
use gridci_lang::pairing::Pairing;
use gridci_proto::{CellNumber, Conclusion};

use super::{CellError, RunContext, completion, expansion, preparation};
use crate::graph::{Graph, needs, pairing};
use crate::model::{NodeId, Phase};
use crate::state::Task;

/// Evaluates the `if` of job `id` if all of its `needs` have finished.
pub fn evaluate_job(context: &mut RunContext, id: NodeId) {
    if evaluate_paired_job(context, id)
        || context.graph.iter_needs(id).any(|(_, outcome)| outcome.is_none())
        || !context.graph.is_blocked(id)
    {
        return;
    }
    let scope = needs::build_job_scope(context.graph, id);
    let mut early_result = evaluate_condition(context.graph, id, &scope);
    if early_result.is_none()
        && !context.graph.is_expanded(id)
        && let Err(error) = expansion::expand_matrix(context, id, &scope)
    {
        early_result = Some((Conclusion::Failure, error.to_string()));
    }
    if let Some((conclusion, reason)) = early_result {
        return completion::finish_unexpanded_job(context, id, conclusion, reason);
    }
    let cells = context.graph.get_node(id).cells.clone();
    preparation::prepare_cells(context, id, cells, &scope);
}

/// Evaluates the `if` of job `id` in `scope`. Returns the conclusion and the reason if the job must
/// not run.
fn evaluate_condition(graph: &Graph, id: NodeId, scope: &Scope) -> Option<(Conclusion, String)> {
    match graph.get_job(id).condition.evaluate(scope) {
        Ok(true) => None,
        Ok(false) => Some(explain_skipped_job(graph, id, scope)),
        Err(problem) => {
            let error = CellError::from_problem(graph.get_file(id.caller), problem);
            Some((Conclusion::Failure, error.to_string()))
        }
    }
}

/// Evaluates job `id` cell by cell. Returns false if the job is not paired or cannot be
/// expanded yet, and must be evaluated at job level.
fn evaluate_paired_job(context: &mut RunContext, id: NodeId) -> bool {
    if context.graph.get_node(id).pairings.is_empty() || context.graph.get_node(id).cells.is_empty()
    {
        return false;
    }
    if !context.graph.is_expanded(id) {
        // An expansion error is reported only if the job's `if` is true, which `evaluate_job`
        // handles.
        let can_expand = context.graph.is_blocked(id) && context.graph.can_evaluate_matrix(id);
        if !can_expand
            || expansion::expand_matrix(context, id, &needs::build_job_scope(context.graph, id))
                .is_err()
        {
            return false;
        }
    }
    evaluate_cells(context, id, context.graph.get_node(id).cells.clone());
    true
}

/// Evaluates the `if` of each of `cells` whose dependencies have finished.
pub fn evaluate_cells(context: &mut RunContext, id: NodeId, cells: Vec<CellNumber>) {
    for number in cells {
        if context.graph.cells.get(&number).is_none_or(|cell| cell.phase != Phase::Blocked)
            || context.get_cell(id.caller).phase != Phase::Running
        {
            continue;
        }
        let needs = needs::list_cell_needs(context.graph, number);
        if needs.iter().any(|(_, outcome)| outcome.is_none()) {
            continue;
        }
        let (scope, upstream) = needs::build_scope_with_needs(context.graph, id, &needs);
        let early_result = evaluate_condition(context.graph, id, &scope);
        context.update_cell(number, |cell| cell.state.upstream = Some(upstream));
        match early_result {
            Some((conclusion, reason)) => {
                completion::finish_cell(context, number, conclusion, Some(reason))
            }
            None => preparation::prepare_cells(context, id, vec![number], &scope),
        }
    }
}

/// Enqueues the evaluation of the cells that depend on the finished cell `number` through
/// `needs-cell`.
pub fn notify_paired_cells(context: &mut RunContext, number: CellNumber) {
    let graph = &*context.graph;
    let cell = graph.get_cell(number);
    let id = cell.state.node;
    for dependent in graph.get_job(id).dependants.iter().map(|&job| NodeId { job, ..id }) {
        let pairings = graph.get_node(dependent).pairings.iter();
        for Pairing { axes, .. } in pairings.filter(|pairing| pairing.dependency == id.job) {
            let group = pairing::find_matching_cells(graph, id, axes, &cell.matrix);
            if group.is_none_or(|group| pairing::is_group_finished(graph, &group))
                && let Some(cells) =
                    pairing::find_matching_cells(graph, dependent, axes, &cell.matrix)
            {
                let task = Task::EvaluateCells(dependent, cells.to_vec());
                context.shared.tasks.push_back((context.run, task));
            }
        }
    }
}

fn explain_skipped_job(graph: &Graph, id: NodeId, scope: &Scope) -> (Conclusion, String) {
    if let Some(cancel) = &graph.get_cell(id.caller).state.cancel {
        return (Conclusion::Cancelled, cancel.reason.clone());
    }
    let results = scope
        .contexts
        .get("needs")
        .entries()
        .map(|(job, need)| (job, need.get("result").to_text()));
    let dependency_reason = results
        .filter(|(_, result)| result != "success")
        .map(|(job, result)| format!("it needs {job}, whose result is {result}"))
        .next();
    let reason = match dependency_reason {
        Some(reason) => reason,
        None if scope.status.success => "its condition is false".into(),
        None => "a transitive dependency did not succeed".into(),
    };
    (Conclusion::Skipped, reason)
}
