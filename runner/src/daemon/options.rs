//! The settings with which a runner starts.

use std::path::PathBuf;

use gridci_transport::Address;

use super::RunnerAuth;
use crate::host::config::Config;
use crate::host::gpu::Inventory;

/// The settings with which a runner starts.
pub struct Options {
    pub address: Address,
    pub auth: RunnerAuth,
    pub name: String,
    pub labels: Vec<String>,
    pub slots: u32,
    pub inventory: Inventory,
    /// If true, the runner exits after one job.
    pub is_ephemeral: bool,
    /// If true, the runner accepts no jobs from forks.
    pub is_trusted_only: bool,
    /// Directory for this runner's identity, unacknowledged reports and workspaces. Must not be
    /// shared with another runner.
    pub home: PathBuf,
    /// Directory for actions, tools, volumes and mirrors. Runners on one host may share it.
    pub cache: PathBuf,
    pub config: Config,
    pub local_options: Option<LocalOptions>,
}

/// Options for the runner of `gridci run`, whose jobs inherit the user's environment.
pub struct LocalOptions {
    /// Directories that already contain the snapshot's git objects.
    pub object_directories: Vec<PathBuf>,
    /// If set, each workspace is created in `RUN/JOB` below this directory and is not deleted.
    pub retained_workspace_root: Option<PathBuf>,
    /// Variables with these names are not inherited, because a job receives only the secrets that
    /// it references.
    pub secret_names: Vec<String>,
}
