//! Receives uploads into files. An interrupted upload of a job retains its file and can be resumed.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use futures_util::{Stream, TryStreamExt};
use gridci_common::{Sha256, compute_sha256};
use gridci_proto::upload::Part;
use gridci_proto::{CellKey, Upload};
use gridci_report::format::format_size;
use gridci_transport::transfer::CHUNK_BYTES;
use tokio::task::{JoinError, spawn_blocking};

use super::blobs::append_to_file;

pub(super) const FILE_PREFIX: &str = "upload-";

#[derive(Debug, thiserror::Error)]
pub enum UploadError {
    /// The transport has rejected one message, for the given reason.
    #[error("{0}")]
    MessageTooLarge(String),
    /// The transport has failed, for the given reason.
    #[error("the upload was interrupted: {0}")]
    Interrupted(String),
    #[error("the upload ended before its digest")]
    MissingDigest,
    #[error("a previous attempt of this upload is still in progress")]
    InProgress,
    #[error(
        "the upload's data has changed since the interrupted attempt; restarting from offset 0"
    )]
    SourceChanged,
    #[error("the upload is larger than the limit of {}", format_size(*max_bytes))]
    TooLarge { max_bytes: u64 },
    #[error("the upload does not match its SHA-256")]
    DigestMismatch,
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Task(#[from] JoinError),
}

impl UploadError {
    /// Returns true if the sender may resume the upload. This includes `MissingDigest`, because a
    /// connection reset can appear as the end of the stream.
    fn is_resumable(&self) -> bool {
        matches!(self, Self::Interrupted(_) | Self::MissingDigest | Self::SourceChanged)
    }
}

/// A complete upload whose digest has been verified.
pub struct ReceivedUpload {
    /// The file, locked to exclude a concurrent attempt of the same upload.
    pub file: File,
    pub bytes: u64,
    pub sha256: String,
}

/// Returns the path of an upload's temporary file, which is the same for every attempt of that
/// upload.
pub fn get_temp_path(scratch_directory: &Path, key: CellKey, header: &Part) -> PathBuf {
    let identity = match header {
        Part::Artifact(artifact) => artifact.upload_id.clone(),
        Part::Cache(cache) => format!("{}\n{}", cache.version, cache.key),
        _ => String::new(),
    };
    let digest = compute_sha256(identity.as_bytes());
    scratch_directory.join(format!("{FILE_PREFIX}{key}-{}", &digest[..32]))
}

/// Returns the job and the path of each temporary file in `scratch_directory`.
pub(super) async fn list_incomplete_uploads(
    scratch_directory: &Path,
) -> io::Result<Vec<(CellKey, PathBuf)>> {
    let parse_entry = |file: fs::DirEntry| {
        let name = file.file_name().into_string().ok()?;
        let mut parts = name.strip_prefix(FILE_PREFIX)?.split('-');
        let key = CellKey { run: parts.next()?.parse().ok()?, cell: parts.next()?.parse().ok()? };
        Some((key, file.path()))
    };
    let directory = scratch_directory.to_owned();
    spawn_blocking(move || Ok(fs::read_dir(directory)?.flatten().filter_map(parse_entry).collect()))
        .await?
}

pub async fn read_next_part(
    upload: &mut (impl Stream<Item = Result<Upload, UploadError>> + Unpin),
) -> Result<Part, UploadError> {
    upload.try_next().await?.and_then(|message| message.part).ok_or(UploadError::MissingDigest)
}

/// Writes the remaining parts of `upload` to the file at `path`, and verifies the digest. On
/// failure, removes the file unless the upload can be resumed.
pub async fn receive(
    upload: impl Stream<Item = Result<Upload, UploadError>> + Unpin,
    path: &Path,
    max_bytes: u64,
) -> Result<ReceivedUpload, UploadError> {
    let owned_path = path.to_owned();
    let file = spawn_blocking(move || open_and_lock(&owned_path)).await??;
    // The duplicate descriptor retains the lock until the file is removed. Otherwise another attempt
    // could lock the file first, and write to an unlinked file.
    let lock = file.try_clone()?;
    let result = write_parts(upload, file, max_bytes).await;
    if result.as_ref().is_err_and(|error| !error.is_resumable()) {
        let path = path.to_owned();
        let _ = spawn_blocking(move || fs::remove_file(path).map(|()| drop(lock))).await;
    }
    result
}

fn open_and_lock(path: &Path) -> Result<File, UploadError> {
    let file = OpenOptions::new().read(true).append(true).create(true).open(path)?;
    file.try_lock().map_err(|_| UploadError::InProgress)?;
    Ok(file)
}

async fn write_parts(
    mut upload: impl Stream<Item = Result<Upload, UploadError>> + Unpin,
    file: File,
    max_bytes: u64,
) -> Result<ReceivedUpload, UploadError> {
    let (mut part, mut offset) = (read_next_part(&mut upload).await?, 0);
    if let Part::Offset(resume_offset) = part {
        (part, offset) = (read_next_part(&mut upload).await?, resume_offset);
    }
    let truncate_task = spawn_blocking(move || {
        let mut digest = Sha256::default();
        let mut retained_data = BufReader::with_capacity(CHUNK_BYTES, (&file).take(offset));
        let bytes = io::copy(&mut retained_data, &mut digest)?;
        file.set_len(bytes).map(|()| (file, digest, bytes))
    });
    let (mut file, mut digest, mut bytes) = truncate_task.await??;
    while let Part::Data(data) = part {
        bytes += data.len() as u64;
        if bytes > max_bytes {
            return Err(UploadError::TooLarge { max_bytes });
        }
        let write_task = spawn_blocking(move || {
            digest.update(&data);
            append_to_file(&file, &data).map(|()| (file, digest))
        });
        (file, digest) = write_task.await??;
        part = read_next_part(&mut upload).await?;
    }
    let sha256 = digest.into_hex();
    if part == Part::Sha256(sha256.clone()) {
        Ok(ReceivedUpload { file, bytes, sha256 })
    } else if offset > 0 {
        spawn_blocking(move || file.set_len(0)).await??;
        Err(UploadError::SourceChanged)
    } else {
        Err(UploadError::DigestMismatch)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream;

    use super::*;

    const MAX_BYTES: u64 = 8;

    async fn receive_parts<const N: usize>(
        path: &Path,
        parts: [Part; N],
    ) -> Result<ReceivedUpload, UploadError> {
        let messages = parts.map(|part| Ok(Upload { part: Some(part) }));
        receive(stream::iter(messages), path, MAX_BYTES).await
    }

    fn create_data_part(text: &str) -> Part {
        Part::Data(text.to_owned().into())
    }

    fn create_digest_part(text: &str) -> Part {
        Part::Sha256(compute_sha256(text.as_bytes()))
    }

    #[tokio::test]
    async fn upload_resumes_at_offset_and_excludes_concurrent_attempt() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("upload");
        fs::write(&path, "abc").unwrap();

        let parts = [Part::Offset(2), create_data_part("cd"), create_digest_part("abcd")];
        let upload = receive_parts(&path, parts).await.unwrap();

        assert_eq!(upload.bytes, 4);
        assert!(matches!(receive_parts(&path, []).await, Err(UploadError::InProgress)));
        assert_eq!(fs::read(&path).unwrap(), b"abcd");
    }

    #[tokio::test]
    async fn failed_upload_retains_file_only_if_resumable() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("upload");

        let result = receive_parts(&path, [create_data_part("123456789")]).await;
        assert!(matches!(result, Err(UploadError::TooLarge { .. })) && !path.exists());

        let result = receive_parts(&path, [create_data_part("a"), create_digest_part("b")]).await;
        assert!(matches!(result, Err(UploadError::DigestMismatch)) && !path.exists());

        let result = receive_parts(&path, [create_data_part("abc")]).await;
        assert!(matches!(result, Err(UploadError::MissingDigest)));
        assert_eq!(fs::read(&path).unwrap(), b"abc");
    }
}
