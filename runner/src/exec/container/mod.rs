//! Manages a job's containers: the job container, service containers and Docker actions.
//!
//! A runner has one [`ContainerRuntime`]. Each job has a [`Containers`], which does nothing until
//! the job starts its first container.

mod action;
mod engine;
pub mod entrypoints;
mod env;
mod gpus;
mod group;
mod health;
mod job_container;
mod mounts;
mod plan;
mod policy;
mod relay;
mod relocatable_binary;
mod runtime;
mod scope;
mod start;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use gridci_lang::Value;
use tokio_util::sync::CancellationToken;

use super::{ExecError, Executor};
use crate::sys::Env;
use crate::toolkit::Toolkit;
pub use action::ActionContainer;
use action::PreparedAction;
pub use engine::Engine;
use group::ContainerGroup;
pub use job_container::JobContainer;
use mounts::Mount;
pub use mounts::unmount_bind_mounts;
pub use plan::ContainerPlan;
pub use runtime::{ContainerRuntime, remove_orphaned_containers};
pub use scope::JobScope;

/// The containers of one job.
pub struct Containers {
    scope: Arc<JobScope>,
    /// `None` until the job needs a container.
    group: Option<ContainerGroup>,
}

impl Containers {
    pub fn new(scope: JobScope) -> Self {
        Self { scope: Arc::new(scope), group: None }
    }

    /// Returns true if the job may have started a container.
    pub fn is_in_use(&self) -> bool {
        self.group.is_some()
    }

    /// Returns the `container` and `services` properties of the `job` context.
    pub fn get_context(&self) -> Value {
        self.group.as_ref().map(|group| group.context.clone()).unwrap_or_default()
    }

    /// Returns true if the operator's rules allow all containers in `plan`, and one of them can
    /// access every GPU of the host.
    pub fn can_access_all_gpus(&self, plan: &ContainerPlan) -> bool {
        let mut policy = self.scope.create_policy();
        let approved_options: Result<Vec<_>, _> = plan
            .iter_definitions()
            .map(|definition| definition.check_options(&mut policy))
            .collect();
        approved_options
            .iter()
            .flatten()
            .any(|options| options.requested_access.can_access_all_gpus)
    }

    async fn get_or_create_group(
        &mut self,
        executor: &mut Executor,
    ) -> Result<&mut ContainerGroup> {
        let group = match self.group.take() {
            Some(group) => group,
            None => ContainerGroup::create(self.scope.clone(), executor).await?,
        };
        Ok(self.group.insert(group))
    }

    /// Starts the containers of `plan`, and waits until the services are healthy. If `plan` has a
    /// job container, `executor` runs all later steps in it, and `git_directories` are mounted
    /// there read-only for the `git fetch` of a step.
    pub async fn start(
        &mut self,
        plan: ContainerPlan,
        git_directories: Vec<PathBuf>,
        executor: &mut Executor,
    ) -> Result<()> {
        let group = self.get_or_create_group(executor).await?;
        start::start_plan(group, &plan, &git_directories, executor).await
    }

    /// Runs the Docker action `action` with the variables `env`, and returns its exit code.
    pub async fn run_action(
        &mut self,
        action: ActionContainer,
        env: Env,
        executor: &mut Executor,
        toolkit: &mut Toolkit,
        stop_token: &CancellationToken,
    ) -> Result<i32, ExecError> {
        let preparation = async {
            let group = self.get_or_create_group(executor).await?;
            action::prepare_action(group, action, env, executor, toolkit).await
        };
        let PreparedAction { container_name, launch, relay } =
            stop_token.run_until_cancelled(preparation).await.ok_or(ExecError::Cancelled)??;
        let exit_code = executor.run_tool(launch, stop_token).await;
        if let Some(group) = self.group.as_ref().filter(|_| stop_token.is_cancelled()) {
            let _ = group.engine.run(&["kill", &container_name]).await;
        }
        drop(relay);
        exit_code
    }

    /// Removes the job's containers and network. Unless `should_keep_files`, also deletes the
    /// workspace files that only a container's root user can delete.
    pub async fn remove(self, should_keep_files: bool) {
        if let Some(group) = self.group {
            group.remove(should_keep_files).await;
        }
    }
}
