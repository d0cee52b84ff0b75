//! Selects the unprivileged user that runs jobs when the daemon is root.

use std::ffi::CString;

use anyhow::{Context, Result, ensure};
use gridci_proto::Gpu;
use itertools::Itertools;
use nix::unistd::{User, geteuid, getgrouplist};

use crate::host::config::Config;
use crate::host::gpu::{list_device_files, list_device_groups};
use crate::sys::JobUser;

/// Default job users in order of preference: the one that `gridci join` creates, then one that
/// exists on every system.
const DEFAULT_NAMES: [&str; 2] = ["gridci-job", "nobody"];

/// Returns the configured or default job user, or `None` if jobs run as the daemon's user.
pub fn find_job_user(config: &Config, gpus: &[Gpu]) -> Result<Option<JobUser>> {
    let find_user = |name: &str| User::from_name(name).ok().flatten();
    let user = match &config.user {
        Some(name) => find_user(name)
            .with_context(|| format!("this host has no user '{name}' to run jobs as"))?,
        None if !geteuid().is_root() => return Ok(None),
        None => DEFAULT_NAMES.into_iter().find_map(find_user).context(
            "a runner that runs as root requires an unprivileged user for its jobs: create the \
             user gridci-job, or set `user` in the runner's config",
        )?,
    };
    if user.uid == geteuid() {
        return Ok(None);
    }
    ensure!(geteuid().is_root(), "cannot run jobs as {}: root privileges are required", user.name);
    let user_groups = getgrouplist(&CString::new(&*user.name)?, user.gid)?;
    let device_groups = list_device_groups(gpus.iter().flat_map(list_device_files));
    let groups = user_groups.iter().map(|gid| gid.as_raw()).chain(device_groups).unique().collect();
    let (uid, gid) = (user.uid.as_raw(), user.gid.as_raw());
    Ok(Some(JobUser { name: user.name, uid, gid, groups, can_sudo: config.allow_sudo }))
}
