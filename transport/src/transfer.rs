//! Byte streams that are transferred in bounded chunks and verified with SHA-256.

use std::io;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt};
use gridci_common::Sha256;
use gridci_proto::upload::Part;
use gridci_proto::{Chunk, Upload};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::io::ReaderStream;

pub const CHUNK_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum DownloadError {
    /// The request failed. The status code determines whether a retry can succeed.
    #[error("{}", crate::describe_status(.0))]
    Status(tonic::Status),
    #[error("the download is damaged: its SHA-256 is {actual}, not {expected}")]
    DigestMismatch { expected: String, actual: String },
    /// Writing the downloaded data failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub fn read_chunks(reader: impl AsyncRead) -> impl Stream<Item = io::Result<Bytes>> {
    ReaderStream::with_capacity(reader, CHUNK_BYTES)
}

/// Returns the messages that upload `data`, skipping the first `offset` bytes, which the receiver
/// already has. If reading `data` fails, the digest is omitted, so the receiver stores nothing.
pub fn build_upload_stream(
    header: Part,
    offset: u64,
    data: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
) -> impl Stream<Item = Upload> + Send + 'static {
    let initial_state = Some((data.boxed(), Sha256::default(), offset));
    let body = futures_util::stream::unfold(initial_state, |state| async move {
        let (mut data, mut digest, mut bytes_to_skip) = state?;
        while let Some(chunk) = data.try_next().await.ok()? {
            digest.update(&chunk);
            let skipped_bytes = bytes_to_skip.min(chunk.len() as u64);
            bytes_to_skip -= skipped_bytes;
            if skipped_bytes < chunk.len() as u64 {
                let remainder = chunk.slice(skipped_bytes as usize..);
                return Some((Part::Data(remainder), Some((data, digest, bytes_to_skip))));
            }
        }
        Some((Part::Sha256(digest.into_hex()), None))
    });
    let header_parts = [header].into_iter().chain((offset > 0).then_some(Part::Offset(offset)));
    futures_util::stream::iter(header_parts).chain(body).map(|part| Upload { part: Some(part) })
}

/// Returns the data of a download. The last chunk is yielded only after the digest has matched
/// `sha256`.
pub fn verify_download(
    chunks: tonic::Streaming<Chunk>,
    sha256: String,
) -> impl Stream<Item = Result<Bytes, DownloadError>> + Send {
    let initial_state = Some((chunks, Sha256::default(), Bytes::new(), sha256));
    futures_util::stream::try_unfold(initial_state, |state| async move {
        let Some((mut chunks, mut digest, pending_chunk, expected)) = state else {
            return Ok(None);
        };
        let Some(Chunk { data }) = chunks.message().await.map_err(DownloadError::Status)? else {
            let actual = digest.into_hex();
            if actual != expected {
                return Err(DownloadError::DigestMismatch { expected, actual });
            }
            return Ok(Some((pending_chunk, None)));
        };
        digest.update(&data);
        Ok(Some((pending_chunk, Some((chunks, digest, data, expected)))))
    })
}

/// Writes `data` to `sink`, and flushes it.
pub async fn write_stream<E: From<io::Error>>(
    data: impl Stream<Item = Result<Bytes, E>>,
    mut sink: impl AsyncWrite + Unpin,
) -> Result<(), E> {
    let mut data = std::pin::pin!(data);
    while let Some(chunk) = data.try_next().await? {
        sink.write_all(&chunk).await?;
    }
    Ok(sink.flush().await?)
}
