//! Runs a job's steps one at a time: evaluates each step's settings, executes it and records its
//! result.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use gridci_lang::expr::Scope;
use gridci_lang::workflow::{EvaluatedTimeout, Step, StepKind};
use gridci_lang::{Condition, Problem, Template, Value};
use gridci_proto::Conclusion;
use itertools::Itertools;
use tokio::time::Instant;

use super::JobLease;
use super::contexts::{Contexts, EnclosingAction, Frame, JobStatus};
use super::guard::GuardedStep;
use super::plan::JobSecrets;
use super::reporter::StepReporter;
use crate::log::Console;
use crate::steps::actions::{ActionOutcome, CompositeAction, run_action};
use crate::steps::hooks::{Hook, HookStep, run_hook};
use crate::steps::{
    ActiveStep, JobState, SetupStep, StepError, StepName, StepResult, join_step_path, run_script,
};
use crate::sys::Env;

/// Runs the steps of one job.
pub(super) struct Sequencer<'a> {
    lease: &'a dyn JobLease,
    secrets: &'a JobSecrets,
    pub contexts: Contexts,
    pub state: JobState<'a>,
    pub reporter: StepReporter<'a>,
}

/// The operation that a step executes after it has started.
enum Operation<'a> {
    Workflow(&'a StepKind),
    Hook(&'a Hook),
    Setup(SetupStep<'a>),
}

/// The report and the result of a step that has ended or was skipped.
struct FinishedStep {
    report: gridci_proto::Step,
    result: StepResult,
}

impl<'a> Sequencer<'a> {
    pub fn new(
        lease: &'a dyn JobLease,
        secrets: &'a JobSecrets,
        contexts: Contexts,
        state: JobState<'a>,
    ) -> Self {
        Self { lease, secrets, contexts, reporter: StepReporter::new(lease, state.console), state }
    }

    /// Builds the expression scope for `frame`. `step_env` overrides the job's `env`.
    pub fn build_scope(&self, frame: &Frame, step_env: &Env) -> Scope {
        let status = if self.lease.get_cancellation().stop_token.is_cancelled() {
            JobStatus::Cancelled
        } else if self.reporter.first_failure.is_some() {
            JobStatus::Failure
        } else {
            JobStatus::Success
        };
        self.contexts.build_scope(&self.state, status, frame, step_env)
    }

    /// Creates a step of `frame` that has no name and no id.
    pub fn create_anonymous_step(&self, frame: &Frame, env: Env) -> ActiveStep {
        ActiveStep {
            name: StepName::Explicit(String::new()),
            step_path: String::new(),
            depth: frame.depth,
            parent_action: frame.action.as_ref().map(|action| action.location.clone()),
            scope: self.build_scope(frame, &env),
            env,
            stop_token: self.lease.get_cancellation().kill_token.child_token(),
            exposes_secret: false,
        }
    }

    /// Runs a step of the workflow or of a composite action. The future is boxed, because composite
    /// actions call this recursively.
    pub fn run_step<'b>(
        &'b mut self,
        definition: &'b Step,
        frame: &'b mut Frame,
    ) -> BoxFuture<'b, ()> {
        async move {
            let console = self.state.console;
            self.contexts.set_step(&definition.id, frame, &self.state);
            let (step, env_result) = self.evaluate_step(definition, frame);
            let deadline = evaluate_deadline(definition, &step.scope, console).or(frame.deadline);
            let guarded_step =
                GuardedStep { step: &step, frame, condition: &definition.condition, deadline };
            let operation = env_result.map(|()| Operation::Workflow(&definition.kind));
            let FinishedStep { mut report, result } =
                self.execute_step(guarded_step, operation).await;
            if report.outcome() == Conclusion::Failure {
                match definition.continue_on_error.evaluate(&step.scope) {
                    Ok(Value::Bool(true)) => report.set_conclusion(Conclusion::Success),
                    Ok(_) => {}
                    Err(error) => console.log_error(error.to_string()),
                }
            }
            // Drop the scope so that `frame.steps` is modified in place instead of copied.
            drop(step);
            if definition.has_explicit_id() {
                frame.steps.set(&definition.id, build_steps_entry(&report, &result.outputs));
            }
            self.finalize_step(report, frame);
        }
        .boxed()
    }

    /// Runs a step that the runner defines.
    pub async fn run_setup_step(&mut self, setup_step: SetupStep<'_>, frame: &mut Frame) {
        let step = ActiveStep {
            name: StepName::Explicit(setup_step.get_name().into()),
            exposes_secret: self.secrets.is_exposed_to_all_steps,
            ..self.create_anonymous_step(frame, Env::new())
        };
        self.run_generated_step(&step, &Condition::success(), Operation::Setup(setup_step), frame)
            .await;
    }

    /// Runs a pre or post step.
    pub async fn run_hook_step(&mut self, hook_step: HookStep, frame: &mut Frame) -> StepResult {
        let HookStep { name, condition, env, exposes_secret, hook } = hook_step;
        self.contexts.set_step("__hook", frame, &self.state);
        let step = ActiveStep {
            name: StepName::Explicit(name),
            exposes_secret,
            ..self.create_anonymous_step(frame, env)
        };
        self.run_generated_step(&step, &condition, Operation::Hook(&hook), frame).await
    }

    /// Runs a step that the workflow does not list, and that therefore has no id and no timeout.
    async fn run_generated_step(
        &mut self,
        step: &ActiveStep,
        condition: &Condition,
        operation: Operation<'_>,
        frame: &mut Frame,
    ) -> StepResult {
        let guarded_step = GuardedStep { step, frame, condition, deadline: frame.deadline };
        let FinishedStep { report, result } = self.execute_step(guarded_step, Ok(operation)).await;
        self.finalize_step(report, frame);
        result
    }

    /// Evaluates the settings of `definition`. Also returns the result of evaluating its `env`.
    fn evaluate_step(&self, definition: &Step, frame: &Frame) -> (ActiveStep, Result<(), Problem>) {
        let mut env = frame.env.clone();
        let step_env = if definition.env.is_absent() {
            Ok(Value::Null)
        } else {
            definition.env.evaluate(&self.build_scope(frame, &env))
        };
        env.extend(step_env.iter().flat_map(Value::text_entries));
        let mut step = self.create_anonymous_step(frame, env);
        step.name = evaluate_name(definition, &step.scope, self.state.console);
        step.step_path = join_step_path(&frame.step_path, &definition.id);
        step.exposes_secret =
            self.state.token.is_exposed_to_all_steps() || self.secrets.is_exposed_to(definition);
        (step, step_env.map(drop))
    }

    /// Skips the step, or starts it and waits until it ends. An error in `operation` fails the step
    /// regardless of its condition.
    async fn execute_step(
        &mut self,
        guarded_step: GuardedStep<'_>,
        operation: Result<Operation<'_>, Problem>,
    ) -> FinishedStep {
        let GuardedStep { step, condition, .. } = guarded_step;
        let mut report = self.reporter.create_report(step);
        let operation = operation
            .and_then(|operation| Ok(condition.evaluate(&step.scope)?.then_some(operation)))
            .transpose()
            .filter(|_| !step.stop_token.is_cancelled() && !guarded_step.has_timed_out());
        let Some(operation) = operation else {
            report.set_outcome(Conclusion::Skipped);
            report.set_conclusion(Conclusion::Skipped);
            return FinishedStep { report, result: StepResult::default() };
        };

        self.reporter.report_start(step, &mut report).await;
        let lease = self.lease;
        let result = match operation {
            Err(error) => Err(error.into()),
            Ok(_) if step.stop_token.is_cancelled() => Ok(StepResult::default()),
            Ok(operation) => tokio::select! {
                biased;
                never = guarded_step.enforce_limits(lease.get_cancellation()) => never,
                result = self.run_operation(&guarded_step, operation) => result,
            },
        };

        let (result, error) = match result {
            Ok(result) => (result, None),
            Err(error) => (StepResult::default(), Some(error)),
        };
        let (outcome, failure) = guarded_step.determine_outcome(&result, error);
        if let Some(failure) = failure {
            self.reporter.log_failure(failure);
        }
        report.set_outcome(outcome);
        report.set_conclusion(outcome);
        report.exit_code = result.exit_code;
        report.finished_at = Some(lease.get_info().clock.now_ms());
        FinishedStep { report, result }
    }

    async fn run_operation(
        &mut self,
        guarded_step: &GuardedStep<'_>,
        operation: Operation<'_>,
    ) -> Result<StepResult, StepError> {
        let step = guarded_step.step;
        let context = &mut self.state.create_step_context(step);
        match operation {
            Operation::Workflow(StepKind::Run { script, shell, working_directory }) => {
                run_script(context, script, shell, working_directory).await
            }
            Operation::Workflow(StepKind::Uses { action, with }) => {
                match run_action(context, action, with).await? {
                    ActionOutcome::Finished(result) => Ok(result),
                    ActionOutcome::Composite(action) => {
                        let result = self.run_composite(guarded_step, &action).await;
                        action.schedule_post_step(step, &mut self.state.actions);
                        result
                    }
                }
            }
            Operation::Hook(hook) => run_hook(context, hook).await,
            Operation::Setup(setup_step) => {
                // Box the future, so that its size is not added to that of every other step.
                let setup = Box::pin(setup_step.run(context));
                step.stop_token.run_until_cancelled(setup).await.transpose()?;
                Ok(StepResult::default())
            }
        }
    }

    async fn run_composite(
        &mut self,
        guarded_step: &GuardedStep<'_>,
        action: &CompositeAction,
    ) -> Result<StepResult, StepError> {
        let step = guarded_step.step;
        let inputs = action.resolve_inputs(step)?;
        let mut frame = Frame {
            action: Some(EnclosingAction { inputs, location: action.get_location().clone() }),
            env: step.env.clone(),
            step_path: step.step_path.clone(),
            depth: step.depth + 1,
            should_ignore_cancellation: guarded_step.should_ignore_cancellation(),
            deadline: guarded_step.deadline,
            ..Frame::default()
        };
        for definition in action.get_steps() {
            self.run_step(definition, &mut frame).await;
        }
        self.contexts.set_step("", &frame, &self.state);
        let outputs = action.evaluate_outputs(&self.build_scope(&frame, &frame.env))?;
        Ok(StepResult { has_failed: frame.has_failed, outputs, ..StepResult::default() })
    }

    fn finalize_step(&mut self, mut report: gridci_proto::Step, frame: &mut Frame) {
        frame.has_failed |= report.conclusion() == Conclusion::Failure;
        if frame.depth == 0 {
            report.summary = self.state.environment.take_summary();
            self.reporter.report_end(report);
        }
    }
}

fn evaluate_name(definition: &Step, scope: &Scope, console: &Console) -> StepName {
    let evaluate_text = |template: &Template| {
        template
            .evaluate(scope)
            .map_or_else(|_| template.to_source_text(), |value| value.to_string())
    };
    match (evaluate_text(&definition.name), &definition.kind) {
        (name, _) if !name.is_empty() => StepName::Explicit(name),
        (_, StepKind::Run { script, .. }) => {
            let masked_script = console.mask(&evaluate_text(script));
            StepName::Derived(masked_script.trim_start().lines().next().unwrap_or_default().into())
        }
        (_, StepKind::Uses { action, .. }) => StepName::Derived(action.to_string()),
    }
}

/// Returns the deadline that the step's `timeout-minutes` sets, and logs any problem with it.
fn evaluate_deadline(definition: &Step, scope: &Scope, console: &Console) -> Option<Instant> {
    match definition.timeout.evaluate(scope) {
        Ok(EvaluatedTimeout { duration, warning }) => {
            if let Some(warning) = warning {
                console.log_warning(warning);
            }
            duration.map(|timeout| Instant::now() + timeout)
        }
        Err(error) => {
            console.log_warning(format!("the step has no timeout: {error}"));
            None
        }
    }
}

/// Builds a step's entry in the `steps` context.
fn build_steps_entry(report: &gridci_proto::Step, outputs: &Env) -> Value {
    let convert_conclusion =
        |conclusion: Conclusion| Value::from(conclusion.as_str().unwrap_or_default());
    // Output names are case-insensitive, and the last value takes precedence.
    let latest_outputs = outputs.iter().rev().unique_by(|(name, _)| name.to_lowercase());
    Value::object([
        ("outputs", Value::object(latest_outputs.collect_vec().into_iter().rev())),
        ("outcome", convert_conclusion(report.outcome())),
        ("conclusion", convert_conclusion(report.conclusion())),
    ])
}
