//! The inputs that all containers of one job share, and the policy decisions that follow from them.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use gridci_common::compute_sha256;
use gridci_proto::RunId;

use super::engine::RegistryLogin;
use super::policy::Policy;
use super::{ContainerRuntime, Mount};
use crate::host::gpu::Visibility;
use crate::host::volumes::Volumes;
use crate::log::Console;
use crate::workspace::{HOME_IN_CONTAINER, ROOT_IN_CONTAINER, Workspace};

/// The identity and the resources of the job that owns a set of containers.
pub struct JobScope {
    pub runtime: Arc<ContainerRuntime>,
    pub run_id: RunId,
    pub repository: String,
    pub is_from_fork: bool,
    /// The label of all of the job's containers, and the name of its network. Unique on this host.
    pub label: String,
    /// A directory that the job cannot access, for files that the engine reads.
    pub private_directory: PathBuf,
    /// True if the job's processes on the host are less privileged than the runner.
    pub has_job_user: bool,
    pub volumes: Volumes,
    /// `None` if the runner does not assign GPUs to jobs.
    pub visibility: Option<Visibility>,
    pub workspace: Arc<Workspace>,
    pub console: Console,
}

impl JobScope {
    pub(super) fn create_policy(&self) -> Policy<'_> {
        let repository_hash = &compute_sha256(self.repository.to_lowercase().as_bytes())[..12];
        Policy {
            rules: &self.runtime.config,
            inherited_env: &self.runtime.inherited_env,
            volume_prefix: (!self.is_from_fork).then(|| format!("gridci-{repository_hash}-")),
            workspace: self.workspace.root(),
            should_restrict_gpus: self.visibility.is_some(),
            log_messages: Vec::new(),
        }
    }

    /// Runs `operation` with the operator's policy, and logs each rule that was applied.
    pub(super) fn apply_policy<T>(&self, operation: impl FnOnce(&mut Policy) -> T) -> T {
        let mut policy = self.create_policy();
        let result = operation(&mut policy);
        policy.log_messages.iter().for_each(|message| self.console.log_line(message));
        result
    }

    /// Applies the operator's image mapping to `image`, pulls the result, and returns its name.
    pub(super) async fn pull_image(
        &self,
        image: &str,
        login: Option<&RegistryLogin>,
    ) -> Result<String> {
        let image = self.apply_policy(|policy| policy.resolve_image(image))?;
        let credentials = login.map(|login| (&login.username, &login.password));
        let key = compute_sha256(format!("{} {image} {credentials:?}", self.run_id).as_bytes());
        let engine = self.runtime.get_engine().await?;
        let pull = engine.pull(&image, login, &self.private_directory, &self.console);
        self.runtime.pulled_images.get_or_try_init(key, pull).await?;
        Ok(image)
    }

    /// Returns the `--volume` arguments for a container that runs steps, with the host directory
    /// `home` as its `HOME`. Makes the job's volumes writable for any container user.
    pub(super) fn prepare_step_mounts(&self, home: PathBuf) -> Result<Vec<String>> {
        let mut mounts = vec![
            Mount::new_writable(self.workspace.root(), ROOT_IN_CONTAINER),
            Mount::new_writable(home, HOME_IN_CONTAINER),
            self.runtime.binaries.to_mount(),
        ];
        // An earlier step may have deleted a volume.
        self.volumes.create_directories()?;
        for volume in self.volumes.iter() {
            fs::set_permissions(&volume.host_path, Permissions::from_mode(0o777))?;
            mounts.push(Mount::new_writable(&volume.host_path, &volume.container_path));
        }
        Ok(mounts.iter().map(Mount::to_argument).collect())
    }
}
