//! The steps that artifact and cache uploads share. An upload is received into a temporary file,
//! stored as a blob, and becomes visible when its row is committed under the job's lease.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::Stream;
use gridci_common::generate_random_hex;
use gridci_engine::model::Spec;
use gridci_proto::upload::Part;
use gridci_proto::{CellKey, Upload};

use super::error::{InvalidRequest, JobError};
use super::leases::Leases;
use crate::storage::uploads::{self, UploadError};
use crate::storage::writer::EngineTransaction;
use crate::storage::{self, ProcessLock, Storage};

/// The inserted value and the names of the blobs that are no longer referenced. The inner error is
/// the reason why the row was rejected.
pub type InsertResult<T> = storage::Result<Result<(T, Vec<String>), JobError>>;

#[derive(Clone)]
pub struct JobUploads {
    pub(super) storage: Arc<Storage>,
    pub(super) leases: Leases,
    /// Owns the directory for the temporary files.
    pub(super) process_lock: Arc<ProcessLock>,
}

impl JobUploads {
    /// Returns the offset at which the interrupted upload with `header` can be resumed.
    pub async fn get_resume_offset(
        &self,
        key: CellKey,
        header: Option<Part>,
    ) -> Result<u64, JobError> {
        self.leases.require_lease(key).await?;
        let header = header.ok_or(InvalidRequest::MissingResumeHeader)?;
        let metadata = tokio::fs::metadata(self.get_temp_path(key, &header)).await;
        Ok(metadata.map_or(0, |metadata| metadata.len()))
    }

    /// Checks the lease and reads the header of `upload`. Returns the header and the path of the
    /// temporary file for the upload's data.
    pub(super) async fn begin_upload(
        &self,
        key: CellKey,
        upload: &mut (impl Stream<Item = Result<Upload, UploadError>> + Unpin),
    ) -> Result<(Part, PathBuf), JobError> {
        // Bypasses the lease cache, so that a former leader accepts no upload.
        self.leases.get_leased_spec(key).await?;
        let header = uploads::read_next_part(upload).await?;
        let path = self.get_temp_path(key, &header);
        Ok((header, path))
    }

    /// Stores `file` as `blob`, then calls `insert_row` to reference it. Removes the blob if the
    /// row is rejected.
    pub(super) async fn commit_upload<T: Send + 'static>(
        &self,
        key: CellKey,
        file: &Path,
        blob: String,
        insert_row: impl FnOnce(&EngineTransaction, &Spec, &str) -> InsertResult<T> + Send + 'static,
    ) -> Result<T, JobError> {
        let blobs = &self.storage.blobs;
        blobs.persist_file(file, &blob).await.map_err(JobError::Blob)?;
        let name = blob.clone();
        let insertion = self
            .leases
            .update_with_lease(key, move |transaction, spec| insert_row(transaction, spec, &name));
        let (result, unused_blobs) = match insertion.await {
            Ok((value, unused_blobs)) => (Ok(value), unused_blobs),
            // The commit may have succeeded, with only its response lost.
            Err(JobError::Storage(error)) if error.is_unavailable() => return Err(error.into()),
            Err(error) => (Err(error), vec![blob]),
        };
        blobs.discard(unused_blobs).await;
        result
    }

    fn get_temp_path(&self, key: CellKey, header: &Part) -> PathBuf {
        uploads::get_temp_path(&self.process_lock.scratch_directory, key, header)
    }
}

/// Returns the random suffix of a blob name.
pub fn generate_blob_id() -> Result<String, JobError> {
    generate_random_hex::<8>().map_err(|error| JobError::Internal(error.into()))
}
