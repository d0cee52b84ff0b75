//! The runner's home and cache directories, and the lock that protects cache entries from eviction.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::time::SystemTime;

use crate::log::Console;
use crate::sys::lock_file;

/// A file in the cache directory whose modification time changes with each eviction.
const EVICTION_MARKER_FILE: &str = "cleaned";

/// The two directories in which a runner stores its data.
#[derive(Clone)]
pub struct Directories {
    /// Contains the workspaces, unacknowledged reports and source mirrors of one runner.
    pub home: PathBuf,
    /// Contains actions, tools, volumes and remote mirrors. Runners on one host may share it.
    pub cache: PathBuf,
}

impl Directories {
    /// Returns the directory that contains the tool cache and the volumes of `repository`.
    pub fn get_volume_root(&self, repository: &str) -> PathBuf {
        self.cache.join("repositories").join(repository.to_lowercase())
    }

    /// Returns the time of the last eviction. In-memory caches of the cache directory's contents
    /// include it in their keys.
    pub fn get_cache_epoch(&self) -> Option<SystemTime> {
        self.cache.join(EVICTION_MARKER_FILE).metadata().ok()?.modified().ok()
    }

    pub(super) fn advance_cache_epoch(&self) {
        let _ = File::create(self.cache.join(EVICTION_MARKER_FILE));
    }

    /// Acquires a shared lock on the cache, which prevents eviction until the file is closed. Every
    /// running job holds one.
    pub async fn lock_cache(&self, console: &Console) -> io::Result<File> {
        let directory = File::open(&self.cache)?;
        let log_wait = || console.log_line("Waiting for a clean-up of the runner's cache");
        lock_file(&directory, File::try_lock_shared, log_wait).await?;
        Ok(directory)
    }

    /// Tries to lock the cache exclusively, which succeeds only while no job runs.
    pub(super) fn try_lock_cache_exclusively(&self) -> Option<File> {
        File::open(&self.cache).ok().filter(|directory| directory.try_lock().is_ok())
    }
}
