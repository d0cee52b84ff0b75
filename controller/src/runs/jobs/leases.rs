//! Checks that a job has its lease. A job token is valid only for the duration of the lease.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use gridci_common::lock_mutex;
use gridci_engine::Engine;
use gridci_engine::model::Spec;
use gridci_proto::CellKey;

use super::error::JobError;
use crate::storage;
use crate::storage::writer::{EngineTransaction, Writer};

/// The committed leases that have changed since the engine was loaded. The driver updates it.
#[derive(Clone, Default)]
pub struct LeaseCache(Arc<Mutex<HashSet<CellKey>>>);

impl LeaseCache {
    /// Copies the lease state of `changed_cells` from `engine`.
    pub fn refresh(&self, engine: &Engine, changed_cells: impl Iterator<Item = CellKey>) {
        let mut leases = lock_mutex(&self.0);
        for key in changed_cells {
            match engine.get_leased_spec(key) {
                Some(_) => leases.insert(key),
                None => leases.remove(&key),
            };
        }
    }

    pub fn clear(&self) {
        lock_mutex(&self.0).clear();
    }

    fn contains(&self, key: CellKey) -> bool {
        lock_mutex(&self.0).contains(&key)
    }
}

#[derive(Clone)]
pub struct Leases {
    pub(super) writer: Writer,
    pub(super) cache: LeaseCache,
}

impl Leases {
    /// Fails unless the job `key` has its lease. If the lease is cached, this neither waits for a
    /// commit nor checks the leader's epoch.
    pub async fn require_lease(&self, key: CellKey) -> Result<(), JobError> {
        if self.cache.contains(key) { Ok(()) } else { self.get_leased_spec(key).await.map(drop) }
    }

    /// Returns the spec of the run of the job `key`, if the job has its lease.
    ///
    /// The check runs in a transaction, which fails if another controller has become the leader,
    /// because callers then write to the blob store that the controllers share.
    pub async fn get_leased_spec(&self, key: CellKey) -> Result<Arc<Spec>, JobError> {
        let lookup =
            self.writer.call(move |transaction| Ok(transaction.engine.get_leased_spec(key)));
        lookup.await?.ok_or(JobError::LeaseEnded)
    }

    /// Runs `update` only if the job `key` has its lease. The check and `update` share one
    /// transaction.
    pub async fn update_with_lease<T: Send + 'static>(
        &self,
        key: CellKey,
        update: impl FnOnce(&EngineTransaction, &Spec) -> storage::Result<Result<T, JobError>>
        + Send
        + 'static,
    ) -> Result<T, JobError> {
        let result =
            self.writer.call(move |transaction| match transaction.engine.get_leased_spec(key) {
                Some(spec) => update(transaction, &spec),
                None => Ok(Err(JobError::LeaseEnded)),
            });
        result.await?
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::future::join;
    use gridci_proto::{CellNumber, RunId};

    use super::*;
    use crate::storage::StorageError;
    use crate::storage::writer::create_channel;

    #[tokio::test]
    async fn get_leased_spec_requires_commit_even_if_lease_is_cached() {
        let (writer, queue) = create_channel();
        let leases = Leases { writer, cache: LeaseCache::default() };
        let key = CellKey { run: RunId(1), cell: CellNumber(1) };
        lock_mutex(&leases.cache.0).insert(key);
        let driver = async {
            let batch = queue.receive_batch(Some(Duration::ZERO)).unwrap();
            assert!(!batch.has_only_queries());
            batch.fail(&StorageError::CommitFailed(StorageError::TermEnded.into()));
        };

        let (result, ()) = join(leases.get_leased_spec(key), driver).await;

        assert!(matches!(result, Err(JobError::Storage(error)) if error.is_unavailable()));
    }
}
