//! The host resources that a job holds while it runs.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::Result;
use gridci_proto::{Assignment, Gpu};
use gridci_report::format::format_size;
use itertools::Itertools;

use super::{JobHost, LeaseInfo, WorkspaceSlots};
use crate::host::gpu::{GpuAllocation, GpuIsolation, Visibility};
use crate::host::isolation::Cgroup;
use crate::log::Console;

/// The workspace directory, GPUs, cgroup and locks of one job.
pub(super) struct JobResources {
    pub workspace_root: PathBuf,
    pub cgroup: Option<Cgroup>,
    /// `None` if the runner does not assign GPUs to jobs.
    pub gpu_visibility: Option<Visibility>,
    pub gpu_allocation: GpuAllocation,
    /// The numbered directory that contains the workspace. `None` if the workspace is retained
    /// after the job.
    slot_directory: Option<PathBuf>,
    /// A shared lock that blocks cache cleanup while the job runs.
    _cache_lock: File,
}

impl JobResources {
    pub async fn acquire(
        host: &JobHost,
        lease: &LeaseInfo,
        assignment: &Assignment,
        gpu_allocation: GpuAllocation,
        console: &Console,
    ) -> Result<Self> {
        let cache_lock = host.shared_resources.directories.lock_cache(console).await?;
        if host.gpus.should_assign_gpus() {
            log_gpus(assignment, host.gpus.gpus(), gpu_allocation.visible_gpus(), console);
        }
        let GpuIsolation { cgroup, visibility } =
            host.gpus.isolate(&gpu_allocation, &lease.format_label())?;
        let retained_path = host.workspaces.get_retained_path(lease.key);
        let slot_directory = retained_path.is_none().then(|| host.workspaces.reserve_directory());
        let mut workspace_root = retained_path.or(slot_directory.clone()).unwrap_or_default();
        if host.shared_resources.job_user.is_some() {
            // The slot directory stays private, because a container's files inside it are
            // world-writable.
            let _ = DirBuilder::new().mode(0o700).create(&workspace_root);
            workspace_root.push("job");
        }
        Ok(Self {
            workspace_root,
            cgroup,
            gpu_visibility: visibility,
            gpu_allocation,
            slot_directory,
            _cache_lock: cache_lock,
        })
    }

    pub fn is_workspace_retained(&self) -> bool {
        self.slot_directory.is_none()
    }

    /// Releases the workspace directory and the cgroup, and then the locks.
    pub async fn release(self, workspaces: &WorkspaceSlots) {
        if let Some(slot_directory) = &self.slot_directory {
            workspaces.release_directory(slot_directory);
        }
        if let Some(cgroup) = &self.cgroup {
            cgroup.remove().await;
        }
    }
}

fn log_gpus(
    assignment: &Assignment,
    available_gpus: &[Gpu],
    visible_gpus: &[Gpu],
    console: &Console,
) {
    match &assignment.gpus_inferred_from {
        Some(source) if visible_gpus.is_empty() => console.log_warning(format!(
            "'{source}' names a GPU, but this runner has none, so the job runs without one; gpus=1 in runs-on or in the tuning file requires a GPU, and gpus=0 removes this warning"
        )),
        Some(source) => console.log_line(format!(
            "This job gets {} of the runner's {} GPUs because of '{source}'; gpus=N in runs-on or in the tuning file requests fewer, and gpus=0 none",
            visible_gpus.len(),
            available_gpus.len()
        )),
        None if assignment.shares_gpus => console.log_line(
            "No job of this run requests GPUs, so its jobs share this host's GPUs; gpus=N in runs-on or in the tuning file reserves some for one job, and gpus=0 hides them",
        ),
        None if visible_gpus.is_empty() && !available_gpus.is_empty() => console.log_line(
            "This job requests no GPU, so none is visible to it; gpus=1 in runs-on or in the tuning file requests one",
        ),
        None => {}
    }
    for gpu in visible_gpus {
        let memory =
            gpu.memory_mib.map(|memory_mib| format_size(memory_mib.saturating_mul(1 << 20)));
        console.log_line(format!(
            "GPU: {}",
            [&gpu.id].into_iter().chain(&gpu.model).chain(&gpu.arch).chain(&memory).join(", ")
        ));
    }
}
