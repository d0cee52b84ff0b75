//! Mounts of host directories into containers, and the bind mounts that protect them from a job.

use std::fs;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use crate::workspace::{Workspace, WorkspacePath};

/// The subdirectory of a job's private directory that contains its mount points. A restarted runner
/// unmounts them under this name.
const BIND_MOUNT_DIRECTORY: &str = "pins";

/// A mount of a host path in a container.
pub(super) struct Mount {
    source: PathBuf,
    target: String,
    is_read_only: bool,
}

impl Mount {
    pub fn new_writable(source: impl Into<PathBuf>, target: &str) -> Self {
        Self { source: source.into(), target: target.to_owned(), is_read_only: false }
    }

    pub fn new_read_only(source: impl Into<PathBuf>, target: &str) -> Self {
        Self { is_read_only: true, ..Self::new_writable(source, target) }
    }

    pub fn to_argument(&self) -> String {
        let options = if self.is_read_only { ":ro" } else { "" };
        format!("--volume={}:{}{options}", self.source.display(), self.target)
    }
}

/// Bind-mounts the directory `workspace_path` as `name` in the private `job_directory`, and returns
/// the mount point. The engine resolves paths as root, so a job process could otherwise replace the
/// directory with a symlink to any host path.
pub(super) fn create_bind_mount(
    workspace: &Workspace,
    workspace_path: &WorkspacePath,
    job_directory: &Path,
    name: &str,
) -> Result<PathBuf> {
    let directory = workspace.open_directory(workspace_path)?;
    let mount_point = job_directory.join(BIND_MOUNT_DIRECTORY).join(name);
    fs::create_dir_all(&mount_point)?;
    mount_bind(format!("/proc/self/fd/{}", directory.as_raw_fd()), &mount_point).with_context(
        || format!("cannot mount {} for a Docker action", workspace_path.step_path),
    )?;
    Ok(mount_point)
}

/// Unmounts the bind mounts in `job_directory`. Must be called before that directory is deleted.
pub fn unmount_bind_mounts(job_directory: &Path) {
    for mount_point in
        fs::read_dir(job_directory.join(BIND_MOUNT_DIRECTORY)).into_iter().flatten().flatten()
    {
        let _ = unmount(mount_point.path(), UnmountFlags::DETACH);
    }
}
