//! Serves the commits of a job's run as a git pack.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use gridci_proto::CellKey;

use super::error::JobError;
use super::leases::Leases;
use crate::storage::Storage;
use crate::storage::blobs::GitStoreError;

#[derive(Clone)]
pub struct JobSources {
    pub(super) storage: Arc<Storage>,
    pub(super) leases: Leases,
}

impl JobSources {
    /// Returns a pack of the run's objects, without those that are reachable from `known_ids`.
    pub async fn create_pack(
        &self,
        key: CellKey,
        known_ids: &[String],
    ) -> Result<BoxStream<'static, io::Result<Bytes>>, JobError> {
        let spec = self.leases.get_leased_spec(key).await?;
        let _git_guard = self.storage.git_stores.lock_shared().await;
        let store = match self.storage.git_stores.open_store_for_run(&spec.source).await {
            Ok(store) => store,
            Err(GitStoreError::Io(error)) => return Err(JobError::Blob(error)),
            Err(error) => return Err(JobError::Internal(error.into())),
        };
        let pack = store.git().create_pack(&spec.source.list_tips(), known_ids).await;
        Ok(pack.map_err(|error| JobError::Internal(error.into()))?.boxed())
    }
}
