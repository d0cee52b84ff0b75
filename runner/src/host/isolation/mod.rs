//! Isolates jobs that run outside a container from the runner's files and from the GPUs of other
//! jobs.

mod cgroup;
mod directories;
mod user;

use std::ffi::CString;
use std::fs::OpenOptions;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::sys::JobUser;
pub use cgroup::{Cgroup, Cgroups};
pub use directories::prepare_directories;
pub use user::find_job_user;

/// The user and the cgroup that a process switches to before `exec`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Confinement {
    pub user: Option<JobUser>,
    pub cgroup: Option<PathBuf>,
}

impl Confinement {
    pub fn is_empty(&self) -> bool {
        self.user.is_none() && self.cgroup.is_none()
    }

    pub fn apply(&self, command: &mut Command, directory: &Path) -> Result<()> {
        let open_procs_file =
            |cgroup: &PathBuf| OpenOptions::new().write(true).open(cgroup.join("cgroup.procs"));
        let procs_file = self
            .cgroup
            .as_ref()
            .map(open_procs_file)
            .transpose()
            .context("cannot open the job's cgroup")?;
        crate::sys::ffi::confine_command(
            command,
            procs_file,
            self.user.clone(),
            CString::new(directory.as_os_str().as_bytes())?,
        );
        Ok(())
    }
}
