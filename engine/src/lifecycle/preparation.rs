//! Evaluates a cell's name, runner labels, timeouts and environment.

use std::time::Duration;

use chrono::TimeDelta;
use gridci_lang::expr::Scope;
use gridci_lang::workflow::{Concurrency, MAX_TIMEOUT, Steps, Timeout};
use gridci_lang::{CellTuning, Problem, Value, request};
use gridci_proto::CellNumber;

use super::{CellError, RunContext, admission, completion, expansion, tuning};
use crate::graph::{Graph, pairing, permissions};
use crate::model::{CellState, NodeId, Phase, Priority};
use crate::state::Task;

/// Prepares `cells` of job `id`, whose `if` is true, and queues them for admission under
/// `max-parallel`.
pub fn prepare_cells(context: &mut RunContext, id: NodeId, cells: Vec<CellNumber>, scope: &Scope) {
    let max_parallel = context.get_cell(cells[0]).state.get_max_parallel();
    for &number in &cells {
        let reason =
            Some(format!("waiting for another cell to finish, as max-parallel is {max_parallel}"));
        context.update_cell(number, |cell| (cell.phase, cell.reason) = (Phase::Throttled, reason));
    }
    for number in cells {
        let cell = context.get_cell(number);
        let scope = scope
            .clone()
            .with_context("matrix", &cell.matrix)
            .with_context("strategy", cell.state.build_strategy_context());
        if let Err(error) = prepare_cell(context, number, &scope) {
            completion::fail_cell(context, number, error);
        }
    }
    context.enqueue_task(Task::AdmitCells(id));
}

/// Evaluates all settings of cell `number` that the controller needs for scheduling.
fn prepare_cell(
    context: &mut RunContext,
    number: CellNumber,
    scope: &Scope,
) -> Result<(), CellError> {
    let id = context.get_cell(number).state.node;
    let bundle = context.graph.bundle.clone();
    let file = &bundle.files[context.graph.calls[&id.caller].file_index];
    let job = &file.workflow.jobs[id.job];
    let to_error = |problem: Problem| CellError::from_problem(file, problem);
    if let Some(name) = job.evaluate_name(scope).map_err(to_error)? {
        let name = expansion::qualify_name(context.graph, id, &name);
        context.update_cell(number, |cell| cell.name = name);
    }
    let concurrency = Concurrency::evaluate(&job.concurrency, scope).map_err(to_error)?;
    admission::add_concurrency_group(context, number, concurrency)?;
    if let Some(steps) = job.as_steps() {
        let state = context.get_cell(number).state.clone();
        let state = evaluate_settings(steps, scope, state).map_err(to_error)?;
        let tuning = tuning::evaluate_tuning(context, file, &job.id, steps, scope)?;
        tuning::record_gpu_request(context, &tuning.labels);
        let spec = &context.graph.spec;
        let protection = context.graph.get_protection(&state);
        let state = CellState {
            priority: Priority::from_event(&spec.github.get("event_name").to_text()),
            locality_keys: build_locality_keys(context, number, steps, scope),
            is_untrusted: spec.is_from_fork,
            awaits_approval: protection.is_some_and(|protection| !protection.reviewers.is_empty()),
            ..apply_tuning(tuning, state)
        };
        // The state is stored even for a rejected cell, because the report shows its labels.
        let result = check_cell(context.graph, steps, &state);
        context.update_cell(number, |cell| cell.state = state);
        return result;
    }
    let callee = context
        .graph
        .get_callee_index(number)
        .and_then(|index| bundle.files[index].workflow.triggers.call_interface.as_ref());
    if let Some((call, callee)) = job.as_call().zip(callee) {
        // The controller does not mask secrets, so the message must not contain a value.
        let message = "cannot evaluate the expression for this secret".into();
        permissions::resolve_secrets_context(context.graph, number)
            .map_err(|problem| to_error(Problem { message, ..problem }))?;
        let inputs = call.evaluate_inputs(callee, scope).map_err(to_error)?;
        context.update_cell(number, |cell| cell.state.inputs = inputs);
    }
    expansion::instantiate_call(context, number)
}

fn evaluate_settings(steps: &Steps, scope: &Scope, state: CellState) -> Result<CellState, Problem> {
    let evaluate_timeout = |timeout: &Timeout| {
        Ok(convert_timeout(timeout.evaluate(scope)?.duration.unwrap_or(MAX_TIMEOUT)))
    };
    Ok(CellState {
        environment: steps.evaluate_environment(scope)?,
        is_containerized: !steps.container.is_absent(),
        timeout: evaluate_timeout(&steps.timeout)?,
        cancel_timeout: evaluate_timeout(&steps.cancel_timeout)?,
        continue_on_error: matches!(steps.continue_on_error.evaluate(scope)?, Value::Bool(true)),
        ..state
    })
}

fn apply_tuning(tuning: CellTuning, state: CellState) -> CellState {
    CellState {
        no_output_timeout: convert_timeout(
            tuning.no_output_timeout.unwrap_or_default().min(MAX_TIMEOUT),
        ),
        labels: tuning.labels,
        junit_patterns: tuning.junit_patterns,
        inferred_gpus: tuning.inferred_gpus,
        max_retries: tuning.max_retries,
        is_safe_to_retry: tuning.is_safe_to_retry,
        ..state
    }
}

/// Checks that gridci supports the job's features and labels, and that its environment allows the
/// run's ref.
fn check_cell(graph: &Graph, steps: &Steps, state: &CellState) -> Result<(), CellError> {
    let is_unsupported_os = |label: &&String| {
        matches!(label.to_lowercase().split(['-', '.']).next(), Some("windows" | "macos"))
    };
    if let Some(label) = state.labels.iter().find(is_unsupported_os) {
        return Err(CellError::UnsupportedOs { label: label.clone() });
    }
    if !steps.snapshot.is_absent() {
        return Err(CellError::UnsupportedSnapshot);
    }
    request::check_labels(&state.labels)?;
    match (graph.get_protection(state), &state.environment) {
        (Some(protection), Some(environment)) if !protection.is_ref_allowed => {
            let git_ref = graph.spec.github.get("ref").to_string();
            Err(CellError::RefNotAllowed { environment: environment.clone(), git_ref })
        }
        _ => Ok(()),
    }
}

/// Returns the locality keys of cell `number`: its repository, its container image, and the
/// artifacts of its dependencies.
fn build_locality_keys(
    context: &RunContext,
    number: CellNumber,
    steps: &Steps,
    scope: &Scope,
) -> Vec<String> {
    let cell = context.get_cell(number);
    let container = steps.container.evaluate(scope).unwrap_or_default();
    let image = Some(if container.is_primitive() { &container } else { container.get("image") })
        .filter(|image| image.is_truthy());
    // Hashes the image name, because it is untrusted input of unbounded length.
    let image = image.map(|image| format!("image {:016x}", crate::compute_hash(image.to_text())));
    let artifacts = context.graph.get_job(cell.state.node).needs.iter().take(4).map(|&need| {
        let first_paired_cell = pairing::find_paired_cells(context.graph, cell, need)
            .map_or(CellNumber::ROOT, |paired_cells| paired_cells[0]);
        format!("artifacts {} {} {need} {first_paired_cell}", context.run, cell.state.node.caller)
    });
    [context.graph.spec.source.repository.to_lowercase()]
        .into_iter()
        .chain(image)
        .chain(artifacts)
        .collect()
}

/// Converts `timeout` to the millisecond precision that it is stored with.
fn convert_timeout(timeout: Duration) -> TimeDelta {
    gridci_proto::decode_duration(timeout.as_millis().try_into().unwrap_or(i64::MAX))
}
