//! Runs the `docker` or `podman` command.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use tokio::process::Command;

use crate::host::config::ContainerConfig;
use crate::log::Console;
use crate::sys::{Env, get_tool_env};

/// The credentials for an image registry.
pub struct RegistryLogin {
    pub username: String,
    pub password: String,
}

/// A container engine, accessed through its command-line client.
#[derive(Clone)]
pub struct Engine {
    pub(super) program: String,
}

impl Engine {
    /// Returns the configured engine, or else the first of Docker and Podman that responds.
    pub async fn detect(config: &ContainerConfig) -> Result<Self> {
        let mut error_messages = Vec::new();
        for program in config
            .engine
            .as_deref()
            .map_or(vec!["docker", "podman"], |configured_program| vec![configured_program])
        {
            let engine = Self { program: program.to_owned() };
            match engine.run(&["ps", "--quiet", "--last=1"]).await {
                Ok(_) => return Ok(engine),
                Err(error) => error_messages.push(format!("{error:#}")),
            }
        }
        bail!("this job needs Docker or Podman on its runner: {}", error_messages.join("; "))
    }

    pub fn build_argv(
        &self,
        arguments: impl IntoIterator<Item = impl Into<String>>,
    ) -> Vec<String> {
        [self.program.clone()].into_iter().chain(arguments.into_iter().map(Into::into)).collect()
    }

    /// Returns the environment for the engine's client: the runner's variables, which locate the
    /// engine's daemon. A job's variables are never added, because `LD_PRELOAD` or `PATH` would let
    /// the job run code outside its container.
    pub fn get_client_env() -> Env {
        get_tool_env()
    }

    pub fn is_podman(&self) -> bool {
        self.program.rsplit('/').next().is_some_and(|name| name.starts_with("podman"))
    }

    pub fn build_command(&self, arguments: &[impl AsRef<str>]) -> Command {
        let mut command = Command::new(&self.program);
        command.args(arguments.iter().map(AsRef::as_ref)).env_clear().envs(Self::get_client_env());
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .kill_on_drop(true);
        command
    }

    pub async fn run(&self, arguments: &[impl AsRef<str>]) -> Result<String> {
        self.capture_output(self.build_command(arguments)).await
    }

    pub async fn capture_output(&self, mut command: Command) -> Result<String> {
        let output =
            command.output().await.with_context(|| format!("cannot start {}", self.program))?;
        let subcommand = command.as_std().get_args().next().unwrap_or_default().display();
        ensure!(
            output.status.success(),
            "{} {subcommand} failed: {}",
            self.program,
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }

    /// Runs the engine with `arguments`, and writes its stdout and stderr to the job's log.
    pub async fn run_logged(&self, arguments: &[impl AsRef<str>], console: &Console) -> Result<()> {
        let mut child = self.build_command(arguments).spawn()?;
        let (stdout, stderr) = (
            child.stdout.take().context("the engine has no output pipe")?,
            child.stderr.take().context("the engine has no output pipe")?,
        );
        let log_streams = (console.log_stream(stdout), console.log_stream(stderr));
        // The output does not come from a step, so it must not be parsed for workflow commands.
        console.end_process();
        let (status, ..) = tokio::join!(child.wait(), log_streams.0, log_streams.1);
        ensure!(status?.success(), "{} {} failed", self.program, arguments[0].as_ref());
        Ok(())
    }

    /// Pulls the latest version of `image`, as GitHub does, unless it was built on this host or is
    /// pinned by digest. `temp_directory` must be private, because `login` is written to it.
    pub async fn pull(
        &self,
        image: &str,
        login: Option<&RegistryLogin>,
        temp_directory: &Path,
        console: &Console,
    ) -> Result<()> {
        let digests = self
            .run(&[
                "image",
                "inspect",
                "--format",
                "{{range .RepoDigests}}{{.}} {{end}}",
                "--",
                image,
            ])
            .await
            .ok();
        let is_pinned = digests.as_ref().is_some_and(|digests| {
            image.contains('@')
                || digests.split_whitespace().all(|digest| digest.starts_with("localhost/"))
        });
        if is_pinned && login.is_none() {
            return Ok(());
        }
        console.log_line(format!("Pulling {image}"));
        let mut command = self.build_command(&["pull", "--quiet", "--", image]);
        let auth_directory = tempfile::tempdir_in(temp_directory)?;
        if let Some(RegistryLogin { username, password }) = login {
            let registry = image
                .split_once('/')
                .map(|(first_component, _)| first_component)
                .filter(|first_component| {
                    first_component.contains(['.', ':']) || *first_component == "localhost"
                });
            let registry = registry
                .filter(|name| *name != "docker.io")
                .unwrap_or("https://index.docker.io/v1/");
            let auth = BASE64_STANDARD.encode(format!("{username}:{password}"));
            let config = serde_json::json!({ "auths": { registry: { "auth": auth } } });
            std::fs::write(auth_directory.path().join("config.json"), config.to_string())?;
            command
                .env("DOCKER_CONFIG", auth_directory.path())
                .env("REGISTRY_AUTH_FILE", auth_directory.path().join("config.json"));
        }
        match self.capture_output(command).await {
            Err(error) if digests.is_some() && login.is_none() => {
                console.log_warning(format!("using this host's copy of {image}: {error:#}"))
            }
            pull_result => drop(pull_result?),
        }
        Ok(())
    }

    /// Runs the health check of container `id` once. Podman schedules health checks only on hosts
    /// with systemd. Docker has no such command, so errors are ignored.
    pub async fn run_health_check(&self, id: &str) {
        let _ = self.run(&["healthcheck", "run", id]).await;
    }

    /// Removes all containers and networks that have `label`.
    pub async fn remove_by_label(&self, label: &str) -> Result<()> {
        let filter = format!("label={label}");
        let containers = self.run(&["ps", "--all", "--quiet", "--filter", &filter]).await?;
        if !containers.is_empty() {
            let list_ids = || containers.split_whitespace();
            // Kill first, because Podman would otherwise wait ten seconds for each container to
            // stop.
            let _ = self.run(&["kill"].into_iter().chain(list_ids()).collect::<Vec<_>>()).await;
            self.run(
                &["rm", "--force", "--volumes"].into_iter().chain(list_ids()).collect::<Vec<_>>(),
            )
            .await?;
        }
        for network in
            self.run(&["network", "ls", "--quiet", "--filter", &filter]).await?.split_whitespace()
        {
            self.run(&["network", "rm", network]).await?;
        }
        Ok(())
    }
}
