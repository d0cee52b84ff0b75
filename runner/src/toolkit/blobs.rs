//! Implements the subset of the Azure block blob API that the toolkit's clients use.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use backon::Retryable;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt};
use gridci_common::{generate_random_hex, lock_mutex};
use gridci_proto::upload::Part;
use gridci_transport::transfer;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::fs::File;

use super::{ApiError, Endpoint};
use crate::client::{BACKOFF, Blob, ClientError, StoredBlob};
use crate::workspace::remove_tree;

const MAX_BLOCK_LIST_BYTES: usize = 8 << 20;

/// The operation that a signed URL permits.
#[derive(Clone)]
pub(super) enum Transfer {
    Upload(Upload),
    /// The blob, and its file name unless it is a zip file.
    Download(Blob, Option<String>),
}

/// An upload whose blocks are staged on disk until the client finalizes it.
#[derive(Clone)]
pub(super) struct Upload {
    /// The name by which the client's finalize request identifies the upload.
    pub name: String,
    pub header: Part,
    directory: Arc<BlockDirectory>,
    /// The block files in order. Empty until the client commits the block list.
    blocks: Vec<PathBuf>,
}

/// The directory of an upload's blocks. Dropping it deletes the blocks on the blocking thread pool.
struct BlockDirectory(PathBuf);

impl Drop for BlockDirectory {
    fn drop(&mut self) {
        let directory = std::mem::take(&mut self.0);
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || remove_tree(&directory));
        }
    }
}

impl Transfer {
    fn is_upload_named(&self, name: &str) -> bool {
        matches!(self, Self::Upload(upload) if upload.name == name)
    }
}

impl Endpoint {
    /// Registers `transfer` and returns its URL, on the host named in the request's `Host` header.
    pub(super) fn create_signed_url(
        &self,
        headers: &HeaderMap,
        transfer: Transfer,
    ) -> Result<String> {
        let host = headers
            .get(header::HOST)
            .and_then(|host| host.to_str().ok())
            .context("the request has no Host header")?;
        let id = generate_random_hex::<24>()?;
        lock_mutex(&self.transfers).insert(id.clone(), transfer);
        Ok(format!("http://{host}/gridci/blobs/{id}?sv=1"))
    }

    pub(super) fn begin_upload(
        &self,
        headers: &HeaderMap,
        name: String,
        header: Part,
    ) -> Result<String> {
        lock_mutex(&self.transfers).retain(|_, transfer| !transfer.is_upload_named(&name));
        let directory =
            BlockDirectory(tempfile::tempdir_in(&self.staging_directory)?.keep()).into();
        self.create_signed_url(
            headers,
            Transfer::Upload(Upload { name, header, directory, blocks: Vec::new() }),
        )
    }

    /// Forwards the upload `name` to the controller. Fails if its size differs from
    /// `expected_bytes`.
    pub(super) async fn finish_upload(
        &self,
        name: &str,
        expected_bytes: u64,
    ) -> Result<StoredBlob> {
        let is_named_upload = |_: &String, transfer: &mut Transfer| transfer.is_upload_named(name);
        let Some((_, Transfer::Upload(upload))) =
            lock_mutex(&self.transfers).extract_if(is_named_upload).next()
        else {
            anyhow::bail!("no upload with that name is in progress");
        };
        let received_bytes: u64 =
            upload.blocks.iter().map(|block| Ok(block.metadata()?.len())).sum::<io::Result<_>>()?;
        anyhow::ensure!(
            received_bytes == expected_bytes,
            "received {received_bytes} of {expected_bytes} bytes"
        );
        let attempt_upload = || {
            let data = concatenate_files(upload.blocks.clone());
            self.job_client.try_upload(upload.header.clone(), data)
        };
        Ok(attempt_upload.retry(BACKOFF).when(ClientError::is_retryable).await?)
    }

    fn get_transfer(&self, id: &str) -> Result<Transfer, ApiError> {
        lock_mutex(&self.transfers)
            .get(id)
            .cloned()
            .ok_or_else(|| ApiError(StatusCode::NOT_FOUND, "no transfer has this URL".into()))
    }
}

fn concatenate_files(files: Vec<PathBuf>) -> impl Stream<Item = io::Result<Bytes>> + Send {
    futures_util::stream::iter(files).then(File::open).map_ok(transfer::read_chunks).try_flatten()
}

pub(super) async fn handle_upload(
    State(endpoint): State<Arc<Endpoint>>,
    Path(id): Path<String>,
    Query(query): Query<HashMap<String, String>>,
    body: Body,
) -> Result<StatusCode, ApiError> {
    let Transfer::Upload(upload) = endpoint.get_transfer(&id)? else {
        return Err(ApiError(StatusCode::FORBIDDEN, "this URL is for a download".into()));
    };
    let get_block_path =
        |id: &str| upload.directory.0.join(gridci_common::compute_sha256(id.as_bytes()));
    let blocks = match (query.get("comp").map(String::as_str), query.get("blockid")) {
        (Some("block"), Some(id)) => {
            return save_body(body, get_block_path(id))
                .await
                .map(|_| StatusCode::CREATED)
                .map_err(Into::into);
        }
        (Some("blocklist"), _) => {
            let block_list = axum::body::to_bytes(body, MAX_BLOCK_LIST_BYTES)
                .await
                .context("the block list is too long")?;
            // The block ids are base64, and they are the only text between the XML tags.
            let block_list = String::from_utf8_lossy(&block_list);
            block_list
                .split('<')
                .filter_map(|tag| Some(tag.split_once('>')?.1.trim()))
                .filter(|id| !id.is_empty())
                .map(get_block_path)
                .collect()
        }
        _ => vec![save_body(body, get_block_path("")).await?],
    };
    lock_mutex(&endpoint.transfers).insert(id, Transfer::Upload(Upload { blocks, ..upload }));
    Ok(StatusCode::CREATED)
}

async fn save_body(body: Body, path: PathBuf) -> Result<PathBuf> {
    let mut reader =
        tokio_util::io::StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    tokio::io::copy_buf(&mut reader, &mut File::create(&path).await?).await?;
    Ok(path)
}

pub(super) async fn handle_download(
    State(endpoint): State<Arc<Endpoint>>,
    Path(id): Path<String>,
) -> Result<Response, ApiError> {
    let Transfer::Download(blob, name) = endpoint.get_transfer(&id)? else {
        return Err(ApiError(StatusCode::FORBIDDEN, "this URL is for an upload".into()));
    };
    let body = Body::from_stream(endpoint.job_client.stream_blob(&blob).await?);
    let mut headers = vec![(header::CONTENT_LENGTH, blob.bytes.to_string())];
    headers.extend(match name.as_ref().map(|name| utf8_percent_encode(name, NON_ALPHANUMERIC)) {
        Some(name) => vec![
            (header::CONTENT_TYPE, "application/octet-stream".into()),
            (
                header::CONTENT_DISPOSITION,
                format!("attachment; filename=\"{name}\"; filename*=UTF-8''{name}"),
            ),
        ],
        None => vec![(header::CONTENT_TYPE, "application/zip".into())],
    });
    Ok((axum::response::AppendHeaders(headers), body).into_response())
}
