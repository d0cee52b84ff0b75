//! File locks that identify the running processes of a data directory, and the cleanup after a
//! process that was killed.
//!
//! Each run has an owner: the name of the process whose engine executes it. A process locks the
//! directory `owners/NAME` while it is running.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::db::{metadata, runs};
use super::{Result, Storage, StorageError, uploads};

/// The owner name of `gridci serve`. Each `gridci run` has a random name.
pub const SERVE_OWNER: &str = "serve";

/// A file lock that identifies a process as the owner of runs. The operating system releases it
/// when the process exits for any reason.
pub struct ProcessLock {
    pub name: String,
    /// The directory for the process's incomplete uploads.
    pub scratch_directory: PathBuf,
    _lock: File,
}

impl Drop for ProcessLock {
    fn drop(&mut self) {
        if self.name != SERVE_OWNER {
            let _ = fs::remove_dir_all(&self.scratch_directory);
        }
    }
}

impl Storage {
    /// Locks the scratch directory of the owner `name`, and removes all files in it except
    /// resumable uploads.
    pub(crate) fn acquire_process_lock(&self, name: &str) -> Result<ProcessLock> {
        let _directory_lock = lock_data_directory(&self.root)?;
        let scratch_directory = get_owners_directory(&self.root).join(name);
        fs::create_dir_all(&scratch_directory)?;
        let lock = File::open(&scratch_directory)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => StorageError::AlreadyServed { root: self.root.clone() },
            TryLockError::Error(error) => StorageError::for_file("lock", &scratch_directory)(error),
        })?;
        for entry in fs::read_dir(&scratch_directory)? {
            let entry = entry?;
            if !entry.file_name().to_string_lossy().starts_with(uploads::FILE_PREFIX) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(ProcessLock { name: name.to_owned(), scratch_directory, _lock: lock })
    }

    /// Returns true if a controller is running on this data directory, or has ever run on its
    /// PostgreSQL database.
    pub fn has_controller(&self) -> Result<bool> {
        if self.database.is_shared() {
            return Ok(self.database.read(|db| metadata::get(db, metadata::HAS_BLOBS))?.is_some());
        }
        let _directory_lock = lock_data_directory(&self.root)?;
        Ok(is_running(&self.root, SERVE_OWNER))
    }

    /// Cancels the runs of each `gridci run` process that was killed. Runs that `serve` owns resume
    /// when it restarts.
    pub(crate) fn cancel_orphaned_runs(&self) -> Result<()> {
        for (run, owner) in self.database.read(runs::list_unfinished_runs)? {
            if is_orphaned(&self.root, &owner) {
                let reason = "the `gridci run` process that executed it was killed";
                self.database.write(|db| runs::abandon(db, run, reason))?;
            }
        }
        Ok(())
    }
}

pub(super) fn get_owners_directory(root: &Path) -> PathBuf {
    root.join("owners")
}

/// Prevents other processes from opening the data directory or acquiring a process lock until the
/// returned file is dropped.
pub(super) fn lock_data_directory(root: &Path) -> io::Result<File> {
    let lock_file = File::open(get_owners_directory(root))?;
    lock_file.lock().map(|()| lock_file)
}

/// Removes the scratch directory of each `gridci run` process that was killed.
pub(super) fn remove_orphaned_directories(root: &Path) -> io::Result<()> {
    for scratch_directory in fs::read_dir(get_owners_directory(root))?.flatten() {
        if is_orphaned(root, &scratch_directory.file_name().to_string_lossy()) {
            let _ = fs::remove_dir_all(scratch_directory.path());
        }
    }
    Ok(())
}

fn is_orphaned(root: &Path, owner: &str) -> bool {
    owner != SERVE_OWNER && !is_running(root, owner)
}

fn is_running(root: &Path, owner: &str) -> bool {
    let is_locked = |scratch_directory: File| scratch_directory.try_lock_shared().is_err();
    File::open(get_owners_directory(root).join(owner)).is_ok_and(is_locked)
}
