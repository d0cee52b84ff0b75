//! The resources that a runner provides to all of its jobs.

use std::sync::Arc;

use gridci_lang::Workflow;
use tonic::transport::Channel;

use super::{SupervisorPool, WorkspaceSlots};
use crate::host::gpu::GpuPool;
use crate::host::single_flight::SingleFlightCache;
use crate::steps::SharedResources;
use crate::sys::Env;

/// The settings, pools and caches that the jobs of one runner share.
pub struct JobHost {
    pub runner_name: String,
    /// True for the runner of `gridci run`, whose jobs use the user's home and temporary
    /// directories.
    pub is_local: bool,
    /// The runner's environment variables that jobs inherit.
    pub inherited_env: Env,
    /// The channel for bulk transfers. It is separate from the session's, so that neither delays
    /// the other.
    pub bulk_channel: Channel,
    pub gpus: GpuPool,
    pub workspaces: WorkspaceSlots,
    pub supervisors: SupervisorPool,
    /// Parsed workflows keyed by their source, so that the cells of a matrix parse a workflow only
    /// once.
    pub workflows: SingleFlightCache<Arc<Workflow>>,
    /// The resources that steps access.
    pub shared_resources: SharedResources,
}
