//! Runs a step's process with its environment variables, environment files and workflow commands.

use anyhow::{Result, ensure};

use super::env_files::EnvFiles;
use super::{ProcessRuntime, StepContext, StepError, StepResult};
use crate::exec::Invocation;
use crate::exec::container::ActionContainer;
use crate::sys::Env;

/// Linux fails `execve` if an environment variable is longer than this.
const MAX_VARIABLE_BYTES: usize = 128 * 1024 - 2;

pub(super) enum Process {
    /// Runs on the host, or in the job container if there is one.
    Direct {
        argv: Vec<String>,
        directory: String,
    },
    Container(ActionContainer),
}

/// Runs `process` and collects its results. `extra_env` overrides all other variables.
pub(super) async fn run_process(
    context: &mut StepContext<'_>,
    process: Process,
    extra_env: Env,
) -> Result<StepResult, StepError> {
    let StepContext { step, console, workspace, .. } = *context;
    let files = context.environment.env_files.create_files(workspace)?;
    let env = build_process_env(context, &process, &files, extra_env).await?;
    console.begin_process(
        env.get("ACTIONS_ALLOW_UNSECURE_COMMANDS")
            .is_some_and(|value| value.eq_ignore_ascii_case("true")),
    );
    let ProcessRuntime { executor, containers, toolkit, .. } = context.runtime;
    let exit_code = match process {
        Process::Direct { argv, directory } => {
            let path = context.environment.get_added_path().to_vec();
            executor.run(Invocation { argv, env, path, directory }, &step.stop_token).await
        }
        Process::Container(action) => {
            containers.run_action(action, env, executor, toolkit, &step.stop_token).await
        }
    };
    let mut results = console.end_process();
    // A background process may still have a file open and write to it during the next step.
    let can_reuse_files = !containers.is_in_use() && executor.is_idle();
    let environment = &mut *context.environment;
    let modified_files = environment.env_files.release_files(files, can_reuse_files, workspace);
    environment.read_env_files(modified_files, &mut results, workspace, console);
    environment.apply_results(&mut results, console);
    Ok(StepResult {
        exit_code: Some(exit_code?),
        has_failed: results.has_failed,
        outputs: results.outputs,
        state: results.state,
    })
}

async fn build_process_env(
    context: &mut StepContext<'_>,
    process: &Process,
    files: &EnvFiles,
    extra_env: Env,
) -> Result<Env> {
    let mut env = context.environment.build_env(&context.step.env);
    for property in ["action", "action_path", "action_repository", "action_ref"] {
        let value = context.step.get_github_property(property);
        if !value.is_empty() {
            env.insert(format!("GITHUB_{}", property.to_uppercase()), value);
        }
    }
    env.extend(
        files.iter().map(|(kind, path)| (kind.format_variable_name(), path.step_path.clone())),
    );
    let ProcessRuntime { executor, toolkit, gpu_visibility, .. } = context.runtime;
    if context.job.requires_id_token && matches!(process, Process::Direct { .. }) {
        let toolkit_env = executor.connect_toolkit(toolkit).await?;
        env.extend(
            toolkit_env.into_iter().filter(|(name, _)| name.starts_with("ACTIONS_ID_TOKEN")),
        );
    }
    env.extend(extra_env);
    env.values_mut().for_each(|value| context.token.replace_previous_values(value));
    if let Some(gpu_visibility) = gpu_visibility {
        gpu_visibility.apply_to_env(&mut env);
    }
    for (name, value) in &env {
        ensure!(
            name.len() + value.len() <= MAX_VARIABLE_BYTES,
            "the variable {name} is larger than Linux's limit of 128 KiB"
        );
        ensure!(
            !name.contains(['=', '\0']) && !value.contains('\0'),
            "the variable '{name}' cannot be passed to a process: it contains a NUL byte, or its name contains '='"
        );
    }
    Ok(env)
}
