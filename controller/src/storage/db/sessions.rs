//! Browser sessions. A cookie is valid only while its SHA-256 has a row here.

use chrono::{DateTime, Utc};

use super::{Connection, execute, query_scalar};
use crate::storage::Result;

/// Inserts a session, and deletes the sessions that have expired by `now`.
pub fn insert(
    db: &Connection,
    sha256: &str,
    expires_at: DateTime<Utc>,
    now: DateTime<Utc>,
) -> Result<()> {
    execute(db, "DELETE FROM sessions WHERE expires_at <= ?1", [now])?;
    execute(db, "INSERT INTO sessions VALUES (?1, ?2) ON CONFLICT DO NOTHING", (sha256, expires_at))
        .map(drop)
}

pub fn exists(db: &Connection, sha256: &str) -> Result<bool> {
    Ok(query_scalar(db, "SELECT COUNT(*) FROM sessions WHERE sha256 = ?1", [sha256])? > 0)
}

/// Deletes a session, and returns true if it existed.
pub fn delete(db: &Connection, sha256: &str) -> Result<bool> {
    Ok(execute(db, "DELETE FROM sessions WHERE sha256 = ?1", [sha256])? > 0)
}
