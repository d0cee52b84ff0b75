//! Runs a Docker action in a dedicated container.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::env::{ContainerCommand, ContainerEnv};
use super::gpus::NO_GPU_ARGUMENT;
use super::group::ContainerGroup;
use super::mounts::create_bind_mount;
use super::relay::Relay;
use super::{Engine, Mount};
use crate::exec::Executor;
use crate::exec::supervisor::Launch;
use crate::sys::Env;
use crate::toolkit::Toolkit;
use crate::workspace::{
    HOME_DIRECTORY, HOME_IN_CONTAINER, ROOT_IN_CONTAINER, WORKSPACE_IN_ACTION, Workspace,
    WorkspacePath, normalize_path,
};

/// The image and command of a Docker action.
pub struct ActionContainer {
    /// Either `docker://IMAGE` or the path of a Dockerfile relative to `directory`.
    pub image: String,
    pub directory: WorkspacePath,
    pub entrypoint: Option<String>,
    pub arguments: Vec<String>,
}

/// An action container that is ready to start.
pub(super) struct PreparedAction {
    pub container_name: String,
    /// The engine command that runs the container.
    pub launch: Launch,
    /// Must be kept until the container has exited.
    pub relay: Option<Relay>,
}

/// The container whose network namespace an action joins, because it relays to the toolkit
/// endpoint.
struct ActionNetwork {
    container: String,
    toolkit_env: Env,
    /// `None` if `container` is the job container, which owns its relay.
    relay: Option<Relay>,
}

/// Pulls or builds the image of `action`, and prepares its network, variables and mounts.
pub(super) async fn prepare_action(
    group: &mut ContainerGroup,
    action: ActionContainer,
    env: Env,
    executor: &mut Executor,
    toolkit: &mut Toolkit,
) -> Result<PreparedAction> {
    let scope = group.scope.clone();
    let workspace = &scope.workspace;
    let container_name = format!("{}-{}", scope.label, group.generate_name("action"));
    let image = match action.image.starts_with("docker://") {
        true => scope.pull_image(&action.image, None).await?,
        false => build_image(group, &action).await?,
    };
    group.cleanup_image = Some(image.clone());
    let network = prepare_network(group, &container_name, &image, executor, toolkit).await?;

    let volume_env = scope
        .volumes
        .iter()
        .filter_map(|volume| Some((volume.variable.clone()?, volume.container_path.clone())));
    let env = env
        .into_iter()
        .map(|(name, value)| (name, to_action_path(workspace, &value)))
        .chain(network.toolkit_env)
        .chain(volume_env)
        .chain([("HOME".into(), HOME_IN_CONTAINER.into())])
        .collect();
    let ContainerEnv { arguments: env_arguments, engine_env, deferred_env } =
        group.prepare_env(&env)?;
    let command = ContainerCommand { entrypoint: action.entrypoint, arguments: action.arguments };
    let command = group.prepare_command(&image, command, deferred_env).await?;
    let repository = prepare_mount_source(group, &workspace.get_repository_path())?;
    let home = prepare_mount_source(group, &workspace.resolve_path(HOME_DIRECTORY))?;

    let mut arguments = vec![
        "run".to_owned(),
        "--rm".to_owned(),
        format!("--name={container_name}"),
        format!("--label={}", scope.label),
        format!("--network=container:{}", network.container),
        format!("--workdir={WORKSPACE_IN_ACTION}"),
        Mount::new_writable(repository, WORKSPACE_IN_ACTION).to_argument(),
    ];
    arguments.extend(scope.prepare_step_mounts(home)?.into_iter().chain(env_arguments));
    arguments.extend(scope.visibility.as_ref().map(|_| NO_GPU_ARGUMENT.to_owned()));
    arguments.extend(command);
    let client_env = Engine::get_client_env().into_iter().chain(engine_env).collect();
    let launch = Launch::new_unconfined(group.engine.build_argv(arguments), client_env);
    Ok(PreparedAction { container_name, launch, relay: network.relay })
}

/// Uses the job container's network if there is one. Otherwise starts a relay container of `image`.
async fn prepare_network(
    group: &ContainerGroup,
    action_name: &str,
    image: &str,
    executor: &mut Executor,
    toolkit: &mut Toolkit,
) -> Result<ActionNetwork> {
    if let Some(container) = executor.get_container().map(|container| container.id.clone()) {
        let toolkit_env = executor.connect_toolkit(toolkit).await?;
        return Ok(ActionNetwork { container, toolkit_env, relay: None });
    }
    let socket = toolkit.listen_on_socket(&group.scope.workspace)?;
    let container = format!("{action_name}-relay");
    let mut options = vec!["--interactive".into(), format!("--name={container}")];
    options.extend(group.get_network_argument());
    let relay =
        Relay::start(group.build_helper_container(image, options, &["relay", &socket])).await?;
    let toolkit_env = toolkit.build_variables(relay.port)?;
    Ok(ActionNetwork { container, toolkit_env, relay: Some(relay) })
}

/// Returns a path to the directory `workspace_path` that the job cannot redirect. A bind mount is
/// needed only if the job is less privileged than the runner.
fn prepare_mount_source(
    group: &mut ContainerGroup,
    workspace_path: &WorkspacePath,
) -> Result<PathBuf> {
    if !group.scope.has_job_user {
        return group.scope.workspace.canonicalize_path(workspace_path);
    }
    let name = group.generate_name("mount");
    create_bind_mount(&group.scope.workspace, workspace_path, &group.scope.private_directory, &name)
}

/// If `value` is a path in `workspace`, returns the corresponding path in an action's container.
/// Otherwise returns `value` unchanged.
fn to_action_path(workspace: &Workspace, value: &str) -> String {
    let path_mappings = [
        (workspace.get_repository_path().step_path, WORKSPACE_IN_ACTION),
        (workspace.resolve_path("").step_path.trim_end_matches('/').to_owned(), ROOT_IN_CONTAINER),
    ];
    let mapped_path = path_mappings.iter().find_map(|(step_prefix, container_prefix)| {
        value
            .strip_prefix(step_prefix)
            .filter(|suffix| suffix.is_empty() || suffix.starts_with('/'))
            .map(|suffix| format!("{container_prefix}{suffix}"))
    });
    mapped_path.unwrap_or_else(|| value.to_owned())
}

/// Builds the action's Dockerfile and returns the image ID. Repeated builds use the engine's layer
/// cache.
async fn build_image(group: &mut ContainerGroup, action: &ActionContainer) -> Result<String> {
    let workspace = group.scope.workspace.clone();
    let source =
        workspace.resolve_path(normalize_path(&action.directory.relative_path.join(&action.image)));
    let directory = workspace.resolve_path(source.relative_path.parent().unwrap_or(Path::new("")));
    let build_context = prepare_mount_source(group, &directory)?;
    let id_file = group.generate_private_path("image");
    // Copy the Dockerfile, because the engine would follow a symlink out of the workspace.
    let dockerfile = id_file.with_extension("Dockerfile");
    fs::write(&dockerfile, workspace.read_step_file(&source.host_path)?)?;
    let arguments = [
        "build".into(),
        format!("--iidfile={}", id_file.display()),
        format!("--file={}", dockerfile.display()),
        build_context.to_string_lossy().into_owned(),
    ];
    group.engine.run_logged(&arguments, &group.scope.console).await?;
    Ok(fs::read_to_string(id_file)?.trim().to_owned())
}
