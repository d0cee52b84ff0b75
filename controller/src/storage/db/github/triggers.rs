//! Stores the outcome of each event for each workflow: a run or a standalone check.

use chrono::{DateTime, Utc};
use gridci_common::now;
use gridci_proto::RunId;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::storage::Result;
use crate::storage::db::{
    Connection, Row, deletion, execute, params, query_scalar, read_json, select,
};

#[derive(Clone, Default)]
pub struct Trigger {
    pub id: u64,
    pub repository: String,
    /// The event name followed by the event's deduplication key.
    pub event_key: String,
    /// The name of the summary check.
    pub name: String,
    /// The commit that the checks are published on.
    pub sha: String,
    pub run: Option<RunId>,
    pub details: TriggerDetails,
    pub opened_at: DateTime<Utc>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TriggerDetails {
    #[serde(rename = "notice")]
    pub standalone_check: Option<StandaloneCheck>,
    /// The fields of the run's `workflow_run` event that are available when the run starts.
    pub workflow_run: Value,
}

/// A check that has no run.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StandaloneCheck {
    pub conclusion: String,
    pub title: String,
    /// The body of the check, in Markdown.
    pub summary: String,
    /// Annotations in the format of GitHub's API.
    pub annotations: Vec<Value>,
    #[serde(rename = "asks_for_approval")]
    pub is_approval_request: bool,
}

pub fn exists(db: &Connection, trigger: &Trigger) -> Result<bool> {
    let sql = "SELECT COUNT(*) FROM triggers WHERE repository = ?1 AND occasion = ?2 AND name = ?3";
    Ok(query_scalar(db, sql, (&trigger.repository, &trigger.event_key, &trigger.name))? > 0)
}

/// Inserts `trigger`, unless one with the same repository, event key and name exists.
pub fn insert(db: &Connection, trigger: &Trigger) -> Result<()> {
    let Trigger { repository, event_key, name, sha, run, details, .. } = trigger;
    let id = query_scalar(db, "SELECT COALESCE(MAX(id), 0) + 1 FROM triggers", [])?;
    let values =
        params![id, repository, event_key, name, sha, run, serde_json::to_string(details)?, now()];
    execute(
        db,
        "INSERT INTO triggers VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, TRUE) ON CONFLICT DO NOTHING",
        values,
    )
    .map(drop)
}

pub fn find(db: &Connection, id: u64) -> Result<Option<Trigger>> {
    Ok(select(db, "SELECT * FROM triggers WHERE id = ?1", [id], read_row)?.pop())
}

/// Returns the latest trigger for each check name on the commit `sha`.
pub fn list_by_commit(db: &Connection, repository: &str, sha: &str) -> Result<Vec<Trigger>> {
    let sql = "SELECT * FROM triggers WHERE repository = ?1 AND sha = ?2 ORDER BY opened_at DESC, id DESC";
    let triggers = select(db, sql, (repository, sha), read_row)?;
    Ok(itertools::Itertools::unique_by(triggers.into_iter(), |trigger| trigger.name.clone())
        .collect())
}

/// Returns `(trigger_id, run_id)` for each open trigger.
pub fn list_open_triggers(db: &Connection) -> Result<Vec<(u64, Option<RunId>)>> {
    select(db, "SELECT id, run FROM triggers WHERE is_open", [], |row| row.try_into())
}

pub fn reopen(db: &Connection, run: RunId) -> Result<()> {
    execute(db, "UPDATE triggers SET is_open = TRUE, opened_at = ?2 WHERE run = ?1", (run, now()))
        .map(drop)
}

/// Reopens the trigger of `run` so that its checks are sent again, unless a newer trigger
/// supersedes it on the same commit.
pub fn reopen_if_latest(db: &Connection, run: RunId) -> Result<()> {
    let sql = "UPDATE triggers SET is_open = TRUE WHERE run = ?1 AND NOT EXISTS (
                   SELECT 1 FROM triggers AS newer WHERE newer.opened_at > triggers.opened_at
                   AND (newer.repository, newer.sha, newer.name) = (triggers.repository, triggers.sha, triggers.name))";
    execute(db, sql, [run]).map(drop)
}

pub fn is_open(db: &Connection, run: RunId) -> Result<bool> {
    Ok(query_scalar(db, "SELECT COUNT(*) FROM triggers WHERE run = ?1 AND is_open", [run])? > 0)
}

/// Closes the trigger `id`, unless its run was restarted after `attempt`. If the run was deleted,
/// purges the rows that were retained for its checks.
pub fn close(db: &Connection, id: u64, attempt: u32) -> Result<()> {
    let sql = "UPDATE triggers SET is_open = FALSE WHERE id = ?1 AND NOT EXISTS (
                   SELECT 1 FROM cells WHERE cells.run = triggers.run AND number = 0 AND attempt <> ?2)
               RETURNING run";
    let run = select(db, sql, (id, attempt), |row| row.get::<_, Option<RunId>>(0))?.pop().flatten();
    run.map_or(Ok(()), |run| deletion::purge_run(db, run))
}

fn read_row(row: &Row) -> Result<Trigger> {
    Ok(Trigger {
        id: row.get("id")?,
        repository: row.get("repository")?,
        event_key: row.get("occasion")?,
        name: row.get("name")?,
        sha: row.get("sha")?,
        run: row.get("run")?,
        details: read_json(row, "details")?,
        opened_at: row.get("opened_at")?,
    })
}
