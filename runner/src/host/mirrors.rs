//! The runner's git mirrors, which let all jobs on a host share one fetch.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use gridci_common::{compute_repository_key, compute_sha256};
use gridci_git::{Refs, Remote, Store};
use gridci_proto::{RunId, Source};

use super::Directories;
use super::single_flight::SingleFlightCache;
use crate::client::JobClient;

/// Opens and updates the mirrors, and deduplicates the fetches and ref listings of a runner's jobs.
pub struct Mirrors {
    directories: Directories,
    /// Set for the runner of `gridci run`: directories that already contain the run's objects.
    local_object_directories: Option<Vec<PathBuf>>,
    fetches: SingleFlightCache<()>,
    ref_listings: SingleFlightCache<Arc<Refs>>,
}

impl Mirrors {
    pub fn new(directories: Directories, local_object_directories: Option<Vec<PathBuf>>) -> Self {
        Self {
            directories,
            local_object_directories,
            fetches: SingleFlightCache::default(),
            ref_listings: SingleFlightCache::default(),
        }
    }

    fn get_alternates(&self) -> &[PathBuf] {
        self.local_object_directories.as_deref().unwrap_or_default()
    }

    /// Opens the store for the run's `source`. The store may not contain the run's commits yet.
    fn open_source_store(&self, source: &Source) -> Result<Store> {
        let name = compute_repository_key(&source.repository);
        let path = self.directories.home.join("mirrors").join(name);
        Ok(Store::open(&path, &[], self.get_alternates())?
            .with_boundary(&source.shallow_commits)?)
    }

    /// Returns the directories that git reads when a step fetches from the mirror of `source`.
    pub fn list_source_directories(&self, source: &Source) -> Result<Vec<PathBuf>> {
        let store_root = self.open_source_store(source)?.root().to_owned();
        Ok([&[store_root], self.get_alternates()].concat())
    }

    /// Returns a store that contains the commits of `source`, after fetching any missing ones from
    /// the controller.
    pub async fn fetch_source(&self, source: &Source, job_client: &JobClient) -> Result<Store> {
        let (store, tips) = (self.open_source_store(source)?, source.list_tips());
        if self.local_object_directories.is_none() {
            let key = self.compute_fetch_key(&store, &tips);
            self.fetches.get_or_try_init(key, job_client.fetch_source(&store, &tips)).await?;
        }
        Ok(store)
    }

    /// Lists the refs of `remote`, once per run and token. A successful listing also proves that
    /// the token may read the mirror.
    pub async fn list_remote_refs(
        &self,
        run_id: RunId,
        remote: &Remote,
        extra_ref: &str,
    ) -> Result<Arc<Refs>> {
        let key = compute_sha256(
            format!("{run_id} {} {:?} {extra_ref}", remote.url, remote.credential).as_bytes(),
        );
        let listing = async { Ok(Arc::new(remote.list_refs(extra_ref).await?)) };
        self.ref_listings.get_or_try_init(key, listing).await
    }

    /// Returns the mirror of `remote`, after fetching the objects `ids` into it.
    pub async fn fetch_remote(&self, remote: &Remote, ids: &[String]) -> Result<Store> {
        let name = &compute_sha256(remote.url.trim_end_matches(".git").as_bytes())[..32];
        let store = Store::open(&self.directories.cache.join("mirrors").join(name), &[], &[])?;
        let key = self.compute_fetch_key(&store, ids);
        self.fetches.get_or_try_init(key, remote.fetch(&store, ids)).await?;
        Ok(store)
    }

    fn compute_fetch_key(&self, store: &Store, ids: &[String]) -> String {
        let epoch = self.directories.get_cache_epoch();
        compute_sha256(format!("{} {epoch:?} {}", store.path().display(), ids.join(" ")).as_bytes())
    }
}
