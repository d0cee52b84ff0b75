//! Leader election among the controllers that share a PostgreSQL database.
//!
//! The leader's session holds an advisory lock. The server terminates that session when the leader
//! exits or stops sending heartbeats. Each leader increments the epoch, after which writes with an
//! earlier epoch fail.

use std::time::Duration;

use anyhow::anyhow;

use super::sql::postgres::{DEPLOYMENT_LOCK_KEY, WRITE_LOCK_KEY};
use super::{Connection, Database, DatabaseError, metadata, query_scalar, schema};
use crate::storage::{Result, StorageError};

const LEADER_LOCK_KEY: u32 = 2;
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// After this time without a heartbeat, the server releases the lock and the leader steps down.
const SESSION_TIMEOUT: Duration = Duration::from_secs(6);

/// A leadership term. It ends when it is dropped or [`run_heartbeat`](Self::run_heartbeat) returns.
pub struct Term {
    pub epoch: u64,
    /// `None` on SQLite, where the data directory's process lock determines the leader.
    session: Option<tokio_postgres::Client>,
}

fn try_lock(db: &Connection) -> Result<bool> {
    let sql = format!("SELECT pg_try_advisory_lock({DEPLOYMENT_LOCK_KEY}, {LEADER_LOCK_KEY})");
    Ok(query_scalar(db, &sql, [])? > 0)
}

/// Prevents any controller from becoming leader until `db` releases its advisory locks. Fails with
/// [`StorageError::DatabaseInUse`] if there is a leader.
pub fn exclude_controllers(db: &Connection) -> Result<()> {
    match matches!(db, Connection::Sqlite(_)) || try_lock(db)? {
        true => Ok(()),
        false => Err(StorageError::DatabaseInUse),
    }
}

impl Database {
    /// Starts a term, or returns `None` while another controller is the leader.
    pub fn try_acquire_leadership(&self) -> Result<Option<Term>> {
        let mut db = self.connect()?;
        if matches!(db, Connection::Sqlite(_)) {
            self.release_connection(db);
            return Ok(Some(Term { epoch: 0, session: None }));
        }
        if !try_lock(&db)? {
            self.release_connection(db);
            return Ok(None);
        }
        // A previous leader that hung in a transaction still holds the write lock, so terminate its
        // session.
        let timeout_ms = SESSION_TIMEOUT.as_millis();
        db.execute_batch(&format!(
            "SET idle_session_timeout = {timeout_ms}; SET idle_in_transaction_session_timeout = {timeout_ms};
             SELECT pg_terminate_backend(pid) FROM pg_locks
             WHERE locktype = 'advisory' AND (classid, objid, objsubid) = ('site'::regclass, {WRITE_LOCK_KEY}, 2)
               AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        ))?;
        let transaction = db.begin_write(None)?;
        if !schema::is_current(&transaction)? {
            return Err(anyhow!("the database's format has changed since it was opened").into());
        }
        let epoch =
            metadata::get(&transaction, metadata::EPOCH)?.map_or(Ok(0), |text| text.parse())? + 1;
        metadata::set(&transaction, metadata::EPOCH, &epoch.to_string())?;
        transaction.commit()?;
        self.epoch
            .set(epoch)
            .map_err(|_| anyhow!("the database must be reopened for each term"))?;
        let Connection::Postgres(session) = db else { return Ok(None) };
        Ok(Some(Term { epoch, session: Some(session.client) }))
    }
}

impl Term {
    /// Sends heartbeats until one fails, and returns the error that ended the term.
    pub async fn run_heartbeat(&self) -> StorageError {
        let Some(session) = &self.session else { return std::future::pending().await };
        loop {
            let heartbeat = session.batch_execute("SELECT 1");
            match tokio::time::timeout(SESSION_TIMEOUT - HEARTBEAT_INTERVAL, heartbeat).await {
                Ok(Ok(())) => tokio::time::sleep(HEARTBEAT_INTERVAL).await,
                Ok(Err(error)) => return error.into(),
                Err(_) => return DatabaseError::Timeout.into(),
            }
        }
    }
}
