//! Job logs. A log is appended to a local file, because a bucket does not support appends, and is
//! uploaded when it is complete.
//!
//! The runner retains the log until then, so after a failover it resends the log from offset 0.

use std::collections::BTreeSet;
use std::fs::{self, OpenOptions};
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use gridci_proto::{CellKey, CellNumber, LogChunk, RunId};

use super::{BlobStore, append_to_file, get_parent_directory, ignore_not_found, read_file};
use crate::storage::Result;

pub const LOGS_DIRECTORY: &str = "logs";
const STALE_LOGS_DIRECTORY: &str = "earlier";
const LOCAL_COPY_TTL: Duration = Duration::from_secs(600);

fn format_log_name(key: CellKey) -> String {
    format!("{LOGS_DIRECTORY}/{}/{}.log", key.run, key.cell)
}

/// Parses the cell key from a log's blob `name`. Returns `None` for any other file, such as a line
/// index.
pub fn parse_log_key(name: &str) -> Option<CellKey> {
    let mut parts = name.strip_suffix(".log")?.rsplit('/');
    Some(CellKey { cell: parts.next()?.parse().ok()?, run: parts.next()?.parse().ok()? })
}

impl BlobStore {
    pub fn get_local_log_path(&self, key: CellKey) -> PathBuf {
        self.root.join(format_log_name(key))
    }

    /// Returns the path of a local file with the job's log, or `None` if the job has no log.
    pub async fn fetch_log(&self, key: CellKey) -> io::Result<Option<PathBuf>> {
        ignore_not_found(self.fetch_file(&format_log_name(key)).await)
    }

    /// Appends `chunk` and returns the log's length, which is the offset of the runner's next
    /// chunk. The log is durable once the call for the last chunk returns.
    pub async fn append_log(&self, key: CellKey, chunk: LogChunk) -> io::Result<u64> {
        let (path, is_local) = (self.get_local_log_path(key), self.bucket.is_none());
        let (length, is_complete) = tokio::task::spawn_blocking(move || {
            let open_file = || OpenOptions::new().create(true).append(true).open(&path);
            let log = open_file().or_else(|_| {
                fs::create_dir_all(get_parent_directory(&path)).and_then(|()| open_file())
            })?;
            // A request that the runner has abandoned may still be writing concurrently.
            log.lock()?;
            let (mut length, chunk_length) = (log.metadata()?.len(), chunk.data.len() as u64);
            if length == chunk.offset {
                append_to_file(&log, &chunk.data)?;
                length += chunk_length;
            }
            let is_complete = chunk.is_final && length >= chunk.offset.saturating_add(chunk_length);
            if is_complete && is_local {
                // On ext4, XFS, Btrfs and ZFS, this also makes a new file's directory entry
                // durable.
                log.sync_all()?;
            }
            io::Result::Ok((length, is_complete))
        })
        .await??;
        if let Some(bucket) = self.bucket.as_ref().filter(|_| is_complete) {
            bucket
                .put(&format_log_name(key), read_file(&self.get_local_log_path(key)).await?)
                .await?;
        }
        Ok(length)
    }

    /// Removes the logs of the cells of `run` up to `last_cell`, with their indexes and local
    /// copies.
    pub async fn remove_logs(&self, run: RunId, last_cell: CellNumber) -> io::Result<()> {
        let directory = format!("{LOGS_DIRECTORY}/{run}");
        let is_selected = |name: &String| {
            parse_log_key(&name.replace(".lines", ".log"))
                .is_some_and(|key| key.run == run && key.cell <= last_cell)
        };
        let entries = self
            .list(&directory)
            .chain(self.list_files(&directory))
            .chain(self.list_files(STALE_LOGS_DIRECTORY));
        let names = entries.map_ok(|entry| entry.name).try_collect::<BTreeSet<_>>().await?;
        self.remove(names.into_iter().filter(is_selected).collect()).await?;
        self.remove_empty_directory(&directory).await;
        Ok(())
    }

    /// Records `epoch`. If another controller has been leader since this one was, moves the local
    /// logs to `STALE_LOGS_DIRECTORY`, because they may be shorter than those in the bucket.
    pub fn begin_term(&self, epoch: u64) -> io::Result<()> {
        if !self.is_remote() || epoch == 0 {
            return Ok(());
        }
        let (epoch_file, stale_directory) =
            (self.root.join("epoch"), self.root.join(STALE_LOGS_DIRECTORY));
        fs::create_dir_all(&stale_directory)?;
        if fs::read_to_string(&epoch_file).ok() != Some((epoch - 1).to_string()) {
            ignore_not_found(fs::rename(
                self.root.join(LOGS_DIRECTORY),
                stale_directory.join(epoch.to_string()),
            ))?;
        }
        fs::write(epoch_file, epoch.to_string())
    }

    /// Uploads the logs of lost jobs to the bucket, then deletes the local copies that have been
    /// unused for `LOCAL_COPY_TTL`.
    pub async fn flush_spool<F: Future<Output = Result<bool>>>(
        &self,
        is_running: impl Fn(CellKey) -> F,
    ) -> Result<()> {
        let Some(bucket) = &self.bucket else { return Ok(()) };
        for directory in [LOGS_DIRECTORY, STALE_LOGS_DIRECTORY, "artifacts"] {
            let mut files = self.list_files(directory);
            while let Some(file) = files.try_next().await? {
                let path = self.root.join(&file.name);
                if let Some(key) = parse_log_key(&file.name) {
                    if is_running(key).await? {
                        continue;
                    }
                    let (remote_length, local_metadata) =
                        (bucket.get_length(&format_log_name(key)).await, path.metadata()?);
                    if ignore_not_found(remote_length)?
                        .is_none_or(|remote_length| remote_length < local_metadata.len())
                    {
                        bucket.put(&format_log_name(key), read_file(&path).await?).await?;
                    }
                }
                if file.modified_at.elapsed().is_ok_and(|age| age > LOCAL_COPY_TTL) {
                    ignore_not_found(tokio::fs::remove_file(&path).await)?;
                    let _ = tokio::fs::remove_dir(get_parent_directory(&path)).await;
                }
            }
        }
        Ok(())
    }
}
