//! The unprivileged user that runs jobs when the daemon is root, and its file permissions.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, lchown};
use std::path::Path;

use serde::{Deserialize, Serialize};

/// The IDs and privileges with which a job's processes run.
#[derive(Clone, Serialize, Deserialize)]
pub struct JobUser {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// If false, `no_new_privs` is set, so that no setuid program raises the job's privileges,
    /// including one that a container's root user created.
    pub can_sudo: bool,
}

impl JobUser {
    fn has_execute_permission(&self, path: &Path) -> bool {
        fs::metadata(path).is_ok_and(|metadata| {
            let execute_bit = match () {
                () if metadata.uid() == self.uid => 0o100,
                () if self.groups.contains(&metadata.gid()) => 0o010,
                () => 0o001,
            };
            metadata.mode() & execute_bit != 0
        })
    }

    /// Returns true if the user has execute permission on `path` and all of its ancestors.
    pub fn can_access(&self, path: &Path) -> bool {
        path.ancestors().all(|path| self.has_execute_permission(path))
    }

    /// Grants the user permission to traverse the root-owned `directory`, but not to list it.
    pub fn grant_traverse(&self, directory: &Path) -> io::Result<()> {
        if !self.has_execute_permission(directory) {
            chown(directory, None, Some(self.gid))?;
            fs::set_permissions(
                directory,
                Permissions::from_mode(fs::metadata(directory)?.mode() & !0o070 | 0o010),
            )?;
        }
        Ok(())
    }

    /// Makes the user the owner of `path`, without recursing or following symlinks.
    pub fn chown(&self, path: &Path) -> io::Result<()> {
        lchown(path, Some(self.uid), Some(self.gid))
    }

    /// Makes the user the owner of the tree at `root`, children before their parent. No job may
    /// modify the tree concurrently.
    pub fn chown_recursive(&self, root: &Path) -> io::Result<()> {
        walkdir::WalkDir::new(root)
            .contents_first(true)
            .into_iter()
            .try_for_each(|entry| self.chown(entry?.path()))
    }
}
