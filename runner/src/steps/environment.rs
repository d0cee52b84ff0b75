//! The environment that a job's steps inherit and extend: variables, `PATH` and step summaries.

use anyhow::{Result, ensure};
use gridci_lang::Value;

use super::env_files::{EnvFileKind, EnvFilePool, EnvFiles, parse_env_file};
use crate::log::{CommandResults, Console};
use crate::sys::Env;
use crate::workspace::Workspace;

const MAX_SUMMARIES: usize = 20;

/// The mutable environment of one job.
#[derive(Default)]
pub struct JobEnvironment {
    /// The default variables, which describe the run, the runner and the volumes.
    pub default_variables: Env,
    /// The `env` context: the workflow's and the job's variables, and those that steps have added.
    pub variables: Env,
    /// The merged `defaults.run` of the workflow and the job.
    pub run_defaults: Value,
    pub env_files: EnvFilePool,
    /// The directories that steps have added to `PATH`, newest first.
    path: Vec<String>,
    /// The masked summary text of the current top-level step.
    summary: String,
    summary_count: usize,
    generated_name_count: u32,
}

impl JobEnvironment {
    pub fn take_summary(&mut self) -> String {
        std::mem::take(&mut self.summary)
    }

    pub(super) fn get_added_path(&self) -> &[String] {
        &self.path
    }

    /// Returns a file name that starts with `prefix` and is unique within the job.
    pub(super) fn generate_file_name(&mut self, prefix: &str) -> String {
        self.generated_name_count += 1;
        format!("{prefix}-{}", self.generated_name_count)
    }

    /// Returns the variables for a step with `step_env`. A workflow can override `CI`, but not the
    /// default `GITHUB_*` and `RUNNER_*` variables.
    pub(super) fn build_env(&self, step_env: &Env) -> Env {
        let is_protected = |name: &str| name.starts_with("GITHUB_") || name.starts_with("RUNNER_");
        let (protected_variables, overridable_variables): (Vec<_>, Vec<_>) =
            self.default_variables.iter().partition(|(name, _)| is_protected(name));
        let variables = overridable_variables
            .into_iter()
            .chain(&self.variables)
            .chain(step_env)
            .chain(protected_variables);
        [("CI".to_owned(), "true".to_owned())]
            .into_iter()
            .chain(variables.map(|(name, value)| (name.clone(), value.clone())))
            .collect()
    }

    /// Merges the content of the modified `files` into `results`. A malformed file fails the step,
    /// unless it is the summary.
    pub(super) fn read_env_files(
        &mut self,
        files: EnvFiles,
        results: &mut CommandResults,
        workspace: &Workspace,
        console: &Console,
    ) {
        for (kind, path) in files {
            let read_result = workspace.read_file(&path, kind.get_max_bytes()).and_then(|text| {
                self.merge_env_file(kind, &text.unwrap_or_default(), results, console)
            });
            if let Err(error) = read_result {
                console.log_error(format!("{}: {error:#}", kind.format_variable_name()));
                results.has_failed |= kind != EnvFileKind::Summary;
            }
        }
    }

    /// Moves the variables and the `PATH` entries from `results` into the environment.
    pub(super) fn apply_results(&mut self, results: &mut CommandResults, console: &Console) {
        for (name, value) in std::mem::take(&mut results.env) {
            if name.eq_ignore_ascii_case("NODE_OPTIONS") {
                console.log_error("NODE_OPTIONS cannot be set through GITHUB_ENV, and is ignored");
            } else {
                self.variables.insert(name, value);
            }
        }
        for directory in std::mem::take(&mut results.path) {
            self.path.retain(|existing_directory| *existing_directory != directory);
            self.path.insert(0, directory);
        }
    }

    fn merge_env_file(
        &mut self,
        kind: EnvFileKind,
        text: &str,
        results: &mut CommandResults,
        console: &Console,
    ) -> Result<()> {
        match kind {
            EnvFileKind::Env => parse_env_file(text, &mut results.env)?,
            EnvFileKind::Output => parse_env_file(text, &mut results.outputs)?,
            EnvFileKind::State => parse_env_file(text, &mut results.state)?,
            EnvFileKind::Path => {
                results.path.extend(text.lines().filter(|line| !line.is_empty()).map(str::to_owned))
            }
            EnvFileKind::Summary if text.is_empty() => {}
            EnvFileKind::Summary => {
                self.summary_count += 1;
                ensure!(
                    self.summary_count <= MAX_SUMMARIES,
                    "a job is limited to {MAX_SUMMARIES} step summaries"
                );
                self.summary += &console.mask(text);
            }
        }
        Ok(())
    }
}
