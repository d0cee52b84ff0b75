//! Selects the artifacts, caches and logs that retention may remove, and records their removal.

use chrono::{DateTime, Utc};
use gridci_proto::{CellKey, RunId};

use super::{Connection, execute, query_scalar, select};
use crate::storage::Result;

/// Entries with a time <= `cutoff` expire, then the oldest until the total size is <= `max_bytes`.
#[derive(Clone, Copy)]
pub struct RetentionLimits {
    pub cutoff: DateTime<Utc>,
    pub max_bytes: u64,
}

/// The kinds of blob that have one database row per blob.
#[derive(Clone, Copy)]
pub enum BlobKind {
    Artifacts,
    Caches,
}

impl BlobKind {
    pub const ALL: [Self; 2] = [Self::Artifacts, Self::Caches];

    pub fn get_directory_name(self) -> &'static str {
        match self {
            Self::Artifacts => "artifacts",
            Self::Caches => "caches",
        }
    }

    pub fn list_blobs(self, db: &Connection) -> Result<Vec<String>> {
        let sql = match self {
            Self::Artifacts => "SELECT blob FROM artifacts WHERE NOT deleted",
            Self::Caches => "SELECT blob FROM caches",
        };
        select(db, sql, [], |row| row.get(0))
    }

    /// Returns the id and blob name of each entry that is no newer than `cutoff`, is past its
    /// `expires_at`, or exceeds `max_bytes` together with all newer entries.
    pub fn list_expired_entries(
        self,
        db: &Connection,
        RetentionLimits { cutoff, max_bytes }: RetentionLimits,
        now: DateTime<Utc>,
    ) -> Result<Vec<(u64, String)>> {
        let rows_sql = match self {
            Self::Artifacts => {
                "SELECT id, blob, bytes, created_at AS at, expires_at FROM artifacts WHERE NOT deleted"
            }
            Self::Caches => {
                "SELECT id, blob, bytes, used_at AS at, CAST(NULL AS BIGINT) AS expires_at FROM caches"
            }
        };
        let sql = format!(
            "SELECT id, blob FROM (
                 SELECT id, blob, at, expires_at, SUM(bytes) OVER (ORDER BY at DESC, id DESC) AS cumulative_bytes FROM ({rows_sql}) AS stored
             ) AS ranked WHERE at <= ?1 OR cumulative_bytes > ?2 OR expires_at <= ?3"
        );
        select(db, &sql, (cutoff, max_bytes, now), |row| row.try_into())
    }

    /// Deletes `entries` and returns the blobs that are now unused. Skips the artifacts of runs in
    /// progress.
    pub fn expire_entries(self, db: &Connection, entries: &[(u64, String)]) -> Result<Vec<String>> {
        let sql = match self {
            Self::Artifacts => "UPDATE artifacts SET deleted = TRUE WHERE id = ?1 AND blob = ?2 AND EXISTS (
                                    SELECT 1 FROM cells WHERE cells.run = artifacts.run AND number = 0 AND phase = 'done')",
            Self::Caches => "DELETE FROM caches WHERE id = ?1 AND blob = ?2",
        };
        let mut unused_blobs = Vec::new();
        for (id, blob) in entries {
            if execute(db, sql, (id, blob))? > 0 {
                unused_blobs.push(blob.clone());
            }
        }
        Ok(unused_blobs)
    }

    /// Deletes the entry that references `blob`, which no longer exists.
    pub fn delete_by_blob(self, db: &Connection, blob: &str) -> Result<()> {
        let sql = match self {
            Self::Artifacts => "UPDATE artifacts SET deleted = TRUE WHERE blob = ?1",
            Self::Caches => "DELETE FROM caches WHERE blob = ?1",
        };
        execute(db, sql, [blob]).map(drop)
    }
}

pub fn is_running(db: &Connection, key: CellKey) -> Result<bool> {
    let sql = "SELECT COUNT(*) FROM cells WHERE run = ?1 AND number = ?2 AND phase <> 'done'";
    Ok(query_scalar(db, sql, (key.run, key.cell))? > 0)
}

/// Returns `(run, finished_at)` for each ended run with an id >= `first_run`, ordered by
/// `finished_at`.
pub fn list_ended_runs(db: &Connection, first_run: RunId) -> Result<Vec<(RunId, DateTime<Utc>)>> {
    let sql = "SELECT id, finished_at FROM runs JOIN cells ON run = id AND cells.number = 0
               WHERE id >= ?1 AND phase = 'done' AND finished_at IS NOT NULL ORDER BY finished_at, id";
    select(db, sql, [first_run], |row| row.try_into())
}

/// Marks the logs of `run` as expired. Returns false without a change if the run was restarted
/// after `finished_at`.
pub fn expire_logs(
    db: &Connection,
    run: RunId,
    finished_at: DateTime<Utc>,
    now: DateTime<Utc>,
) -> Result<bool> {
    let sql = "INSERT INTO expired_logs SELECT run, ?3 FROM cells WHERE run = ?1 AND number = 0 AND phase = 'done' AND finished_at = ?2
               ON CONFLICT (run) DO UPDATE SET expired_at = ?3";
    Ok(execute(db, sql, (run, finished_at, now))? > 0)
}

/// Returns the time at which retention removed the log of the executed job `key`.
pub fn find_log_expiry(db: &Connection, key: CellKey) -> Result<Option<DateTime<Utc>>> {
    let sql = "SELECT expired_at FROM expired_logs JOIN cells USING (run)
               WHERE run = ?1 AND number = ?2 AND runner IS NOT NULL AND finished_at <= expired_at";
    Ok(select(db, sql, (key.run, key.cell), |row| row.get(0))?.pop())
}
