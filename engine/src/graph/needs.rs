//! Computes the `needs` context, the dependency status and the outcome of a job or a cell.

use gridci_lang::expr::{Scope, Status};
use gridci_lang::workflow::Job;
use gridci_lang::{Object, Value};
use gridci_proto::{CellNumber, Conclusion};
use itertools::Itertools;

use super::pairing::CellGroup;
use super::{Graph, pairing};
use crate::model::{NodeId, UpstreamStatus};

/// The result of a finished job or group of cells.
#[derive(Clone)]
pub struct Outcome {
    pub conclusion: Conclusion,
    /// The job's entry in the `needs` context.
    context: Value,
    /// The aggregate status of the job and its transitive dependencies.
    transitive_status: UpstreamStatus,
}

impl UpstreamStatus {
    fn combine_all(statuses: impl IntoIterator<Item = Self>) -> Self {
        let initial_status = Self { all_succeeded: true, any_failed: false };
        statuses.into_iter().fold(initial_status, |statuses, status| Self {
            all_succeeded: statuses.all_succeeded && status.all_succeeded,
            any_failed: statuses.any_failed || status.any_failed,
        })
    }
}

/// Like [`Graph::iter_needs`], but for cell `number`.
pub fn list_cell_needs(graph: &Graph, number: CellNumber) -> Vec<(&Job, Option<Outcome>)> {
    let cell = &graph.cells[&number];
    let id = cell.state.node;
    let needs = graph.get_job(id).needs.iter().map(|&job| NodeId { job, ..id });
    let get_outcome = |need: NodeId| match pairing::find_paired_cells(graph, cell, need.job) {
        Some(paired_cells) => pairing::is_group_finished(graph, &paired_cells)
            .then(|| get_group_outcome(graph, need, &paired_cells)),
        None => graph.get_node(need).outcome.clone(),
    };
    needs.map(|need| (graph.get_job(need), get_outcome(need))).collect()
}

/// Returns the outcome of `group`, whose cells belong to job `id` and must all have finished.
fn get_group_outcome(graph: &Graph, id: NodeId, group: &CellGroup) -> Outcome {
    let (outcome, uses_job_status) = group.outcome.get_or_init(|| {
        let iter_statuses = || group.iter().map(|number| graph.cells[number].state.upstream);
        let outcome =
            compute_outcome(graph, group, UpstreamStatus::combine_all(iter_statuses().flatten()));
        (outcome, iter_statuses().any(|status| status.is_none()))
    });
    // The job-level dependencies may finish later, so their status is not cached.
    let job_status = uses_job_status.then(|| compute_upstream_status(graph, id));
    Outcome {
        transitive_status: UpstreamStatus::combine_all(
            job_status.into_iter().chain([outcome.transitive_status]),
        ),
        ..outcome.clone()
    }
}

fn compute_upstream_status(graph: &Graph, id: NodeId) -> UpstreamStatus {
    UpstreamStatus::combine_all(
        graph.iter_needs(id).filter_map(|(_, outcome)| Some(outcome?.transitive_status)),
    )
}

/// Returns the scope for the `if` and `strategy` of job `id`.
pub fn build_job_scope(graph: &Graph, id: NodeId) -> Scope {
    build_scope_with_needs(
        graph,
        id,
        &graph.iter_needs(id).map(|(job, outcome)| (job, outcome.cloned())).collect_vec(),
    )
    .0
}

pub fn build_cell_scope(graph: &Graph, number: CellNumber) -> Scope {
    let cell = &graph.cells[&number];
    build_scope_with_needs(graph, cell.state.node, &list_cell_needs(graph, number))
        .0
        .with_context("matrix", &cell.matrix)
        .with_context("strategy", cell.state.build_strategy_context())
}

/// Returns the scope of job `id` for the given `needs`, and the aggregate status of those
/// `needs`.
pub fn build_scope_with_needs(
    graph: &Graph,
    id: NodeId,
    needs: &[(&Job, Option<Outcome>)],
) -> (Scope, UpstreamStatus) {
    let caller = &graph.cells[&id.caller];
    let iter_finished_needs =
        || needs.iter().filter_map(|(job, outcome)| Some((job, outcome.as_ref()?)));
    let upstream = UpstreamStatus::combine_all(
        iter_finished_needs().map(|(_, outcome)| outcome.transitive_status),
    );
    let is_cancelled = caller.state.cancel.is_some();
    let status = Status {
        success: !is_cancelled && upstream.all_succeeded,
        failure: upstream.any_failed,
        cancelled: is_cancelled,
    };
    let context =
        Value::object(iter_finished_needs().map(|(job, outcome)| (&job.id, &outcome.context)));
    (
        Scope {
            status,
            ..graph.build_workflow_scope(&caller.state.inputs).with_context("needs", context)
        },
        upstream,
    )
}

/// Returns true if job `id` can be given its result. All cells of a paired job can finish
/// before one of its `needs`; the job has no result until then, so that its dependents wait for
/// the same jobs as without pairing.
pub fn can_finalize_job(graph: &Graph, id: NodeId) -> bool {
    let node = graph.get_node(id);
    let has_unfinished_needs =
        !node.pairings.is_empty() && graph.iter_needs(id).any(|(_, outcome)| outcome.is_none());
    node.unfinished_count == 0
        && node.outcome.is_none()
        && !node.cells.is_empty()
        && !has_unfinished_needs
}

pub fn store_job_outcome(graph: &mut Graph, id: NodeId) {
    graph.get_node_mut(id).outcome =
        Some(compute_outcome(graph, &graph.get_node(id).cells, compute_upstream_status(graph, id)));
}

fn compute_outcome(graph: &Graph, cells: &[CellNumber], upstream: UpstreamStatus) -> Outcome {
    let cells = cells
        .iter()
        .map(|number| &graph.cells[number])
        .sorted_by_key(|cell| cell.finished_at)
        .collect_vec();
    let mut conclusion = combine_conclusions(cells.iter().map(|cell| match cell.conclusion {
        Conclusion::Failure if cell.state.continue_on_error => Conclusion::Success,
        conclusion => conclusion,
    }));
    // A dependent that requires `success` must not pass if cells were skipped because a
    // dependency failed.
    if conclusion == Conclusion::Success
        && cells.iter().any(|cell| {
            cell.conclusion == Conclusion::Skipped
                && cell.state.upstream.is_some_and(|status| !status.all_succeeded)
        })
    {
        conclusion = Conclusion::Skipped;
    }
    let mut outputs = Object::default();
    for (name, value) in cells.iter().flat_map(|cell| cell.outputs.entries()) {
        if value.is_truthy() || outputs.get(name).is_none() {
            outputs.set(name, value);
        }
    }
    let job_status = UpstreamStatus {
        all_succeeded: conclusion == Conclusion::Success,
        any_failed: conclusion == Conclusion::Failure,
    };
    let context = Value::object([
        ("result", Value::from(conclusion.as_str().unwrap_or_default())),
        ("outputs", outputs.into()),
    ]);
    Outcome {
        conclusion,
        context,
        transitive_status: UpstreamStatus::combine_all([job_status, upstream]),
    }
}

/// Returns the combined conclusion and the `jobs` context of the finished workflow that
/// `caller` calls.
pub fn compute_call_result(graph: &Graph, caller: CellNumber) -> (Conclusion, Value) {
    let jobs = graph.get_file(caller).workflow.jobs.iter().zip(&graph.calls[&caller].nodes);
    let outcomes =
        jobs.filter_map(|(job, node)| Some((&job.id, node.outcome.as_ref()?))).collect_vec();
    let conclusion = combine_conclusions(outcomes.iter().map(|(_, outcome)| outcome.conclusion));
    (conclusion, Value::object(outcomes.into_iter().map(|(id, outcome)| (id, &outcome.context))))
}

fn combine_conclusions(conclusions: impl Iterator<Item = Conclusion>) -> Conclusion {
    let get_severity = |conclusion: &Conclusion| match conclusion {
        Conclusion::Failure => 3,
        Conclusion::Cancelled => 2,
        Conclusion::Success => 1,
        Conclusion::Skipped | Conclusion::None => 0,
    };
    conclusions.max_by_key(get_severity).unwrap_or(Conclusion::Skipped)
}
