//! A size-limited tmpfs for tests of a full disk.

use std::path::PathBuf;
use std::process::Command;

use super::{has_dependency, run_command};

/// A tmpfs mount that is unmounted when dropped.
pub struct SmallDisk(PathBuf);

impl SmallDisk {
    pub fn mount(mount_point: PathBuf, megabytes: u32) -> Option<Self> {
        std::fs::create_dir_all(&mount_point).unwrap();
        let size = format!("-osize={megabytes}m");
        let mount_output =
            run_command(Command::new("mount").args(["-ttmpfs", &size, "none"]).arg(&mount_point));
        has_dependency("root, to mount a small disk", mount_output.exit_code == 0)
            .then(|| Self(mount_point))
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}
