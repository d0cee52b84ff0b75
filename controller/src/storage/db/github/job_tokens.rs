//! Stores each issued `GITHUB_TOKEN`, encrypted, until it is revoked.

use chrono::{DateTime, Utc};
use gridci_proto::CellKey;

use crate::storage::Result;
use crate::storage::db::{Connection, execute, select};

pub struct JobToken {
    pub key: CellKey,
    pub ciphertext: String,
    pub expires_at: DateTime<Utc>,
}

pub fn insert(db: &Connection, token: &JobToken) -> Result<()> {
    let values = (token.key.run, token.key.cell, &token.ciphertext, token.expires_at);
    execute(db, "INSERT INTO job_tokens VALUES (?1, ?2, ?3, ?4)", values).map(drop)
}

pub fn list_tokens(db: &Connection) -> Result<Vec<JobToken>> {
    select(db, "SELECT * FROM job_tokens", [], |row| {
        let key = CellKey { run: row.get("run")?, cell: row.get("cell")? };
        Ok(JobToken { key, ciphertext: row.get("sealed")?, expires_at: row.get("expires_at")? })
    })
}

pub fn delete(db: &Connection, ciphertext: &str) -> Result<()> {
    execute(db, "DELETE FROM job_tokens WHERE sealed = ?1", [ciphertext]).map(drop)
}
