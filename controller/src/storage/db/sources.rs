//! Tracks the runs whose commits the git stores must retain.

use chrono::{DateTime, Utc};
use gridci_proto::{RunId, Source};
use serde::Deserialize;

use super::sql::for_each_row;
use super::{Connection, execute, query_scalar, read_json, select};
use crate::storage::{Result, SERVE_OWNER};

/// Expires the commits of the runs that are deleted or that ended by `cutoff`. Returns the
/// lowercase name of each repository that has expired commits.
pub fn mark_expired(db: &Connection, cutoff: DateTime<Utc>) -> Result<Vec<String>> {
    let sql = "UPDATE runs SET source_state = 'expired' WHERE source_state = 'stored' AND owner = ?1
               AND (is_deleted OR EXISTS (
                   SELECT 1 FROM cells WHERE run = runs.id AND number = 0 AND phase = 'done' AND finished_at <= ?2))";
    execute(db, sql, (SERVE_OWNER, cutoff))?;
    let sql = "SELECT DISTINCT LOWER(repository) FROM runs WHERE source_state = 'expired'";
    select(db, sql, [], |row| row.get(0))
}

pub fn mark_removed(db: &Connection, repository: &str) -> Result<()> {
    let sql = "UPDATE runs SET source_state = 'removed' WHERE source_state = 'expired' AND LOWER(repository) = ?1";
    execute(db, sql, [repository]).map(drop)
}

pub fn is_stored(db: &Connection, run: RunId) -> Result<bool> {
    Ok(query_scalar(
        db,
        "SELECT COUNT(*) FROM runs WHERE id = ?1 AND source_state = 'stored'",
        [run],
    )? > 0)
}

/// Calls `visit` with the source of each run of `repository` that has an id >= `first_run` and may
/// have commits in the store. The second argument is true if the commits must be retained.
pub fn for_each_source(
    db: &Connection,
    repository: &str,
    first_run: RunId,
    mut visit: impl FnMut(Source, bool),
) -> Result<()> {
    #[derive(Deserialize)]
    struct PartialSpec {
        source: Source,
    }
    // A re-run can start in the transaction that expires its run.
    let sql = "SELECT spec, source_state = 'stored' OR phase <> 'done' AS is_retained FROM runs
               JOIN run_specs ON run_specs.run = id JOIN cells ON cells.run = id AND cells.number = 0
               WHERE id >= ?1 AND owner = ?2 AND LOWER(repository) = ?3 AND (source_state <> 'removed' OR phase <> 'done')";
    for_each_row(db, sql, (first_run, SERVE_OWNER, repository), |row| {
        visit(read_json::<PartialSpec>(row, "spec")?.source, row.get("is_retained")?);
        Ok(())
    })
}
