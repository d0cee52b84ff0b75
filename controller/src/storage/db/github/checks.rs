//! Stores the last state sent to GitHub for each check, and the timestamps of recent writes.

use std::collections::HashMap;

use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};

use super::triggers::Trigger;
use crate::storage::Result;
use crate::storage::db::{Connection, Row, execute, query_scalar, read_json, select};

/// How long write timestamps are retained; longer than GitHub's hourly rate limit window.
const WRITE_RETENTION: TimeDelta = TimeDelta::hours(2);

/// The last state of a check that was sent to GitHub.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SentCheck {
    pub name: String,
    /// The check run ID that GitHub assigned.
    pub id: Option<u64>,
    /// Incremented for each new check in the slot, because a completed check cannot be reopened.
    #[serde(rename = "edition")]
    pub generation: u32,
    pub attempt: u32,
    /// The digest of the displayed fields.
    pub digest: String,
    pub status: String,
    #[serde(rename = "annotations")]
    pub annotation_count: usize,
    #[serde(with = "chrono::serde::ts_milliseconds")]
    pub written_at: DateTime<Utc>,
    /// True if a write was sent but no response was received.
    #[serde(rename = "is_uncertain")]
    pub is_unconfirmed: bool,
}

impl SentCheck {
    pub fn is_completed(&self) -> bool {
        self.status == "completed"
    }
}

/// Returns the checks of `trigger_id`, keyed by slot.
pub fn list_by_trigger(db: &Connection, trigger_id: u64) -> Result<HashMap<String, SentCheck>> {
    let read_row = |row: &Row| Ok((row.get("slot")?, read_json(row, "record")?));
    Ok(select(db, "SELECT * FROM checks WHERE trigger_id = ?1", [trigger_id], read_row)?
        .into_iter()
        .collect())
}

pub fn save(db: &Connection, trigger_id: u64, slot: &str, sent_check: &SentCheck) -> Result<()> {
    let sql = "INSERT INTO checks VALUES (?1, ?2, ?3, ?4) ON CONFLICT (trigger_id, slot) DO UPDATE SET (name, record) = (?3, ?4)";
    execute(db, sql, (trigger_id, slot, &sent_check.name, serde_json::to_string(sent_check)?))
        .map(drop)
}

/// Returns true if another workflow or event has a check called `name` on the commit of `trigger`.
pub fn is_name_in_use(db: &Connection, trigger: &Trigger, name: &str) -> Result<bool> {
    let sql = "SELECT COUNT(*) FROM triggers JOIN checks ON trigger_id = id
               WHERE repository = ?1 AND sha = ?2 AND triggers.name <> ?3 AND checks.name = ?4";
    Ok(query_scalar(db, sql, (&trigger.repository, &trigger.sha, &trigger.name, name))? > 0)
}

pub fn record_write(db: &Connection, account: u64, now: DateTime<Utc>) -> Result<()> {
    execute(db, "DELETE FROM github_writes WHERE written_at < ?1", [now - WRITE_RETENTION])?;
    execute(db, "INSERT INTO github_writes VALUES (?1, ?2)", (account, now)).map(drop)
}

/// Returns `(account, written_at)` for each recent write, oldest first.
pub fn list_writes(db: &Connection) -> Result<Vec<(u64, DateTime<Utc>)>> {
    select(db, "SELECT * FROM github_writes ORDER BY written_at", [], |row| row.try_into())
}
