//! Appends to a job's log, and notifies the run's subscribers.

use std::sync::Arc;

use gridci_proto::{CellKey, LogChunk, MAX_LOG_BYTES};

use super::error::JobError;
use super::leases::Leases;
use crate::runs::events::{Change, RunEventBus};
use crate::storage::Storage;

#[derive(Clone)]
pub struct JobLogs {
    pub(super) storage: Arc<Storage>,
    pub(super) leases: Leases,
    pub(super) event_bus: Arc<RunEventBus>,
}

impl JobLogs {
    /// Appends `chunk` and returns the length of the stored log, in bytes.
    pub async fn append_chunk(&self, key: CellKey, chunk: LogChunk) -> Result<u64, JobError> {
        self.leases.require_lease(key).await?;
        if chunk.offset.saturating_add(chunk.data.len() as u64) > MAX_LOG_BYTES {
            return Err(JobError::LogTooLarge);
        }
        self.event_bus.set_progress(key, chunk.progress);
        let length = self.storage.blobs.append_log(key, chunk).await.map_err(JobError::LogWrite)?;
        self.event_bus.publish([(key, Change::Log)]);
        Ok(length)
    }
}
