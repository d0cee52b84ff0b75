//! Git stores with the runs' commits. Git needs a local directory, so a bucket or a backup stores
//! pack files, which a controller imports when it lacks a run's commits.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use gridci_common::{compute_repository_key, compute_sha256};
use gridci_git::{GitError, PackError, Store};
use gridci_proto::Source;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

use super::{BlobStore, ignore_not_found, read_file};

pub const PACKS_DIRECTORY: &str = "packs";
const GIT_DIRECTORY: &str = "git";
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
pub enum GitStoreError {
    /// The disk or the bucket has failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Git(GitError),
}

impl From<GitError> for GitStoreError {
    fn from(error: GitError) -> Self {
        match error {
            GitError::Io(error) => Self::Io(error),
            error => Self::Git(error),
        }
    }
}

impl From<PackError<io::Error>> for GitStoreError {
    fn from(error: PackError<io::Error>) -> Self {
        match error {
            PackError::Input(error) => Self::Io(error),
            PackError::Git(error) => error.into(),
        }
    }
}

type Result<T> = std::result::Result<T, GitStoreError>;

/// The git object stores of a deployment, one for each repository.
pub struct GitStores {
    blobs: BlobStore,
    lock: Arc<RwLock<()>>,
}

impl GitStores {
    pub fn new(blobs: BlobStore) -> Self {
        Self { blobs, lock: Arc::default() }
    }

    /// Acquires the shared lock. Garbage collection removes no object while the returned guard
    /// exists.
    pub async fn lock_shared(&self) -> OwnedRwLockReadGuard<()> {
        self.lock.clone().read_owned().await
    }

    /// Acquires the exclusive lock by polling, because a queued writer would deadlock a task that
    /// acquires a second shared guard.
    pub async fn lock_exclusively(&self) -> OwnedRwLockWriteGuard<()> {
        loop {
            match self.lock.clone().try_write_owned() {
                Ok(guard) => return guard,
                Err(_) => tokio::time::sleep(LOCK_RETRY_INTERVAL).await,
            }
        }
    }

    /// Opens the git store of the repository of `source`, and creates it if it does not exist.
    pub async fn open_store(&self, source: &Source) -> Result<Store> {
        let store_name = compute_repository_key(&source.repository);
        self.open_named_store(&store_name, source.shallow_commits.clone()).await
    }

    /// Runs on a blocking thread, because opening a store writes files.
    async fn open_named_store(&self, store_name: &str, boundary: Vec<String>) -> Result<Store> {
        let path = self.blobs.root.join(GIT_DIRECTORY).join(store_name);
        let open_store = move || Store::open(&path, &[], &[])?.with_boundary(&boundary);
        Ok(tokio::task::spawn_blocking(open_store).await.map_err(io::Error::other)??)
    }

    /// Opens the git store for `source` and imports any missing commits, so that it also serves
    /// runs that another controller started.
    pub async fn open_store_for_run(&self, source: &Source) -> Result<Store> {
        let store = self.open_store(source).await?;
        let can_lack_commits = self.blobs.is_remote()
            || self.blobs.root.join(PACKS_DIRECTORY).exists()
            || !source.shallow_commits.is_empty();
        if can_lack_commits && !store.contains_commits(&source.list_tips()).await {
            self.migrate_shallow_store(source).await?;
            self.import_packs(&store, &compute_repository_key(&source.repository)).await?;
            store.mark_complete(&source.list_tips()).await?;
        }
        Ok(store)
    }

    /// Imports the packs that a bucket or a restored backup has under `store_name`, and returns
    /// their blob names.
    pub async fn import_packs(&self, store: &Store, store_name: &str) -> Result<Vec<String>> {
        let listing =
            self.blobs.list(&format!("{PACKS_DIRECTORY}/{store_name}")).map_ok(|pack| pack.name);
        let (blobs, local_packs) = (listing.try_collect::<Vec<_>>().await?, store.list_packs()?);
        for blob in
            blobs.iter().filter(|blob| blob.ends_with(".pack") && !has_pack(&local_packs, blob))
        {
            store.add_pack(self.blobs.read(blob).await?).await?;
        }
        Ok(blobs)
    }

    /// Removes those `blobs` returned by [`import_packs`](Self::import_packs) that the store no
    /// longer needs.
    pub async fn remove_imported_packs(
        &self,
        source: &Source,
        mut blobs: Vec<String>,
    ) -> Result<()> {
        if self.blobs.is_remote() {
            let local_packs = self.open_store(source).await?.list_packs()?;
            blobs.retain(|blob| !has_pack(&local_packs, blob));
            self.upload_source_packs(source).await?;
        }
        Ok(self.blobs.remove(blobs).await?)
    }

    /// Moves the packs of a shallow store into the repository's store. Database format 8 has a
    /// separate store for each shallow boundary.
    pub async fn migrate_shallow_store(&self, source: &Source) -> Result<()> {
        if source.shallow_commits.is_empty() {
            return Ok(());
        }
        static MIGRATION_LOCK: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let _guard = MIGRATION_LOCK.lock().await;
        let identity =
            format!("{}\n{}", source.repository.to_lowercase(), source.shallow_commits.join("\n"));
        let old_name = &compute_sha256(identity.as_bytes())[..32];
        let (store, old_path) =
            (self.open_store(source).await?, self.blobs.root.join(GIT_DIRECTORY).join(old_name));
        let old_blobs = self.import_packs(&store, old_name).await?;
        if old_path.exists() {
            for pack in self.open_named_store(old_name, Vec::new()).await?.list_packs()? {
                store.add_pack(read_file(&pack).await?).await?;
            }
        } else if old_blobs.is_empty() {
            return Ok(());
        }
        self.upload_source_packs(source).await?;
        self.blobs.remove(old_blobs).await?;
        ignore_not_found(tokio::fs::remove_dir_all(old_path).await)?;
        Ok(())
    }

    /// Uploads the packs of `source` to the bucket, if one is configured. Must be called before a
    /// run of `source` starts.
    pub async fn upload_source_packs(&self, source: &Source) -> Result<()> {
        if self.blobs.is_remote() {
            self.copy_store_packs(&compute_repository_key(&source.repository), &self.blobs).await?;
        }
        Ok(())
    }

    /// Copies the packs of all local git stores to `destination`.
    pub async fn copy_packs(&self, destination: &BlobStore) -> Result<()> {
        let stores = ignore_not_found(self.blobs.root.join(GIT_DIRECTORY).read_dir())?
            .filter(|_| !self.blobs.is_remote());
        for store in stores.into_iter().flatten() {
            self.copy_store_packs(&store?.file_name().to_string_lossy(), destination).await?;
        }
        Ok(())
    }

    async fn copy_store_packs(&self, store_name: &str, destination: &BlobStore) -> Result<()> {
        let store = self.open_named_store(store_name, Vec::new()).await?;
        let listing =
            destination.list(&format!("{PACKS_DIRECTORY}/{store_name}")).map_ok(|pack| pack.name);
        let mut copied_blobs: HashSet<_> = listing.try_collect().await?;
        // Git may concurrently merge packs into a new one, so repeat until a listing has no new
        // pack.
        loop {
            let previous_count = copied_blobs.len();
            for pack in store.list_packs()? {
                let blob = format!("{PACKS_DIRECTORY}/{store_name}/{}", get_file_name(&pack));
                if copied_blobs.insert(blob.clone())
                    && let Some(data) = ignore_not_found(read_file(&pack).await)?
                {
                    destination.write(&blob, data).await?;
                }
            }
            if copied_blobs.len() == previous_count {
                return Ok(());
            }
        }
    }
}

fn has_pack(packs: &[PathBuf], blob: &str) -> bool {
    packs.iter().any(|path| blob.ends_with(get_file_name(path)))
}

fn get_file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}
