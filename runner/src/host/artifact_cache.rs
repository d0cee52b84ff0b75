//! A cache of the artifacts that this host downloaded recently, because consecutive jobs often
//! download the same artifact.
//!
//! Each entry is a hard link to a file that a job could have modified, so its digest is verified on
//! every use.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use futures_util::TryStreamExt;
use gridci_common::{Sha256, compute_sha256};
use gridci_transport::transfer;
use itertools::Itertools;
use tokio::fs::File;

use super::Directories;
use crate::workspace::remove_tree;

const MAX_TOTAL_BYTES: u64 = 4_000_000_000;
const MAX_FILES: usize = 64;

/// A directory of artifacts, keyed by digest. It is best-effort, so its methods report no errors.
#[derive(Clone)]
pub struct ArtifactCache {
    directory: PathBuf,
}

impl ArtifactCache {
    pub fn new(directories: &Directories) -> Self {
        Self { directory: directories.home.join("artifacts") }
    }

    fn get_entry_path(&self, sha256: &str) -> PathBuf {
        self.directory.join(compute_sha256(sha256.as_bytes()))
    }

    /// Copies the artifact with digest `sha256` to `path`. Returns false if it is not cached, or if
    /// a job has modified it.
    pub async fn restore_file(&self, sha256: &str, path: &Path) -> bool {
        let copy_result = copy_and_hash_file(&self.get_entry_path(sha256), path).await;
        copy_result.is_ok_and(|actual_sha256| actual_sha256 == sha256)
    }

    /// Hard-links `path` into the cache, and evicts the oldest entries that exceed
    /// `MAX_TOTAL_BYTES` or `MAX_FILES`.
    pub async fn store_file(&self, sha256: &str, path: &Path) {
        let (cache, entry_path, path) =
            (self.clone(), self.get_entry_path(sha256), path.to_owned());
        let link_and_evict = move || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&cache.directory)?;
            let _ = fs::remove_file(&entry_path);
            fs::hard_link(path, entry_path)?;
            cache.evict_oldest_entries()
        };
        let _ = tokio::task::spawn_blocking(link_and_evict).await;
    }

    fn evict_oldest_entries(&self) -> io::Result<()> {
        let files = fs::read_dir(&self.directory)?
            .flatten()
            .filter_map(|entry| Some((entry.metadata().ok()?, entry.path())));
        let mut total_bytes = 0;
        for (index, (metadata, path)) in
            files.sorted_by_key(|(metadata, _)| metadata.modified().ok()).rev().enumerate()
        {
            total_bytes += metadata.len();
            if total_bytes > MAX_TOTAL_BYTES || index >= MAX_FILES {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    pub(super) fn clear(&self) {
        let _ = remove_tree(&self.directory);
    }
}

/// Copies `source` to `destination`, and returns the SHA-256 of the copied bytes.
async fn copy_and_hash_file(source: &Path, destination: &Path) -> io::Result<String> {
    let mut digest = Sha256::default();
    let chunks =
        transfer::read_chunks(File::open(source).await?).inspect_ok(|chunk| digest.update(chunk));
    transfer::write_stream(chunks, File::create(destination).await?).await?;
    Ok(digest.into_hex())
}
