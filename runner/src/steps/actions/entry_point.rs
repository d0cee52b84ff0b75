//! Runs one entry point of a Node or Docker action.

use anyhow::Context;
use gridci_lang::Value;
use gridci_lang::action::Runs;

use super::ActionInstance;
use super::node::get_node_command;
use crate::exec::container::ActionContainer;
use crate::steps::process::{Process, run_process};
use crate::steps::{StepContext, StepError, StepResult};
use crate::sys::Env;

/// Runs the entry point `hook` of `instance`, or its main entry point if `hook` is `None`.
pub async fn run_entry_point(
    context: &mut StepContext<'_>,
    instance: &ActionInstance,
    hook: Option<&str>,
) -> Result<StepResult, StepError> {
    let StepContext { step, workspace, .. } = *context;
    let inputs = instance.resolve_inputs(&step.scope)?;
    let mut env = build_action_env(instance, &inputs);
    let process = match &instance.action.runs {
        Runs::Node { major_version, main } => {
            let node_command = get_node_command(context, *major_version);
            let Some(node_command) = step.stop_token.run_until_cancelled(node_command).await else {
                return Ok(StepResult::default());
            };
            let directory = workspace.resolve_path(&instance.location.directory.relative_path);
            let script = format!("{}/{}", directory.step_path, hook.unwrap_or(main));
            let runtime = &mut *context.runtime;
            env.extend(runtime.executor.connect_toolkit(&mut runtime.toolkit).await?);
            Process::Direct {
                argv: [node_command?, vec![script]].concat(),
                directory: workspace.get_repository_path().step_path,
            }
        }
        Runs::Docker { image, entrypoint, args, env: default_env } => {
            let scope = step.scope.clone().with_context("inputs", &inputs);
            let get_input =
                |name| Some(inputs.get(name).to_string()).filter(|text| !text.is_empty());
            let arguments = if args.is_absent() {
                shlex::split(&get_input("args").unwrap_or_default())
                    .context("the input 'args' has an unclosed quote")?
            } else {
                args.evaluate(&scope)?.items().iter().map(Value::to_string).collect()
            };
            let step_env = context.environment.build_env(&step.env);
            let default_env = default_env.evaluate(&scope)?;
            env.extend(default_env.text_entries().filter(|(name, _)| !step_env.contains_key(name)));
            Process::Container(ActionContainer {
                image: image.clone(),
                directory: instance.location.directory.clone(),
                entrypoint: hook
                    .map(str::to_owned)
                    .or(entrypoint.clone())
                    .or(get_input("entrypoint")),
                arguments,
            })
        }
        Runs::Composite { .. } => return Ok(StepResult::default()),
    };
    run_process(context, process, env).await
}

/// Returns the variables that pass `inputs`, the saved state and the repository to the action.
fn build_action_env(instance: &ActionInstance, inputs: &Value) -> Env {
    let input_variables = inputs
        .text_entries()
        .map(|(name, value)| (format!("INPUT_{}", name.replace(' ', "_").to_uppercase()), value));
    let state_variables =
        instance.state.iter().map(|(name, value)| (format!("STATE_{name}"), value.clone()));
    let remote_variables = instance.location.remote.iter().flat_map(|remote| {
        [
            ("GITHUB_ACTION_REPOSITORY".into(), remote.repository.clone()),
            ("GITHUB_ACTION_REF".into(), remote.git_ref.clone()),
        ]
    });
    input_variables.chain(state_variables).chain(remote_variables).collect()
}
