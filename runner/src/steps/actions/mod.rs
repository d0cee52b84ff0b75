//! Runs a `uses` step: resolves and loads the action, and runs it as a built-in, Node or Docker
//! action. A composite action is returned to the caller, which sequences its steps.

mod composite;
mod entry_point;
mod fetch;
mod load;
mod node;
mod rules;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use gridci_git::Store;
use gridci_lang::action::{Action, Runs};
use gridci_lang::expr::Scope;
use gridci_lang::workflow::{Remote, Uses};
use gridci_lang::{Object, Problem, Template, Value};

use super::builtins::BuiltIn;
use super::hooks::{Hook, HookStep, PostSteps, PreHook, PreStepContinuation};
use super::{ActiveStep, StepContext, StepError, StepResult};
use crate::host::single_flight::SingleFlightCache;
use crate::sys::Env;
use crate::workspace::WorkspacePath;
pub use composite::CompositeAction;
pub(super) use entry_point::run_entry_point;
use load::load_action;
pub use load::prefetch_actions;
pub use node::query_node_version;
pub use rules::ActionResolver;
use rules::Target;

/// Runner-wide caches of resolved action refs, action archives and Node programs.
#[derive(Default)]
pub struct ActionCache {
    /// A tag or branch is resolved once per run, so all jobs of the run use the same commit.
    resolved_refs: SingleFlightCache<String>,
    archives: SingleFlightCache<()>,
    node_programs: SingleFlightCache<node::NodeProgram>,
}

/// The state that the actions of one job share.
#[derive(Default)]
pub struct JobActions {
    /// The pre hooks that [`prefetch_actions`] found, in step order.
    pub pre_hooks: Vec<PreHook>,
    pub post_steps: PostSteps,
    /// Maps each checkout directory to the store and the commit that it was cloned from.
    pub(super) checkouts: HashMap<PathBuf, (Store, String)>,
    /// The job's copy of each action repository or directory.
    copies: HashMap<String, WorkspacePath>,
    /// The state that pre steps saved, keyed by step path.
    saved_states: HashMap<String, Env>,
    /// The command that runs each major version of Node, with paths that are valid for the job's
    /// steps.
    node_commands: HashMap<u32, Vec<String>>,
}

impl JobActions {
    /// Stores the `state` that a pre step saved, and schedules the action's post step.
    pub fn finish_pre_step(&mut self, continuation: PreStepContinuation, state: Env) {
        if let Some(mut post_step) = continuation.post_step {
            if let Hook::Post { instance, .. } = &mut post_step.hook {
                instance.state = state.clone();
            }
            self.post_steps.schedule_step(post_step);
        }
        self.saved_states.insert(continuation.step_path, state);
    }

    /// Schedules the post hook of `instance`, which `step` has run, if the action defines one.
    fn schedule_post_hook(&mut self, step: &ActiveStep, instance: ActionInstance) {
        if let Some(post_hook) = &instance.action.post {
            let condition = post_hook.condition.clone();
            let hook = Hook::Post { step_path: step.step_path.clone(), instance };
            self.post_steps.schedule_step(HookStep::new_post(step, condition, hook));
        }
    }
}

/// The directory of an action in the workspace, and the repository that it was fetched from.
#[derive(Clone)]
pub struct ActionLocation {
    pub directory: WorkspacePath,
    /// `None` for a local action.
    pub remote: Option<Remote>,
}

/// An action together with the inputs and state of the step that uses it.
#[derive(Clone)]
pub struct ActionInstance {
    pub(super) action: Arc<Action>,
    pub(super) with: Value,
    location: ActionLocation,
    state: Env,
}

impl ActionInstance {
    fn new(action: Action, location: ActionLocation) -> Self {
        Self { action: action.into(), with: Value::Null, location, state: Env::new() }
    }

    /// Returns the step's `with` values, and the action's defaults for the remaining inputs. All
    /// values are strings.
    fn resolve_inputs(&self, scope: &Scope) -> Result<Value, Problem> {
        let mut inputs: Object = self.with.entries().collect();
        for input in &self.action.inputs {
            if inputs.get(&input.name).is_none() {
                inputs.set(&input.name, input.default.evaluate(scope)?.to_string());
            }
        }
        Ok(inputs.into())
    }
}

/// The result of [`run_action`].
pub enum ActionOutcome {
    Finished(StepResult),
    /// The caller must run the action's steps, and then call
    /// [`CompositeAction::schedule_post_step`].
    Composite(CompositeAction),
}

pub async fn run_action(
    context: &mut StepContext<'_>,
    uses: &Uses,
    with: &Template,
) -> Result<ActionOutcome, StepError> {
    let StepContext { step, console, .. } = *context;
    let with = with.evaluate(&step.scope)?;
    let resolver = ActionResolver::new(context.shared_resources, context.job);
    let (target, log_message) = resolver.resolve_target(uses, step.parent_action.as_ref());
    if let Some(log_message) = log_message {
        console.log_line(log_message);
    }
    if let Target::Uses(uses) = &target
        && let Some(built_in) = BuiltIn::select(uses, &with, step, console)
    {
        return Ok(ActionOutcome::Finished(built_in.run(context, with).await?));
    }
    let load_result = step.stop_token.run_until_cancelled(load_action(context, &target)).await;
    let Some(mut instance) = load_result.transpose()?.flatten() else {
        return Ok(ActionOutcome::Finished(StepResult::default()));
    };
    instance.with = with;
    let action = instance.action.clone();
    for input in action.inputs.iter().filter(|input| !instance.with.get(&input.name).is_null()) {
        if let Some(message) = &input.deprecation_message {
            console.log_warning(format!("the input '{}' is deprecated: {message}", input.name));
        }
    }
    match context.actions.saved_states.remove(&step.step_path) {
        Some(state) => instance.state = state,
        None if action.pre.is_some() => console.log_warning(format!(
            "the pre step of {uses} is not run, because the action is not known when the job starts"
        )),
        None => {}
    }
    if matches!(action.runs, Runs::Composite { .. }) {
        return Ok(ActionOutcome::Composite(CompositeAction::new(instance)));
    }
    let result = run_entry_point(context, &instance, None).await;
    instance.state.extend(result.iter().flat_map(|result| result.state.clone()));
    context.actions.schedule_post_hook(step, instance);
    result.map(ActionOutcome::Finished)
}
