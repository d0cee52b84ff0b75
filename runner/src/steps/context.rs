//! The context in which a step executes, and the state that it borrows from its job and its runner.

use std::path::PathBuf;
use std::sync::Arc;

use gridci_lang::workflow::Remote;
use gridci_proto::{CellKey, Source};

use super::actions::{ActionCache, JobActions};
use super::{ActiveStep, JobEnvironment, JobToken};
use crate::client::JobClient;
use crate::exec::Executor;
use crate::exec::container::{ContainerRuntime, Containers};
use crate::host::Directories;
use crate::host::artifact_cache::ArtifactCache;
use crate::host::config::Config;
use crate::host::gpu::Visibility;
use crate::host::mirrors::Mirrors;
use crate::log::Console;
use crate::sys::JobUser;
use crate::toolkit::Toolkit;
use crate::workspace::Workspace;

/// The state that one step can read or modify.
pub struct StepContext<'a> {
    pub step: &'a ActiveStep,
    pub job: &'a JobInfo,
    pub shared_resources: &'a SharedResources,
    pub console: &'a Console,
    pub workspace: &'a Workspace,
    pub client: &'a JobClient,
    pub runtime: &'a mut ProcessRuntime,
    pub environment: &'a mut JobEnvironment,
    pub token: &'a mut JobToken,
    pub actions: &'a mut JobActions,
}

/// The state that persists from one step of a job to the next. It owns what a [`StepContext`]
/// borrows.
pub struct JobState<'a> {
    pub job: &'a JobInfo,
    pub shared_resources: &'a SharedResources,
    pub console: &'a Console,
    pub workspace: Arc<Workspace>,
    pub client: JobClient,
    pub runtime: ProcessRuntime,
    pub environment: JobEnvironment,
    pub token: JobToken,
    pub actions: JobActions,
}

impl JobState<'_> {
    pub fn create_step_context<'a>(&'a mut self, step: &'a ActiveStep) -> StepContext<'a> {
        StepContext {
            step,
            job: self.job,
            shared_resources: self.shared_resources,
            console: self.console,
            workspace: &self.workspace,
            client: &self.client,
            runtime: &mut self.runtime,
            environment: &mut self.environment,
            token: &mut self.token,
            actions: &mut self.actions,
        }
    }
}

/// The immutable properties of a job that its steps depend on.
pub struct JobInfo {
    pub key: CellKey,
    /// The commits of the run.
    pub source: Source,
    /// The location of the workflow file, if it is in another repository.
    pub workflow_origin: Option<Remote>,
    pub requires_id_token: bool,
    /// A directory that only the runner can access.
    pub private_directory: PathBuf,
    /// A directory for the files that steps access outside the workspace. Created on demand.
    pub shared_directory: PathBuf,
}

impl JobInfo {
    /// Returns the directory of the local repositories from which `git fetch` in a step reads.
    pub fn get_views_directory(&self) -> PathBuf {
        self.shared_directory.join("views")
    }
}

/// The settings and caches that the steps of all jobs on a runner share.
pub struct SharedResources {
    pub config: Config,
    pub directories: Directories,
    /// `None` if jobs run as the same user as the runner.
    pub job_user: Option<JobUser>,
    pub has_bash: bool,
    pub mirrors: Mirrors,
    /// `None` if the runner does not cache downloaded artifacts.
    pub artifact_cache: Option<ArtifactCache>,
    pub action_cache: ActionCache,
    pub container_runtime: Arc<ContainerRuntime>,
}

/// Runs a job's processes, and provides the containers, GPUs and toolkit endpoint that they use.
pub struct ProcessRuntime {
    pub executor: Executor,
    pub containers: Containers,
    pub toolkit: Toolkit,
    /// `None` if the runner does not assign GPUs to jobs.
    pub gpu_visibility: Option<Visibility>,
}
