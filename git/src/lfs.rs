//! Transfers the Git LFS objects of a snapshot as the files of an additional commit.

use std::fs;
use std::path::Path;

use crate::error::Result;
use crate::snapshot::{commit_index, with_temp_index};
use crate::{Git, WorkTree};

/// Creates a symlink under `temp_directory` to each LFS object that `commit` references and `tree`
/// contains.
pub(crate) async fn link_objects(
    tree: &WorkTree,
    git: &Git,
    commit: &str,
    temp_directory: &Path,
) -> Result<()> {
    // `git grep` fails if nothing matches.
    let grep_arguments =
        ["grep", "-h", "-E", "^oid sha256:[0-9a-f]{64}$", commit, "--", ":(attr:filter=lfs)"];
    let pointers = git.run(&grep_arguments).await.unwrap_or_default();
    for id in pointers.lines().filter_map(|line| line.strip_prefix("oid sha256:")) {
        let subdirectory = Path::new(&id[..2]).join(&id[2..4]);
        let object = tree.common_directory.join("lfs/objects").join(&subdirectory).join(id);
        let link_directory = temp_directory.join("lfs").join(&subdirectory);
        let link = link_directory.join(id);
        if object.exists() && !link.exists() {
            fs::create_dir_all(link_directory)?;
            std::os::unix::fs::symlink(object, link)?;
        }
    }
    Ok(())
}

/// Commits the objects linked by [`link_objects`]. Returns `None` if there are none.
pub(crate) async fn commit_objects(git: &Git, temp_directory: &Path) -> Result<Option<String>> {
    let root = temp_directory.join("lfs");
    if !root.exists() {
        return Ok(None);
    }
    let git = with_temp_index(git.clone(), &temp_directory.join("lfs-index"));
    let git = git.with_env("GIT_OBJECT_DIRECTORY", temp_directory.join("objects"));
    let links = walkdir::WalkDir::new(&root)
        .min_depth(3)
        .into_iter()
        .collect::<Result<Vec<_>, _>>()
        .map_err(std::io::Error::from)?;
    let paths: String = links.iter().map(|link| format!("{}\n", link.path().display())).collect();
    let blobs =
        git.run_with_stdin(&["hash-object", "-w", "--no-filters", "--stdin-paths"], paths).await?;
    let mut entries = String::new();
    for (blob, link) in String::from_utf8_lossy(&blobs).lines().zip(&links) {
        let path = link.path().strip_prefix(&root).expect("WalkDir yields paths under its root");
        entries += &format!("100644 {blob}\t{}\n", path.display());
    }
    git.run_with_stdin(&["update-index", "--index-info"], entries).await?;
    commit_index(&git, None).await.map(Some)
}
