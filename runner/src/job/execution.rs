//! Runs the phases of a job in order: setup, pre steps, steps, post steps, outputs and cleanup.

use std::sync::Arc;

use anyhow::{Result, ensure};
use gridci_lang::{Object, Value, Workflow};
use gridci_proto::{Assignment, Usage};

use super::contexts::Frame;
use super::failure::FailedStep;
use super::findings::{DiagnosisInput, read_tests};
use super::plan::JobPlan;
use super::resources::JobResources;
use super::sequencer::Sequencer;
use super::setup::JobSetup;
use super::token::TokenRenewer;
use super::{JobHost, JobLease, SupervisorPool};
use crate::exec::Shutdown;
use crate::log::Console;
use crate::steps::{JobState, ProcessRuntime};
use crate::sys::Env;

const MAX_OUTPUT_BYTES: usize = 1 << 20;

/// The result of running a job's steps.
pub(super) struct JobResult {
    /// The job's outputs, or the error that prevented its setup or their evaluation.
    pub outputs: Result<Value>,
    pub first_failure: Option<FailedStep>,
    pub diagnosis_input: DiagnosisInput,
    pub cleanup: CleanupResult,
}

pub(super) struct CleanupResult {
    pub usage: Usage,
    pub has_unkillable_process: bool,
}

/// Runs the job in `assignment`, and then removes its containers and kills its processes.
pub(super) async fn execute_job(
    host: &JobHost,
    lease: &dyn JobLease,
    assignment: Assignment,
    resources: &JobResources,
    console: &Console,
) -> Result<JobResult> {
    let source = &assignment.workflow_source;
    let parse_workflow = async { anyhow::Ok(Arc::new(Workflow::parse(source)?)) };
    let workflow = host.workflows.get_or_try_init(source.clone(), parse_workflow).await?;
    let plan = JobPlan::new(&workflow, assignment, lease.get_info())?;
    let setup = JobSetup { plan: &plan, host, lease, resources, console };
    let mut sequencer = setup.create_sequencer()?;

    let mut diagnosis_input = DiagnosisInput::default();
    let outputs = run_phases(&setup, &mut sequencer, &mut diagnosis_input).await;
    lease.finalize_result();
    let Sequencer { state, reporter, .. } = sequencer;
    diagnosis_input.logged_exit_codes = reporter.logged_exit_codes;
    let cleanup = clean_up_job(state, resources, &host.supervisors).await;
    Ok(JobResult { outputs, first_failure: reporter.first_failure, diagnosis_input, cleanup })
}

/// Runs every phase before cleanup, and returns the job's outputs.
async fn run_phases(
    setup: &JobSetup<'_>,
    sequencer: &mut Sequencer<'_>,
    diagnosis_input: &mut DiagnosisInput,
) -> Result<Value> {
    let plan = setup.plan;
    let mut frame = Frame::default();
    let mut renewer = TokenRenewer::new(plan, &setup.lease.get_cancellation().kill_token);
    renewer.request_initial_token(&mut sequencer.contexts, &mut sequencer.state).await?;
    setup.prepare_job(sequencer, &mut frame).await?;
    run_pre_steps(sequencer, &mut frame, plan.secrets.has_guarded_secret()).await;
    for step in &plan.definition.steps {
        renewer.renew_token(&mut sequencer.contexts, &mut sequencer.state).await;
        sequencer.run_step(step, &mut frame).await;
    }
    if !plan.junit_patterns.is_empty() {
        let step = sequencer.create_anonymous_step(&frame, Env::new());
        let context = &mut sequencer.state.create_step_context(&step);
        diagnosis_input.test_summary = read_tests(context, &plan.junit_patterns).await;
    }
    while let Some(post_step) = sequencer.state.actions.post_steps.pop() {
        renewer.renew_token(&mut sequencer.contexts, &mut sequencer.state).await;
        sequencer.run_hook_step(post_step, &mut frame).await;
    }
    let outputs = plan.definition.outputs.evaluate(&sequencer.build_scope(&frame, &frame.env))?;
    filter_outputs(&outputs, setup.console)
}

async fn run_pre_steps(sequencer: &mut Sequencer<'_>, frame: &mut Frame, exposes_secret: bool) {
    for pre_hook in std::mem::take(&mut sequencer.state.actions.pre_hooks) {
        // No step has run yet, so only the contexts that exist at job start have values.
        let env = pre_hook.env.evaluate(&sequencer.build_scope(frame, &frame.env));
        let env: Env = env.unwrap_or_default().text_entries().collect();
        let scope = sequencer.build_scope(frame, &env);
        let (pre_step, continuation) = pre_hook.create_pre_step(&scope, env, exposes_secret);
        let result = sequencer.run_hook_step(pre_step, frame).await;
        sequencer.state.actions.finish_pre_step(continuation, result.state);
    }
}

/// Returns the `outputs` that contain no secret. Fails if all outputs exceed [`MAX_OUTPUT_BYTES`].
fn filter_outputs(outputs: &Value, console: &Console) -> Result<Value> {
    let (mut public_outputs, mut total_bytes) = (Object::default(), 0);
    for (name, value) in outputs.text_entries() {
        total_bytes += name.len() + value.len();
        ensure!(
            total_bytes <= MAX_OUTPUT_BYTES,
            "the job's outputs are larger than the limit of {} MiB",
            MAX_OUTPUT_BYTES >> 20
        );
        if console.contains_secret(&value) {
            console.log_warning(format!(
                "the output '{name}' is withheld, because it may contain a secret"
            ));
        } else {
            public_outputs.set(&name, value);
        }
    }
    Ok(public_outputs.into())
}

/// Removes the job's containers and kills its processes.
async fn clean_up_job(
    state: JobState<'_>,
    resources: &JobResources,
    supervisors: &SupervisorPool,
) -> CleanupResult {
    let ProcessRuntime { mut executor, containers, toolkit, .. } = state.runtime;
    drop(toolkit);
    // For a container job, the host can measure only the container engine's client, so usage is
    // read from the container.
    let container_usage = executor.finish_container();
    containers.remove(resources.is_workspace_retained()).await;
    let Shutdown { usage, has_unkillable_process, supervisor } =
        executor.shut_down(resources.cgroup.as_ref()).await;
    if let Some(supervisor) = supervisor {
        supervisors.release(supervisor);
    }
    if resources.is_workspace_retained() {
        let path = state.workspace.get_repository_path().host_path;
        state.console.log_line(format!("The workspace is kept in {}", path.display()));
    }
    CleanupResult { usage: container_usage.unwrap_or(usage), has_unkillable_process }
}
