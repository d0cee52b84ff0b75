//! Finds the uncommitted changes of a working tree, and stages them in a temporary index.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use itertools::Itertools;

use crate::error::Result;
use crate::{Git, WorkTree, nested_repository};

/// The parsed output of `git status`. Paths are relative to the root of the working tree.
#[derive(Default)]
pub(crate) struct Status {
    /// `None` before the first commit.
    pub head_commit: Option<String>,
    /// `None` if HEAD is detached.
    pub branch: Option<String>,
    pub untracked_files: Vec<PathBuf>,
    /// The files of untracked nested repositories.
    pub nested_files: Vec<PathBuf>,
    /// The paths that `git add` must skip: excluded files and nested repositories.
    skipped_paths: Vec<PathBuf>,
    has_tracked_changes: bool,
}

impl Status {
    pub fn is_clean(&self) -> bool {
        !self.has_tracked_changes && self.untracked_files.is_empty() && self.nested_files.is_empty()
    }
}

impl WorkTree {
    pub(crate) async fn read_status(&self, excluded_paths: &[PathBuf]) -> Result<Status> {
        let arguments = [
            "status",
            "--porcelain=v2",
            "--branch",
            "--no-ahead-behind",
            "--no-renames",
            "-z",
            "-uall",
            "--ignore-submodules=none",
        ];
        let output = Git::new(&self.root).run_with_stdin(&arguments, "").await?;
        let canonical_exclusions =
            excluded_paths.iter().filter_map(|path| path.canonicalize().ok()).collect_vec();
        let is_excluded = |path: &PathBuf| canonical_exclusions.contains(&self.root.join(path));
        let mut status = Status::default();
        for entry in output.split(|byte| *byte == 0).filter(|entry| !entry.is_empty()) {
            if let Some(header) = entry.strip_prefix(b"# ") {
                match String::from_utf8_lossy(header).split_once(' ') {
                    Some(("branch.oid", id)) if id != "(initial)" => {
                        status.head_commit = Some(id.into())
                    }
                    Some(("branch.head", name)) if name != "(detached)" => {
                        status.branch = Some(name.into())
                    }
                    _ => {}
                }
            } else if let Some(name) = entry.strip_prefix(b"? ") {
                let path = PathBuf::from(OsStr::from_bytes(name));
                if name.ends_with(b"/") {
                    let files = nested_repository::list_files(&self.root, &path).await?;
                    status.nested_files.extend(files.into_iter().filter(|file| !is_excluded(file)));
                    status.skipped_paths.push(path);
                } else if is_excluded(&path) {
                    status.skipped_paths.push(path);
                } else {
                    status.untracked_files.push(path);
                }
            } else {
                status.has_tracked_changes = true;
            }
        }
        Ok(status)
    }

    /// Stages the changes in `status`. `git` must be configured with a copy of this tree's index.
    pub(crate) async fn stage_changes(&self, git: &Git, status: &Status) -> Result<()> {
        let mut arguments = Vec::from(["add", "--all"].map(OsString::from));
        // Without `--sparse`, git rejects files that exist outside the sparse-checkout patterns.
        let is_sparse = self.index.with_file_name("info/sparse-checkout").exists();
        arguments.extend(
            is_sparse.then(|| "--sparse".into()).into_iter().chain(["--".into(), ".".into()]),
        );
        for path in &status.skipped_paths {
            arguments
                .push([OsStr::new(":(exclude,literal)"), path.as_os_str()].into_iter().collect());
        }
        git.run(&arguments).await?;
        if !status.nested_files.is_empty() {
            let paths = nested_repository::join_paths(&status.nested_files);
            git.run_with_stdin(&["update-index", "--add", "--replace", "-z", "--stdin"], paths)
                .await?;
        }
        Ok(())
    }
}
