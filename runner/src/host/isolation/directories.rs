//! Sets the permissions of the runner's directories, so that the job user can access only what jobs
//! need.

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result};
use gridci_proto::RunnerId;

use crate::host::Directories;
use crate::sys::JobUser;

/// Used if the job user cannot traverse a parent of the data directory, such as `/root`.
const FALLBACK_DIRECTORY: &str = "/var/cache/gridci";

/// Creates the runner's directories and sets their permissions for `user`. May change `directories`
/// to paths under `FALLBACK_DIRECTORY`. The runner's ID and credential are not moved.
pub fn prepare_directories(
    user: &JobUser,
    directories: &mut Directories,
    runner_id: &RunnerId,
) -> Result<()> {
    // Files that git and the runner create for a job must be readable by the job user.
    rustix::process::umask(0o022.into());
    let mut data_directory = directories
        .cache
        .parent()
        .context("the cache directory has no parent directory")?
        .to_owned();
    if !data_directory.parent().is_none_or(|parent| user.can_access(parent)) {
        let id = runner_id.as_str();
        let fallback_directory = Path::new(FALLBACK_DIRECTORY).join(id.get(..12).unwrap_or(id));
        tracing::warn!(
            "jobs run as {}, who cannot access {}, so their workspaces are in {}; to choose the \
             directory, pass a --data-dir such as /var/lib/gridci",
            user.name,
            data_directory.display(),
            fallback_directory.display()
        );
        fs::create_dir_all(FALLBACK_DIRECTORY)
            .with_context(|| format!("cannot create {FALLBACK_DIRECTORY}"))?;
        (directories.home, directories.cache, data_directory) = (
            fallback_directory.join("runner"),
            fallback_directory.join("cache"),
            fallback_directory,
        );
    }
    let (home, cache) = (&directories.home, &directories.cache);
    let apply_permissions = || {
        let create_directory =
            |directory: &Path| DirBuilder::new().recursive(true).mode(0o700).create(directory);
        for shared_directory in
            [home.join("work"), home.join("mirrors"), cache.join("repositories")]
        {
            create_directory(&shared_directory)?;
            shared_directory
                .ancestors()
                .take_while(|directory| directory.starts_with(&data_directory))
                .try_for_each(|directory| user.grant_traverse(directory))?;
        }
        // `artifacts` contains the files that `gridci run` unpacked in the same data directory.
        for private_directory in
            [cache.join("mirrors"), cache.join("actions"), data_directory.join("artifacts")]
        {
            create_directory(&private_directory)?;
            fs::set_permissions(private_directory, Permissions::from_mode(0o700))?;
        }
        std::io::Result::Ok(())
    };
    apply_permissions().with_context(|| {
        format!("cannot prepare {} for the user {}", data_directory.display(), user.name)
    })
}
