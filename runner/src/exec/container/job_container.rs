//! Runs a step's process in the job's container.

use std::path::Path;

use anyhow::Result;
use gridci_common::generate_random_hex;
use gridci_proto::Usage;
use rustix::process::Signal;

use super::relay::Relay;
use super::{ContainerRuntime, Engine};
use crate::exec::Invocation;
use crate::exec::supervisor::Launch;
use crate::sys::{Env, HELPER_COMMAND};
use crate::workspace::Workspace;

/// The running container in which a job's steps execute.
pub struct JobContainer {
    engine: Engine,
    pub(super) id: String,
    /// The command line that starts gridci in the container.
    gridci_command: Vec<String>,
    /// The container's variables that could not be passed to the engine.
    base_env: Env,
    /// Container path of the latest step's state file, which contains its process ID while it runs.
    step_state_file: String,
    /// Total resource usage of the steps before the latest one.
    usage: Usage,
    toolkit_relay: Option<Relay>,
}

impl JobContainer {
    pub(super) fn new(
        engine: Engine,
        id: String,
        gridci_command: Vec<String>,
        base_env: Env,
    ) -> Self {
        Self {
            engine,
            id,
            gridci_command,
            base_env,
            step_state_file: String::new(),
            usage: Usage::default(),
            toolkit_relay: None,
        }
    }

    pub fn gridci_command(&self) -> &[String] {
        &self.gridci_command
    }

    fn build_helper_arguments(&self, options: &[&str], helper_arguments: &[&str]) -> Vec<String> {
        let program = self.gridci_command.iter().map(String::as_str);
        ["exec"]
            .iter()
            .chain(options)
            .copied()
            .chain([&*self.id])
            .chain(program)
            .chain([HELPER_COMMAND])
            .chain(helper_arguments.iter().copied())
            .map(str::to_owned)
            .collect()
    }

    /// Returns the `Launch` that runs `invocation` in the container. The command and its variables
    /// are passed in a file, which hides them from the host's other users and from the engine's
    /// client.
    pub fn prepare_exec(
        &mut self,
        workspace: &Workspace,
        mut invocation: Invocation,
    ) -> Result<Launch> {
        invocation.env = self.base_env.clone().into_iter().chain(invocation.env).collect();
        self.record_step_usage(workspace);
        self.step_state_file = workspace
            .write_temp_file(
                &format!("_exec-{}", generate_random_hex::<4>()?),
                serde_json::to_vec(&invocation)?,
            )?
            .step_path;
        let argv = self.engine.build_argv(
            self.build_helper_arguments(&["--workdir=/"], &["exec", &self.step_state_file]),
        );
        Ok(Launch::new_unconfined(argv, Engine::get_client_env()))
    }

    /// Adds the latest step's resource usage to the total. Call it only after that step has ended.
    fn record_step_usage(&mut self, workspace: &Workspace) {
        let file = Some(std::mem::take(&mut self.step_state_file)).filter(|file| !file.is_empty());
        let text = file.and_then(|file| workspace.read_step_file(Path::new(&file)).ok());
        if let Some(step_usage) = text.and_then(|text| serde_json::from_str::<Usage>(&text).ok()) {
            self.usage.cpu_ms = self.usage.cpu_ms.saturating_add(step_usage.cpu_ms);
            self.usage.peak_memory_bytes =
                self.usage.peak_memory_bytes.max(step_usage.peak_memory_bytes);
        }
    }

    /// Stops the toolkit relay, and returns the total resource usage of all steps.
    pub fn finish(&mut self, workspace: &Workspace) -> Usage {
        self.toolkit_relay = None;
        self.record_step_usage(workspace);
        self.usage.clone()
    }

    /// Sends `signal` to the latest step through the helper, because the engine's `exec` does not
    /// forward signals.
    pub async fn send_signal(&self, signal: Signal) {
        let _ = self
            .engine
            .run(&self.build_helper_arguments(
                &["--workdir=/", "--user=0"],
                &["signal", &self.step_state_file, &signal.as_raw().to_string()],
            ))
            .await;
    }

    /// Returns a port on the container's loopback interface that is forwarded to `socket`.
    pub async fn get_or_start_relay(&mut self, socket: &str) -> Result<u16> {
        if let Some(relay) = &self.toolkit_relay {
            return Ok(relay.port);
        }
        let arguments =
            self.build_helper_arguments(&["--interactive", "--workdir=/"], &["relay", socket]);
        let relay = Relay::start(self.engine.build_command(&arguments)).await?;
        Ok(self.toolkit_relay.insert(relay).port)
    }

    /// Makes the host's `node` executable available in the container, and returns the command line
    /// that starts it there.
    pub async fn mount_node(&self, runtime: &ContainerRuntime, node: &Path) -> Result<Vec<String>> {
        let node = runtime.binaries.prepare_binary(node, "node").await?;
        // Prefer starting Node without the dynamic loader: only then is `process.execPath` Node
        // itself, which some actions execute.
        let can_use_image_libraries =
            self.engine.run(&["exec", &self.id, &node.container_path, "--version"]).await.is_ok();
        Ok(if can_use_image_libraries { vec![node.container_path] } else { node.loader_command })
    }
}
