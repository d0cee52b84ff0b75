//! Removes the objects of a [`Store`] that no retained commit needs.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fs, io};

use itertools::Itertools;

use crate::Store;
use crate::error::Result;

/// Commits and tags, grouped by the shallow boundary at which their history ends.
pub type TipsByBoundary = BTreeMap<Vec<String>, BTreeSet<String>>;

/// Copies the retained objects into new packs, and then replaces the packs that existed at the
/// start with them. The store remains usable until the last call to [`retain`](Self::retain).
pub struct GarbageCollector {
    store: Store,
    old_packs: Vec<PathBuf>,
    /// Located outside `objects/pack`, where a concurrent repack could merge the new packs into an
    /// old pack.
    new_pack_directory: PathBuf,
    retained_objects: HashSet<String>,
    /// The retained tips, keyed by the repository path of their shallow boundary.
    retained_tips: HashMap<PathBuf, HashSet<String>>,
}

impl GarbageCollector {
    /// Starts a collection. Only one collector may exist for `store` at a time.
    pub fn new(store: &Store) -> Result<Self> {
        let new_pack_directory = store.root().join("retained-packs");
        // An interrupted collection may have left this directory behind.
        let _ = fs::remove_dir_all(&new_pack_directory);
        fs::create_dir(&new_pack_directory)?;
        Ok(Self {
            store: store.without_boundary(),
            old_packs: store.list_packs()?,
            new_pack_directory,
            retained_objects: HashSet::new(),
            retained_tips: HashMap::new(),
        })
    }

    /// Copies the objects reachable from `tips_by_boundary` into a new pack. Tips that are not in
    /// the store are ignored.
    pub async fn retain(&mut self, tips_by_boundary: &TipsByBoundary) -> Result<()> {
        let mut roots = Vec::new();
        for (shallow_commits, tips) in tips_by_boundary {
            let store = self.store.with_boundary(shallow_commits)?;
            let tips =
                store.git().filter_existing_objects(&tips.iter().cloned().collect_vec()).await?;
            roots.extend(store.git().run_with_lines(&["rev-list", "--stdin"], &tips).await?);
            roots.extend(tips.iter().cloned());
            self.retained_tips.entry(store.path().to_owned()).or_default().extend(tips);
        }
        roots.retain(|id| !self.retained_objects.contains(id));
        let (git, list_arguments) =
            (self.store.git(), ["rev-list", "--objects", "--no-walk=unsorted", "--stdin"]);
        // Each line has an id, and for a tree or a blob its path, which improves delta compression.
        let mut objects = git.run_with_lines(&list_arguments, roots).await?;
        objects.retain(|line| {
            self.retained_objects.insert(line.split(' ').next().unwrap_or_default().into())
        });
        if !objects.is_empty() {
            let pack_arguments =
                ["pack-objects", "--quiet", "--delta-base-offset", "retained-packs/pack"];
            git.run_with_lines(&pack_arguments, objects).await?;
        }
        Ok(())
    }

    /// Installs the new packs and deletes the old packs and unretained refs. The caller must have
    /// exclusive access to the store from the last call to [`retain`](Self::retain) until this
    /// returns.
    pub async fn finish(mut self) -> Result<()> {
        let (root, new_pack_directory) =
            (self.store.root().to_owned(), self.new_pack_directory.clone());
        let new_files = run_blocking(move || install_packs(&new_pack_directory, &root)).await?;
        self.old_packs.retain(|pack| !new_files.iter().any(|name| pack.file_name() == Some(name)));
        for boundary in self.store.list_boundaries() {
            match self.retained_tips.get(boundary.path()) {
                Some(tips) => delete_unretained_refs(&boundary, tips).await?,
                None => tokio::fs::remove_dir_all(boundary.path()).await?,
            }
        }
        let tips = self.retained_tips.remove(self.store.path()).unwrap_or_default();
        delete_unretained_refs(&self.store, &tips).await?;
        run_blocking(move || {
            for (pack, extension) in itertools::iproduct!(&self.old_packs, ["idx", "rev", "pack"]) {
                // A repack may already have removed the file.
                let _ = fs::remove_file(pack.with_extension(extension));
            }
            fs::remove_dir(&self.new_pack_directory)
        })
        .await
    }
}

/// Durably moves the files in `new_pack_directory` into the store at `root`, and returns their
/// names.
fn install_packs(new_pack_directory: &Path, root: &Path) -> io::Result<Vec<OsString>> {
    let pack_directory = root.join("objects/pack");
    fs::create_dir_all(&pack_directory)?;
    let mut names: Vec<_> =
        new_pack_directory.read_dir()?.map_ok(|file| file.file_name()).try_collect()?;
    // Git uses a pack once its index exists, so the indexes move last.
    names.sort_by_key(|name| name.as_encoded_bytes().ends_with(b".idx"));
    for name in &names {
        fs::rename(new_pack_directory.join(name), pack_directory.join(name))?;
    }
    fs::File::open(&pack_directory)?.sync_all()?;
    Ok(names)
}

async fn run_blocking<T: Send + 'static>(
    operation: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T> {
    Ok(tokio::task::spawn_blocking(operation).await.map_err(io::Error::from)??)
}

async fn delete_unretained_refs(store: &Store, tips: &HashSet<String>) -> Result<()> {
    let output = store.git().run(&["for-each-ref", "--format=%(objectname) %(refname)"]).await?;
    let refs = output.lines().filter_map(|line| line.split_once(' '));
    let commands =
        refs.filter(|(id, _)| !tips.contains(*id)).map(|(_, name)| format!("delete {name}"));
    store.git().run_with_lines(&["update-ref", "--stdin"], commands.collect_vec()).await.map(drop)
}
