//! Allocates the runner's GPUs to jobs, and hides all other GPUs from each job.

use std::path::PathBuf;
use std::sync::Arc;

use gridci_proto::Gpu;

use super::{GpuError, GpuLocks, GpuMonitor, HealthChecker, Inventory, Visibility};
use crate::host::Directories;
use crate::host::config::Config;
use crate::host::isolation::{Cgroup, Cgroups};
use crate::log::Console;

/// The settings of a [`GpuPool`] that depend on how the runner was started.
pub struct GpuPoolOptions {
    /// If false, the runner does not set the GPU visibility variables of its jobs.
    pub should_assign_gpus: bool,
    /// Set it only if no processes other than jobs are expected to use GPU memory.
    pub should_check_idle_memory: bool,
}

/// The GPUs that a runner offers.
pub struct GpuPool {
    gpus: Vec<Gpu>,
    should_assign_gpus: bool,
    lock_directory: PathBuf,
    /// `None` if the host has no GPU or does not permit device cgroups.
    cgroups: Option<Cgroups>,
    health_checker: Arc<HealthChecker>,
}

/// The GPUs of one job. Dropping the allocation releases its locks.
pub struct GpuAllocation {
    /// The GPUs that the job uses exclusively.
    reserved_gpus: Vec<Gpu>,
    /// All GPUs of the runner, if the job shares them with other jobs.
    shared_gpus: Option<Vec<Gpu>>,
    locks: GpuLocks,
}

/// The mechanisms that restrict a job to its GPUs.
pub struct GpuIsolation {
    /// The caller must remove the cgroup when the job ends.
    pub cgroup: Option<Cgroup>,
    /// `None` if the runner does not assign GPUs to jobs.
    pub visibility: Option<Visibility>,
}

impl GpuPool {
    pub fn open(
        inventory: Inventory,
        config: &Config,
        directories: &Directories,
        options: GpuPoolOptions,
    ) -> Self {
        inventory.problems.iter().for_each(|problem| tracing::warn!("{problem}"));
        let health_checker =
            HealthChecker::new(config, &inventory, options.should_check_idle_memory);
        let cgroups = (!inventory.gpus.is_empty()).then(|| Cgroups::open(&inventory.gpus));
        let cgroups = cgroups.transpose().unwrap_or_else(|error| {
            tracing::info!(
                "outside containers, only environment variables restrict a job to its GPUs: {error:#}"
            );
            None
        });
        Self {
            gpus: inventory.gpus,
            should_assign_gpus: options.should_assign_gpus,
            lock_directory: directories.cache.join("gpu-locks"),
            cgroups,
            health_checker: Arc::new(health_checker),
        }
    }

    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    pub fn should_assign_gpus(&self) -> bool {
        self.should_assign_gpus
    }

    pub fn has_device_cgroups(&self) -> bool {
        self.cgroups.is_some()
    }

    /// Returns the cgroup that [`isolate`](Self::isolate) creates for `label`. It may not exist.
    pub fn get_cgroup(&self, label: &str) -> Option<Cgroup> {
        self.cgroups.as_ref().map(|cgroups| cgroups.get_child(label))
    }

    /// Reserves the GPUs `ids`, and waits until their locks are free. If `is_shared`, the job can
    /// also use all other GPUs of the pool.
    pub async fn allocate(
        &self,
        ids: &[String],
        is_shared: bool,
        console: &Console,
    ) -> Result<GpuAllocation, GpuError> {
        let find_gpu = |id: &String| {
            let gpu = self.gpus.iter().find(|gpu| gpu.id == *id);
            gpu.cloned().ok_or_else(|| GpuError::NotFound { id: id.clone() })
        };
        let reserved_gpus = ids.iter().map(find_gpu).collect::<Result<_, _>>()?;
        let log_wait = |id: &str| {
            console
                .log_line(format!("Waiting for {id}, which is locked by another job on this host"))
        };
        let locks = GpuLocks::acquire(&self.lock_directory, ids, log_wait).await?;
        let shared_gpus = is_shared.then(|| self.gpus.clone());
        Ok(GpuAllocation { reserved_gpus, shared_gpus, locks })
    }

    /// Creates a monitor for the reserved GPUs of `allocation`.
    pub fn create_monitor(&self, allocation: &GpuAllocation) -> GpuMonitor {
        GpuMonitor::new(self.health_checker.clone(), &allocation.reserved_gpus)
    }

    /// Restricts a job to the GPUs of `allocation`, with a cgroup named `label` if the host permits
    /// device cgroups.
    pub fn isolate(&self, allocation: &GpuAllocation, label: &str) -> anyhow::Result<GpuIsolation> {
        let visible_gpus = allocation.visible_gpus();
        let create_cgroup = |cgroups: &Cgroups| cgroups.create(label, &self.gpus, visible_gpus);
        let cgroup = self.cgroups.as_ref().map(create_cgroup).transpose()?;
        let visibility = self.should_assign_gpus.then(|| Visibility {
            leased_gpus: visible_gpus.to_vec(),
            is_shared: allocation.shared_gpus.is_some(),
            is_enforced: cgroup.is_some(),
            should_hide_nvidia: cgroup.is_none() && self.gpus.iter().any(Gpu::is_nvidia),
        });
        Ok(GpuIsolation { cgroup, visibility })
    }
}

impl GpuAllocation {
    /// Returns the GPUs that the job may use.
    pub fn visible_gpus(&self) -> &[Gpu] {
        self.shared_gpus.as_ref().unwrap_or(&self.reserved_gpus)
    }

    pub fn locks(&self) -> &GpuLocks {
        &self.locks
    }
}
