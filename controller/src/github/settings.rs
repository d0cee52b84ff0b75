//! The `github` section of the controller's configuration.

use std::collections::BTreeMap;
use std::time::Duration;

use gridci_common::settings::deserialize_duration;
use gridci_lang::workflow::Patterns;
use serde::Deserialize;

use crate::auth::{PatternError, validate_patterns};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The parts of the controller's configuration that the GitHub integration uses.
pub struct GitHubConfig {
    /// The value of `github-url`.
    pub server_url: String,
    pub public_url: Option<String>,
    pub settings: Settings,
}

#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error(transparent)]
    InvalidPattern(#[from] PatternError),
    #[error(
        "workflows-folder must be a directory inside the repository, such as .gridci/workflows, but is '{0}'"
    )]
    InvalidWorkflowsDirectory(String),
    #[error("poll-interval must be at least {MIN_POLL_INTERVAL:?}, but is {0:?}")]
    PollIntervalTooShort(Duration),
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    /// If not empty, overrides the repositories stored by `gridci github setup`.
    pub repositories: Vec<String>,
    #[serde(rename = "workflows-folder")]
    pub workflows_directory: String,
    /// File name patterns of the workflows that may run. If `None`, all workflows may run.
    pub workflows: Option<Patterns>,
    /// If true, runs get no secrets or write access, and their checks have distinct names.
    #[serde(rename = "shadow")]
    pub is_shadow_mode: bool,
    #[serde(deserialize_with = "deserialize_duration")]
    pub poll_interval: Duration,
    /// The events that are enabled for forks even though their runs have access to secrets.
    pub fork_events: Vec<ForkEvent>,
    /// Protection rules, keyed by repository pattern and then by environment name.
    pub environments: BTreeMap<String, BTreeMap<String, Environment>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ForkEvent {
    PullRequestTarget,
    WorkflowRun,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Environment {
    pub branches: Option<Patterns>,
    pub tags: Option<Patterns>,
    pub reviewers: Vec<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            repositories: Vec::new(),
            workflows_directory: ".github/workflows".into(),
            workflows: None,
            is_shadow_mode: false,
            poll_interval: Duration::from_secs(15),
            fork_events: Vec::new(),
            environments: BTreeMap::new(),
        }
    }
}

impl Settings {
    pub(crate) fn validate(&self) -> Result<(), SettingsError> {
        validate_patterns(&self.repositories)?;
        validate_patterns(&Vec::from_iter(self.environments.keys().cloned()))?;
        let is_inside_repository = self
            .get_workflows_directory()
            .split('/')
            .all(|component| !matches!(component, "" | "." | ".."));
        if !is_inside_repository {
            return Err(SettingsError::InvalidWorkflowsDirectory(self.workflows_directory.clone()));
        }
        if self.poll_interval < MIN_POLL_INTERVAL {
            return Err(SettingsError::PollIntervalTooShort(self.poll_interval));
        }
        Ok(())
    }

    pub(super) fn get_workflows_directory(&self) -> &str {
        self.workflows_directory.trim_start_matches("./").trim_end_matches('/')
    }

    /// Returns true if `file_name` is a workflow file that the `workflows` setting allows.
    pub(super) fn is_workflow_enabled(&self, file_name: &str) -> bool {
        (file_name.ends_with(".yml") || file_name.ends_with(".yaml"))
            && self.workflows.as_ref().is_none_or(|patterns| patterns.matches(file_name))
    }

    /// Returns the name of a summary check. `subject` is a workflow's file name, or `approval`.
    pub(super) fn format_check_name(&self, subject: &str) -> String {
        format!("gridci{} / {subject}", if self.is_shadow_mode { " shadow" } else { "" })
    }
}

impl Environment {
    pub(super) fn is_ref_allowed(&self, git_ref: &str) -> bool {
        let matches_ref = |patterns: &Option<Patterns>, prefix| {
            patterns
                .as_ref()
                .zip(git_ref.strip_prefix(prefix))
                .is_some_and(|(patterns, name)| patterns.matches(name))
        };
        (self.branches.is_none() && self.tags.is_none())
            || matches_ref(&self.branches, "refs/heads/")
            || matches_ref(&self.tags, "refs/tags/")
    }
}
