//! The database's format versions and the migrations between them.

use super::{Connection, query_scalar, select};
use crate::storage::{Result, StorageError};

/// The migration scripts, in order. Released statements never change; each new format adds a file.
const MIGRATIONS: [&str; 9] = [
    include_str!("../../../migrations/0001_initial.sql"),
    include_str!("../../../migrations/0002_gpu_hosts.sql"),
    include_str!("../../../migrations/0003_github.sql"),
    include_str!("../../../migrations/0004_findings.sql"),
    include_str!("../../../migrations/0005_pages.sql"),
    include_str!("../../../migrations/0006_site.sql"),
    include_str!("../../../migrations/0007_launchers.sql"),
    include_str!("../../../migrations/0008_audit.sql"),
    include_str!("../../../migrations/0009_separation.sql"),
];

const LATEST_FORMAT: usize = MIGRATIONS.len();

/// The PostgreSQL table that stores the format version, equivalent to SQLite's `user_version`.
const FORMAT_TABLE: &str = "gridci_format";

/// Returns true if the database has the latest format. Fails for a format from a newer release.
pub fn is_current(db: &Connection) -> Result<bool> {
    Ok(read_format_version(db)? == LATEST_FORMAT)
}

fn read_format_version(db: &Connection) -> Result<usize> {
    let format = match db {
        Connection::Sqlite(_) => query_scalar(db, "PRAGMA user_version", [])?,
        _ if query_scalar(db, "SELECT to_regclass(?1) IS NULL", [FORMAT_TABLE])? > 0 => 0,
        _ => query_scalar(db, &format!("SELECT MAX(version) FROM {FORMAT_TABLE}"), [])?,
    } as usize;
    if format > LATEST_FORMAT {
        return Err(StorageError::UnsupportedFormat { format, latest_format: LATEST_FORMAT });
    }
    Ok(format)
}

/// Atomically migrates the database to the latest format. After an error, the caller must drop the
/// connection.
pub fn migrate(db: &Connection) -> Result<()> {
    if is_current(db)? {
        return Ok(());
    }
    match db {
        Connection::Sqlite(_) => {
            db.execute_batch("PRAGMA journal_mode = WAL; BEGIN IMMEDIATE")?;
            db.execute_batch(&MIGRATIONS[read_format_version(db)?..].concat())?;
            db.execute_batch(&format!("PRAGMA user_version = {LATEST_FORMAT}; COMMIT"))
        }
        Connection::Postgres(_) => {
            // Acquire the lock before the transaction, because only a transaction that starts
            // afterwards is guaranteed to see new tables.
            db.execute_batch("SELECT pg_advisory_lock(hashtext('gridci'))")?;
            let format = read_format_version(db)?;
            // A running controller of an older release would continue to write the old format.
            if format > 0 && format < LATEST_FORMAT {
                super::leadership::exclude_controllers(db)?;
            }
            // `COLLATE "C"` sorts text bytewise, as SQLite does.
            let script = MIGRATIONS[format..].concat().replace(" TEXT", r#" TEXT COLLATE "C""#);
            db.execute_batch(&format!(
                "BEGIN; {script}
                 CREATE TABLE IF NOT EXISTS {FORMAT_TABLE} (version BIGINT NOT NULL);
                 INSERT INTO {FORMAT_TABLE} VALUES ({LATEST_FORMAT});
                 COMMIT; SELECT pg_advisory_unlock_all()"
            ))
        }
    }
}

/// Returns the names of gridci's tables, excluding any other tables in a shared database.
pub fn list_tables() -> Result<Vec<String>> {
    let reference_db = Connection::Sqlite(rusqlite::Connection::open_in_memory()?);
    migrate(&reference_db)?;
    select(&reference_db, "SELECT name FROM sqlite_schema WHERE type = 'table'", [], |row| {
        row.get(0)
    })
}

#[cfg(test)]
mod tests {
    use gridci_proto::RunId;

    use super::*;
    use crate::storage::db::{Database, Location, cells, testing, tokens};

    #[test]
    fn migration_from_format_1_preserves_tokens_and_unfinished_jobs() {
        let directory = tempfile::tempdir().unwrap();
        let location = Location::Sqlite(directory.path().join("test.db"));
        let rows = r#"PRAGMA user_version = 1;
            INSERT INTO tokens VALUES ('digest', 'hosts', 'runner', '[]', 1, NULL);
            INSERT INTO cells VALUES (7, 1, '00000.', 2, 'shown', 'test', 'test', 'null', 'running', NULL, NULL,
                FALSE, 'one', NULL, 'null', 1, 2, NULL, '{"labels": ["gpus=1"], "runner_id": "a"}');"#;
        location.connect().unwrap().execute_batch(&[MIGRATIONS[0], rows].concat()).unwrap();

        let db = Database::open(location).unwrap().connect().unwrap();

        let principal = tokens::find(&db, "digest").unwrap().unwrap();
        assert_eq!(
            (&*principal.name, principal.expires_at, principal.runner_id),
            ("hosts", None, None)
        );
        let cell = cells::list_by_run(&db, RunId(7)).unwrap().remove(0);
        assert_eq!(
            (cell.attempt, cell.state.build_request().gpus, cell.state.gpus.len()),
            (2, 1, 0)
        );
    }

    #[test]
    fn migration_from_format_8_classifies_runs_as_submitted_and_partial() {
        let directory = tempfile::tempdir().unwrap();
        let location = Location::Sqlite(directory.path().join("test.db"));
        let runs = [
            ("serve", true, "[]"),
            ("import", false, "[]"),
            ("serve", false, "[]"),
            ("a1", false, r#"["lint"]"#),
        ];
        let rows = runs.into_iter().enumerate().map(|(id, (owner, is_published, jobs))| {
            format!(
                r#"INSERT INTO runs VALUES ({id}, '', '', 1, '', '', '', '', '', '', '{owner}', 0, NULL, {is_published}, FALSE);
                INSERT INTO run_specs VALUES ({id}, '{{"selection":{{"jobs":{jobs},"matrix":[]}},"from_fork":false}}', NULL);"#
            )
        });
        let script =
            MIGRATIONS[..8].concat() + &String::from_iter(rows) + "PRAGMA user_version = 8";
        location.connect().unwrap().execute_batch(&script).unwrap();

        let db = Database::open(location).unwrap().connect().unwrap();

        let sql = "SELECT is_submitted, is_partial FROM runs ORDER BY id";
        let flags: Vec<(bool, bool)> = select(&db, sql, [], |row| row.try_into()).unwrap();
        assert_eq!(flags, [(false, false), (false, false), (true, false), (true, true)]);
    }

    #[test]
    fn open_rejects_newer_format_and_reports_its_version() {
        testing::run_on_each_database(|database| {
            let db = database.connect()?;
            db.execute_batch(match db {
                Connection::Sqlite(_) => "PRAGMA user_version = 99",
                Connection::Postgres(_) => "INSERT INTO gridci_format VALUES (99)",
            })?;
            let error = Database::open(database.location.clone()).err().unwrap();
            assert!(error.to_string().contains("format 99, from a newer gridci"));
            assert!(!error.is_database_error(), "a controller must not retry this error");
            Ok(())
        });
    }
}
