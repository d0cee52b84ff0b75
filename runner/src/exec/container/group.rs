//! The containers and the network of one job, from their first use until their removal.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use gridci_lang::Value;
use rustix::process::geteuid;
use tokio::process::Command;

use super::env::{ContainerCommand, ContainerEnv};
use super::gpus::NO_GPU_ARGUMENT;
use super::runtime::MARKER_FILE;
use super::{Engine, JobScope, Mount};
use crate::exec::Executor;
use crate::exec::supervisor::Launch;
use crate::sys::{CURRENT_EXECUTABLE, Env, HELPER_COMMAND};
use crate::workspace::ROOT_IN_CONTAINER;

const INVOCATION_MOUNT: &str = "/__gridci_invocation.json";

/// A running service container.
pub(super) struct Service {
    pub name: String,
    pub id: String,
}

/// The state of a job that uses containers. All of them have the job's label.
pub(super) struct ContainerGroup {
    pub scope: Arc<JobScope>,
    pub engine: Engine,
    /// The command line that starts gridci in any container.
    pub gridci_command: Vec<String>,
    pub has_network: bool,
    pub services: Vec<Service>,
    /// The `container` and `services` properties of the `job` context.
    pub context: Value,
    /// An image of a container that mounted the workspace. Used to delete the files that root
    /// created there.
    pub cleanup_image: Option<String>,
    name_count: u32,
}

impl ContainerGroup {
    /// Prepares the job for containers, and ensures that they are removed even if the runner dies.
    pub async fn create(scope: Arc<JobScope>, executor: &mut Executor) -> Result<Self> {
        let engine = scope.runtime.get_engine().await?.clone();
        std::fs::write(scope.private_directory.join(MARKER_FILE), "")?;
        let argv = [
            CURRENT_EXECUTABLE,
            HELPER_COMMAND,
            "remove-containers",
            &engine.program,
            &scope.label,
        ];
        let cleanup_command =
            Launch::new_unconfined(argv.map(str::to_owned).into(), Engine::get_client_env());
        executor.set_cleanup_command(cleanup_command)?;
        scope.workspace.grant_container_access()?;
        let current_executable = PathBuf::from(format!("/proc/{}/exe", std::process::id()));
        let gridci = scope.runtime.binaries.prepare_binary(&current_executable, "gridci").await?;
        Ok(Self {
            scope,
            engine,
            gridci_command: gridci.loader_command,
            has_network: false,
            services: Vec::new(),
            context: Value::Null,
            cleanup_image: None,
            name_count: 0,
        })
    }

    /// Returns a name that starts with `prefix` and is unique within the group.
    pub fn generate_name(&mut self, prefix: &str) -> String {
        self.name_count += 1;
        format!("{prefix}-{}", self.name_count)
    }

    /// Returns an unused path in the job's private directory.
    pub fn generate_private_path(&mut self, prefix: &str) -> PathBuf {
        let name = self.generate_name(prefix);
        self.scope.private_directory.join(name)
    }

    /// Returns the argument that attaches a container to the job's network, if it has one.
    pub fn get_network_argument(&self) -> Option<String> {
        self.has_network.then(|| format!("--network={}", self.scope.label))
    }

    /// Returns the container command that runs the gridci helper with `helper_arguments`.
    pub fn build_helper_command(&self, helper_arguments: &[&str]) -> ContainerCommand {
        let helper_arguments = [HELPER_COMMAND].iter().chain(helper_arguments);
        let mut argv = self.gridci_command.iter().cloned();
        ContainerCommand {
            entrypoint: argv.next(),
            arguments: argv.chain(helper_arguments.map(ToString::to_string)).collect(),
        }
    }

    /// Returns an engine command that runs the gridci helper as root in a new container of `image`.
    pub fn build_helper_container(
        &self,
        image: &str,
        options: Vec<String>,
        helper_arguments: &[&str],
    ) -> Command {
        let run_arguments = vec![
            "run".into(),
            "--rm".into(),
            "--user=0".into(),
            NO_GPU_ARGUMENT.into(),
            format!("--label={}", self.scope.label),
            Mount::new_writable(self.scope.workspace.root(), ROOT_IN_CONTAINER).to_argument(),
            self.scope.runtime.binaries.to_mount().to_argument(),
        ];
        let command = self.build_helper_command(helper_arguments).into_run_arguments(image);
        self.engine.build_command(&[run_arguments, options, command].concat())
    }

    pub fn prepare_env(&mut self, env: &Env) -> Result<ContainerEnv> {
        ContainerEnv::prepare(env, &self.generate_private_path("env"), &self.scope.console)
    }

    /// Returns the last arguments of the engine's `run`: options, `image` and the command. If
    /// `deferred_env` is not empty or `command` contains a secret, the container starts gridci,
    /// which reads both from a mounted file and replaces itself with the command.
    pub async fn prepare_command(
        &mut self,
        image: &str,
        command: ContainerCommand,
        deferred_env: Env,
    ) -> Result<Vec<String>> {
        if deferred_env.is_empty() && !command.contains_secret(&self.scope.console) {
            return Ok(command.into_run_arguments(image));
        }
        let path = self.generate_private_path("invocation");
        command.write_invocation(&self.engine, image, deferred_env, &path).await?;
        let mount = Mount::new_read_only(path, INVOCATION_MOUNT);
        let launcher = self.build_helper_command(&["launch", INVOCATION_MOUNT]);
        Ok([vec![mount.to_argument()], launcher.into_run_arguments(image)].concat())
    }

    /// Logs the last output of the services, and removes the containers and the network. Unless
    /// `should_keep_files`, also deletes the workspace files that the runner could not delete.
    pub async fn remove(self, should_keep_files: bool) {
        let JobScope { console, workspace, label, .. } = &*self.scope;
        for Service { name, id } in &self.services {
            console.log_line(format!("##[group]The last log lines of the service {name}"));
            let _ = self.engine.run_logged(&["logs", "--tail=100", id], console).await;
            console.log_line("##[endgroup]");
        }
        if let Err(error) = self.engine.remove_by_label(label).await {
            console.log_warning(format!("cannot remove the job's containers: {error:#}"));
        }
        // Only root can delete the files that a container's root user created.
        if let Some(image) = &self.cleanup_image
            && !should_keep_files
            && !geteuid().is_root()
            && tokio::task::block_in_place(|| has_files_of_other_users(workspace.root()))
        {
            let options = vec!["--network=none".into()];
            let command =
                self.build_helper_container(image, options, &["empty", ROOT_IN_CONTAINER]);
            if let Err(error) = self.engine.capture_output(command).await {
                console.log_warning(format!(
                    "cannot remove the files that the containers wrote: {error:#}"
                ));
            }
        }
    }
}

fn has_files_of_other_users(root: &Path) -> bool {
    let uid = geteuid().as_raw();
    let mut entries = walkdir::WalkDir::new(root).into_iter().flatten();
    entries.any(|entry| entry.metadata().is_ok_and(|metadata| metadata.uid() != uid))
}
