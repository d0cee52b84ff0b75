//! Key-value metadata of the deployment, stored in the `site` table.

use anyhow::Context;

use super::{Connection, execute, select};
use crate::storage::Result;

pub const DEPLOYMENT_ID: &str = "id";
/// Set once the blob store has a marker with the deployment id.
pub const HAS_BLOBS: &str = "has blobs";
/// A signature with which a controller verifies that it has the same secret key as the others.
pub const KEY_CHECK: &str = "key check";
/// The encrypted TLS certificate and private key, for controllers that share a database.
pub const CERTIFICATE: &str = "certificate";
/// The epoch of the current leadership term.
pub const EPOCH: &str = "epoch";
/// The minimum id of a new run.
pub const MIN_RUN_ID: &str = "least run";

pub fn get(db: &Connection, name: &str) -> Result<Option<String>> {
    Ok(select(db, "SELECT value FROM site WHERE name = ?1", [name], |row| row.get(0))?.pop())
}

pub fn set(db: &Connection, name: &str, value: &str) -> Result<()> {
    let sql = "INSERT INTO site VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET value = ?2";
    execute(db, sql, (name, value)).map(drop)
}

/// Inserts `value` unless `name` already has a value, and returns the stored value.
pub fn get_or_insert(db: &Connection, name: &str, value: &str) -> Result<String> {
    execute(db, "INSERT INTO site VALUES (?1, ?2) ON CONFLICT DO NOTHING", (name, value))?;
    Ok(get(db, name)?.with_context(|| format!("the metadata row '{name}' is missing"))?)
}
