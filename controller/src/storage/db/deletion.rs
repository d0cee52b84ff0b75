//! Deletes a run's rows, or the text in them that is derived from its logs.

use std::collections::HashSet;

use chrono::{DateTime, Utc};
use gridci_proto::{CellKey, CellNumber, RunId};

use super::{Connection, cells, execute, query_scalar, runs, select};
use crate::storage::Result;

pub fn has_ended(db: &Connection, run: RunId) -> Result<bool> {
    let sql = "SELECT COUNT(*) FROM cells WHERE run = ?1 AND number = 0 AND phase = 'done'";
    Ok(query_scalar(db, sql, [run])? > 0)
}

/// Deletes the run's failure causes, test results, annotations, summaries, reasons and computed
/// step names. Returns the number of the run's last cell.
pub fn delete_log_text(db: &Connection, run: RunId, now: DateTime<Utc>) -> Result<CellNumber> {
    for sql in [
        "DELETE FROM annotations WHERE run = ?1",
        "DELETE FROM findings WHERE run = ?1",
        "UPDATE steps SET summary = '' WHERE run = ?1",
    ] {
        execute(db, sql, [run])?;
    }
    let mut last_cell = CellNumber::ROOT;
    for mut cell in cells::list_by_run(db, run)? {
        last_cell = last_cell.max(cell.number);
        if cell.runner.is_some() || !cell.state.retry_reasons.is_empty() {
            cell.reason = None;
            cell.state.retry_reasons.fill("its log was deleted".into());
            cells::save(db, run, &cell)?;
        }
    }
    // A step name that is in no workflow file was computed by an expression, and may contain the
    // leaked value.
    let workflows = runs::load_spec(db, run)?.map(|spec| spec.workflows).unwrap_or_default();
    let sql = "SELECT DISTINCT name FROM steps WHERE run = ?1";
    let names = select(db, sql, [run], |row| row.get::<_, String>(0))?;
    let is_computed = |name: &String| {
        let text = name.trim_start_matches("Post ").trim_start_matches("Run ");
        !workflows.iter().any(|(_, source)| source.contains(text))
    };
    let computed_names = HashSet::<_>::from_iter(names.into_iter().filter(is_computed));
    let sql = "SELECT cell, number, name FROM steps WHERE run = ?1";
    for (cell, number, name) in
        select::<(CellNumber, u32, String)>(db, sql, [run], |row| row.try_into())?
    {
        if computed_names.contains(&name) {
            let sql = "UPDATE steps SET name = ?4 WHERE run = ?1 AND cell = ?2 AND number = ?3";
            execute(db, sql, (run, cell, number, format!("Step {number}")))?;
        }
    }
    let sql = "INSERT INTO deleted_logs VALUES (?1, ?2, ?3)
               ON CONFLICT (run) DO UPDATE SET (last_cell, deleted_at) = (?2, ?3)";
    execute(db, sql, (run, last_cell, now)).map(|_| last_cell)
}

/// Returns the time at which a user deleted the job's log.
pub fn find_log_deletion(db: &Connection, key: CellKey) -> Result<Option<DateTime<Utc>>> {
    let sql = "SELECT deleted_at FROM deleted_logs WHERE run = ?1 AND last_cell >= ?2";
    Ok(select(db, sql, (key.run, key.cell), |row| row.get(0))?.pop())
}

/// Returns `(run, last_cell)` for each run with an id >= `first_run` whose logs were deleted up to
/// `last_cell`.
pub fn list_log_deletions(db: &Connection, first_run: RunId) -> Result<Vec<(RunId, CellNumber)>> {
    let sql = "SELECT run, last_cell FROM deleted_logs WHERE run >= ?1";
    select(db, sql, [first_run], |row| row.try_into())
}

/// Hides the run from all clients, and returns the blobs of its artifacts.
pub fn mark_deleted(db: &Connection, run: RunId) -> Result<Vec<String>> {
    execute(db, "UPDATE runs SET is_deleted = TRUE WHERE id = ?1", [run])?;
    let sql = "UPDATE artifacts SET deleted = TRUE, name = '', preview = NULL WHERE run = ?1 RETURNING blob";
    select(db, sql, [run], |row| row.get(0))
}

/// Deletes the rows of `run` if it is marked as deleted; otherwise does nothing.
pub fn purge_run(db: &Connection, run: RunId) -> Result<()> {
    let sql = "UPDATE runs SET workflow = '', title = '', git_ref = '', git_commit = '', actor = '', base_ref = NULL
               WHERE id = ?1 AND is_deleted";
    if execute(db, sql, [run])? > 0 {
        for table in ["cells", "steps", "usage", "run_specs", "expired_logs", "artifact_removals"] {
            execute(db, &format!("DELETE FROM {table} WHERE run = ?1"), [run])?;
        }
    }
    Ok(())
}
