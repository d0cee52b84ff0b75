//! The `artifacts` table: each run's artifacts and their blob names.

use chrono::{DateTime, Utc};
use gridci_proto::{Artifact, CellKey, CellNumber, RunId};

use super::{Connection, Row, execute, params, query_scalar, select};
use crate::storage::Result;

/// SQL condition that is true for an artifact that a cell's latest attempt has overwritten or
/// deleted.
const IS_REMOVED: &str = "EXISTS (
    SELECT 1 FROM artifact_removals AS removal
    JOIN cells AS remover ON (remover.run, remover.number) = (removal.run, removal.cell)
    WHERE (removal.run, removal.name) = (artifacts.run, artifacts.name)
      AND last_artifact >= artifacts.id AND remover.listing <> 'superseded')";

const SELECT_BY_RUN: &str =
    "SELECT artifacts.* FROM artifacts JOIN cells ON cells.run = artifacts.run AND number = cell
    WHERE artifacts.run = ?1 AND NOT deleted";

/// Returns a query for the artifacts of run `?1` that are visible to its jobs. A superseded attempt
/// has no effect: its uploads are hidden, and the artifacts that it overwrote or deleted are
/// visible again.
fn build_visible_query() -> String {
    format!("{SELECT_BY_RUN} AND listing <> 'superseded' AND NOT {IS_REMOVED}")
}

pub struct StoredArtifact {
    pub artifact: Artifact,
    pub blob: String,
}

/// Returns the visible artifacts of `run`, oldest first.
pub fn list_by_run(db: &Connection, run: RunId) -> Result<Vec<StoredArtifact>> {
    select(db, &format!("{} ORDER BY id", build_visible_query()), [run], read_artifact)
}

/// Returns the visible artifacts of `run` called `name`. Only uploads in merge mode produce more
/// than one.
pub fn list_by_name(db: &Connection, run: RunId, name: &str) -> Result<Vec<StoredArtifact>> {
    select(
        db,
        &format!("{} AND artifacts.name = ?2 ORDER BY id", build_visible_query()),
        (run, name),
        read_artifact,
    )
}

pub fn list_for_all_attempts(db: &Connection, run: RunId) -> Result<Vec<StoredArtifact>> {
    let sql =
        format!("{SELECT_BY_RUN} AND (listing = 'superseded' OR NOT {IS_REMOVED}) ORDER BY id");
    select(db, &sql, [run], read_artifact)
}

pub fn find(db: &Connection, run: RunId, id: u64) -> Result<Option<StoredArtifact>> {
    let sql =
        format!("{SELECT_BY_RUN} AND id = ?2 AND (listing = 'superseded' OR NOT {IS_REMOVED})");
    Ok(select(db, &sql, (run, id), read_artifact)?.pop())
}

pub fn count_by_job(db: &Connection, run: RunId, cell: CellNumber) -> Result<u64> {
    query_scalar(db, "SELECT COUNT(*) FROM artifacts WHERE run = ?1 AND cell = ?2", (run, cell))
}

/// Inserts `artifact` and returns it with its new id.
pub fn insert(
    db: &Connection,
    run: RunId,
    artifact: Artifact,
    blob: &str,
    expires_at: Option<DateTime<Utc>>,
) -> Result<Artifact> {
    let id = query_scalar(db, "SELECT COALESCE(MAX(id), 0) + 1 FROM artifacts", [])?;
    let Artifact { name, bytes, sha256, is_zipped, job, created_at, preview_path, .. } = &artifact;
    let values = params![
        id,
        run,
        job,
        name,
        blob,
        bytes,
        sha256,
        is_zipped,
        created_at,
        preview_path,
        expires_at
    ];
    execute(
        db,
        "INSERT INTO artifacts VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, FALSE, ?9, ?10, ?11)",
        values,
    )?;
    Ok(Artifact { id, ..artifact })
}

/// Removes the artifacts called `name` on behalf of the job `key`, and returns the blobs that are
/// now unused. The blobs of other jobs' artifacts are retained, because the job's next attempt
/// needs them.
pub fn remove(db: &Connection, key: CellKey, name: &str) -> Result<Vec<String>> {
    let sql = "INSERT INTO artifact_removals SELECT run, name, ?2, MAX(id) FROM artifacts
               WHERE run = ?1 AND name = ?3 AND cell <> ?2 GROUP BY run, name
               ON CONFLICT (run, name, cell) DO UPDATE SET last_artifact = excluded.last_artifact";
    execute(db, sql, (key.run, key.cell, name))?;
    let sql = "UPDATE artifacts SET deleted = TRUE
               WHERE run = ?1 AND cell = ?2 AND name = ?3 AND NOT deleted RETURNING blob";
    select(db, sql, (key.run, key.cell, name), |row| row.get(0))
}

fn read_artifact(row: &Row) -> Result<StoredArtifact> {
    let artifact = Artifact {
        id: row.get("id")?,
        name: row.get("name")?,
        bytes: row.get("bytes")?,
        sha256: row.get("sha256")?,
        is_zipped: row.get("zipped")?,
        job: row.get("cell")?,
        created_at: row.get("created_at")?,
        preview_path: row.get("preview")?,
    };
    Ok(StoredArtifact { artifact, blob: row.get("blob")? })
}
