//! Removes logs, artifacts, caches and git objects by age and size, and the files that a crash has
//! orphaned. Runs, jobs, steps and their timestamps are never removed.

mod config;
mod sources;

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use gridci_common::now;
use gridci_proto::{CellKey, RunId};

use super::blobs::{LOGS_DIRECTORY, parse_log_key};
use super::db::deletion;
use super::db::expiry::{self, BlobKind, RetentionLimits};
use super::files::ignore_not_found;
use super::writer::Writer;
use super::{Result, Storage, uploads};
pub use config::RetentionConfig;

const RETENTION_INTERVAL: Duration = Duration::from_secs(600);
/// Blobs are listed only in every sixth cycle, because listing a large bucket takes many requests.
const CYCLES_PER_LISTING: u32 = 6;
/// Garbage collection runs once a day, because it rewrites a repository's packs.
const CYCLES_PER_GARBAGE_COLLECTION: u32 = 24 * CYCLES_PER_LISTING;
/// Minimum age at which an unreferenced blob is removed, because a blob is stored before its row is
/// committed.
const MIN_ORPHAN_AGE: Duration = Duration::from_secs(24 * 60 * 60);
/// Maximum rows expired in one request, which delays the other requests of its batch.
const ROWS_PER_REQUEST: usize = 200;

/// The background task that applies a [`RetentionConfig`].
pub struct Retention {
    pub storage: Arc<Storage>,
    pub writer: Writer,
    pub config: RetentionConfig,
    /// The directory with this process's incomplete uploads.
    pub scratch_directory: PathBuf,
}

impl Retention {
    /// Runs until the future is dropped.
    pub async fn run(self) {
        for cycle in (0..CYCLES_PER_GARBAGE_COLLECTION).cycle() {
            let mut results = vec![self.expire_rows().await, self.clear_spool().await];
            if cycle % CYCLES_PER_LISTING == 0 {
                results.extend([self.expire_logs().await, self.remove_orphans().await]);
            }
            if cycle == 0 {
                let cutoff = self.config.compute_source_cutoff(now());
                results.push(sources::expire_sources(&self.storage, &self.writer, cutoff).await);
            }
            for error in results.into_iter().filter_map(Result::err) {
                tracing::warn!("retention is incomplete: {error}");
            }
            tokio::time::sleep(RETENTION_INTERVAL).await;
        }
    }

    async fn is_job_running(&self, key: CellKey) -> Result<bool> {
        self.storage.read(move |db| expiry::is_running(db, key)).await
    }

    /// Removes the incomplete uploads and the spooled files of jobs that have ended.
    async fn clear_spool(&self) -> Result<()> {
        for (key, path) in uploads::list_incomplete_uploads(&self.scratch_directory).await? {
            if !self.is_job_running(key).await? {
                ignore_not_found(tokio::fs::remove_file(path).await)?;
            }
        }
        self.storage.blobs.flush_spool(|key| self.is_job_running(key)).await
    }

    /// Expires artifacts and caches. Each row is deleted before its blob, so that no listed entry
    /// lacks its blob.
    async fn expire_rows(&self) -> Result<()> {
        for kind in BlobKind::ALL {
            let limits = self.config.compute_limits(kind, now());
            let rows =
                self.storage.read(move |db| kind.list_expired_entries(db, limits, now())).await?;
            for batch in rows.chunks(ROWS_PER_REQUEST).map(<[_]>::to_vec) {
                let blobs = self
                    .writer
                    .call(move |transaction| kind.expire_entries(transaction.db, &batch))
                    .await?;
                tracing::info!("retention removes {} {}", blobs.len(), kind.get_directory_name());
                self.storage.blobs.remove(blobs.clone()).await?;
                for blob in &blobs {
                    if let Some((directory, _)) = blob.rsplit_once('/') {
                        self.storage.blobs.remove_empty_directory(directory).await;
                    }
                }
            }
        }
        Ok(())
    }

    /// Expires logs. All logs of a run are removed together, and only after the run has ended.
    async fn expire_logs(&self) -> Result<()> {
        let bytes_by_run = self.compute_log_sizes().await?;
        let Some(&first_run) = bytes_by_run.keys().next() else { return Ok(()) };
        // Deleted logs can remain after an interrupted deletion, or be uploaded again from another
        // controller's spool.
        let deletions = self.storage.read(move |db| deletion::list_log_deletions(db, first_run));
        for (run, last_cell) in deletions.await? {
            if bytes_by_run.contains_key(&run) {
                self.storage.blobs.remove_logs(run, last_cell).await?;
            }
        }
        let RetentionLimits { cutoff, max_bytes } = self.config.compute_log_limits(now());
        let mut total_bytes: u64 = bytes_by_run.values().sum();
        let ended_runs = self.storage.read(move |db| expiry::list_ended_runs(db, first_run));
        for (run, finished_at) in ended_runs.await? {
            let Some(bytes) = bytes_by_run.get(&run) else { continue };
            if finished_at > cutoff && total_bytes <= max_bytes {
                break;
            }
            // List the logs first, so that the list excludes those of a re-run that starts
            // concurrently.
            let (blobs, directory) = (&self.storage.blobs, format!("{LOGS_DIRECTORY}/{run}"));
            let logs = blobs.list(&directory).map_ok(|log| log.name).try_collect().await?;
            let expiry_update = self.writer.call(move |transaction| {
                expiry::expire_logs(transaction.db, run, finished_at, transaction.now)
            });
            if expiry_update.await? {
                tracing::info!("retention removes the logs of run {run}");
                blobs.remove(logs).await?;
                blobs.remove_empty_directory(&directory).await;
                total_bytes -= bytes;
            }
        }
        Ok(())
    }

    /// Returns the total size of each run's logs, in bytes.
    async fn compute_log_sizes(&self) -> Result<BTreeMap<RunId, u64>> {
        let mut bytes_by_run = BTreeMap::new();
        let mut listing = self.storage.blobs.list(LOGS_DIRECTORY);
        while let Some(entry) = listing.try_next().await? {
            if let Some(key) = parse_log_key(&entry.name) {
                *bytes_by_run.entry(key.run).or_default() += entry.bytes;
            }
        }
        Ok(bytes_by_run)
    }

    /// Removes the artifact and cache blobs that no row references.
    async fn remove_orphans(&self) -> Result<()> {
        for kind in BlobKind::ALL {
            let referenced_blobs = self.storage.read(move |db| kind.list_blobs(db)).await?;
            let referenced_blobs = HashSet::<_>::from_iter(referenced_blobs);
            let orphans = self.storage.blobs.list(kind.get_directory_name()).try_filter(|entry| {
                let is_old = entry.modified_at.elapsed().is_ok_and(|age| age > MIN_ORPHAN_AGE);
                std::future::ready(is_old && !referenced_blobs.contains(&entry.name))
            });
            let orphans = orphans.map_ok(|entry| entry.name).try_collect().await?;
            self.storage.blobs.remove(orphans).await?;
        }
        Ok(())
    }
}
