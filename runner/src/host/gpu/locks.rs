//! File locks that give a job exclusive use of its GPUs, across all runners on the host.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use gridci_common::compute_sha256;
use itertools::Itertools;

use super::GpuError;
use crate::sys::lock_file;

/// The locked files of a set of GPUs. A lock is released when its last descriptor is closed.
pub struct GpuLocks(Vec<File>);

impl GpuLocks {
    /// Locks the GPUs `ids` with files in `directory`. Calls `on_wait` with the ID of each GPU that
    /// is still locked, by a job that is being killed or by a job of another runner.
    pub(super) async fn acquire(
        directory: &Path,
        ids: &[String],
        on_wait: impl Fn(&str),
    ) -> Result<Self, GpuError> {
        let mut files = Vec::new();
        // Lock in sorted order to prevent deadlocks between jobs.
        for id in ids.iter().sorted() {
            let lock_result = lock_gpu(directory, id, || on_wait(id)).await;
            files.push(lock_result.map_err(|cause| GpuError::Lock { id: id.clone(), cause })?);
        }
        Ok(Self(files))
    }

    pub fn iter_descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.iter().map(File::as_fd)
    }
}

async fn lock_gpu(directory: &Path, id: &str, on_wait: impl FnOnce()) -> io::Result<File> {
    fs::create_dir_all(directory)?;
    let file = File::create(directory.join(&compute_sha256(id.as_bytes())[..16]))?;
    lock_file(&file, File::try_lock, on_wait).await?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[tokio::test]
    async fn acquire_waits_until_previous_holder_releases_gpu() {
        let directory = tempfile::tempdir().unwrap();
        let ids = ["GPU-b".to_owned(), "GPU-a".to_owned()];
        let first_locks = GpuLocks::acquire(directory.path(), &ids[..1], |_| panic!("GPU is free"));
        let first_locks = Mutex::new(Some(first_locks.await.unwrap()));
        let release_first_locks = |id: &str| {
            assert_eq!(id, "GPU-b");
            first_locks.lock().unwrap().take();
        };
        let locks = GpuLocks::acquire(directory.path(), &ids, release_first_locks).await.unwrap();
        assert!(first_locks.lock().unwrap().is_none());
        assert_eq!(locks.iter_descriptors().count(), 2);
    }
}
