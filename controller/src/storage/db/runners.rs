//! Persists the drain and quarantine state of runners.

use gridci_engine::model::StoredRunner;

use super::{Connection, execute, read_json, select};
use crate::storage::Result;

pub fn list_all(db: &Connection) -> Result<Vec<StoredRunner>> {
    select(db, "SELECT * FROM runners", [], |row| {
        Ok(StoredRunner {
            id: row.get("id")?,
            name: row.get("name")?,
            restrictions: read_json(row, "standing")?,
        })
    })
}

pub(super) fn save(db: &Connection, runner: &StoredRunner) -> Result<()> {
    execute(db, "DELETE FROM runners WHERE id = ?1", [&runner.id])?;
    if !runner.restrictions.is_empty() {
        let values = (&runner.id, &runner.name, serde_json::to_string(&runner.restrictions)?);
        execute(db, "INSERT INTO runners VALUES (?1, ?2, ?3)", values)?;
    }
    Ok(())
}
