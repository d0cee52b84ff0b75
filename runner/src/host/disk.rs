//! Pauses job assignment while a disk is full, frees disk space, and removes old git mirrors.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use gridci_common::lock_mutex;
use gridci_report::format::format_size;
use itertools::Itertools;
use tokio::sync::Notify;

use super::artifact_cache::ArtifactCache;
use super::config::DiskConfig;
use super::{Directories, hook};
use crate::sys::get_tool_env;
use crate::workspace::remove_tree;

const CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// Interval between checks while a disk is full. It also gives a finished job's workspace time to
/// be deleted before eviction starts.
const FULL_DISK_CHECK_INTERVAL: Duration = Duration::from_secs(2);
const CLEAN_UP_INTERVAL: Duration = Duration::from_secs(600);
const DEFAULT_MIN_FREE_BYTES: u64 = 2_000_000_000;
const DEFAULT_MIRROR_AGE: Duration = Duration::from_hours(30 * 24);
const MIN_FREE_INODES: u64 = 1000;

/// Returns a reason if the file system of `directory` has too few free bytes or inodes for another
/// job.
pub fn check_free_space(config: &DiskConfig, directory: &Path) -> Option<String> {
    let stats = rustix::fs::statvfs(directory).ok()?;
    let (free_bytes, total_bytes) =
        (stats.f_bavail * stats.f_frsize, stats.f_blocks * stats.f_frsize);
    let min_free_bytes = config.min_free.unwrap_or(DEFAULT_MIN_FREE_BYTES.min(total_bytes / 20));
    if free_bytes < min_free_bytes {
        return Some(format!(
            "the disk of {} has less than {} free",
            directory.display(),
            format_size(min_free_bytes)
        ));
    }
    let is_out_of_inodes = stats.f_favail < MIN_FREE_INODES.min(stats.f_files / 20);
    is_out_of_inodes.then(|| format!("the disk of {} has too few free inodes", directory.display()))
}

/// Tracks whether the runner's disks have enough free space, and frees space when they do not.
pub struct DiskMonitor {
    config: DiskConfig,
    directories: Directories,
    /// The reason why the runner currently accepts no jobs. Empty if it accepts jobs.
    pause_reason: Mutex<String>,
    pause_reason_changed: Notify,
    on_change: Box<dyn Fn(String) + Send + Sync>,
}

impl DiskMonitor {
    /// `on_change` receives each new pause reason, and an empty string when the pause ends.
    pub fn new(
        config: DiskConfig,
        directories: Directories,
        on_change: impl Fn(String) + Send + Sync + 'static,
    ) -> Self {
        Self {
            config,
            directories,
            pause_reason: Mutex::default(),
            pause_reason_changed: Notify::new(),
            on_change: Box::new(on_change),
        }
    }

    /// Updates the pause reason, and returns true if a disk is full.
    pub fn check_disk(&self) -> bool {
        let reason = [&self.directories.home, &self.directories.cache]
            .into_iter()
            .find_map(|directory| check_free_space(&self.config, directory))
            .unwrap_or_default();
        let mut pause_reason = lock_mutex(&self.pause_reason);
        if *pause_reason != reason {
            match &*reason {
                "" => tracing::info!("accepting jobs again"),
                reason => tracing::warn!("not accepting jobs, because {reason}"),
            }
            (self.on_change)(reason.clone());
            self.pause_reason_changed.notify_one();
            *pause_reason = reason;
        }
        !pause_reason.is_empty()
    }

    pub fn get_pause_reason(&self) -> String {
        lock_mutex(&self.pause_reason).clone()
    }

    /// Passes the current pause reason to `on_change`. Holds the lock meanwhile, so that a stale
    /// reason never follows a newer one.
    pub fn resend_pause_reason(&self) {
        let pause_reason = lock_mutex(&self.pause_reason);
        (self.on_change)(pause_reason.clone());
    }

    /// Checks the disks periodically, and frees space while one is full. Never returns.
    pub async fn run(self: Arc<Self>) {
        let mut last_clean_up_time = None::<Instant>;
        loop {
            while !self.check_disk() {
                let monitor = self.clone();
                let _ = tokio::task::spawn_blocking(move || monitor.remove_old_mirrors()).await;
                let _ = tokio::time::timeout(CHECK_INTERVAL, self.pause_reason_changed.notified())
                    .await;
            }
            tokio::time::sleep(FULL_DISK_CHECK_INTERVAL).await;
            if let Some(script) = &self.config.clean_up
                && self.check_disk()
                && last_clean_up_time
                    .is_none_or(|start_time| start_time.elapsed() > CLEAN_UP_INTERVAL)
            {
                last_clean_up_time = Some(Instant::now());
                if let Err(error) =
                    hook::run_command(script, get_tool_env(), CLEAN_UP_INTERVAL).await
                {
                    tracing::warn!("the clean-up command {error}");
                }
            }
            let monitor = self.clone();
            let _ = tokio::task::spawn_blocking(move || monitor.evict_cache_entries()).await;
        }
    }

    fn list_mirrors(&self) -> impl Iterator<Item = PathBuf> {
        let directories = [&self.directories.cache, &self.directories.home];
        directories.into_iter().flat_map(|directory| list_entries(&directory.join("mirrors"), 1))
    }

    /// Deletes cache entries that can be fetched again, oldest first, until enough space is free.
    fn evict_cache_entries(&self) {
        let Some(_lock) = self.directories.try_lock_cache_exclusively() else { return };
        ArtifactCache::new(&self.directories).clear();
        let cache = &self.directories.cache;
        let tools =
            list_entries(&cache.join("repositories"), 3).filter(|path| path.ends_with("tools"));
        let entries =
            list_entries(&cache.join("actions"), 2).chain(self.list_mirrors()).chain(tools);
        let sorted_entries = entries.sorted_by_cached_key(|path| get_modification_time(path));
        for path in sorted_entries.take_while(|_| self.check_disk()) {
            self.remove_cache_entry(&path);
        }
    }

    /// Deletes the mirrors that are older than `disk.mirror-age`, because a mirror never shrinks. A
    /// deleted mirror is fetched again on demand.
    fn remove_old_mirrors(&self) {
        let max_age = self.config.mirror_age.unwrap_or(DEFAULT_MIRROR_AGE);
        // `HEAD` is written only when the mirror is created.
        let is_expired = |mirror: &PathBuf| {
            get_modification_time(&mirror.join("HEAD"))
                .is_some_and(|time| time.elapsed().is_ok_and(|age| age > max_age))
        };
        if self.list_mirrors().any(|mirror| is_expired(&mirror))
            && let Some(_lock) = self.directories.try_lock_cache_exclusively()
        {
            self.list_mirrors()
                .filter(is_expired)
                .for_each(|mirror| self.remove_cache_entry(&mirror));
        }
    }

    fn remove_cache_entry(&self, path: &Path) {
        tracing::info!("removing {}", path.display());
        // Rename first, so that a partially deleted directory is never used.
        let renamed_path = self.directories.home.join("work/evicted");
        let _ = remove_tree(&renamed_path);
        let _ =
            remove_tree(if fs::rename(path, &renamed_path).is_ok() { &renamed_path } else { path });
        self.directories.advance_cache_epoch();
    }
}

fn list_entries(directory: &Path, depth: usize) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = walkdir::WalkDir::new(directory).min_depth(depth).max_depth(depth);
    entries.into_iter().flatten().map(walkdir::DirEntry::into_path)
}

fn get_modification_time(path: &Path) -> Option<SystemTime> {
    path.metadata().ok()?.modified().ok()
}
