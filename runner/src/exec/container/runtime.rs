//! The container state that all jobs of a runner share: the engine, pulled images and binaries.

use std::path::Path;

use anyhow::Result;
use tokio::sync::OnceCell;

use super::Engine;
use super::relocatable_binary::BinaryCache;
use crate::host::Directories;
use crate::host::config::ContainerConfig;
use crate::host::single_flight::SingleFlightCache;
use crate::sys::Env;

/// A file in a job's private directory that indicates to a restarted runner that the job may have
/// containers.
pub(super) const MARKER_FILE: &str = "has-containers";

/// The container engine of a runner, with the operator's rules for it.
pub struct ContainerRuntime {
    pub(super) config: ContainerConfig,
    /// The environment that a job would inherit if it ran on the host.
    pub(super) inherited_env: Env,
    /// Ensures that an image is pulled only once per run and login.
    pub(super) pulled_images: SingleFlightCache<()>,
    pub(super) binaries: BinaryCache,
    engine: OnceCell<Engine>,
}

impl ContainerRuntime {
    /// Creates the runtime. The engine is detected when a job first needs it.
    pub fn new(config: ContainerConfig, directories: &Directories, inherited_env: Env) -> Self {
        Self {
            config,
            inherited_env,
            pulled_images: SingleFlightCache::default(),
            binaries: BinaryCache::new(&directories.cache),
            engine: OnceCell::new(),
        }
    }

    pub(super) async fn get_engine(&self) -> Result<&Engine> {
        self.engine.get_or_try_init(|| Engine::detect(&self.config)).await
    }

    /// Copies the Node executable `program` to a directory that every user can read, and returns
    /// the copy's path on the host.
    pub async fn copy_node(&self, program: &Path) -> Result<String> {
        Ok(self.binaries.prepare_binary(program, "node").await?.host_path)
    }

    /// Removes the containers that have `label`, after both the runner and the job's supervisor
    /// died. If `is_corrupt`, `job_directory` may have lost its marker file, so removal is
    /// attempted without one.
    pub async fn remove_stale_containers(
        &self,
        job_directory: &Path,
        label: &str,
        is_corrupt: bool,
    ) -> Result<()> {
        let removal = async { self.get_engine().await?.remove_by_label(label).await };
        if job_directory.join(MARKER_FILE).exists() {
            removal.await?;
        } else if is_corrupt {
            // Ignore errors, because the host may have no engine.
            let _ = removal.await;
        }
        Ok(())
    }
}

/// Removes the containers that have `label`, using the engine `program`. The supervisor runs this
/// if the runner dies.
pub fn remove_orphaned_containers(program: &str, label: &str) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(Engine { program: program.to_owned() }.remove_by_label(label))
}
