//! The lifecycle of a leased cell: assignment, reports, and retries after the runner is lost.

use gridci_lang::{Origin, Value};
use gridci_proto::report::Event;
use gridci_proto::{
    Assignment, CellNumber, Conclusion, JobEnd, Report, TokenOffer, decode_timestamp,
};

use super::{RunContext, admission, completion, faults, tuning};
use crate::graph::permissions::TOKEN_PLACEHOLDER;
use crate::graph::{needs, permissions};
use crate::model::{Cell, CellKind, CellState, Phase};
use crate::scheduling::concurrency::GroupKey;
use crate::scheduling::placement::RunnerAllocation;
use crate::{Effect, Write};

const MAX_LOST_ATTEMPTS: u32 = 3;
/// Maximum attempts per cell, including the inexpensive attempts that were requeued before their
/// first step.
const MAX_ATTEMPTS: usize = 20;

pub fn assign_cell(context: &mut RunContext, number: CellNumber, allocation: RunnerAllocation) {
    let now = context.shared.now;
    context.update_cell(number, |cell| {
        (cell.phase, cell.reason, cell.started_at) = (Phase::Running, None, Some(now));
        (cell.runner, cell.state.runner_id) =
            (Some(allocation.runner_name), Some(allocation.runner_id));
        cell.state.gpus = allocation.gpus;
    });
    if context.get_cell(CellNumber::ROOT).started_at.is_none() {
        context.update_cell(CellNumber::ROOT, |root| root.started_at = Some(now));
    }
    send_assignment(context, number);
}

fn send_assignment(context: &mut RunContext, number: CellNumber) {
    let cell = context.get_cell(number);
    let (id, runner) = (cell.state.node, cell.state.runner_id.clone().unwrap_or_default());
    let file = context.graph.get_file(id.caller);
    let (secrets, masks) = permissions::resolve_secrets(context.graph, number);
    let permissions = permissions::resolve_permissions(context.graph, number);
    let build_token_offer = |scopes: Vec<(_, bool)>| TokenOffer {
        placeholder: TOKEN_PLACEHOLDER.into(),
        can_write: scopes.iter().any(|(_, can_write)| *can_write),
    };
    let request = cell.state.build_request();
    let assignment = Assignment {
        key: Some(context.get_cell_key(number).into()),
        token: String::new(),
        name: cell.name.clone(),
        workflow_source: file.source.to_string(),
        workflow_origin: if let Origin::Remote(remote) = &file.origin {
            remote.to_string()
        } else {
            String::new()
        },
        job_index: id.job as u32,
        contexts_json: needs::build_cell_scope(context.graph, number)
            .with_context("vars", permissions::resolve_variables(context.graph, number))
            .contexts
            .to_json(),
        secrets,
        masks,
        source: Some(context.graph.spec.source.clone()),
        timeout_ms: cell.state.timeout.num_milliseconds() as u64,
        cancel_timeout_ms: cell.state.cancel_timeout.num_milliseconds() as u64,
        is_from_fork: context.graph.spec.is_from_fork,
        gpus: cell.state.gpus.clone(),
        github_token: permissions::resolve_token_scopes(context.graph, number)
            .map(build_token_offer),
        rules_json: serde_json::to_string(&context.graph.bundle.tuning.cause_rules)
            .unwrap_or_default(),
        junit_patterns: cell.state.junit_patterns.clone(),
        controller_time_ms: Some(context.shared.now.timestamp_millis()),
        has_exclusive_host: request.requires_whole_host,
        shares_gpus: tuning::is_gpu_sharing_enabled(context)
            && request.iter_gpu_labels().next().is_none(),
        gpus_inferred_from: cell.state.inferred_gpus.as_ref().map(|gpus| gpus.source.clone()),
        no_output_timeout_ms: cell.state.no_output_timeout.num_milliseconds() as u64,
        requires_id_token: permissions.is_some_and(|permissions| permissions.can_write("id-token")),
    };
    context.shared.push_effect(runner, Effect::Assign(assignment.into()));
}

/// Reconciles the lease of cell `number` with its runner, which has reconnected.
pub fn reconcile_lease(context: &mut RunContext, number: CellNumber, is_on_runner: bool) {
    match (is_on_runner, context.get_cell(number).state.last_report_number) {
        (true, _) => {}
        // The runner never received the assignment.
        (false, 0) => send_assignment(context, number),
        (false, _) => return mark_lost(context, number, "reconnected without the job", true),
    }
    let state = &context.get_cell(number).state;
    if let (Some(runner), Some(cancel)) = (state.runner_id.clone(), &state.cancel) {
        let stop = cancel.to_stop(context.get_cell_key(number));
        context.shared.push_effect(runner, stop);
    }
}

/// Applies `report` if it is the next in sequence for cell `number`. Duplicate reports are
/// ignored.
pub fn apply_report(context: &mut RunContext, number: CellNumber, report: Report) {
    let last_number = context.get_cell(number).state.last_report_number;
    // A `JobEnd` ends the lease, so it cannot be a duplicate. A reused number means that the
    // runner's disk has lost reports.
    if report.number <= last_number && matches!(report.event, Some(Event::End(_))) {
        return mark_lost(context, number, "reconnected without the job's last reports", true);
    } else if report.number != last_number + 1 {
        return;
    }
    context.update_cell(number, |cell| {
        cell.state.last_report_number = report.number;
        cell.state.has_exposed_secret |= report.exposes_secret;
        if let Some(Event::Step(step)) = &report.event
            && step.finished_at.is_none()
        {
            cell.current_step = Some(step.name.clone());
        }
    });
    if let Some(Event::End(end)) = &report.event {
        apply_job_end(context, number, end);
    }
    context.shared.output.writes.push(Write::Report(report));
}

fn apply_job_end(context: &mut RunContext, number: CellNumber, end: &JobEnd) {
    let runner = context.get_cell(number).state.runner_id.clone().unwrap_or_default();
    end.faults.iter().for_each(|fault| context.shared.apply_gpu_fault(&runner, fault));
    if end.is_lost {
        context.update_cell(number, |cell| {
            cell.state.requires_exclusive_host |= end.requires_exclusive_host
        });
        let has_started = context.get_cell(number).current_step.is_some();
        return mark_lost(context, number, end.reason.as_deref().unwrap_or("stopped"), has_started);
    }
    let outputs: Value = serde_json::from_str(&end.outputs_json).unwrap_or_default();
    context.update_cell(number, |cell| {
        (cell.outputs, cell.finished_at) = (outputs, Some(decode_timestamp(end.finished_at)));
        cell.started_at = end.started_at.map(decode_timestamp).or(cell.started_at);
    });
    let conclusion = match end.conclusion() {
        conclusion @ (Conclusion::Success | Conclusion::Cancelled) => conclusion,
        _ => Conclusion::Failure,
    };
    faults::record_job_result(context, number, conclusion);
    let state = &context.get_cell(number).state;
    let can_retry = state.failure_count < state.max_retries
        && state.cancel.is_none()
        && (state.is_safe_to_retry || !state.has_exposed_secret);
    if conclusion == Conclusion::Failure && can_retry && !end.is_deterministic {
        context.update_cell(number, |cell| cell.state.failure_count += 1);
        return retry_cell(
            context,
            number,
            format!("unsuccessful: {}", end.reason.as_deref().unwrap_or_default()),
        );
    }
    completion::finish_cell(context, number, conclusion, end.reason.clone());
}

/// Marks cell `number` as lost and retries it if allowed. `cause` completes the sentence "the
/// runner NAME".
pub fn mark_lost(
    context: &mut RunContext,
    number: CellNumber,
    cause: &str,
    may_have_started: bool,
) {
    context.update_cell(number, |cell| {
        cell.is_lost = true;
        cell.state.lost_count += u32::from(may_have_started);
    });
    context
        .shared
        .output
        .writes
        .push(Write::AbortSteps(context.get_cell_key(number), context.shared.now));
    let cell = context.get_cell(number);
    let reason = format!("lost: the runner {} {cause}", cell.runner.as_deref().unwrap_or_default());
    let (conclusion, no_retry_reason) = if cell.state.cancel.is_some() {
        (Conclusion::Cancelled, "it was being cancelled".into())
    } else if cell.state.has_exposed_secret && !cell.state.is_safe_to_retry {
        (
            Conclusion::Failure,
            "it had started a step with access to a secret, which may have published something"
                .into(),
        )
    } else if cell.state.lost_count >= MAX_LOST_ATTEMPTS
        || cell.state.retry_reasons.len() + 1 >= MAX_ATTEMPTS
    {
        (Conclusion::Failure, format!("this was attempt {}", cell.attempt))
    } else {
        return retry_cell(context, number, reason);
    };
    completion::finish_cell(
        context,
        number,
        conclusion,
        Some(format!("{reason}; not retried, as {no_retry_reason}")),
    );
}

/// Supersedes cell `number` and enqueues a new attempt.
fn retry_cell(context: &mut RunContext, number: CellNumber, reason: String) {
    let now = context.shared.now;
    context
        .shared
        .placement
        .release_cell(context.get_cell_key(number), &context.graph.cells[&number]);
    let mut old_cell = context.get_cell(number).clone();
    old_cell.state.retry_reasons.push(reason.clone());
    context.update_cell(number, |cell| {
        (cell.phase, cell.conclusion, cell.reason) =
            (Phase::Done, Conclusion::Failure, Some(reason));
        (cell.kind, cell.finished_at) = (CellKind::Superseded, Some(now));
    });
    context.graph.remove_cell(number);
    let new_number = context.add_cell(Cell {
        attempt: old_cell.attempt + 1,
        is_lost: false,
        runner: None,
        current_step: None,
        outputs: Value::Null,
        started_at: None,
        finished_at: None,
        state: CellState {
            previous_runner_id: old_cell.state.runner_id.clone(),
            runner_id: None,
            last_report_number: 0,
            gpus: Vec::new(),
            ..old_cell.state.clone()
        },
        ..old_cell
    });
    let (old_key, new_key) = (context.get_cell_key(number), context.get_cell_key(new_number));
    for group in GroupKey::list_for_cell(&context.graph.spec, context.get_cell(new_number)) {
        context.shared.concurrency_groups.replace_member(&group, old_key, new_key);
    }
    admission::enqueue_cell(context, new_number);
}
