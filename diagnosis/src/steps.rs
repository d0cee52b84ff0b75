//! Collects the causes of failed steps. Step boundaries and outcomes come from the caller if it
//! reports them, and otherwise from GitHub's step markers in the log.

use std::mem::take;

use crate::interpreter::Interpreter;
use crate::{Cause, Kind};

const MAX_CAUSES: usize = 20;

#[derive(Default)]
pub struct StepTracker {
    pub current_step: Interpreter,
    causes: Vec<Cause>,
    /// Whether the caller reports step boundaries, in which case markers in the log are ignored.
    has_explicit_steps: bool,
    /// Whether the log has an error annotation for the current step.
    has_error_annotation: bool,
}

impl StepTracker {
    pub fn start_step(&mut self) {
        (self.has_explicit_steps, self.has_error_annotation) = (true, false);
        self.current_step = Interpreter::default();
    }

    pub fn end_step(&mut self, has_failed: Option<bool>) {
        let mut step = take(&mut self.current_step);
        self.has_error_annotation = false;
        if let Some(root_cause) = self.causes.first()
            && matches!(root_cause.kind, Kind::Test | Kind::Crash | Kind::Timeout | Kind::Other)
            && let Some(fault) = step.find_gpu_fault()
        {
            self.causes.insert(0, fault);
        } else {
            self.causes.extend(step.into_causes(has_failed));
        }
        self.causes.truncate(MAX_CAUSES);
    }

    pub fn handle_exit(&mut self) {
        if !self.has_explicit_steps {
            self.end_step(Some(true));
        }
    }

    pub fn handle_annotation(&mut self) {
        self.has_error_annotation = !self.has_explicit_steps;
    }

    /// Ends the current step at a step marker in the log.
    pub fn handle_boundary(&mut self) {
        if !self.has_explicit_steps {
            self.end_step(Some(self.has_error_annotation));
        }
    }

    pub fn finish(mut self) -> Vec<Cause> {
        self.end_step(self.has_error_annotation.then_some(true));
        self.causes
    }
}
