//! Applies the operator's action rules to a step's `uses`.

use std::fmt;
use std::path::PathBuf;

use gridci_lang::workflow::{Remote, Step, StepKind, Uses};
use indexmap::IndexMap;

use super::ActionLocation;
use crate::host::config::{ActionRule, Pattern};
use crate::steps::builtins::is_built_in;
use crate::steps::{JobInfo, SharedResources};

/// The result of applying the operator's action rules to a `uses` value.
pub(super) enum Target {
    Uses(Uses),
    /// A directory on the host.
    Directory(PathBuf),
    Skip,
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Uses(uses) => uses.fmt(formatter),
            Self::Directory(directory) => directory.display().fmt(formatter),
            Self::Skip => formatter.write_str("nothing"),
        }
    }
}

/// Resolves the `uses` values of one job to their targets.
#[derive(Clone, Copy)]
pub struct ActionResolver<'a> {
    rules: &'a IndexMap<Pattern, ActionRule>,
    workflow_origin: Option<&'a Remote>,
}

impl<'a> ActionResolver<'a> {
    pub fn new(shared_resources: &'a SharedResources, job: &'a JobInfo) -> Self {
        Self {
            rules: &shared_resources.config.actions,
            workflow_origin: job.workflow_origin.as_ref(),
        }
    }

    /// Returns true if one of the job's top-level `steps` uses an action that must be fetched.
    pub fn has_remote_actions(self, steps: &[Step]) -> bool {
        steps.iter().any(|step| match &step.kind {
            StepKind::Uses { action, .. } => self.resolve_prefetch_target(action, None).is_some(),
            StepKind::Run { .. } => false,
        })
    }

    /// Applies the rules to `uses`, which appears in the composite action at `parent_action`, if
    /// any. Returns the target, and a log message if a rule matched.
    pub(super) fn resolve_target(
        self,
        uses: &Uses,
        parent_action: Option<&ActionLocation>,
    ) -> (Target, Option<String>) {
        let base_remote =
            parent_action.and_then(|location| location.remote.as_ref()).or(self.workflow_origin);
        let uses = match (uses, base_remote) {
            (Uses::SameRepository(path), Some(base_remote)) => {
                Uses::Remote(Remote { path: path.clone(), ..base_remote.clone() })
            }
            (other_uses, _) => other_uses.clone(),
        };
        let names = [
            uses.to_string(),
            if let Uses::Remote(remote) = &uses { remote.format_location() } else { String::new() },
        ];
        let matching_rule = self.rules.iter().find(|(pattern, _)| {
            names.iter().any(|name| !name.is_empty() && pattern.matches(name))
        });
        let target = match matching_rule {
            None => return (Target::Uses(uses), None),
            Some((_, ActionRule::Skip)) => {
                return (Target::Skip, Some(format!("The runner's rules skip {uses}")));
            }
            Some((_, ActionRule::Directory(directory))) => Target::Directory(directory.clone()),
            Some((_, ActionRule::Replace(replacement))) => Target::Uses(replacement.clone()),
        };
        let log_message = format!("The runner's rules replace {uses} with {target}");
        (target, Some(log_message))
    }

    /// Returns the target of `uses` if it can be fetched before the first step runs.
    pub(super) fn resolve_prefetch_target(
        self,
        uses: &Uses,
        parent_action: Option<&ActionLocation>,
    ) -> Option<Target> {
        match self.resolve_target(uses, parent_action).0 {
            Target::Skip | Target::Uses(Uses::Local(_) | Uses::Image(_)) => None,
            Target::Uses(uses) if is_built_in(&uses) => None,
            target => Some(target),
        }
    }
}
