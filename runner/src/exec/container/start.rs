//! Starts a job's `container` and `services`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use gridci_lang::{Object, Value};

use super::env::{ContainerCommand, ContainerEnv};
use super::group::{ContainerGroup, Service};
use super::health::wait_until_healthy;
use super::plan::ContainerDefinition;
use super::policy::build_publish_argument;
use super::{ContainerPlan, Engine, JobContainer, Mount, gpus};
use crate::exec::Executor;
use crate::sys::Env;
use crate::workspace::{HOME_DIRECTORY, HOME_IN_CONTAINER};

/// Whether a container runs the job's steps, or is a service that is addressed by host name or by
/// host port.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ContainerRole {
    Job,
    ServiceByName,
    ServiceByPort,
}

/// The result of [`start_container`].
struct StartedContainer {
    id: String,
    image: String,
    /// For a job container, the variables that each step must set.
    step_env: Env,
}

/// Starts the containers of `plan`, and waits until the services are healthy. If `plan` has a job
/// container, `executor` runs all later steps in it.
pub(super) async fn start_plan(
    group: &mut ContainerGroup,
    plan: &ContainerPlan,
    git_directories: &[PathBuf],
    executor: &mut Executor,
) -> Result<()> {
    let mut network = String::new();
    if !plan.services.is_empty() {
        network = group.scope.label.clone();
        group.engine.run(&["network", "create", &format!("--label={network}"), &network]).await?;
        group.has_network = true;
    }
    let service_role = if plan.job.is_some() {
        ContainerRole::ServiceByName
    } else {
        ContainerRole::ServiceByPort
    };
    let mut services = Object::default();
    for (name, definition) in &plan.services {
        let id = start_service(group, name, definition, service_role)
            .await
            .with_context(|| format!("the service {name}"))?;
        group.services.push(Service { name: name.clone(), id: id.clone() });
        let ports = query_port_mappings(&group.engine, &id).await;
        let properties =
            [("id", Value::from(&id)), ("network", (&network).into()), ("ports", ports)];
        services.set(name, Value::object(properties));
    }
    let mut context = Value::object([("services", services)]);
    if let Some(definition) = &plan.job {
        let container = start_job_container(group, definition, git_directories).await?;
        context
            .set("container", Value::object([("id", container.id.clone()), ("network", network)]));
        executor.enter_container(container);
    }
    group.context = context;
    for Service { name, id } in &group.services {
        wait_until_healthy(&group.engine, id)
            .await
            .with_context(|| format!("the service {name}"))?;
    }
    Ok(())
}

/// Starts a container. `runner_options` follow the workflow's options and override them.
async fn start_container(
    group: &mut ContainerGroup,
    definition: &ContainerDefinition,
    runner_options: Vec<String>,
    mut command: ContainerCommand,
    role: ContainerRole,
) -> Result<StartedContainer> {
    let scope = group.scope.clone();
    let mut options = scope.apply_policy(|policy| definition.check_options(policy))?;
    for port in definition.get_strings("ports") {
        options
            .arguments
            .push(build_publish_argument(&port, role == ContainerRole::ServiceByName)?);
    }
    let gpu_arguments = scope.visibility.as_ref().map_or_else(Vec::new, |visibility| {
        let (access, is_service) = (&options.requested_access, role != ContainerRole::Job);
        let selected_gpus = gpus::select_gpus(visibility, access, is_service, &scope.console);
        gpus::build_arguments(&group.engine, selected_gpus, access.gpu_capabilities.as_deref())
    });
    let image = scope.pull_image(&definition.image, definition.login.as_ref()).await?;

    let ci_variables = ["CI", "GITHUB_ACTIONS"].map(|name| (name.to_owned(), "true".to_owned()));
    let env =
        ci_variables.into_iter().chain(definition.settings.get("env").text_entries()).collect();
    let ContainerEnv { arguments: env_arguments, engine_env, deferred_env } =
        group.prepare_env(&env)?;
    let (start_env, step_env) = match role {
        ContainerRole::Job => (Env::new(), deferred_env),
        ContainerRole::ServiceByName | ContainerRole::ServiceByPort => (deferred_env, Env::new()),
    };
    command.entrypoint = command.entrypoint.or(options.entrypoint);
    let command = group.prepare_command(&image, command, start_env).await?;

    let mut arguments =
        vec!["run".to_owned(), "--detach".to_owned(), format!("--label={}", scope.label)];
    arguments.extend(group.get_network_argument().filter(|_| !options.has_network));
    let arguments =
        [arguments, options.arguments, env_arguments, runner_options, gpu_arguments, command]
            .concat();
    let mut engine_command = group.engine.build_command(&arguments);
    engine_command.envs(engine_env);
    let id = group.engine.capture_output(engine_command).await?;
    Ok(StartedContainer { id, image, step_env })
}

/// Starts the service `name` and returns its container ID.
async fn start_service(
    group: &mut ContainerGroup,
    name: &str,
    definition: &ContainerDefinition,
    role: ContainerRole,
) -> Result<String> {
    let binaries_mount = group.scope.runtime.binaries.to_mount();
    let runner_options = vec![format!("--network-alias={name}"), binaries_mount.to_argument()];
    let command = ContainerCommand {
        entrypoint: definition.get_strings("entrypoint").find(|program| !program.is_empty()),
        arguments: shlex::split(&definition.settings.get("command").to_text())
            .context("its command has an unclosed quote")?,
    };
    Ok(start_container(group, definition, runner_options, command, role).await?.id)
}

async fn start_job_container(
    group: &mut ContainerGroup,
    definition: &ContainerDefinition,
    git_directories: &[PathBuf],
) -> Result<JobContainer> {
    let workspace = &group.scope.workspace;
    let home = workspace.canonicalize_path(&workspace.resolve_path(HOME_DIRECTORY))?;
    let mut runner_options = group.scope.prepare_step_mounts(home)?;
    runner_options.extend(git_directories.iter().map(|directory| {
        Mount::new_read_only(directory, &directory.to_string_lossy()).to_argument()
    }));
    runner_options
        .push(format!("--workdir={}", workspace.get_repository_path().to_container_path()));
    if definition.settings.get_path("env.HOME").is_null() {
        runner_options.push(format!("--env=HOME={HOME_IN_CONTAINER}"));
    }
    // Add the services to `/etc/hosts`, because Podman's DNS server fails lookups while another
    // job's network starts or stops.
    for Service { name, id } in &group.services {
        let address = query_address(&group.engine, id).await?;
        runner_options.extend(address.map(|address| format!("--add-host={name}:{address}")));
    }
    let init_command = group.build_helper_command(&["idle"]);
    let StartedContainer { id, image, step_env } =
        start_container(group, definition, runner_options, init_command, ContainerRole::Job)
            .await?;
    group.cleanup_image = Some(image);
    Ok(JobContainer::new(group.engine.clone(), id, group.gridci_command.clone(), step_env))
}

/// Returns the first IP address of container `id`.
async fn query_address(engine: &Engine, id: &str) -> Result<Option<String>> {
    let format = "--format={{range .NetworkSettings.Networks}}{{.IPAddress}} {{end}}";
    let addresses = engine.run(&["inspect", format, id]).await?;
    Ok(addresses.split_whitespace().next().map(str::to_owned))
}

/// Returns the mapping from container ports to host ports for container `id`.
async fn query_port_mappings(engine: &Engine, id: &str) -> Value {
    let output = engine.run(&["port", id]).await.unwrap_or_default();
    let ports =
        output.lines().filter_map(|line| Some((line.split_once('/')?.0, line.rsplit_once(':')?.1)));
    Value::object(ports)
}
