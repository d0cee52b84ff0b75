//! Completes the snapshot of a partial clone, such as one made with `--filter=blob:none`.

use std::path::Path;

use crate::Git;
use crate::error::{GitError, Result};

/// Returns true if `object_directory` contains objects from a promisor remote.
pub(crate) fn is_partial(object_directory: &Path) -> bool {
    let mut files = object_directory.join("pack").read_dir().into_iter().flatten().flatten();
    files.any(|file| file.path().extension() == Some("promisor".as_ref()))
}

/// Fetches the objects that are reachable from the `rev-list` arguments `revisions` but missing
/// from the clone. They are written to the object directory of `git`.
pub(crate) async fn fetch_missing_objects(git: &Git, revisions: &[&str]) -> Result<()> {
    let list_arguments =
        [&["rev-list", "--objects", "--no-object-names", "--missing=print"], revisions].concat();
    let mut fetched_ids = Vec::new();
    // A fetched tree can refer to more missing objects.
    loop {
        let output = git.run(&list_arguments).await?;
        let missing_ids = Vec::from_iter(
            output.lines().filter_map(|line| Some(line.strip_prefix('?')?.to_owned())),
        );
        let Some(first_id) = missing_ids.first() else { return Ok(()) };
        if fetched_ids.contains(first_id) {
            return Err(GitError::PromisedObjectMissing(first_id.clone()));
        }
        let remote = find_promisor_remote(git).await?;
        let fetch_arguments = [
            "fetch",
            "--quiet",
            "--no-tags",
            "--no-write-fetch-head",
            "--no-auto-gc",
            "--recurse-submodules=no",
            "--filter=blob:none",
            "--stdin",
            "--",
            &remote,
        ];
        let git = git.clone().with_config("fetch.negotiationAlgorithm", "noop");
        if let Err(cause) = git.run_with_lines(&fetch_arguments, &missing_ids).await {
            let object_count = missing_ids.len();
            return Err(GitError::PromisorFetch { remote, object_count, cause: cause.into() });
        }
        fetched_ids = missing_ids;
    }
}

async fn find_promisor_remote(git: &Git) -> Result<String> {
    let keys = git.run(&["config", "--name-only", "--get-regexp", r"^remote\..*\.promisor$"]).await;
    let keys = keys.unwrap_or_default();
    let remote =
        keys.lines().find_map(|key| key.strip_prefix("remote.")?.strip_suffix(".promisor"));
    remote.map(str::to_owned).ok_or(GitError::NoPromisorRemote)
}
