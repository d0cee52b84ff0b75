//! Stores the queue of incoming events, and the approvals of commits from forks.

use chrono::{DateTime, TimeDelta, Utc};
use serde_json::Value;

use crate::storage::Result;
use crate::storage::db::{Connection, Row, execute, params, query_scalar, read_json, select};

/// How long processed deliveries are retained for deduplication. GitHub redelivers for at most
/// three days.
const RETENTION_PERIOD: TimeDelta = TimeDelta::days(30);

pub struct Delivery {
    pub guid: String,
    pub repository: String,
    pub event: String,
    pub payload: Value,
    pub received_at: DateTime<Utc>,
    pub failure_count: u32,
}

impl Delivery {
    pub fn new(guid: String, event: &str, payload: Value, now: DateTime<Utc>) -> Self {
        let repository =
            payload["repository"]["full_name"].as_str().unwrap_or_default().to_lowercase();
        Self {
            guid,
            repository,
            event: event.to_owned(),
            payload,
            received_at: now,
            failure_count: 0,
        }
    }
}

/// Inserts `delivery`, unless its GUID already exists.
pub fn insert(db: &Connection, delivery: &Delivery) -> Result<()> {
    let Delivery { guid, repository, event, payload, received_at, .. } = delivery;
    let id = query_scalar(db, "SELECT COALESCE(MAX(id), 0) + 1 FROM deliveries", [])?;
    let sql = "INSERT INTO deliveries VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?6, 0, NULL) ON CONFLICT DO NOTHING";
    execute(db, sql, params![id, guid, repository, event, payload.to_string(), received_at])
        .map(drop)
}

pub fn exists(db: &Connection, guid: &str) -> Result<bool> {
    Ok(query_scalar(db, "SELECT COUNT(*) FROM deliveries WHERE guid = ?1", [guid])? > 0)
}

/// Returns each repository that has pending deliveries, with its earliest `due_at`.
pub fn list_due_times(db: &Connection) -> Result<Vec<(String, DateTime<Utc>)>> {
    let sql = "SELECT repository, MIN(due_at) FROM deliveries WHERE due_at IS NOT NULL GROUP BY repository";
    select(db, sql, [], |row| row.try_into())
}

pub fn find_next_due(
    db: &Connection,
    repository: &str,
    now: DateTime<Utc>,
) -> Result<Option<Delivery>> {
    // `id + 0` makes the query planner scan the few due rows instead of all retained rows in ID
    // order.
    let sql = "SELECT * FROM deliveries WHERE id = (SELECT MIN(id + 0) FROM deliveries WHERE due_at <= ?2 AND repository = ?1)";
    let read_row = |row: &Row| {
        let delivery = Delivery::new(
            row.get("guid")?,
            &row.get::<_, String>("event")?,
            read_json(row, "payload")?,
            row.get("received_at")?,
        );
        Ok(Delivery { failure_count: row.get("failures")?, ..delivery })
    };
    Ok(select(db, sql, (repository, now), read_row)?.pop())
}

pub fn mark_processed(db: &Connection, guid: &str) -> Result<()> {
    execute(db, "UPDATE deliveries SET payload = NULL, due_at = NULL WHERE guid = ?1", [guid])
        .map(drop)
}

pub fn schedule_retry(db: &Connection, guid: &str, retry_at: DateTime<Utc>) -> Result<()> {
    let sql = "UPDATE deliveries SET due_at = ?2, failures = failures + 1 WHERE guid = ?1";
    execute(db, sql, (guid, retry_at)).map(drop)
}

/// Defers the delivery `guid` until the commit `sha` is approved. Returns false if it is already
/// approved.
pub fn defer_until_approved(db: &Connection, guid: &str, sha: &str) -> Result<bool> {
    let sql = "UPDATE deliveries SET due_at = NULL, awaits = ?2 WHERE guid = ?1 AND NOT EXISTS (
                   SELECT 1 FROM approvals WHERE approvals.repository = deliveries.repository AND sha = ?2)";
    Ok(execute(db, sql, (guid, sha))? > 0)
}

pub fn is_approved(db: &Connection, repository: &str, sha: &str) -> Result<bool> {
    let sql = "SELECT COUNT(*) FROM approvals WHERE repository = ?1 AND sha = ?2";
    Ok(query_scalar(db, sql, (repository, sha))? > 0)
}

pub fn approve_commit(
    db: &Connection,
    repository: &str,
    sha: &str,
    actor: &str,
    now: DateTime<Utc>,
) -> Result<()> {
    execute(
        db,
        "INSERT INTO approvals VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO NOTHING",
        (repository, sha, actor, now),
    )?;
    let sql = "UPDATE deliveries SET due_at = ?3, received_at = ?3, awaits = NULL WHERE repository = ?1 AND awaits = ?2";
    execute(db, sql, (repository, sha, now)).map(drop)
}

/// Deletes processed deliveries older than `RETENTION_PERIOD`. Those that await approval are
/// retained, because their check still offers the approve action.
pub fn delete_expired_deliveries(db: &Connection, now: DateTime<Utc>) -> Result<()> {
    execute(
        db,
        "DELETE FROM deliveries WHERE received_at < ?1 AND due_at IS NULL AND awaits IS NULL",
        [now - RETENTION_PERIOD],
    )
    .map(drop)
}
