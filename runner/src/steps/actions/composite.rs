//! A loaded composite action, whose steps the job's sequencer runs.

use anyhow::{Result, ensure};
use gridci_lang::action::Runs;
use gridci_lang::expr::Scope;
use gridci_lang::workflow::Step;
use gridci_lang::{Problem, Template, Value};

use super::{ActionInstance, ActionLocation, JobActions};
use crate::steps::{ActiveStep, StepError};
use crate::sys::Env;

const MAX_DEPTH: usize = 9;

/// Fails if a composite action at `depth` exceeds the nesting limit. The outermost has depth 1.
pub(super) fn check_depth(depth: usize) -> Result<()> {
    ensure!(depth <= MAX_DEPTH, "composite actions may be nested at most {MAX_DEPTH} deep");
    Ok(())
}

pub struct CompositeAction(ActionInstance);

impl CompositeAction {
    pub(super) fn new(instance: ActionInstance) -> Self {
        Self(instance)
    }

    pub fn get_location(&self) -> &ActionLocation {
        &self.0.location
    }

    pub fn get_steps(&self) -> &[Step] {
        self.get_definition().0
    }

    /// Returns the `inputs` context of the action's steps. Fails if `step`, which uses the action,
    /// is nested too deeply.
    pub fn resolve_inputs(&self, step: &ActiveStep) -> Result<Value, StepError> {
        check_depth(step.depth + 1)?;
        Ok(self.0.resolve_inputs(&step.scope)?)
    }

    pub fn evaluate_outputs(&self, scope: &Scope) -> Result<Env, Problem> {
        let outputs = self.get_definition().1.iter();
        outputs
            .map(|(name, value)| Ok((name.clone(), value.evaluate(scope)?.to_string())))
            .collect()
    }

    /// Schedules the action's post step, if it defines one, after those of its steps.
    pub fn schedule_post_step(self, step: &ActiveStep, actions: &mut JobActions) {
        actions.schedule_post_hook(step, self.0);
    }

    /// Returns the action's steps and outputs.
    fn get_definition(&self) -> (&[Step], &[(String, Template)]) {
        match &self.0.action.runs {
            Runs::Composite { steps, outputs } => (steps, outputs),
            Runs::Node { .. } | Runs::Docker { .. } => (&[], &[]),
        }
    }
}
