//! A common SQL interface for SQLite and PostgreSQL. Placeholders have the form `?1`.

mod error;
pub mod postgres;
mod sqlite;
mod value;

use std::ops::Deref;
use std::path::PathBuf;

use anyhow::Context;

use crate::storage::Result;
pub use error::DatabaseError;
pub use value::{Parameter, Params, Row, Value};

/// The file or server of a database.
#[derive(Clone)]
pub enum Location {
    Sqlite(PathBuf),
    Postgres(Box<postgres::Server>),
}

pub enum Connection {
    Sqlite(rusqlite::Connection),
    Postgres(postgres::Session),
}

impl std::fmt::Display for Location {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Sqlite(path) => path.display().fmt(formatter),
            Self::Postgres(server) => server.fmt(formatter),
        }
    }
}

impl Location {
    pub fn from_postgres_url(url: &str) -> Result<Self> {
        Ok(Self::Postgres(postgres::Server::new(url)?.into()))
    }

    pub fn connect(&self) -> Result<Connection> {
        Ok(match self {
            Self::Sqlite(path) => Connection::Sqlite(sqlite::connect(path)?),
            Self::Postgres(server) => Connection::Postgres(server.connect()?),
        })
    }
}

impl Connection {
    /// Executes one or more statements without parameters.
    pub fn execute_batch(&self, sql: &str) -> Result<()> {
        match self {
            Self::Sqlite(db) => Ok(db.execute_batch(sql)?),
            Self::Postgres(db) => db.execute_batch(sql).map(drop),
        }
    }

    pub fn create_savepoint(&self) -> Result<()> {
        self.run_command("SAVEPOINT request")
    }

    pub fn release_savepoint(&self) -> Result<()> {
        self.run_command("RELEASE request")
    }

    /// Rolls back all statements since [`create_savepoint`](Self::create_savepoint), including
    /// failed ones.
    pub fn roll_back_savepoint(&self) -> Result<()> {
        self.execute_batch("ROLLBACK TO request; RELEASE request")?;
        if let Self::Postgres(db) = self {
            db.clear_failure();
        }
        Ok(())
    }

    fn run_command(&self, sql: &str) -> Result<()> {
        match self {
            Self::Sqlite(db) => sqlite::execute(db, sql, &[]).map(drop),
            Self::Postgres(db) => db.execute_batch(sql).map(drop),
        }
    }

    pub fn is_broken(&self) -> bool {
        matches!(self, Self::Postgres(db) if db.is_closed())
    }

    /// Begins a read-only transaction on a consistent snapshot.
    pub fn begin_read(&mut self) -> Result<Transaction<'_>> {
        let transaction = Transaction { connection: self, is_open: true };
        transaction.execute_batch(match *transaction {
            Self::Sqlite(_) => "BEGIN",
            Self::Postgres(_) => "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
        })?;
        Ok(transaction)
    }

    /// Begins a write transaction, blocking until no other writer is active. Fails if `epoch` is
    /// set and a later epoch has started.
    pub fn begin_write(&mut self, epoch: Option<u64>) -> Result<Transaction<'_>> {
        let transaction = Transaction { connection: self, is_open: true };
        match &*transaction {
            Self::Sqlite(db) => drop(db.prepare_cached("BEGIN IMMEDIATE")?.execute([])?),
            Self::Postgres(db) => db.begin_write(epoch)?,
        }
        Ok(transaction)
    }
}

/// A transaction that rolls back on drop unless it was committed.
pub struct Transaction<'a> {
    connection: &'a Connection,
    is_open: bool,
}

impl Transaction<'_> {
    pub fn commit(mut self) -> Result<()> {
        match &*self {
            Connection::Sqlite(db) => drop(db.prepare_cached("COMMIT")?.execute([])?),
            Connection::Postgres(db) => db.commit()?,
        }
        self.is_open = false;
        Ok(())
    }
}

impl Deref for Transaction<'_> {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.connection
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        if self.is_open {
            let _ = self.execute_batch("ROLLBACK");
        }
    }
}

/// Executes `sql` and returns the number of affected rows.
pub fn execute(db: &Connection, sql: &str, parameters: impl Params) -> Result<usize> {
    match db {
        Connection::Sqlite(db) => sqlite::execute(db, sql, &parameters.to_values()),
        Connection::Postgres(db) => db.execute(sql, &parameters.to_values()),
    }
}

/// Streams the rows of a query to `visit`, one at a time. `visit` must not use the same connection.
pub fn for_each_row(
    db: &Connection,
    sql: &str,
    parameters: impl Params,
    mut visit: impl FnMut(&Row) -> Result<()>,
) -> Result<()> {
    match db {
        Connection::Sqlite(db) => {
            sqlite::for_each_row(db, sql, &parameters.to_values(), &mut visit)
        }
        Connection::Postgres(db) => db.for_each_row(sql, &parameters.to_values(), &mut visit),
    }
}

pub fn select<T>(
    db: &Connection,
    sql: &str,
    parameters: impl Params,
    mut read_row: impl FnMut(&Row) -> Result<T>,
) -> Result<Vec<T>> {
    let mut rows = Vec::new();
    for_each_row(db, sql, parameters, |row| read_row(row).map(|value| rows.push(value)))?;
    Ok(rows)
}

/// Returns the integer result of a single-value query.
pub fn query_scalar(db: &Connection, sql: &str, parameters: impl Params) -> Result<u64> {
    let value = select(db, sql, parameters, |row| row.get(0))?.pop();
    Ok(value.context("a single-value query returned no row")?)
}
