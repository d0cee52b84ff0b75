//! Pre and post steps, which actions schedule to run before a job's first step or after its last.

use gridci_lang::expr::Scope;
use gridci_lang::workflow::Uses;
use gridci_lang::{Condition, Template};

use super::actions::{ActionInstance, run_entry_point};
use super::builtins::{CacheSpec, run_cache_save_hook};
use super::{ActiveStep, StepContext, StepError, StepName, StepResult};
use crate::sys::Env;

/// The operation of a pre or post step.
pub enum Hook {
    Pre(ActionInstance),
    Post { step_path: String, instance: ActionInstance },
    SaveCache(CacheSpec),
}

/// A pre or post step that is ready to run.
pub struct HookStep {
    pub name: String,
    pub condition: Condition,
    pub env: Env,
    pub exposes_secret: bool,
    pub hook: Hook,
}

impl HookStep {
    /// Creates a post step for `step`.
    pub(super) fn new_post(step: &ActiveStep, condition: Condition, hook: Hook) -> Self {
        Self {
            name: format!("Post {}", step.name),
            condition,
            env: step.env.clone(),
            exposes_secret: step.exposes_secret,
            hook,
        }
    }
}

/// The pending post steps of a job, which run in LIFO order.
#[derive(Default)]
pub struct PostSteps(Vec<HookStep>);

impl PostSteps {
    /// Adds `post_step`. The post hook of an action replaces the entry that its pre step added, if
    /// any.
    pub(super) fn schedule_step(&mut self, post_step: HookStep) {
        let has_same_step_path =
            |other_step: &&mut HookStep| match (&post_step.hook, &other_step.hook) {
                (Hook::Post { step_path, .. }, Hook::Post { step_path: other_path, .. }) => {
                    step_path == other_path
                }
                _ => false,
            };
        match self.0.iter_mut().find(has_same_step_path) {
            Some(existing_step) => *existing_step = post_step,
            None => self.0.push(post_step),
        }
    }

    pub fn pop(&mut self) -> Option<HookStep> {
        self.0.pop()
    }
}

/// An action that has a pre hook, with the unevaluated settings of the step that uses it.
pub struct PreHook {
    pub env: Template,
    pub(super) name: Template,
    pub(super) uses: Uses,
    pub(super) with: Template,
    pub(super) step_path: String,
    pub(super) condition: Condition,
    pub(super) instance: ActionInstance,
}

/// The data that [`JobActions::finish_pre_step`](super::actions::JobActions::finish_pre_step)
/// needs once a pre step has run.
pub struct PreStepContinuation {
    pub(super) step_path: String,
    /// The action's post step, which runs even if its main step is never reached.
    pub(super) post_step: Option<HookStep>,
}

impl PreHook {
    /// Evaluates the step's settings in `scope`. No step has run yet, so a setting that cannot be
    /// evaluated is treated as absent.
    pub fn create_pre_step(
        self,
        scope: &Scope,
        env: Env,
        exposes_secret: bool,
    ) -> (HookStep, PreStepContinuation) {
        let Self { step_path, condition, mut instance, .. } = self;
        instance.with = self.with.evaluate(scope).unwrap_or_default();
        let name = match self.name.evaluate(scope).unwrap_or_default().to_string() {
            name if name.is_empty() => StepName::Derived(self.uses.to_string()),
            name => StepName::Explicit(name),
        };
        let should_run = condition.evaluate(scope) == Ok(true);
        let post_step =
            instance.action.post.as_ref().filter(|_| should_run).map(|post_hook| HookStep {
                name: format!("Post {name}"),
                condition: post_hook.condition.clone(),
                env: env.clone(),
                exposes_secret,
                hook: Hook::Post { step_path: step_path.clone(), instance: instance.clone() },
            });
        let hook = Hook::Pre(instance);
        let pre_step =
            HookStep { name: format!("Pre {name}"), condition, env, exposes_secret, hook };
        (pre_step, PreStepContinuation { step_path, post_step })
    }
}

pub async fn run_hook(context: &mut StepContext<'_>, hook: &Hook) -> Result<StepResult, StepError> {
    let (instance, definition) = match hook {
        Hook::Pre(instance) => (instance, &instance.action.pre),
        Hook::Post { instance, .. } => (instance, &instance.action.post),
        Hook::SaveCache(spec) => return Ok(run_cache_save_hook(context, spec).await?),
    };
    run_entry_point(context, instance, definition.as_ref().map(|hook| &*hook.entrypoint)).await
}
