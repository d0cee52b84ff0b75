//! Configures the locations of a deployment's database, blobs and key, and verifies that all three
//! belong to the same deployment.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use futures_util::TryStreamExt;
use gridci_common::generate_random_hex;
use serde::{Deserialize, Serialize};

use super::blobs::{self, BlobStore};
use super::db::{Database, Location, metadata};
use super::files::ignore_not_found;
use super::keys::Keys;
use super::{Result, Storage, StorageError, write_private_file};

const CONFIG_FILE: &str = "storage.yml";
pub(super) const DATABASE_FILE: &str = "gridci.db";
/// Name of the blob that contains the deployment id.
const MARKER_BLOB: &str = "site";

/// The storage configuration is invalid, or its locations belong to different deployments.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("{}: {cause}", path.display())]
    InvalidFile { path: PathBuf, cause: serde_yaml::Error },
    #[error("{} is not a gridci data directory", root.display())]
    NotDataDirectory { root: PathBuf },
    #[error("the database URL must have the form postgres://USER:PASSWORD@HOST/NAME")]
    InvalidDatabaseUrl,
    #[error("the blobs URL must have the form s3://BUCKET/PREFIX")]
    InvalidBlobsUrl,
    #[error("the key file {} does not exist", path.display())]
    MissingKey { path: PathBuf },
    #[error(
        "the database {database} belongs to a deployment with another key; copy that deployment's secret.key to {}",
        path.display()
    )]
    KeyMismatch { database: String, path: PathBuf },
    #[error(
        "the logs and artifacts of the database {database} are not in {blobs}; controllers that share a database need the same bucket, and `gridci move` changes it"
    )]
    MissingBlobs { database: String, blobs: String },
    #[error(
        "{blobs} contains the logs and artifacts of another database; use an empty location, or `gridci move` to change a deployment's database"
    )]
    ForeignBlobs { blobs: String },
}

/// The contents of `storage.yml`. An unset field selects the default location in the data
/// directory.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct StorageConfig {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub database: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blobs: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_file: Option<PathBuf>,
}

impl StorageConfig {
    pub fn from_file(root: &Path) -> Result<Self> {
        let path = root.join(CONFIG_FILE);
        let text = ignore_not_found(std::fs::read_to_string(&path))
            .map_err(StorageError::for_file("read", &path))?
            .unwrap_or_default();
        let config = serde_yaml::from_str::<Option<Self>>(text.trim_start_matches('\u{feff}'));
        Ok(config.map_err(|cause| ConfigError::InvalidFile { path, cause })?.unwrap_or_default())
    }

    /// Reads the configuration in `root`. Environment variables override the file.
    pub(super) fn from_env_and_file(root: &Path) -> Result<Self> {
        let get_variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let file_config = Self::from_file(root)?;
        Ok(Self {
            database: get_variable("GRIDCI_DATABASE_URL").or(file_config.database),
            blobs: get_variable("GRIDCI_BLOBS_URL").or(file_config.blobs),
            key_file: get_variable("GRIDCI_KEY_FILE").map(PathBuf::from).or(file_config.key_file),
        })
    }

    pub(super) fn save(&self, root: &Path) -> Result<()> {
        let text = serde_yaml::to_string(self).context("cannot serialize storage.yml")?;
        write_private_file(&root.join(CONFIG_FILE), text.as_bytes())
    }

    pub fn is_local(&self) -> bool {
        self.database.is_none() && self.blobs.is_none()
    }

    pub(super) fn get_key_path(&self, root: &Path) -> PathBuf {
        root.join(self.key_file.as_deref().unwrap_or("secret.key".as_ref()))
    }

    pub(super) fn get_database_location(&self, root: &Path) -> Result<Location> {
        self.database
            .as_deref()
            .map_or(Ok(Location::Sqlite(root.join(DATABASE_FILE))), Location::from_postgres_url)
    }

    /// Loads the secret key and verifies it against a shared `database`. Controllers with different
    /// keys could not decrypt each other's secrets or verify each other's job tokens.
    pub(super) fn load_keys(&self, root: &Path, database: &Database) -> Result<Keys> {
        let path = self.get_key_path(root);
        if self.key_file.is_some() && !path.exists() {
            return Err(ConfigError::MissingKey { path }.into());
        }
        if !database.is_shared() {
            return Keys::load(&path);
        }
        let mismatch_error = ConfigError::KeyMismatch {
            database: database.location.to_string(),
            path: path.clone(),
        };
        let stored_value = database.read(|db| metadata::get(db, metadata::KEY_CHECK))?;
        if stored_value.is_some() && !path.exists() {
            return Err(mismatch_error.into());
        }
        let keys = Keys::load(&path)?;
        let check_value = keys.sign("key check", "");
        let stored_value = stored_value.map_or_else(
            || database.write(|db| metadata::get_or_insert(db, metadata::KEY_CHECK, &check_value)),
            Ok,
        )?;
        if stored_value == check_value { Ok(keys) } else { Err(mismatch_error.into()) }
    }
}

pub(super) fn get_or_create_deployment_id(database: &Database) -> Result<String> {
    if let Some(id) = database.read(|db| metadata::get(db, metadata::DEPLOYMENT_ID))? {
        return Ok(id);
    }
    let new_id = generate_random_hex::<16>()?;
    database.write(|db| metadata::get_or_insert(db, metadata::DEPLOYMENT_ID, &new_id))
}

/// Verifies that the blob store belongs to the database. Blobs of another database would collide
/// with this one's, or be removed as orphans.
pub async fn verify_blob_store(storage: &Arc<Storage>) -> Result<()> {
    let id = storage.run_blocking(|storage| get_or_create_deployment_id(&storage.database)).await?;
    let has_blobs = storage.read(|db| metadata::get(db, metadata::HAS_BLOBS)).await?.is_some();
    if !has_marker(&storage.blobs, &id).await? {
        if has_blobs && !storage.config.is_local() {
            let database = storage.database.location.to_string();
            let blobs = storage.blobs.to_string();
            return Err(ConfigError::MissingBlobs { database, blobs }.into());
        }
        write_marker(&storage.blobs, id).await?;
    }
    if !has_blobs {
        storage.write(|db| metadata::set(db, metadata::HAS_BLOBS, "")).await?;
    }
    Ok(())
}

/// Returns true if `blobs` has a marker with `id`, and false if it has none. Fails if the marker
/// has another deployment's id.
pub(super) async fn has_marker(blobs: &BlobStore, id: &str) -> Result<bool> {
    let read_marker = async { blobs.read(MARKER_BLOB).await?.try_collect::<Vec<_>>().await };
    match ignore_not_found(read_marker.await).with_context(|| format!("cannot read {blobs}"))? {
        Some(marker) if marker.concat() != id.as_bytes() => {
            Err(ConfigError::ForeignBlobs { blobs: blobs.to_string() }.into())
        }
        marker => Ok(marker.is_some()),
    }
}

pub(super) async fn write_marker(blobs: &BlobStore, id: String) -> Result<()> {
    let write_result = blobs.write(MARKER_BLOB, blobs::create_text_stream(id)).await;
    Ok(write_result.with_context(|| format!("cannot write to {blobs}"))?)
}
