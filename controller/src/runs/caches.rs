//! Lists and deletes a repository's cache entries on a user's request.

use std::sync::Arc;

use gridci_proto::ListedCache;
use gridci_proto::names::is_repository_name;

use crate::auth::{AuthError, Principal};
use crate::storage::db::{audit, caches};
use crate::storage::writer::Writer;
use crate::storage::{Storage, StorageError};

#[derive(Debug, thiserror::Error)]
pub enum CacheError {
    #[error("'{0}' is not a repository's owner/name")]
    InvalidRepository(String),
    #[error("{repository} has no cache entry with this key; `gridci cache list` shows the keys")]
    KeyNotFound { repository: String },
    #[error(transparent)]
    Auth(#[from] AuthError),
    #[error(transparent)]
    Storage(#[from] StorageError),
}

#[derive(Clone)]
pub struct RepositoryCaches {
    pub(super) storage: Arc<Storage>,
    pub(super) writer: Writer,
}

impl RepositoryCaches {
    pub async fn list_entries(
        &self,
        principal: &Principal,
        repository: String,
    ) -> Result<Vec<ListedCache>, CacheError> {
        authorize_repository(principal, &repository)?;
        Ok(self.storage.read(move |db| caches::list(db, &repository)).await?)
    }

    /// Deletes the cache entries with `key`, or all entries of `repository` if `key` is `None`, and
    /// returns them.
    pub async fn delete_entries(
        &self,
        principal: &Principal,
        repository: String,
        key: Option<String>,
    ) -> Result<Vec<ListedCache>, CacheError> {
        authorize_repository(principal, &repository)?;
        let (storage, actor) = (self.storage.clone(), principal.name.clone());
        let deletion = self.writer.call(move |transaction| {
            let entries =
                caches::delete(transaction.db, &storage.keys, &repository, key.as_deref())?;
            // `key` may contain a secret, so only the masked key is recorded.
            let subject = match (key, entries.first()) {
                (None, _) => format!("all {} entries of {repository}", entries.len()),
                (Some(_), Some((entry, _))) => format!("{} of {repository}", entry.key),
                (Some(_), None) => return Ok(Err(CacheError::KeyNotFound { repository })),
            };
            audit::record_entry(transaction.db, &actor, "cache.delete", &subject, transaction.now)?;
            Ok(Ok(entries))
        });
        let (entries, unused_blobs) = deletion.await??.into_iter().unzip();
        self.storage.blobs.discard(unused_blobs).await;
        self.storage.run_blocking(|storage| storage.database.truncate_journal()).await?;
        Ok(entries)
    }
}

fn authorize_repository(principal: &Principal, repository: &str) -> Result<(), CacheError> {
    if !is_repository_name(repository) {
        return Err(CacheError::InvalidRepository(repository.to_owned()));
    }
    Ok(principal.require_access(repository)?)
}
