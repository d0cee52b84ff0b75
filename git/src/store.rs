//! A bare repository that stores the objects of many runs.
//!
//! A ref under `refs/kept` marks a commit whose history is complete. Completeness depends on where
//! the history of a shallow clone ends, so each shallow boundary has separate refs, and all
//! boundaries share the objects.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use futures_util::Stream;
use gridci_proto::names::is_object_id;
use itertools::Itertools;

use crate::Git;
use crate::error::{GitError, PackError, Result};

/// The subdirectory that contains one repository per shallow boundary.
const BOUNDARIES_DIRECTORY: &str = "boundaries";

const MAX_PACKS: usize = 50;

pub(crate) const MAX_TEXT_BYTES: u64 = 4 << 20;
pub(crate) const MAX_DIRECTORY_BYTES: u64 = 64 << 20;

/// The repository's config, which allows fetching any commit and rejects all pushes.
const CONFIG: &str = "[core]\nbare = true\n[gc]\nauto = 0\n[fetch]\nunpackLimit = 1\n\
    [uploadpack]\nallowAnySHA1InWant = true\n[receive]\nhideRefs = refs\n";

/// A bare repository, optionally restricted to one shallow boundary.
#[derive(Clone)]
pub struct Store {
    path: PathBuf,
    /// The repository that contains the objects. It differs from `path` for a shallow boundary.
    root: PathBuf,
}

impl Store {
    /// Opens the store at `path`, creating it if necessary. The store can also read objects from
    /// the directories in `alternates`.
    pub fn open(path: &Path, shallow_commits: &[String], alternates: &[PathBuf]) -> Result<Self> {
        create_repository(path, shallow_commits, |objects| {
            fs::create_dir_all(objects.join("info"))?;
            let directories =
                alternates.iter().map(|path| path.as_os_str().as_bytes()).collect_vec();
            fs::write(objects.join("info/alternates"), directories.join(&b'\n'))
        })?;
        Ok(Self { path: path.to_owned(), root: path.to_owned() })
    }

    /// Returns a store with the same objects, whose history ends at `shallow_commits`.
    pub fn with_boundary(&self, shallow_commits: &[String]) -> Result<Self> {
        if shallow_commits.is_empty() {
            return Ok(self.without_boundary());
        }
        let name =
            hex::encode(&digest(&SHA256, shallow_commits.concat().as_bytes()).as_ref()[..16]);
        let path = self.root.join(BOUNDARIES_DIRECTORY).join(name);
        create_repository(&path, shallow_commits, |objects| symlink("../../objects", objects))?;
        Ok(Self { path, root: self.root.clone() })
    }

    pub(crate) fn without_boundary(&self) -> Self {
        Self { path: self.root.clone(), root: self.root.clone() }
    }

    pub(crate) fn list_boundaries(&self) -> Vec<Self> {
        let entries =
            self.root.join(BOUNDARIES_DIRECTORY).read_dir().into_iter().flatten().flatten();
        entries.map(|entry| Self { path: entry.path(), root: self.root.clone() }).collect()
    }

    /// Returns the directory that contains the objects and all boundaries.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Creates a repository at `path` that shares this store's objects and has only the refs in
    /// `refs`.
    pub fn create_view<'a>(
        &self,
        path: &Path,
        refs: impl IntoIterator<Item = (&'a String, &'a String)>,
    ) -> Result<Self> {
        let shallow_file = fs::read_to_string(self.path.join("shallow")).unwrap_or_default();
        let view = Self::open(
            path,
            &shallow_file.lines().map(str::to_owned).collect_vec(),
            &[self.path.join("objects")],
        )?;
        let packed_refs = refs.into_iter().map(|(name, id)| format!("{id} {name}\n")).join("");
        fs::write(path.join("packed-refs"), packed_refs)?;
        Ok(view)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn git(&self) -> Git {
        Git::new(&self.path).with_env("GIT_DIR", ".")
    }

    /// Returns true if the store contains each of `tips` with its complete history.
    pub async fn contains_commits(&self, tips: &[String]) -> bool {
        let arguments = ["rev-list", "--objects", "--quiet", "--stdin", "--not", "--all"];
        tips.iter().all(|tip| is_object_id(tip))
            && self.git().run_with_stdin(&arguments, tips.join("\n") + "\n").await.is_ok()
    }

    /// Adds `pack`, and then verifies and marks the history of `tips` as complete.
    pub async fn receive_pack<E>(
        &self,
        pack: impl Stream<Item = Result<Bytes, E>>,
        tips: &[String],
    ) -> Result<(), PackError<E>> {
        self.add_pack(pack).await?;
        Ok(self.mark_complete(tips).await?)
    }

    pub async fn add_pack<E>(
        &self,
        pack: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<(), PackError<E>> {
        self.git().run_with_stream(&["index-pack", "--stdin"], pack).await.map(drop)
    }

    /// Returns the paths of the store's pack files, which contain all of its objects.
    pub fn list_packs(&self) -> Result<Vec<PathBuf>> {
        let files = fs::read_dir(self.path.join("objects/pack")).into_iter().flatten();
        let paths: Vec<_> = files.map_ok(|file| file.path()).try_collect()?;
        // A pack is complete once its index exists.
        let indexes = paths.iter().filter(|path| path.extension() == Some("idx".as_ref()));
        Ok(indexes.map(|index| index.with_extension("pack")).collect())
    }

    /// Marks `tips` as complete. Fails with [`GitError::IncompletePack`] if an object reachable
    /// from `tips` is missing.
    pub async fn mark_complete(&self, tips: &[String]) -> Result<()> {
        if !self.contains_commits(tips).await {
            return Err(GitError::IncompletePack);
        }
        // A ref marks a tip as complete. Errors are ignored, because a concurrent writer of the
        // same ref writes the same value.
        let updates: String =
            tips.iter().map(|tip| format!("update refs/kept/{tip} {tip}\n")).collect();
        let _ = self.git().run_with_stdin(&["update-ref", "--stdin"], updates).await;
        self.repack_if_needed().await;
        Ok(())
    }

    /// Returns the text of the small file at `path` in `commit`, without a byte order mark.
    pub async fn read_text(&self, commit: &str, path: &str) -> Result<String> {
        let (git, object) = (self.git(), format!("{commit}:{path}"));
        let output = match git.run(&["cat-file", "-s", &object]).await {
            Err(_) if self.is_object_missing(&object).await => {
                return Err(GitError::FileNotFound {
                    commit: commit.to_owned(),
                    path: path.to_owned(),
                });
            }
            result => result?,
        };
        let Ok(size_bytes) = output.parse::<u64>() else {
            return Err(GitError::UnexpectedOutput { command: "cat-file", output });
        };
        if size_bytes > MAX_TEXT_BYTES {
            return Err(GitError::FileTooLarge);
        }
        decode_text(&git.run_with_stdin(&["cat-file", "blob", &object], "").await?)
    }

    /// Returns true if the name `object` does not resolve. Unlike `cat-file`, `rev-parse` has a
    /// separate exit code for that case.
    async fn is_object_missing(&self, object: &str) -> bool {
        let result = self.git().run(&["rev-parse", "--verify", "--quiet", object]).await;
        result.is_err_and(|error| error.has_exit_code(1))
    }

    /// Returns the name and text of each file in `directory` of `commit` for which `should_read` is
    /// true. The result is empty if `directory` does not exist.
    pub async fn read_directory(
        &self,
        commit: &str,
        directory: &str,
        should_read: impl Fn(&str) -> bool,
    ) -> Result<Vec<(String, Result<String>)>> {
        let directory = format!("{directory}/");
        let output = self
            .git()
            .run(&["ls-tree", "-l", "-z", "--end-of-options", commit, &directory])
            .await?;
        let entries = output.split('\0').filter_map(|entry| {
            let (metadata, path) = entry.split_once('\t')?;
            let (mode, _, id, size_bytes) = metadata.split_whitespace().collect_tuple()?;
            let name = path
                .strip_prefix(&directory)
                .filter(|name| mode.starts_with("100") && should_read(name))?;
            Some((name, id, size_bytes.parse::<u64>().ok()?))
        });
        let entries = entries.collect_vec();
        let mut remaining_bytes = MAX_DIRECTORY_BYTES;
        let mut try_reserve = |size_bytes| {
            size_bytes <= MAX_TEXT_BYTES
                && remaining_bytes
                    .checked_sub(size_bytes)
                    .map(|remainder| remaining_bytes = remainder)
                    .is_some()
        };
        let (readable_entries, oversized_entries): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|entry| try_reserve(entry.2));
        let ids = readable_entries.iter().map(|(_, id, _)| format!("{id}\n")).join("");
        let contents = self.git().run_with_stdin(&["cat-file", "--batch="], ids).await?;
        // With an empty batch format, each blob is preceded and followed by a newline.
        let mut start = 1;
        let readable_entries = readable_entries.into_iter().map(|(name, _, size_bytes)| {
            let content = contents.get(start..start + size_bytes as usize).unwrap_or_default();
            start += content.len() + 2;
            (name.to_owned(), decode_text(content))
        });
        let oversized_entries = oversized_entries.into_iter().map(|(name, _, size_bytes)| {
            let error = if size_bytes > MAX_TEXT_BYTES {
                GitError::FileTooLarge
            } else {
                GitError::DirectoryTooLarge
            };
            (name.to_owned(), Err(error))
        });
        Ok(readable_entries.chain(oversized_entries).collect())
    }

    pub(crate) async fn repack_if_needed(&self) {
        // Each pack consists of a pack file and an index file. Repacking is only an optimization,
        // so errors are ignored.
        if fs::read_dir(self.path.join("objects/pack")).map_or(0, Iterator::count) > 2 * MAX_PACKS {
            let _ = self
                .without_boundary()
                .git()
                .run(&["repack", "--quiet", "-d", "--geometric=2"])
                .await;
            let _ = self.git().run(&["pack-refs", "--all"]).await;
        }
    }
}

/// Creates a bare repository at `path` unless `path` exists. Writing the files directly avoids one
/// `git init` process per checkout.
fn create_repository(
    path: &Path,
    shallow_commits: &[String],
    create_objects: impl FnOnce(&Path) -> std::io::Result<()>,
) -> Result<()> {
    if path.exists() {
        return Ok(());
    }
    if !shallow_commits.iter().all(|id| is_object_id(id)) {
        return Err(GitError::InvalidShallowBoundary);
    }
    // Only the empty path has no parent and does not exist, and renaming to it fails below.
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent)?;
    let temp_directory = tempfile::tempdir_in(parent)?;
    let write_file =
        |name: &str, content: &str| fs::write(temp_directory.path().join(name), content);
    create_objects(&temp_directory.path().join("objects"))?;
    fs::create_dir(temp_directory.path().join("refs"))?;
    write_file("HEAD", "ref: refs/heads/main\n")?;
    write_file("config", CONFIG)?;
    if !shallow_commits.is_empty() {
        write_file("shallow", &(shallow_commits.join("\n") + "\n"))?;
    }
    match fs::rename(temp_directory.path(), path) {
        Err(error) if !path.exists() => Err(error.into()),
        _ => Ok(()),
    }
}

fn decode_text(bytes: &[u8]) -> Result<String> {
    let text = str::from_utf8(bytes).map_err(|_| GitError::InvalidUtf8)?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
