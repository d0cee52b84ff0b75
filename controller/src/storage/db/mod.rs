//! The database, which stores all persistent state except blobs.

pub mod artifacts;
pub mod audit;
pub mod caches;
mod cells;
pub mod copy;
pub mod deletion;
pub mod expiry;
mod findings;
pub mod github;
pub mod history;
pub mod launches;
pub mod leadership;
pub mod metadata;
pub mod overview;
pub mod reports;
pub mod runner_names;
pub mod runners;
pub mod runs;
mod schema;
pub mod secrets;
pub mod sessions;
pub mod sources;
mod sql;
pub mod tokens;

#[cfg(test)]
pub mod testing;

use std::sync::{Condvar, Mutex, OnceLock, PoisonError};

use gridci_common::lock_mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Result, StorageError};
pub use cells::commit_output;
pub use sql::{Connection, DatabaseError, Location, Transaction};
use sql::{Row, execute, query_scalar, select};

/// Builds a parameter list for a statement with more parameters than the tuple implementations
/// support.
macro_rules! params {
    ($($parameter:expr),* $(,)?) => {
        &[$(&$parameter as &dyn $crate::storage::db::sql::Parameter),*] as &[&dyn $crate::storage::db::sql::Parameter]
    };
}
use params;

/// Size of the connection pool. Additional callers block until a connection is released.
const MAX_CONNECTIONS: usize = 8;

/// A pool of connections to SQLite or PostgreSQL.
pub struct Database {
    pub location: Location,
    /// On PostgreSQL, the epoch of the term in which this process is the leader.
    epoch: OnceLock<u64>,
    idle_connections: Mutex<Vec<Connection>>,
    active_count: Mutex<usize>,
    connection_released: Condvar,
}

/// A permit to use one of the [`MAX_CONNECTIONS`] connections; released on drop.
struct Permit<'a>(&'a Database);

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        *lock_mutex(&self.0.active_count) -= 1;
        self.0.connection_released.notify_one();
    }
}

impl Database {
    /// Opens the database at `location` and migrates it to the latest format.
    pub fn open(location: Location) -> Result<Self> {
        let connection = location.connect().and_then(|db| schema::migrate(&db).map(|()| db));
        let connection = connection.map_err(|cause| StorageError::OpenDatabase {
            location: location.to_string(),
            cause: cause.into(),
        })?;
        let (epoch, active_count, connection_released) = Default::default();
        Ok(Self {
            location,
            epoch,
            idle_connections: Mutex::new(vec![connection]),
            active_count,
            connection_released,
        })
    }

    /// Returns true if processes on other hosts can also use the database.
    pub fn is_shared(&self) -> bool {
        matches!(self.location, Location::Postgres(_))
    }

    /// Returns a connection that the caller owns and that does not count toward
    /// [`MAX_CONNECTIONS`].
    pub fn connect(&self) -> Result<Connection> {
        let idle_connection = std::iter::from_fn(|| lock_mutex(&self.idle_connections).pop())
            .find(|db| !db.is_broken());
        idle_connection.map_or_else(|| self.location.connect(), Ok)
    }

    fn release_connection(&self, connection: Connection) {
        lock_mutex(&self.idle_connections).push(connection);
    }

    fn with_connection<T>(
        &self,
        operation: impl FnOnce(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        let count_guard =
            self.connection_released.wait_while(lock_mutex(&self.active_count), |active_count| {
                *active_count >= MAX_CONNECTIONS
            });
        *count_guard.unwrap_or_else(PoisonError::into_inner) += 1;
        let _permit = Permit(self);
        let mut connection = self.connect()?;
        let result = operation(&mut connection);
        self.release_connection(connection);
        result
    }

    /// Runs `operation` on a consistent snapshot. `operation` must not acquire a second connection.
    pub fn read<T>(&self, operation: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        self.with_connection(|connection| operation(&*connection.begin_read()?))
    }

    pub fn write<T>(&self, operation: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        self.with_connection(|connection| {
            let transaction = self.begin_write(connection)?;
            let result = operation(&transaction)?;
            transaction.commit()?;
            Ok(result)
        })
    }

    /// Truncates SQLite's write-ahead log, which still contains old page images of deleted rows.
    pub fn truncate_journal(&self) -> Result<()> {
        self.with_connection(|connection| match connection {
            Connection::Sqlite(_) => connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)"),
            Connection::Postgres(_) => Ok(()),
        })
    }

    /// Begins a write transaction. Fails if this controller's term has ended.
    pub fn begin_write<'a>(&self, connection: &'a mut Connection) -> Result<Transaction<'a>> {
        connection.begin_write(self.epoch.get().copied())
    }
}

fn read_json<T: DeserializeOwned>(row: &Row, column: &str) -> Result<T> {
    Ok(gridci_lang::parse_internal_json(&row.get::<_, String>(column)?)?)
}

/// Reads `column` as an enum, by its serde variant name.
fn read_enum<T: DeserializeOwned>(row: &Row, column: &str) -> Result<T> {
    Ok(serde_json::from_value(row.get::<_, String>(column)?.into())?)
}

fn serialize_enum(variant: impl Serialize) -> Result<String> {
    Ok(serde_json::from_value(serde_json::to_value(variant)?)?)
}

fn read_conclusion(row: &Row, column: &str) -> Result<gridci_proto::Conclusion> {
    Ok(gridci_proto::Conclusion::from_name(row.get::<_, Option<String>>(column)?.as_deref()))
}
