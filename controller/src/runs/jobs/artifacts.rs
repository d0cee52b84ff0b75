//! Uploads, lists and deletes the artifacts of a job's run.

use std::fs::File;
use std::io::BufReader;
use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};
use futures_util::Stream;
use gridci_proto::artifact_header::Mode;
use gridci_proto::names::check_artifact_name;
use gridci_proto::upload::Part;
use gridci_proto::{Artifact, ArtifactHeader, CellKey, Upload};
use itertools::Itertools;
use zip::ZipArchive;

use super::error::{InvalidRequest, JobError};
use super::leases::Leases;
use super::uploads::{InsertResult, JobUploads, generate_blob_id};
use crate::runs::queries::load_artifact;
use crate::storage::Storage;
use crate::storage::db::artifacts;
use crate::storage::uploads::{self, ReceivedUpload, UploadError};
use crate::storage::writer::EngineTransaction;

pub const MAX_ARTIFACTS_PER_JOB: u64 = 1000;
const UPLOAD_ID_BYTES: usize = 16;
/// Maximum number of directories above an artifact's index page.
const MAX_INDEX_PAGE_DEPTH: usize = 3;

#[derive(Clone)]
pub struct JobArtifacts {
    pub(super) storage: Arc<Storage>,
    pub(super) leases: Leases,
    pub(super) uploads: JobUploads,
    /// Maximum size of one artifact.
    pub(super) max_bytes: u64,
}

impl JobArtifacts {
    /// Receives and stores an artifact. Repeating an upload with the same id returns the artifact
    /// that is already stored.
    pub async fn upload_artifact(
        &self,
        key: CellKey,
        mut upload: impl Stream<Item = Result<Upload, UploadError>> + Unpin,
    ) -> Result<Artifact, JobError> {
        let (Part::Artifact(header), path) = self.uploads.begin_upload(key, &mut upload).await?
        else {
            return Err(InvalidRequest::MissingArtifactHeader.into());
        };
        validate_header(&header)?;
        let ReceivedUpload { file, bytes, sha256 } =
            uploads::receive(upload, &path, self.max_bytes).await?;
        let is_zipped = header.is_zipped;
        let inspection = self
            .storage
            .run_blocking(move |_| Ok((is_zipped.then(|| find_index_page(&file)).flatten(), file)));
        let (preview_path, _locked_file) = inspection.await?;
        let blob = format!("artifacts/{}/{}-{}", key.run, header.upload_id, generate_blob_id()?);
        let commit = self.uploads.commit_upload(key, &path, blob, move |transaction, _, blob| {
            let artifact = Artifact {
                id: 0,
                name: header.name.clone(),
                bytes,
                sha256,
                is_zipped,
                job: key.cell.0,
                created_at: transaction.now.timestamp_millis(),
                preview_path,
            };
            insert_artifact(transaction, key, &header, artifact, blob)
        });
        commit.await
    }

    pub async fn list_artifacts(&self, key: CellKey) -> Result<Vec<Artifact>, JobError> {
        self.leases.require_lease(key).await?;
        let rows = self.storage.read(move |db| artifacts::list_by_run(db, key.run)).await?;
        Ok(rows.into_iter().map(|row| row.artifact).collect())
    }

    /// Returns the blob name of the artifact `id`.
    pub async fn get_blob(&self, key: CellKey, id: u64) -> Result<String, JobError> {
        self.leases.require_lease(key).await?;
        let (_, blob) = load_artifact(&self.storage, key.run, id).await?;
        Ok(blob)
    }

    /// Deletes the artifacts named `name`, and returns them.
    pub async fn delete_artifact(
        &self,
        key: CellKey,
        name: String,
    ) -> Result<Vec<Artifact>, JobError> {
        let deletion = self.leases.update_with_lease(key, move |transaction, _| {
            let rows = artifacts::list_by_name(transaction.db, key.run, &name)?;
            Ok(Ok((rows, artifacts::remove(transaction.db, key, &name)?)))
        });
        let (rows, unused_blobs) = deletion.await?;
        self.storage.blobs.discard(unused_blobs).await;
        Ok(rows.into_iter().map(|row| row.artifact).collect())
    }
}

fn validate_header(header: &ArtifactHeader) -> Result<(), InvalidRequest> {
    check_artifact_name(&header.name).map_err(InvalidRequest::ArtifactName)?;
    if !hex::decode(&header.upload_id).is_ok_and(|id| id.len() == UPLOAD_ID_BYTES) {
        return Err(InvalidRequest::UploadId);
    }
    Ok(())
}

fn insert_artifact(
    transaction: &EngineTransaction,
    key: CellKey,
    header: &ArtifactHeader,
    artifact: Artifact,
    blob: &str,
) -> InsertResult<Artifact> {
    let db = transaction.db;
    let existing_rows = artifacts::list_by_name(db, key.run, &header.name)?;
    if let Some(duplicate_row) =
        existing_rows.iter().find(|row| row.blob.contains(&header.upload_id))
    {
        return Ok(Ok((duplicate_row.artifact.clone(), vec![blob.to_owned()])));
    }
    if artifacts::count_by_job(db, key.run, key.cell)? >= MAX_ARTIFACTS_PER_JOB {
        return Ok(Err(JobError::TooManyArtifacts));
    }
    let unused_blobs = match header.mode() {
        Mode::Create if !existing_rows.is_empty() => {
            return Ok(Err(JobError::ArtifactExists { name: header.name.clone() }));
        }
        Mode::Overwrite => artifacts::remove(db, key, &header.name)?,
        Mode::Create | Mode::Merge => Vec::new(),
    };
    let expires_at = header.retention_days.map(|days| {
        let retention = TimeDelta::days(days.into());
        transaction.now.checked_add_signed(retention).unwrap_or(DateTime::<Utc>::MAX_UTC)
    });
    Ok(Ok((artifacts::insert(db, key.run, artifact, blob, expires_at)?, unused_blobs)))
}

/// Returns the path of the least nested `index.html` in the zip `archive`, or of its only file if
/// that is HTML.
fn find_index_page(archive: &File) -> Option<String> {
    let archive = ZipArchive::new(BufReader::new(archive)).ok()?;
    let names = archive.file_names().flatten().collect_vec();
    let is_index_page = |name: &str| {
        name.rsplit('/').next() == Some("index.html")
            || (names.len() == 1 && name.ends_with(".html"))
    };
    let get_depth = |name: &str| name.matches('/').count();
    names
        .iter()
        .filter(|name| is_index_page(name) && get_depth(name) <= MAX_INDEX_PAGE_DEPTH)
        .min_by_key(|name| get_depth(name))
        .map(|name| name.to_string())
}
