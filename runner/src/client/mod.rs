//! A job's RPC client for the controller. Calls are retried while the controller is unreachable.

mod blob;
mod error;

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use backon::Retryable;
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use gridci_git::Store;
use gridci_proto::jobs_client::JobsClient;
use gridci_proto::upload::Part;
use gridci_proto::{
    Artifact, ArtifactName, CacheEntry, CacheQuery, Empty, GitHubToken, LogChunk,
    MAX_MESSAGE_BYTES, ObjectIds, Upload,
};
use gridci_transport::transfer::CHUNK_BYTES;
use gridci_transport::{Bearer, Connection, transfer};
use tokio::fs::File;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;

use crate::log::SharedProgress;
pub use blob::{Blob, StoredBlob, build_artifact_header, build_cache_header};
pub use error::{BACKOFF, ClientError};

type Result<T> = std::result::Result<T, ClientError>;

/// The time for which log lines are batched, so that a verbose job makes few calls and a short job
/// makes one.
const LOG_BATCH_DELAY: Duration = Duration::from_millis(25);
/// The maximum interval between log calls. After a failover the new controller lacks the log, and
/// reports this only in response to a call.
const LOG_REFRESH_INTERVAL: Duration = Duration::from_secs(30);

/// A client for the controller's `Jobs` service, authenticated with one job's token.
#[derive(Clone)]
pub struct JobClient(JobsClient<Connection>);

impl JobClient {
    pub fn new(channel: Channel, token: &str) -> Result<Self> {
        let client = JobsClient::new(Bearer::new(token)?.wrap_channel(channel));
        Ok(Self(client.max_decoding_message_size(MAX_MESSAGE_BYTES)))
    }

    async fn call_with_retry<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl Fn(JobsClient<Connection>) -> F,
    ) -> Result<T> {
        (|| attempt(self.0.clone())).retry(BACKOFF).when(ClientError::is_retryable).await
    }

    /// Fetches the run's source into `store`, unless it already contains the commits `tips`.
    pub async fn fetch_source(&self, store: &Store, tips: &[String]) -> Result<()> {
        self.call_with_retry(|mut client| async move {
            if store.contains_commits(tips).await {
                return Ok(());
            }
            let known_objects = ObjectIds { object_ids: store.list_known_objects(tips).await? };
            let pack = client.fetch_source(known_objects).await?.into_inner();
            Ok(store.receive_pack(pack.map_ok(|chunk| chunk.data), tips).await?)
        })
        .await
    }

    /// Uploads the log at `path` as `length` grows. Returns once `job_finished` is cancelled and
    /// the controller has stored the complete log.
    pub async fn upload_log(
        &self,
        path: &Path,
        mut length: watch::Receiver<u64>,
        progress: &SharedProgress,
        job_finished: &CancellationToken,
    ) -> Result<()> {
        let mut offset = 0;
        loop {
            let wait_for_output = async {
                if length.wait_for(|length| *length > offset).await.map(drop).is_err() {
                    std::future::pending().await
                }
                if *length.borrow() - offset < CHUNK_BYTES as u64 {
                    tokio::time::sleep(LOG_BATCH_DELAY).await;
                }
            };
            job_finished
                .run_until_cancelled(tokio::time::timeout(LOG_REFRESH_INTERVAL, wait_for_output))
                .await;
            let (is_complete, total_bytes) = (job_finished.is_cancelled(), *length.borrow());
            let chunk_bytes = total_bytes.saturating_sub(offset).min(CHUNK_BYTES as u64);
            let chunk = LogChunk {
                offset,
                data: read_chunk(path, offset, chunk_bytes)?,
                progress: gridci_common::lock_mutex(progress).filter(|_| !is_complete),
                is_final: is_complete && offset + chunk_bytes >= total_bytes,
            };
            let chunk = &chunk;
            offset = self
                .call_with_retry(|mut client| async move {
                    Ok(client.append_log(chunk.clone()).await?.into_inner().bytes)
                })
                .await?;
            if chunk.is_final && offset >= total_bytes {
                return Ok(());
            }
        }
    }

    /// Makes a single upload attempt, because `data` can be read only once. Bytes that earlier
    /// attempts delivered are skipped.
    pub async fn try_upload(
        &self,
        header: Part,
        data: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<StoredBlob> {
        let mut client = self.0.clone();
        let resume_response = client.resume_upload(Upload { part: Some(header.clone()) }).await?;
        let is_cache = matches!(header, Part::Cache(_));
        let messages = transfer::build_upload_stream(header, resume_response.get_ref().bytes, data);
        Ok(match is_cache {
            true => {
                let CacheEntry { id, bytes, sha256, .. } =
                    client.save_cache(messages).await?.into_inner();
                StoredBlob { id, bytes, sha256 }
            }
            false => {
                let Artifact { id, bytes, sha256, .. } =
                    client.upload_artifact(messages).await?.into_inner();
                StoredBlob { id, bytes, sha256 }
            }
        })
    }

    pub async fn renew_github_token(&self) -> Result<GitHubToken> {
        self.call_with_retry(|mut client| async move {
            Ok(client.renew_git_hub_token(Empty {}).await?.into_inner())
        })
        .await
    }

    pub async fn list_artifacts(&self) -> Result<Vec<Artifact>> {
        self.call_with_retry(|mut client| async move {
            Ok(client.list_artifacts(Empty {}).await?.into_inner().artifacts)
        })
        .await
    }

    pub async fn delete_artifact(&self, name: &str) -> Result<Vec<Artifact>> {
        self.call_with_retry(|mut client| async move {
            Ok(client
                .delete_artifact(ArtifactName { name: name.to_owned() })
                .await?
                .into_inner()
                .artifacts)
        })
        .await
    }

    pub async fn find_cache(
        &self,
        keys: &[String],
        version: &str,
        is_save_check: bool,
    ) -> Result<Option<CacheEntry>> {
        let query = &CacheQuery { keys: keys.to_vec(), version: version.to_owned(), is_save_check };
        self.call_with_retry(|mut client| async move {
            Ok(client.find_cache(query.clone()).await?.into_inner().entry)
        })
        .await
    }

    /// Downloads `blob` to `path`. Fails if the content does not match the blob's digest.
    pub async fn download_blob(&self, blob: &Blob, path: &Path) -> Result<()> {
        self.call_with_retry(|client| async move {
            transfer::write_stream(blob.open(client).await?, File::create(path).await?).await
        })
        .await
    }

    /// Streams `blob`. If the digest does not match, the stream yields an error instead of its last
    /// chunk.
    pub async fn stream_blob(
        &self,
        blob: &Blob,
    ) -> Result<impl Stream<Item = Result<Bytes>> + Send + use<>> {
        self.call_with_retry(|client| blob.open(client)).await
    }
}

/// Reads `length` bytes at `offset`. A blocking read is acceptable, because the data was just
/// written and is in the page cache.
fn read_chunk(path: &Path, offset: u64, length: u64) -> io::Result<Bytes> {
    let mut data = vec![0; length as usize];
    if length > 0 {
        std::fs::File::open(path)?.read_exact_at(&mut data, offset)?;
    }
    Ok(data.into())
}
