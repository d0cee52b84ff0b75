//! Database tables for the events received from GitHub and the checks sent to GitHub.

pub mod checks;
pub mod deliveries;
pub mod job_tokens;
pub mod ref_states;
pub mod triggers;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Connection, execute, read_json, select};
use crate::storage::Result;

pub fn get_state<T: DeserializeOwned>(db: &Connection, name: &str) -> Result<Option<T>> {
    Ok(select(db, "SELECT value FROM github_state WHERE name = ?1", [name], |row| {
        read_json(row, "value")
    })?
    .pop())
}

pub fn set_state(db: &Connection, name: &str, value: impl Serialize) -> Result<()> {
    let sql =
        "INSERT INTO github_state VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET value = ?2";
    execute(db, sql, (name, serde_json::to_string(&value)?)).map(drop)
}
