//! The evaluated settings of a running step, and its result.

use std::fmt;

use gridci_lang::Problem;
use gridci_lang::expr::Scope;
use tokio_util::sync::CancellationToken;

use super::actions::ActionLocation;
use crate::exec::ExecError;
use crate::sys::Env;

const DERIVED_NAME_PREFIX: &str = "Run ";

/// The evaluated settings and the cancellation token of a running step.
pub struct ActiveStep {
    pub name: StepName,
    /// The ids of the enclosing steps and of this step, joined by dots.
    pub step_path: String,
    /// The number of enclosing composite actions.
    pub depth: usize,
    /// The location of the innermost enclosing composite action.
    pub parent_action: Option<ActionLocation>,
    pub scope: Scope,
    /// The step's `env`, merged with that of the enclosing steps.
    pub env: Env,
    /// Cancelled on a timeout, or on a job cancellation unless the step's condition is still true
    /// afterwards.
    pub stop_token: CancellationToken,
    pub exposes_secret: bool,
}

impl ActiveStep {
    pub fn is_top_level(&self) -> bool {
        self.depth == 0
    }

    pub fn get_github_property(&self, property: &str) -> String {
        self.scope.contexts.get("github").get(property).to_string()
    }
}

/// Appends `id` to `parent_path`, which is empty for a top-level step.
pub fn join_step_path(parent_path: &str, id: &str) -> String {
    if parent_path.is_empty() { id.to_owned() } else { format!("{parent_path}.{id}") }
}

/// The display name of a step.
pub enum StepName {
    Explicit(String),
    /// The name of an unnamed step, derived from its action or from the first line of its script.
    Derived(String),
}

impl StepName {
    /// Returns true if the name displays all of `script`, so that echoing it would be redundant.
    pub(super) fn displays_script(&self, script: &str) -> bool {
        match self {
            Self::Derived(first_line) => first_line == script,
            Self::Explicit(name) => name.strip_prefix(DERIVED_NAME_PREFIX) == Some(script),
        }
    }
}

impl fmt::Display for StepName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Explicit(name) => formatter.write_str(name),
            Self::Derived(subject) => write!(formatter, "{DERIVED_NAME_PREFIX}{subject}"),
        }
    }
}

/// The result of a step that has executed, successfully or not.
#[derive(Default)]
pub struct StepResult {
    pub exit_code: Option<i32>,
    /// True if the step fails regardless of `exit_code`.
    pub has_failed: bool,
    pub outputs: Env,
    /// The state that the action saved for its later hooks.
    pub state: Env,
}

/// An error that prevented a step from producing a [`StepResult`].
#[derive(Debug, thiserror::Error)]
pub enum StepError {
    #[error(transparent)]
    Expression(#[from] Problem),
    #[error(transparent)]
    Exec(#[from] ExecError),
    #[error("{0:#}")]
    Other(anyhow::Error),
}

impl From<anyhow::Error> for StepError {
    fn from(error: anyhow::Error) -> Self {
        Self::Other(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn name_displays_script_only_if_it_contains_all_of_it() {
        assert!(StepName::Derived("make".into()).displays_script("make"));
        assert!(StepName::Explicit("Run make".into()).displays_script("make"));
        assert!(!StepName::Derived("make".into()).displays_script("make\nmake test"));
        assert!(!StepName::Explicit("make".into()).displays_script("make"));
    }
}
