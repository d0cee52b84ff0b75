//! Artifacts and cache entries: references to stored blobs, and the headers of uploads.

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use gridci_proto::artifact_header::Mode;
use gridci_proto::jobs_client::JobsClient;
use gridci_proto::upload::Part;
use gridci_proto::{Artifact, ArtifactHeader, BlobId, CacheEntry, CacheHeader};
use gridci_transport::Connection;
use gridci_transport::transfer::{self, DownloadError};

use super::{ClientError, Result};
use crate::log::Console;

/// The id, size and digest of a completed upload.
pub struct StoredBlob {
    pub id: u64,
    pub bytes: u64,
    pub sha256: String,
}

/// A reference to an artifact or a cache entry on the controller.
#[derive(Clone)]
pub struct Blob {
    id: u64,
    pub sha256: String,
    pub bytes: u64,
    pub is_cache: bool,
}

impl Blob {
    pub(super) async fn open(
        &self,
        mut client: JobsClient<Connection>,
    ) -> Result<impl Stream<Item = Result<Bytes>> + Send + use<>> {
        let id = BlobId { id: self.id };
        let chunks = if self.is_cache {
            client.download_cache(id).await?
        } else {
            client.download_artifact(id).await?
        };
        let is_cache = self.is_cache;
        Ok(transfer::verify_download(chunks.into_inner(), self.sha256.clone()).or_else(
            move |error| {
                let mut client = client.clone();
                async move {
                    // Request verification of the entry, because a corrupt entry would prevent its
                    // key from being saved again.
                    if is_cache && matches!(error, DownloadError::DigestMismatch { .. }) {
                        let _ = client.verify_cache(id).await;
                    }
                    Err(ClientError::from(error))
                }
            },
        ))
    }
}

impl From<&Artifact> for Blob {
    fn from(artifact: &Artifact) -> Self {
        Self {
            id: artifact.id,
            sha256: artifact.sha256.clone(),
            bytes: artifact.bytes,
            is_cache: false,
        }
    }
}

impl From<&CacheEntry> for Blob {
    fn from(entry: &CacheEntry) -> Self {
        Self { id: entry.id, sha256: entry.sha256.clone(), bytes: entry.bytes, is_cache: true }
    }
}

pub fn build_artifact_header(
    name: &str,
    mode: Mode,
    is_zipped: bool,
    retention_days: Option<u32>,
    console: &Console,
) -> anyhow::Result<Part> {
    anyhow::ensure!(!console.contains_secret(name), "the artifact's name contains a secret");
    gridci_proto::names::check_artifact_name(name)?;
    Ok(Part::Artifact(ArtifactHeader {
        upload_id: gridci_common::generate_random_hex::<16>()?,
        name: name.to_owned(),
        mode: mode.into(),
        is_zipped,
        retention_days,
    }))
}

pub fn build_cache_header(key: String, version: String, console: &Console) -> Part {
    let masked_key = console.contains_secret(&key).then(|| console.mask(&key));
    Part::Cache(CacheHeader { key, version, masked_key })
}
