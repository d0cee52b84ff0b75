//! Stores logs, artifacts, caches and git packs in a directory or an S3 bucket. Their contents
//! never pass through the engine or the database.

mod bucket;
mod git;
mod logs;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use gridci_transport::transfer;
use tempfile::{NamedTempFile, TempPath};
use tokio::task::spawn_blocking;

pub use super::files::ignore_not_found;
use super::{Result, create_private_directory};
use bucket::Bucket;
pub(super) use git::PACKS_DIRECTORY;
pub use git::{GitStoreError, GitStores};
pub(super) use logs::{LOGS_DIRECTORY, parse_log_key};

/// Disk space that blob writes leave free, so that a database on the same disk can always commit.
const RESERVED_DISK_BYTES: u64 = 64 << 20;

pub type ByteStream = BoxStream<'static, io::Result<Bytes>>;

/// The blob store of a deployment.
#[derive(Clone)]
pub struct BlobStore {
    /// The local directory. With a bucket, it contains only incomplete logs and temporary copies.
    root: PathBuf,
    bucket: Option<Bucket>,
}

/// The metadata of one blob in a listing.
pub struct BlobMetadata {
    pub name: String,
    pub bytes: u64,
    pub modified_at: SystemTime,
}

impl std::fmt::Display for BlobStore {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.bucket {
            Some(bucket) => bucket.url.fmt(formatter),
            None => self.root.display().fmt(formatter),
        }
    }
}

impl BlobStore {
    pub(super) fn open(data_directory: &Path, url: Option<&str>) -> Result<Self> {
        let root = data_directory.join(if url.is_some() { "spool" } else { "blobs" });
        create_private_directory(&root)?;
        Ok(Self { root, bucket: url.map(Bucket::open).transpose()? })
    }

    pub fn is_remote(&self) -> bool {
        self.bucket.is_some()
    }

    /// Moves `temp_file` into the store as `blob`. On success the blob is durable; on failure
    /// `temp_file` remains.
    pub async fn persist_file(&self, temp_file: &Path, blob: &str) -> io::Result<()> {
        if let Some(bucket) = &self.bucket {
            bucket.put(blob, read_file(temp_file).await?).await?;
            return tokio::fs::remove_file(temp_file).await;
        }
        let (temp_file, path) = (temp_file.to_owned(), self.root.join(blob));
        spawn_blocking(move || {
            File::open(&temp_file)?.sync_all()?;
            fs::create_dir_all(get_parent_directory(&path))?;
            fs::rename(temp_file, &path)?;
            File::open(get_parent_directory(&path))?.sync_all()
        })
        .await?
    }

    /// Writes `data` to `blob` atomically.
    pub async fn write(&self, blob: &str, data: ByteStream) -> io::Result<()> {
        match &self.bucket {
            Some(bucket) => bucket.put(blob, data).await,
            None => self.persist_file(&self.write_temp_file(blob, data).await?, blob).await,
        }
    }

    async fn write_temp_file(&self, blob: &str, mut data: ByteStream) -> io::Result<TempPath> {
        let path = self.root.join(blob);
        let create_file = move || {
            fs::create_dir_all(get_parent_directory(&path))?;
            NamedTempFile::new_in(get_parent_directory(&path))
        };
        let mut temp_file = spawn_blocking(create_file).await??;
        while let Some(chunk) = data.try_next().await? {
            let append_chunk =
                move || append_to_file(temp_file.as_file(), &chunk).map(|()| temp_file);
            temp_file = spawn_blocking(append_chunk).await??;
        }
        Ok(temp_file.into_temp_path())
    }

    pub async fn read(&self, blob: &str) -> io::Result<ByteStream> {
        match &self.bucket {
            Some(bucket) => bucket.get(blob).await,
            None => read_file(&self.root.join(blob)).await,
        }
    }

    pub async fn get_length(&self, blob: &str) -> io::Result<u64> {
        match &self.bucket {
            Some(bucket) => bucket.get_length(blob).await,
            None => Ok(fs::metadata(self.root.join(blob))?.len()),
        }
    }

    /// Returns the path of a local file with the contents of `blob`, for random access. With a
    /// bucket, the file is a temporary copy.
    pub async fn fetch_file(&self, blob: &str) -> io::Result<PathBuf> {
        let path = self.root.join(blob);
        let Some(bucket) = &self.bucket else { return fs::metadata(&path).map(|_| path) };
        // Updating the modification time postpones the removal of an existing copy.
        let copy_path = path.clone();
        let touch_copy = move || File::open(copy_path)?.set_modified(SystemTime::now());
        if spawn_blocking(touch_copy).await?.is_ok() {
            return Ok(path);
        }
        let temp_file = self.write_temp_file(blob, bucket.get(blob).await?).await?;
        spawn_blocking(move || match temp_file.persist_noclobber(&path) {
            Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
            _ => Ok(path),
        })
        .await?
    }

    /// Removes `blobs`, ignoring those that do not exist.
    pub async fn remove(&self, blobs: Vec<String>) -> io::Result<()> {
        if blobs.is_empty() {
            return Ok(());
        }
        let paths = Vec::from_iter(blobs.iter().map(|blob| self.root.join(blob)));
        spawn_blocking(move || {
            paths.iter().try_for_each(|path| ignore_not_found(fs::remove_file(path)).map(drop))
        })
        .await??;
        match &self.bucket {
            Some(bucket) => bucket.remove(blobs).await,
            None => Ok(()),
        }
    }

    /// Removes `blobs`, which no row references. If this fails, retention removes them later.
    pub async fn discard(&self, blobs: Vec<String>) {
        if let Err(error) = self.remove(blobs).await {
            tracing::warn!("cannot remove a blob: {error}");
        }
    }

    /// Removes `directory` if it is empty.
    pub async fn remove_empty_directory(&self, directory: &str) {
        let _ = tokio::fs::remove_dir(self.root.join(directory)).await;
    }

    /// Lists all blobs under `directory` recursively, in unspecified order.
    pub fn list(&self, directory: &str) -> BoxStream<'static, io::Result<BlobMetadata>> {
        match &self.bucket {
            Some(bucket) => bucket.list(directory),
            None => self.list_files(directory),
        }
    }

    fn list_files(&self, directory: &str) -> BoxStream<'static, io::Result<BlobMetadata>> {
        let (sender, entries) = tokio::sync::mpsc::channel(256);
        let (root, walker) = (self.root.clone(), walkdir::WalkDir::new(self.root.join(directory)));
        spawn_blocking(move || {
            let read_metadata = |file: walkdir::Result<walkdir::DirEntry>| {
                let (file, metadata) =
                    file.and_then(|file| file.metadata().map(|metadata| (file, metadata)))?;
                let name = file.path().strip_prefix(&root).ok().and_then(Path::to_str);
                let (bytes, modified_at) = (metadata.len(), metadata.modified()?);
                let name = name.filter(|_| metadata.is_file()).map(str::to_owned);
                Ok(name.map(|name| BlobMetadata { name, bytes, modified_at }))
            };
            walker
                .into_iter()
                .filter_map(|file| {
                    ignore_not_found(read_metadata(file)).map(Option::flatten).transpose()
                })
                .try_for_each(|entry| sender.blocking_send(entry))
        });
        tokio_stream::wrappers::ReceiverStream::new(entries).boxed()
    }
}

/// Appends `data` to `file`. Fails with `StorageFull` if the write would use the reserved disk
/// space.
pub(super) fn append_to_file(mut file: &File, data: &[u8]) -> io::Result<()> {
    let disk_stats = rustix::fs::fstatvfs(file)?;
    let reserved_bytes = RESERVED_DISK_BYTES.min(disk_stats.f_blocks * disk_stats.f_frsize / 8);
    if !data.is_empty()
        && disk_stats.f_bavail * disk_stats.f_frsize < reserved_bytes + data.len() as u64
    {
        return Err(io::Error::new(ErrorKind::StorageFull, "the disk is full"));
    }
    io::Write::write_all(&mut file, data)
}

pub async fn read_file(path: &Path) -> io::Result<ByteStream> {
    Ok(transfer::read_chunks(tokio::fs::File::open(path).await?).boxed())
}

pub(super) fn create_text_stream(text: String) -> ByteStream {
    stream::iter([Ok(text.into())]).boxed()
}

fn get_parent_directory(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
