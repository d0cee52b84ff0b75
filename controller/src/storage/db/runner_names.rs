//! The display name of each enrolled host, which persists across restarts of the runner and the
//! controller.

use chrono::{DateTime, Utc};
use gridci_proto::RunnerId;

use super::{Connection, execute, select};
use crate::storage::Result;

pub struct NameOwner {
    pub runner_id: RunnerId,
    pub name: String,
    pub disconnected_at: DateTime<Utc>,
}

/// Returns the hosts called `name`, or `name` followed by a hyphen and a suffix.
pub fn list_by_base_name(db: &Connection, name: &str) -> Result<Vec<NameOwner>> {
    let sql = "SELECT * FROM runner_names WHERE name = ?1 OR (name > ?2 AND name < ?3)";
    select(db, sql, (name, format!("{name}-"), format!("{name}.")), |row| {
        Ok(NameOwner {
            runner_id: row.get("runner_id")?,
            name: row.get("name")?,
            disconnected_at: row.get("disconnected_at")?,
        })
    })
}

pub fn find_runner_id(db: &Connection, name: &str) -> Result<Option<RunnerId>> {
    Ok(select(db, "SELECT runner_id FROM runner_names WHERE name = ?1", [name], |row| row.get(0))?
        .pop())
}

pub fn insert(db: &Connection, runner_id: &RunnerId, name: &str, now: DateTime<Utc>) -> Result<()> {
    delete(db, runner_id)?;
    execute(db, "INSERT INTO runner_names VALUES (?1, ?2, ?3)", (runner_id, name, now)).map(drop)
}

pub fn record_disconnection(
    db: &Connection,
    runner_id: &RunnerId,
    now: DateTime<Utc>,
) -> Result<()> {
    let sql = "UPDATE runner_names SET disconnected_at = ?2 WHERE runner_id = ?1";
    execute(db, sql, (runner_id, now)).map(drop)
}

pub fn delete(db: &Connection, runner_id: &RunnerId) -> Result<()> {
    execute(db, "DELETE FROM runner_names WHERE runner_id = ?1", [runner_id]).map(drop)
}
