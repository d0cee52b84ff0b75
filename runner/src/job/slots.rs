//! The pools of workspace directories and supervisors that running jobs use.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::Result;
use gridci_common::{generate_random_hex, lock_mutex};
use gridci_proto::CellKey;
use tokio_util::task::TaskTracker;

use crate::exec::supervisor::Supervisor;
use crate::workspace::remove_tree;

/// Provides a numbered directory for each job's workspace.
///
/// Numbers are reused, so that paths repeat and compiler caches hit. The directory itself is always
/// newly created.
pub struct WorkspaceSlots {
    root: PathBuf,
    reserved_paths: Mutex<BTreeSet<PathBuf>>,
    /// If set, workspaces are created below this directory instead, and are never deleted.
    retained_root: Option<PathBuf>,
    /// Tracks the deletion of released directories.
    tasks: TaskTracker,
}

impl WorkspaceSlots {
    /// Creates the directory `root`, after deleting any that a previous process created.
    pub fn open(
        root: PathBuf,
        retained_root: Option<PathBuf>,
        tasks: TaskTracker,
    ) -> io::Result<Self> {
        if let Err(error) = remove_tree(&root) {
            tracing::warn!("cannot clear {}: {error}", root.display());
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&root)?;
        Ok(Self { root, reserved_paths: Mutex::default(), retained_root, tasks })
    }

    /// Returns the workspace path for the job `key` if workspaces are retained after the job.
    pub(super) fn get_retained_path(&self, key: CellKey) -> Option<PathBuf> {
        Some(self.retained_root.as_ref()?.join(format!("{}/{}", key.run, key.cell)))
    }

    /// Reserves and returns a numbered path that does not exist yet.
    pub(super) fn reserve_directory(&self) -> PathBuf {
        let mut reserved_paths = lock_mutex(&self.reserved_paths);
        let mut candidates = (1_u64..).map(|number| self.root.join(number.to_string()));
        let directory = candidates
            .find(|directory| !reserved_paths.contains(directory) && !directory.exists())
            .unwrap_or_default();
        reserved_paths.insert(directory.clone());
        directory
    }

    /// Renames `directory` and deletes it in the background, so that the next job can use the path
    /// immediately.
    pub(super) fn release_directory(&self, directory: &Path) {
        let renamed_path =
            self.root.join(format!("discarded-{}", generate_random_hex::<8>().unwrap_or_default()));
        if fs::rename(directory, &renamed_path).is_ok() {
            self.tasks.spawn_blocking(move || {
                if let Err(error) = remove_tree(&renamed_path) {
                    tracing::warn!("cannot remove {}: {error}", renamed_path.display());
                }
            });
        }
        lock_mutex(&self.reserved_paths).remove(directory);
    }
}

/// The idle supervisors. They are reused, because starting one takes as long as a short step.
#[derive(Default)]
pub struct SupervisorPool(Mutex<Vec<Supervisor>>);

impl SupervisorPool {
    /// Returns an idle supervisor, or starts a new one.
    pub(super) fn acquire(&self) -> Result<Supervisor> {
        let mut supervisors = std::iter::from_fn(|| lock_mutex(&self.0).pop());
        match supervisors.find_map(|mut supervisor| supervisor.is_alive().then_some(supervisor)) {
            Some(supervisor) => Ok(supervisor),
            None => Ok(Supervisor::start()?),
        }
    }

    /// Adds `supervisor` to the pool. It must be new, or have killed all of its descendants.
    pub fn release(&self, supervisor: Supervisor) {
        lock_mutex(&self.0).push(supervisor);
    }
}
