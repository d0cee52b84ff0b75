//! Blob storage in an S3 bucket, optionally under a key prefix.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::buffered::BufWriter;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::io::AsyncWriteExt;

use super::{BlobMetadata, ByteStream};
use crate::storage::Result;
use crate::storage::config::ConfigError;

/// Size of one part of a multipart upload. S3 allows 10,000 parts, which limits a blob to 160 GiB.
const PART_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub struct Bucket {
    pub url: String,
    object_store: Arc<dyn ObjectStore>,
}

impl Bucket {
    /// Opens `url`, of the form `s3://BUCKET/PREFIX`. The credentials, region and endpoint come
    /// from the standard `AWS_` environment variables.
    pub fn open(url: &str) -> Result<Self> {
        let location = url.strip_prefix("s3://").filter(|location| !location.is_empty());
        let location = location.ok_or(ConfigError::InvalidBlobsUrl)?;
        let (bucket_name, prefix) = location.split_once('/').unwrap_or((location, ""));
        // `max_retries` is low because runners also retry failed requests, and an invalid endpoint
        // should be reported quickly.
        let retry_config = RetryConfig {
            max_retries: 4,
            retry_timeout: Duration::from_secs(600),
            ..Default::default()
        };
        let builder =
            AmazonS3Builder::from_env().with_bucket_name(bucket_name).with_retry(retry_config);
        // `Timeout` applies to an entire download, whose speed depends on the reader.
        let builder = builder
            .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), "1day")
            .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::ReadTimeout), "2min");
        let s3_store =
            builder.build().with_context(|| format!("cannot configure the bucket {url}"))?;
        Ok(Self { url: url.to_owned(), object_store: Arc::new(PrefixStore::new(s3_store, prefix)) })
    }

    pub async fn put(&self, blob: &str, mut data: ByteStream) -> io::Result<()> {
        let mut writer =
            BufWriter::with_capacity(self.object_store.clone(), blob.into(), PART_BYTES)
                .with_max_concurrency(2);
        let upload = async {
            while let Some(chunk) = data.try_next().await? {
                writer.put(chunk).await.map_err(to_io_error)?;
            }
            Ok(())
        };
        match upload.await {
            Ok(()) => writer.shutdown().await,
            failure => writer.abort().await.map_err(to_io_error).and(failure),
        }
    }

    pub async fn get(&self, blob: &str) -> io::Result<ByteStream> {
        let object = self.object_store.get(&blob.into()).await.map_err(to_io_error)?;
        Ok(object.into_stream().map_err(to_io_error).boxed())
    }

    pub async fn get_length(&self, blob: &str) -> io::Result<u64> {
        Ok(self.object_store.head(&blob.into()).await.map_err(to_io_error)?.size)
    }

    pub async fn remove(&self, blobs: Vec<String>) -> io::Result<()> {
        let paths = stream::iter(blobs).map(|blob| Ok(blob.into())).boxed();
        let removals = self
            .object_store
            .delete_stream(paths)
            .map(|result| super::ignore_not_found(result.map_err(to_io_error)));
        removals.map_ok(drop).try_collect().await
    }

    pub fn list(&self, prefix: &str) -> BoxStream<'static, io::Result<BlobMetadata>> {
        let entries = self.object_store.list(Some(&prefix.into())).map_ok(|object| BlobMetadata {
            name: object.location.into(),
            bytes: object.size,
            modified_at: object.last_modified.into(),
        });
        entries.map_err(to_io_error).boxed()
    }
}

fn to_io_error(error: object_store::Error) -> io::Error {
    let kind = match error {
        object_store::Error::NotFound { .. } => ErrorKind::NotFound,
        object_store::Error::PermissionDenied { .. } => ErrorKind::PermissionDenied,
        _ => ErrorKind::Other,
    };
    io::Error::new(kind, error.to_string())
}
