//! Converts between gRPC streams and the streams of the domain services.

use std::io;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt};
use gridci_proto::{Chunk, Upload};
use tonic::{Code, Response, Status, Streaming};

use crate::api::ApiError;
use crate::storage::blobs::BlobStore;
use crate::storage::uploads::UploadError;

pub type ResponseStream<T> = BoxStream<'static, Result<T, Status>>;

pub fn convert_upload(
    upload: Streaming<Upload>,
) -> impl Stream<Item = Result<Upload, UploadError>> + Send + Unpin {
    upload.map_err(|status| match status.code() {
        Code::OutOfRange => UploadError::MessageTooLarge(status.message().to_owned()),
        _ => UploadError::Interrupted(status.message().to_owned()),
    })
}

pub fn stream_chunks(
    data: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
) -> Response<ResponseStream<Chunk>> {
    let chunks = data.map_ok(|data| Chunk { data });
    Response::new(chunks.map_err(|error| ApiError::from_blob_error(error).into()).boxed())
}

pub async fn stream_blob(
    blobs: &BlobStore,
    blob: &str,
) -> Result<Response<ResponseStream<Chunk>>, Status> {
    Ok(stream_chunks(blobs.read(blob).await.map_err(ApiError::from_blob_error)?))
}
