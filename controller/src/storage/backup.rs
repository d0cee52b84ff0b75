//! Backs up, restores and moves a deployment. Each operation copies one deployment to another; a
//! backup is itself a data directory.

use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use futures_util::{StreamExt, TryStreamExt, stream};
use gridci_common::now;
use tokio::task::block_in_place;

use super::blobs::{GitStoreError, LOGS_DIRECTORY, PACKS_DIRECTORY, parse_log_key};
use super::config::{self, DATABASE_FILE, StorageConfig};
use super::db::expiry::BlobKind;
use super::db::{Connection, Database, audit, copy, leadership, metadata, runs};
use super::files::ignore_not_found;
use super::{Result, SERVE_OWNER, Storage, StorageError, tls, write_private_file};

const TEMPORARY_PREFIX: &str = ".gridci-backup-";
/// Name of the file that is locked while a process writes the temporary directory that contains it.
const LOCK_FILE: &str = "lock";
const MAX_CONCURRENT_COPIES: usize = 8;
/// Number of run ids that a restored deployment skips, so that it does not reuse ids assigned after
/// the backup.
const SKIPPED_RUN_IDS: u64 = 100_000;

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("{} is not empty; specify a new directory", path.display())]
    DirectoryNotEmpty { path: PathBuf },
    #[error("the backup directory cannot be the root directory")]
    RootDirectory,
    #[error("{} is not a gridci backup", path.display())]
    NotBackup { path: PathBuf },
    #[error("{} is not the secret.key of the backup", path.display())]
    KeyMismatch { path: PathBuf },
    #[error("the database {location} already contains a deployment; specify an empty database")]
    DatabaseNotEmpty { location: String },
    #[error("stop the controller first: {0}")]
    ControllerRunning(StorageError),
    #[error("the deployment already uses this database and blob store")]
    SameLocation,
    #[error("cannot write to {destination}: {cause}")]
    CopyPacks { destination: String, cause: GitStoreError },
    #[error("cannot copy {name} to {destination}: {cause}")]
    CopyBlob { name: String, destination: String, cause: io::Error },
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Storage(#[from] StorageError),
}

/// Summary of a backup, restore or move.
#[derive(Default)]
pub struct CopySummary {
    pub run_count: u64,
    pub file_count: usize,
    /// The names of the artifact and cache blobs that did not exist in the source.
    pub missing_blobs: Vec<String>,
}

/// Writes a backup of `source` to `backup_directory`, which is created atomically once the backup
/// is complete. The controller may be running.
pub async fn create_backup(
    source: &Storage,
    backup_directory: &Path,
) -> Result<CopySummary, BackupError> {
    let entries = ignore_not_found(backup_directory.read_dir())?;
    if entries.is_some_and(|mut entries| entries.next().is_some()) {
        return Err(BackupError::DirectoryNotEmpty { path: backup_directory.to_owned() });
    }
    let backup_directory = std::path::absolute(backup_directory)?;
    let parent = backup_directory.parent().ok_or(BackupError::RootDirectory)?;
    fs::create_dir_all(parent)?;
    remove_incomplete_backups(&backup_directory);
    let temp_directory = tempfile::Builder::new().prefix(TEMPORARY_PREFIX).tempdir_in(parent)?;
    fs::set_permissions(&temp_directory, fs::Permissions::from_mode(0o700))?;
    let _lock = lock_directory(temp_directory.path())?;
    record_audit_entry(source, "backup", &backup_directory.to_string_lossy())?;
    let summary = write_backup(source, temp_directory.path()).await?;
    fs::rename(&temp_directory, &backup_directory)?;
    fs::remove_file(backup_directory.join(LOCK_FILE))?;
    fs::File::open(parent)?.sync_all()?;
    Ok(summary)
}

async fn write_backup(source: &Storage, directory: &Path) -> Result<CopySummary, BackupError> {
    let key_file = std::path::absolute(source.config.get_key_path(&source.root))?;
    let config = StorageConfig { key_file: Some(key_file.clone()), ..StorageConfig::default() };
    let backup = Storage::open_with(directory, config)?;
    // Rows are copied before blobs, so that each row's blob either exists or has since been
    // deleted.
    let run_count = copy_rows(&source.database, &backup.database)?;
    let summary = copy_blobs(source, &backup, &backup.database).await?;
    delete_blob_rows(&backup.database, &summary.missing_blobs)?;
    backup.database.write(detach_from_source)?;
    // The keys are copied last, so that an interrupted backup contains no key.
    tls::copy_certificate(source, &backup)?;
    write_private_file(&StorageConfig::default().get_key_path(directory), &fs::read(key_file)?)?;
    Ok(CopySummary { run_count, ..summary })
}

/// Prevents a restored backup from repeating jobs or reusing run ids of the source, which continues
/// to run.
fn detach_from_source(backup: &Connection) -> Result<()> {
    for (run, _) in runs::list_unfinished_runs(backup)? {
        runs::abandon(backup, run, "it was in progress when the backup was made")?;
    }
    let min_run_id = runs::get_next_id(backup)?.0 + SKIPPED_RUN_IDS;
    metadata::set(backup, metadata::MIN_RUN_ID, &min_run_id.to_string())
}

/// Restores `backup` into the data directory `root`, whose database must be unused.
pub async fn restore_backup(backup: &Path, root: &Path) -> Result<CopySummary, BackupError> {
    if !backup.join(DATABASE_FILE).exists() {
        return Err(BackupError::NotBackup { path: backup.to_owned() });
    }
    let source = Storage::open_with(backup, StorageConfig::default())?;
    let config = StorageConfig::from_env_and_file(root)?;
    if config.database.is_some() || root.join(DATABASE_FILE).exists() {
        ensure_unused(&Database::open(config.get_database_location(root)?)?)?;
    }
    install_key(&source, root, &config)?;
    let destination = Storage::open_with(root, config)?;
    let _process_lock = destination.acquire_process_lock(SERVE_OWNER)?;
    let summary = copy_deployment(&source, &destination).await?;
    tls::copy_certificate(&source, &destination)?;
    record_audit_entry(&destination, "restore", &backup.to_string_lossy())?;
    Ok(summary)
}

/// Copies the secret key of `source` to the data directory `root`. An existing key file that
/// `config` specifies is verified instead of overwritten.
fn install_key(source: &Storage, root: &Path, config: &StorageConfig) -> Result<(), BackupError> {
    let key = fs::read(source.config.get_key_path(&source.root))?;
    let path = config.get_key_path(root);
    if config.key_file.is_none() || !path.exists() {
        write_private_file(&path, &key)?;
    } else if fs::read(&path)?.trim_ascii() != key.trim_ascii() {
        return Err(BackupError::KeyMismatch { path });
    }
    Ok(())
}

/// Moves the deployment to the given `database` and `blobs` URLs. The old database and blobs are
/// not modified.
pub async fn move_storage(
    source: &Storage,
    database: Option<String>,
    blobs: Option<String>,
) -> Result<CopySummary, BackupError> {
    let _process_lock =
        source.acquire_process_lock(SERVE_OWNER).map_err(BackupError::ControllerRunning)?;
    let lock_connection = source.database.connect()?;
    leadership::exclude_controllers(&lock_connection)?;
    let new_config = StorageConfig {
        database: database.or(source.config.database.clone()),
        blobs: blobs.or(source.config.blobs.clone()),
        key_file: source.config.key_file.clone(),
    };
    if new_config == source.config {
        return Err(BackupError::SameLocation);
    }
    tls::get_or_create_certificate(source)?;
    let destination = Storage::open_with(&source.root, new_config)?;
    let summary = copy_deployment(source, &destination).await?;
    let subject = format!("{}, {}", destination.database.location, destination.blobs);
    record_audit_entry(&destination, "move", &subject)?;
    destination.config.save(&source.root)?;
    Ok(summary)
}

fn record_audit_entry(storage: &Storage, action: &'static str, subject: &str) -> Result<()> {
    let actor = audit::get_shell_user();
    storage.database.write(|db| audit::record_entry(db, &actor, action, subject, now()))
}

/// Copies the blobs and then the rows. The rows are copied in one transaction, so an interrupted
/// copy can be retried.
async fn copy_deployment(
    source: &Storage,
    destination: &Storage,
) -> Result<CopySummary, BackupError> {
    let is_same_root = source.root == destination.root;
    let is_same_database = is_same_root && source.config.database == destination.config.database;
    let lock_connection = destination.database.connect()?;
    if !is_same_database {
        leadership::exclude_controllers(&lock_connection)?;
        ensure_unused(&destination.database)?;
    }
    let mut summary = CopySummary::default();
    if !is_same_root || source.config.blobs != destination.config.blobs {
        summary = copy_blobs(source, destination, &source.database).await?;
    }
    if !is_same_database {
        summary.run_count = copy_rows(&source.database, &destination.database)?;
    }
    delete_blob_rows(&destination.database, &summary.missing_blobs)?;
    Ok(summary)
}

fn copy_rows(source: &Database, destination: &Database) -> Result<u64> {
    config::get_or_create_deployment_id(source)?;
    block_in_place(|| {
        source.read(|source| destination.write(|destination| copy::copy_rows(source, destination)))
    })
}

/// Copies all logs and packs, and the artifacts and caches that `database` references.
async fn copy_blobs(
    source: &Storage,
    destination: &Storage,
    database: &Database,
) -> Result<CopySummary, BackupError> {
    let id = config::get_or_create_deployment_id(&source.database)?;
    let (git_stores, source, destination) = (&source.git_stores, &source.blobs, &destination.blobs);
    config::has_marker(destination, &id).await?;
    config::write_marker(destination, id).await?;
    git_stores
        .copy_packs(destination)
        .await
        .map_err(|cause| BackupError::CopyPacks { destination: destination.to_string(), cause })?;
    let referenced_blobs = database.read(|db| {
        Ok([BlobKind::Artifacts.list_blobs(db)?, BlobKind::Caches.list_blobs(db)?].concat())
    })?;
    let logs_and_packs = source
        .list(LOGS_DIRECTORY)
        .chain(source.list(PACKS_DIRECTORY))
        .map_ok(|entry| entry.name)
        .try_filter(|name| {
            std::future::ready(parse_log_key(name).is_some() || name.ends_with(".pack"))
        });
    let copies =
        stream::iter(referenced_blobs).map(Ok).chain(logs_and_packs).map(|name| async move {
            let name = name?;
            let copy_future = async { destination.write(&name, source.read(&name).await?).await };
            match ignore_not_found(copy_future.await) {
                Ok(copy) => Ok((name, copy.is_some())),
                Err(cause) => {
                    Err(BackupError::CopyBlob { name, destination: destination.to_string(), cause })
                }
            }
        });
    let mut copies = copies.buffer_unordered(MAX_CONCURRENT_COPIES);
    let mut summary = CopySummary::default();
    while let Some((name, is_copied)) = copies.try_next().await? {
        match is_copied {
            true => summary.file_count += 1,
            false => summary.missing_blobs.push(name),
        }
    }
    Ok(summary)
}

fn delete_blob_rows(database: &Database, blobs: &[String]) -> Result<()> {
    database.write(|db| {
        itertools::iproduct!(BlobKind::ALL, blobs)
            .try_for_each(|(kind, blob)| kind.delete_by_blob(db, blob))
    })
}

fn lock_directory(directory: &Path) -> io::Result<fs::File> {
    let file = fs::File::create(directory.join(LOCK_FILE))?;
    file.try_lock()?;
    Ok(file)
}

/// Removes the temporary directories of interrupted backups from the parent of `backup_directory`.
pub fn remove_incomplete_backups(backup_directory: &Path) {
    let absolute_path = std::path::absolute(backup_directory).unwrap_or_default();
    for entry in absolute_path.parent().into_iter().flat_map(fs::read_dir).flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(TEMPORARY_PREFIX.as_bytes())
            && entry.file_type().is_ok_and(|kind| kind.is_dir())
            && let Ok(_lock) = lock_directory(&entry.path())
        {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

fn ensure_unused(database: &Database) -> Result<(), BackupError> {
    match database.read(copy::is_unused)? {
        true => Ok(()),
        false => Err(BackupError::DatabaseNotEmpty { location: database.location.to_string() }),
    }
}
