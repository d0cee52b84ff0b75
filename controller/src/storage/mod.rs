//! The persistent state of a deployment: its database, secret key and blobs. Several processes may
//! open one data directory concurrently.

pub mod backup;
pub mod blobs;
pub mod config;
pub mod db;
mod error;
mod files;
pub mod keys;
pub mod log_index;
mod process_lock;
pub mod retention;
pub mod tls;
pub mod uploads;
pub mod writer;

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::sync::Semaphore;

use blobs::{BlobStore, GitStores};
use config::{ConfigError, DATABASE_FILE, StorageConfig};
use db::audit::{self, AuditEntry, AuditQuery};
use db::{Connection, Database, Location};
pub use error::{Result, StorageError};
pub use files::{create_private_directory, write_private_file};
use keys::Keys;
pub use process_lock::{ProcessLock, SERVE_OWNER};

/// Maximum concurrent calls of [`Storage::run_blocking_limited`].
const MAX_LIMITED_OPERATIONS: usize = 4;

/// An open data directory, with the database, keys and blob store that it is configured to use.
pub struct Storage {
    pub(crate) root: PathBuf,
    pub(crate) config: StorageConfig,
    pub(crate) database: Database,
    pub(crate) keys: Keys,
    pub(crate) blobs: BlobStore,
    pub(crate) git_stores: GitStores,
    operation_semaphore: Semaphore,
}

impl Storage {
    /// Opens the data directory `root`, and creates any missing directories, database and key.
    pub fn open(root: &Path) -> Result<Self> {
        Self::open_with(root, StorageConfig::from_env_and_file(root)?)
    }

    /// Like [`open`](Self::open), but fails if `root` has no database.
    pub fn open_existing(root: &Path) -> Result<Self> {
        let config = StorageConfig::from_env_and_file(root)?;
        if config.database.is_none() && !root.join(DATABASE_FILE).exists() {
            return Err(ConfigError::NotDataDirectory { root: root.to_owned() }.into());
        }
        Self::open_with(root, config)
    }

    pub(crate) fn open_with(root: &Path, config: StorageConfig) -> Result<Self> {
        let to_open_error = || StorageError::for_file("open the data directory", root);
        create_private_directory(&process_lock::get_owners_directory(root))
            .map_err(to_open_error())?;
        let _directory_lock = process_lock::lock_data_directory(root).map_err(to_open_error())?;
        let location = config.get_database_location(root)?;
        if let Location::Sqlite(path) = &location
            && !path.exists()
        {
            let mut options = OpenOptions::new();
            options.create_new(true).write(true).mode(0o600).open(path).map_err(to_open_error())?;
        }
        let database = Database::open(location)?;
        let keys = config.load_keys(root, &database)?;
        let blobs = BlobStore::open(root, config.blobs.as_deref())?;
        let storage = Self {
            root: root.to_owned(),
            keys,
            git_stores: GitStores::new(blobs.clone()),
            blobs,
            database,
            config,
            operation_semaphore: Semaphore::new(MAX_LIMITED_OPERATIONS),
        };
        storage.cancel_orphaned_runs()?;
        process_lock::remove_orphaned_directories(root)?;
        Ok(storage)
    }

    /// Runs `operation` on the blocking thread pool, so that it does not block the threads that
    /// serve requests.
    pub(crate) async fn run_blocking<T: Send + 'static>(
        self: &Arc<Self>,
        operation: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let storage = self.clone();
        tokio::task::spawn_blocking(move || operation(&storage)).await?
    }

    /// Like [`run_blocking`](Self::run_blocking), but with limited concurrency, for requests that
    /// all runners may send simultaneously. Excess calls wait on a semaphore and occupy no thread.
    pub(crate) async fn run_blocking_limited<T: Send + 'static>(
        self: &Arc<Self>,
        operation: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _permit = self.operation_semaphore.acquire().await;
        self.run_blocking(operation).await
    }

    /// Runs `query` in a read transaction on the blocking thread pool.
    pub(crate) async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        query: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run_blocking(|storage| storage.database.read(query)).await
    }

    /// Runs `update` in a write transaction on the blocking thread pool. An update that depends on
    /// the engine's state must use the [`Writer`](writer::Writer) instead.
    pub(crate) async fn write<T: Send + 'static>(
        self: &Arc<Self>,
        update: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run_blocking(|storage| storage.database.write(update)).await
    }
}

/// Validates `query` and returns the matching entries of the audit log.
pub fn list_audit_entries(storage: &Storage, query: &AuditQuery) -> Result<Vec<AuditEntry>> {
    query.validate().map_err(anyhow::Error::new)?;
    storage.database.read(|db| audit::list(db, query))
}
