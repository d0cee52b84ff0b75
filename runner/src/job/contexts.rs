//! The contexts that are available to a job's expressions.

use std::sync::Arc;

use anyhow::{Context, Result};
use gridci_lang::expr::{Scope, Status};
use gridci_lang::workflow::STEP_DEBUG;
use gridci_lang::{Object, Value};
use tokio::time::Instant;

use super::plan::{JobPlan, JobSecrets};
use crate::steps::JobState;
use crate::steps::actions::ActionLocation;
use crate::steps::files::hash_files;
use crate::sys::Env;
use crate::workspace::{TEMP_DIRECTORY, Workspace};

/// The name of the file in `RUNNER_TEMP` that contains the event payload.
pub(super) const EVENT_FILE: &str = "event.json";

/// The properties of the `github` context that are also exported as job-wide `GITHUB_*` variables.
const GITHUB_VARIABLES: &str = "actor actor_id api_url base_ref event_name event_path graphql_url head_ref job ref \
    ref_name ref_protected ref_type repository repository_id repository_owner repository_owner_id retention_days \
    run_attempt run_id run_number server_url sha triggering_actor workflow workflow_ref workflow_sha workspace";

/// The execution state of one list of steps: the job's or a composite action's.
#[derive(Default)]
pub(super) struct Frame {
    /// The `steps` context.
    pub steps: Value,
    /// `None` for the job's top-level steps.
    pub action: Option<EnclosingAction>,
    /// The merged `env` of the enclosing steps.
    pub env: Env,
    /// The ids of the enclosing steps, joined by dots.
    pub step_path: String,
    pub depth: usize,
    pub has_failed: bool,
    /// True if the step that uses the composite action continues after a cancellation.
    pub should_ignore_cancellation: bool,
    pub deadline: Option<Instant>,
}

/// The composite action that defines the steps of a [`Frame`].
pub(super) struct EnclosingAction {
    pub inputs: Value,
    pub location: ActionLocation,
}

impl Frame {
    pub fn get_status(&self, is_cancelled: bool) -> Status {
        let is_stopped = is_cancelled && !self.should_ignore_cancellation;
        Status {
            success: !self.has_failed && !is_stopped,
            failure: self.has_failed && !is_stopped,
            cancelled: is_cancelled,
        }
    }
}

/// The value of `job.status`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum JobStatus {
    Success,
    Failure,
    Cancelled,
}

impl JobStatus {
    fn as_str(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Failure => "failure",
            Self::Cancelled => "cancelled",
        }
    }
}

/// The job-wide contexts: `github`, `runner`, `secrets` and those that the controller evaluated.
pub(super) struct Contexts(Value);

impl Contexts {
    pub fn new(plan: &JobPlan) -> Result<Self> {
        let mut contexts = Self(gridci_lang::parse_internal_json(&plan.contexts_json)?);
        contexts.update_github(|github| {
            github.set("job", plan.job_id);
            github.set("token", plan.secrets.get_assigned_token());
        });
        contexts.0.set("secrets", plan.secrets.build_context(None));
        Ok(contexts)
    }

    pub fn get_github_property(&self, property: &str) -> &Value {
        self.0.get("github").get(property)
    }

    /// Returns true if step debug logging is enabled. The secret takes precedence over the
    /// variable.
    pub fn is_debug_enabled(&self) -> bool {
        let settings = ["secrets", "vars"].map(|context| self.0.get(context).get(STEP_DEBUG));
        let setting = settings.into_iter().find(|setting| !setting.is_null());
        setting.is_some_and(|setting| setting.to_text().trim().eq_ignore_ascii_case("true"))
    }

    pub fn set_token(&mut self, token: &str, secrets: &JobSecrets) {
        self.0.set("secrets", secrets.build_context(Some(token)));
        self.update_github(|github| github.set("token", token));
    }

    /// Sets the properties that describe the runner and the workspace, with paths that are valid
    /// for the job's steps.
    pub fn set_runner(
        &mut self,
        name: &str,
        tool_cache: String,
        workspace: &Workspace,
    ) -> Result<()> {
        let repository = workspace.get_repository_path();
        let temp_directory = workspace.resolve_path(TEMP_DIRECTORY).step_path;
        let parent_directory = repository
            .relative_path
            .parent()
            .context("GITHUB_WORKSPACE has no parent directory")?;
        self.update_github(|github| {
            github.set("workspace", &repository.step_path);
            github.set("event_path", format!("{temp_directory}/{EVENT_FILE}"));
        });
        let mut runner = Object::from_iter([
            ("name", name.to_owned()),
            ("os", "Linux".into()),
            ("arch", if cfg!(target_arch = "aarch64") { "ARM64" } else { "X64" }.into()),
            ("environment", "self-hosted".into()),
            ("temp", temp_directory),
            ("tool_cache", tool_cache),
            ("workspace", workspace.resolve_path(parent_directory).step_path),
        ]);
        if self.is_debug_enabled() {
            runner.set("debug", "1");
        }
        self.0.set("runner", runner);
        Ok(())
    }

    /// Returns the job-wide `GITHUB_*` and `RUNNER_*` variables that mirror the contexts.
    pub fn iter_variables(&self) -> impl Iterator<Item = (String, String)> {
        let github_variables = GITHUB_VARIABLES.split_whitespace().map(|key| {
            (format!("GITHUB_{}", key.to_uppercase()), self.get_github_property(key).to_string())
        });
        let runner_properties = self.0.get("runner").entries();
        let runner_variables = runner_properties
            .map(|(key, value)| (format!("RUNNER_{}", key.to_uppercase()), value.to_string()));
        github_variables.chain(runner_variables)
    }

    /// Sets the properties of the `github` context that describe the step `id` of `frame`.
    pub fn set_step(&mut self, id: &str, frame: &Frame, state: &JobState) {
        let location = frame.action.as_ref().map(|action| &action.location);
        let remote = location.and_then(|location| location.remote.as_ref());
        let top_level_id = frame.step_path.split('.').next().filter(|id| !id.is_empty());
        self.update_github(|github| {
            github.set("action", top_level_id.unwrap_or(id));
            github
                .set("action_path", location.map_or("", |location| &location.directory.step_path));
            github.set("action_repository", remote.map_or("", |remote| &remote.repository));
            github.set("action_ref", remote.map_or("", |remote| &remote.git_ref));
            github.set("action_status", if frame.has_failed { "failure" } else { "success" });
            for (kind, path) in state.environment.env_files.list_next_files(&state.workspace) {
                github.set(kind.get_property_name(), path.step_path);
            }
        });
    }

    /// Builds the expression scope for a step of `frame`. `step_env` overrides the job's `env`.
    pub fn build_scope(
        &self,
        state: &JobState,
        status: JobStatus,
        frame: &Frame,
        step_env: &Env,
    ) -> Scope {
        let mut job = state.runtime.containers.get_context();
        job.set("status", status.as_str());
        job.set("check_run_id", state.job.key.cell.0 as usize);
        let workspace = state.workspace.clone();
        let scope = Scope {
            contexts: self.0.clone(),
            status: frame.get_status(status == JobStatus::Cancelled),
            hash_files: Some(Arc::new(move |patterns| {
                tokio::task::block_in_place(|| hash_files(&workspace, patterns))
                    .map_err(|error| format!("hashFiles: {error:#}").into())
            })),
        };
        let steps =
            if frame.steps.is_null() { Object::default().into() } else { frame.steps.clone() };
        let variables = state.environment.variables.iter().chain(step_env);
        let env = Object::from_iter(variables).into_case_sensitive();
        let scope =
            scope.with_context("job", job).with_context("steps", steps).with_context("env", env);
        match &frame.action {
            Some(action) => scope.with_context("inputs", &action.inputs),
            None => scope,
        }
    }

    fn update_github(&mut self, update: impl FnOnce(&mut Value)) {
        let mut github = self.0.get("github").clone();
        // Drop the other reference so that `github` is modified in place instead of copied.
        self.0.set("github", Value::Null);
        update(&mut github);
        self.0.set("github", github);
    }
}
