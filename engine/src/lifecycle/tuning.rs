//! Resolves the tuning of a cell: the labels and GPUs that its runner must have, and its retries.

use std::collections::BTreeMap;

use gridci_lang::expr::Scope;
use gridci_lang::gpu_inference::infer_gpus;
use gridci_lang::request::Request;
use gridci_lang::workflow::Steps;
use gridci_lang::{CellTuning, File, request};
use gridci_proto::CellNumber;

use super::{CellError, RunContext};
use crate::graph::needs;
use crate::model::NodeId;

/// Returns the tuning of job `job_id` of `file`, including all labels that its runner must have.
pub fn evaluate_tuning(
    context: &RunContext,
    file: &File,
    job_id: &str,
    steps: &Steps,
    scope: &Scope,
) -> Result<CellTuning, CellError> {
    let config = &context.shared.config;
    let runs_on =
        steps.evaluate_labels(scope).map_err(|problem| CellError::from_problem(file, problem))?;
    let tuning = context.graph.bundle.tuning.evaluate_for_cell(&file.origin, job_id, scope);
    let tuning = tuning.map_err(CellError::Tuning)?;
    let mut labels = request::merge_labels(runs_on.clone(), &config.labels, tuning.labels);
    let mut inferred_gpus = None;
    if let Some(simulated_labels) = &config.simulated_labels {
        labels = map_to_simulated_labels(&labels, simulated_labels);
    } else if Request::new(&labels).iter_gpu_labels().next().is_none() {
        let options = steps.evaluate_container_options(scope);
        inferred_gpus = infer_gpus(runs_on.iter().chain(&labels), &options);
    }
    Ok(CellTuning { labels, inferred_gpus, ..tuning })
}

/// Returns the plain names of those `labels` that the simulated fleet has, or of all `labels` if it
/// has none of them.
fn map_to_simulated_labels(
    labels: &[String],
    simulated_labels: &BTreeMap<String, String>,
) -> Vec<String> {
    let fleet_labels: Vec<_> = labels
        .iter()
        .filter_map(|label| simulated_labels.get(&label.to_lowercase()))
        .cloned()
        .collect();
    if fleet_labels.is_empty() {
        labels.iter().map(|label| request::to_plain_label(label)).collect()
    } else {
        fleet_labels
    }
}

/// Predicts the tuning of the blocked cell `number`. A reusable workflow call is assumed to have
/// the tuning of its last job.
pub fn predict_tuning(context: &RunContext, number: CellNumber) -> Option<CellTuning> {
    let graph = &*context.graph;
    let id = graph.get_cell(number).state.node;
    let (mut file, mut job) = (graph.get_file(id.caller), graph.get_job(id));
    let mut scope = needs::build_cell_scope(graph, number);
    if let Some(call) = job.as_call() {
        file = &graph.bundle.files[graph.get_callee_index(number)?];
        let interface = file.workflow.triggers.call_interface.as_ref()?;
        scope = graph.build_workflow_scope(&call.evaluate_inputs(interface, &scope).ok()?);
        job = &file.workflow.jobs[*file.workflow.topological_order.last()?];
    }
    evaluate_tuning(context, file, &job.id, job.as_steps()?, &scope).ok()
}

/// Returns true while the run's jobs without a GPU key use the runner's GPUs without a lease.
pub fn is_gpu_sharing_enabled(context: &RunContext) -> bool {
    context.shared.config.shares_gpus && !context.graph.has_gpu_request
}

/// Disables GPU sharing for the run if `labels` request a GPU.
pub fn record_gpu_request(context: &mut RunContext, labels: &[String]) {
    context.graph.has_gpu_request |=
        is_gpu_sharing_enabled(context) && Request::new(labels).gpus > 0;
}

/// Disables GPU sharing for the run if a cell of the blocked job `id` will request a GPU.
pub fn record_predicted_gpu_requests(context: &mut RunContext, id: NodeId) {
    if is_gpu_sharing_enabled(context) {
        for number in context.graph.get_node(id).cells.clone() {
            let labels = predict_tuning(context, number).unwrap_or_default().labels;
            record_gpu_request(context, &labels);
        }
    }
}
