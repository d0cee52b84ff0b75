//! Lists the files of an untracked repository inside a working tree. `git add` would record only its
//! commit id, which no job could check out.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::Git;
use crate::error::{GitError, Result};

/// Returns the files of the repository in `directory`, relative to `root`: its tracked files, and
/// the untracked files that neither it nor `root` ignores. Repositories nested inside it are
/// included.
pub(crate) async fn list_files(root: &Path, directory: &Path) -> Result<Vec<PathBuf>> {
    let (mut files, mut repositories) = (Vec::new(), vec![directory.to_owned()]);
    while let Some(directory) = repositories.pop() {
        let git = Git::new(root.join(&directory));
        let list_paths = async |options: &[&str]| {
            let listing = git.run_with_stdin(&[&["ls-files", "-z"], options].concat(), "").await?;
            Ok::<_, GitError>(Vec::from_iter(
                split_paths(&listing).map(|path| directory.join(path)),
            ))
        };
        let tracked_paths = list_paths(&["--cached"]).await?;
        let untracked_paths = list_paths(&["--others", "--exclude-standard"]).await?;
        let ignored_paths = find_ignored_paths(root, &untracked_paths).await?;
        for path in tracked_paths
            .into_iter()
            .chain(untracked_paths.into_iter().filter(|path| !ignored_paths.contains(path)))
        {
            match root.join(&path).symlink_metadata() {
                Ok(metadata) if !metadata.is_dir() => files.push(path),
                _ if root.join(&path).join(".git").exists() => repositories.push(path),
                _ => {}
            }
        }
    }
    files.sort();
    files.dedup();
    Ok(files)
}

async fn find_ignored_paths(root: &Path, paths: &[PathBuf]) -> Result<HashSet<PathBuf>> {
    let arguments = ["check-ignore", "--no-index", "-z", "--stdin"];
    match Git::new(root).run_with_stdin(&arguments, join_paths(paths)).await {
        // `git check-ignore` exits with 1 if no path is ignored.
        Err(error) if error.has_exit_code(1) => Ok(HashSet::new()),
        listing => Ok(split_paths(&listing?).map(Path::to_owned).collect()),
    }
}

fn split_paths(listing: &[u8]) -> impl Iterator<Item = &Path> {
    let paths = listing.split(|byte| *byte == 0).filter(|path| !path.is_empty());
    paths.map(|path| Path::new(OsStr::from_bytes(path)))
}

/// Joins `paths` with NUL bytes, as input for a git command with `-z --stdin`.
pub(crate) fn join_paths(paths: &[PathBuf]) -> Vec<u8> {
    paths.iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\0"]).flatten().copied().collect()
}
