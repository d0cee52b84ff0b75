//! Saves, looks up and verifies the cache entries that a job can access.

use std::sync::Arc;

use chrono::TimeDelta;
use futures_util::{Stream, TryStreamExt};
use gridci_common::Sha256;
use gridci_engine::model::Spec;
use gridci_proto::upload::Part;
use gridci_proto::{CacheEntry, CacheQuery, CellKey, Upload};

use super::error::{InvalidRequest, JobError};
use super::leases::Leases;
use super::uploads::{JobUploads, generate_blob_id};
use crate::storage::blobs::ignore_not_found;
use crate::storage::db::caches::{CacheScope, StoredCache};
use crate::storage::db::expiry::BlobKind;
use crate::storage::uploads::{self, ReceivedUpload, UploadError};
use crate::storage::writer::{EngineTransaction, Writer};
use crate::storage::{self, Storage};

pub const MAX_VERSION_BYTES: usize = 128;
pub const MAX_KEYS: usize = 10;
pub const MAX_KEY_LENGTH: usize = 512;

#[derive(Clone)]
pub struct JobCaches {
    pub(super) storage: Arc<Storage>,
    pub(super) writer: Writer,
    pub(super) leases: Leases,
    pub(super) uploads: JobUploads,
    /// Maximum total size of one repository's entries.
    pub(super) max_bytes: u64,
    pub(super) idle_ttl: TimeDelta,
}

impl JobCaches {
    pub async fn save_entry(
        &self,
        key: CellKey,
        mut upload: impl Stream<Item = Result<Upload, UploadError>> + Unpin,
    ) -> Result<CacheEntry, JobError> {
        let (Part::Cache(header), path) = self.uploads.begin_upload(key, &mut upload).await? else {
            return Err(InvalidRequest::MissingCacheHeader.into());
        };
        validate_keys(std::slice::from_ref(&header.key), &header.version)?;
        let ReceivedUpload { file: _locked_file, bytes, sha256 } =
            uploads::receive(upload, &path, self.max_bytes).await?;
        let (caches, blob) = (self.clone(), format!("caches/{}", generate_blob_id()?));
        let commit =
            self.uploads.commit_upload(key, &path, blob, move |transaction, spec, blob| {
                let (scope, db, now) = (caches.get_scope(spec), transaction.db, transaction.now);
                if scope.find_conflicting_entry(db, &header.key, &header.version, now)?.is_some() {
                    return Ok(Err(JobError::CacheExists { key: header.key }));
                }
                let entry = CacheEntry { id: 0, key: header.key.clone(), bytes, sha256 };
                scope.insert(db, entry, (&header, blob), caches.max_bytes, now).map(Ok)
            });
        commit.await
    }

    /// Returns the entry that matches `query`. Deletes each matching entry whose blob is missing,
    /// so that its key can be saved again.
    pub async fn find_entry(
        &self,
        key: CellKey,
        query: CacheQuery,
    ) -> Result<Option<CacheEntry>, JobError> {
        validate_keys(&query.keys, &query.version)?;
        loop {
            let (caches, query) = (self.clone(), query.clone());
            let lookup = self.leases.update_with_lease(key, move |transaction, spec| {
                caches.find_row(transaction, spec, &query).map(Ok)
            });
            let Some(StoredCache { entry, blob }) = lookup.await? else { return Ok(None) };
            match ignore_not_found(self.storage.blobs.get_length(&blob).await) {
                Ok(length) if length != Some(entry.bytes) => {
                    self.delete_corrupt_entry(blob).await?
                }
                _ => return Ok(Some(entry)),
            }
        }
    }

    /// Returns the blob name of the entry `id`.
    pub async fn get_blob(&self, key: CellKey, id: u64) -> Result<String, JobError> {
        Ok(self.load_row(key, id).await?.blob)
    }

    /// Deletes the entry `id` if its blob does not match its SHA-256.
    pub async fn verify_entry(&self, key: CellKey, id: u64) -> Result<(), JobError> {
        let StoredCache { entry, blob } = self.load_row(key, id).await?;
        let mut chunks = self.storage.blobs.read(&blob).await.map_err(JobError::Blob)?;
        let mut digest = Sha256::default();
        while let Some(chunk) = chunks.try_next().await.map_err(JobError::Blob)? {
            digest.update(&chunk);
        }
        if digest.into_hex() != entry.sha256 {
            self.delete_corrupt_entry(blob).await?;
        }
        Ok(())
    }

    fn get_scope<'a>(&'a self, spec: &'a Spec) -> CacheScope<'a> {
        CacheScope {
            repository: spec.source.repository.to_lowercase(),
            scopes: &spec.cache_scopes,
            idle_ttl: self.idle_ttl,
            keys: &self.storage.keys,
        }
    }

    /// Returns the row that matches `query`, which must have at least one key.
    fn find_row(
        &self,
        &EngineTransaction { db, now, .. }: &EngineTransaction,
        spec: &Spec,
        query: &CacheQuery,
    ) -> storage::Result<Option<StoredCache>> {
        let scope = self.get_scope(spec);
        if query.is_save_check {
            scope.find_conflicting_entry(db, &query.keys[0], &query.version, now)
        } else {
            scope.find(db, &query.keys, &query.version, now)
        }
    }

    async fn load_row(&self, key: CellKey, id: u64) -> Result<StoredCache, JobError> {
        let (caches, spec) = (self.clone(), self.leases.get_leased_spec(key).await?);
        let row = self.storage.read(move |db| caches.get_scope(&spec).find_by_id(db, id)).await?;
        row.ok_or(JobError::CacheNotFound)
    }

    async fn delete_corrupt_entry(&self, blob: String) -> storage::Result<()> {
        tracing::warn!("deleting a cache entry, because its blob {blob} is missing or corrupt");
        let deletion = self.writer.call(move |transaction| {
            BlobKind::Caches.delete_by_blob(transaction.db, &blob).map(|()| blob)
        });
        self.storage.blobs.discard(vec![deletion.await?]).await;
        Ok(())
    }
}

fn validate_keys(keys: &[String], version: &str) -> Result<(), InvalidRequest> {
    if version.len() > MAX_VERSION_BYTES {
        return Err(InvalidRequest::CacheVersion);
    }
    let is_valid =
        |key: &String| (1..=MAX_KEY_LENGTH).contains(&key.chars().count()) && !key.contains(',');
    if !(1..=MAX_KEYS).contains(&keys.len()) || !keys.iter().all(is_valid) {
        return Err(InvalidRequest::CacheKeys);
    }
    Ok(())
}
