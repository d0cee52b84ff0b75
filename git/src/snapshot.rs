//! Creates a commit from a working tree without modifying the tree or its repository.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gridci_proto::names::{insert_ref, is_repository_name, is_repository_name_character};
use itertools::Itertools;
use tempfile::TempDir;

use crate::error::{GitError, Result};
use crate::{Git, Store, lfs, partial_clone};

/// A user's git working tree.
pub struct WorkTree {
    pub root: PathBuf,
    pub(crate) common_directory: PathBuf,
    pub(crate) index: PathBuf,
}

#[derive(Clone, Copy, Default)]
pub struct SnapshotOptions<'a> {
    pub includes_lfs: bool,
    /// If true, the snapshot of a partial clone includes its history and other refs, which requires
    /// fetching their objects. The snapshot of any other clone always includes them.
    pub requires_history: bool,
    /// Paths that are excluded from the snapshot unless git tracks them.
    pub excluded_paths: &'a [PathBuf],
}

/// A commit of a working tree, with the refs and objects that are required to check it out.
pub struct Snapshot {
    /// `owner/name` from the remote `origin`, or `local/DIRECTORY` as a fallback.
    pub repository: String,
    /// HEAD if the tree is clean, otherwise a temporary child commit of HEAD.
    pub commit: String,
    pub git_ref: String,
    pub default_branch: String,
    /// The commit message of HEAD.
    pub message: String,
    pub refs: BTreeMap<String, String>,
    pub submodule_commits: Vec<String>,
    pub shallow_commits: Vec<String>,
    pub lfs_commit: Option<String>,
    pub untracked_paths: Vec<String>,
    /// All directories that contain objects of the snapshot.
    pub object_directories: Vec<PathBuf>,
    /// Contains the objects that exist only in the snapshot.
    temp_directory: TempDir,
}

impl WorkTree {
    pub async fn discover(directory: &Path) -> Result<Self> {
        let arguments = ["rev-parse", "--show-toplevel", "--git-common-dir", "--git-path", "index"];
        let listing = Git::new(directory).run_with_stdin(&arguments, "").await;
        let listing = listing.map_err(|cause| GitError::NotInWorkTree {
            directory: directory.to_owned(),
            cause: cause.into(),
        })?;
        let lines = listing.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
        let paths = lines.map(|path| directory.join(OsStr::from_bytes(path))).collect_tuple();
        let (root, common_directory, index) = paths.ok_or(GitError::LineBreakInPath)?;
        Ok(Self { root, common_directory, index })
    }

    /// Returns `owner/name` from the remote `origin`, or `local/DIRECTORY` as a fallback.
    pub async fn get_repository_name(&self) -> String {
        let origin = Git::new(&self.root).run(&["config", "remote.origin.url"]).await;
        derive_repository_name(origin.ok().as_deref(), &self.root)
    }

    pub async fn create_snapshot(&self, options: SnapshotOptions<'_>) -> Result<Snapshot> {
        let temp_directory = tempfile::Builder::new().prefix("gridci-snapshot-").tempdir()?;
        fs::create_dir_all(temp_directory.path().join("objects/info"))?;
        let mut snapshot = Snapshot {
            repository: String::new(),
            commit: String::new(),
            git_ref: String::new(),
            default_branch: String::new(),
            message: String::new(),
            refs: BTreeMap::new(),
            submodule_commits: Vec::new(),
            shallow_commits: Vec::new(),
            lfs_commit: None,
            untracked_paths: Vec::new(),
            object_directories: vec![temp_directory.path().join("objects")],
            temp_directory,
        };
        let git = Git::new(&self.root);
        let format_option = "--format=%(objectname) %(refname) %(symref)";
        let list_refs_arguments =
            ["for-each-ref", format_option, "refs/heads", "refs/tags", "refs/remotes/origin"];
        let (head, refs, repository, message) = tokio::join!(
            self.commit_tree(&mut snapshot, "", options),
            git.run(&list_refs_arguments),
            self.get_repository_name(),
            git.run(&["log", "-1", "--no-show-signature", "--format=%B"]),
        );
        let head = head?;
        if !gridci_proto::names::is_object_id(&head.commit) {
            return Err(GitError::UnsupportedObjectFormat);
        }
        snapshot.repository = repository;
        // `git log` fails before the first commit, so the message is empty.
        snapshot.message = message.unwrap_or_default().trim_end().to_owned();
        snapshot.add_refs(&refs?, head);
        if options.includes_lfs {
            snapshot.lfs_commit =
                lfs::commit_objects(&snapshot.open_repository()?, snapshot.temp_directory.path())
                    .await?;
        }
        Ok(snapshot)
    }

    /// Commits this tree and its submodules. `prefix` is the path of this tree relative to the
    /// top-level tree.
    async fn commit_tree(
        &self,
        snapshot: &mut Snapshot,
        prefix: &str,
        options: SnapshotOptions<'_>,
    ) -> Result<Head> {
        let object_directory = self.common_directory.join("objects");
        snapshot.add_object_directory(&object_directory)?;
        let shallow_file =
            fs::read_to_string(self.common_directory.join("shallow")).unwrap_or_default();
        snapshot.shallow_commits.extend(shallow_file.lines().map(str::to_owned));
        let status = self.read_status(options.excluded_paths).await?;
        let parent = status.head_commit.as_deref();
        let untracked_paths = status.untracked_files.iter().chain(&status.nested_files);
        snapshot
            .untracked_paths
            .extend(untracked_paths.map(|path| format!("{prefix}{}", path.display())));

        let index = tempfile::tempdir_in(snapshot.temp_directory.path())?;
        let git = with_temp_index(Git::new(&self.root), &index.path().join("index"))
            .with_env("GIT_OBJECT_DIRECTORY", snapshot.temp_directory.path().join("objects"));
        let mut commit = match parent {
            Some(parent) if status.is_clean() => parent.to_owned(),
            _ => {
                self.copy_index(&index.path().join("index"))?;
                self.stage_changes(&git, &status).await?;
                commit_index(&git, parent).await?
            }
        };
        let is_partial = partial_clone::is_partial(&object_directory);
        let is_truncated = is_partial && !options.requires_history;
        if is_truncated {
            snapshot.shallow_commits.extend(parent.map(str::to_owned));
            let revisions = ["--no-walk", &commit].into_iter().chain(parent).collect_vec();
            partial_clone::fetch_missing_objects(&git, &revisions).await?;
        } else if is_partial {
            let revisions = [&commit, "--branches", "--tags", "--remotes=origin"];
            partial_clone::fetch_missing_objects(&git, &revisions).await?;
        }
        let submodules = if self.root.join(".gitmodules").exists() {
            git.list_submodules(&commit).await?
        } else {
            Vec::new()
        };
        for (path, recorded_commit) in submodules {
            if !self.root.join(&path).join(".git").exists() {
                continue;
            }
            let tree = Self::discover(&self.root.join(&path)).await?;
            let submodule_commit =
                Box::pin(tree.commit_tree(snapshot, &format!("{prefix}{path}/"), options))
                    .await?
                    .commit;
            if submodule_commit != recorded_commit {
                git.run(&["read-tree", &commit]).await?;
                git.run(&[
                    "update-index",
                    "--cacheinfo",
                    &format!("160000,{submodule_commit},{path}"),
                ])
                .await?;
                commit = commit_index(&git, parent).await?;
            }
            snapshot.submodule_commits.push(submodule_commit);
        }
        if options.includes_lfs {
            lfs::link_objects(self, &git, &commit, snapshot.temp_directory.path()).await?;
        }
        Ok(Head { commit, parent: status.head_commit, branch: status.branch, is_truncated })
    }

    fn copy_index(&self, destination: &Path) -> Result<()> {
        if let Ok(metadata) = fs::metadata(&self.index) {
            fs::copy(&self.index, destination)?;
            // Preserve the mtime: git compares file contents only for files that are not older than
            // the index.
            fs::File::open(destination)?.set_modified(metadata.modified()?)?;
        }
        Ok(())
    }
}

struct Head {
    commit: String,
    parent: Option<String>,
    branch: Option<String>,
    /// True if the snapshot has no history before `parent`.
    is_truncated: bool,
}

impl Snapshot {
    fn add_object_directory(&mut self, directory: &Path) -> Result<()> {
        self.object_directories.push(directory.to_owned());
        let alternates =
            self.object_directories[1..].iter().map(|path| path.as_os_str().as_bytes());
        let path = self.temp_directory.path().join("objects/info/alternates");
        Ok(fs::write(path, alternates.collect_vec().join(&b'\n'))?)
    }

    /// Returns a `Git` for a temporary repository that contains all objects of the snapshot.
    pub fn open_repository(&self) -> Result<Git> {
        Ok(Store::open(
            &self.temp_directory.path().join("all"),
            &self.shallow_commits,
            &self.object_directories,
        )?
        .git())
    }

    fn add_refs(&mut self, listing: &str, head: Head) {
        let mut default_branch = None;
        let refs = listing.lines().filter_map(|line| line.split(' ').collect_tuple());
        // Local branches are inserted last, so they replace conflicting remote-tracking branches.
        for (id, name, target) in refs.rev() {
            match name.strip_prefix("refs/remotes/origin/") {
                Some("HEAD") => default_branch = target.strip_prefix("refs/remotes/origin/"),
                Some(branch) => {
                    insert_ref(&mut self.refs, format!("refs/heads/{branch}"), id.into())
                }
                None => insert_ref(&mut self.refs, name.into(), id.into()),
            }
        }
        let is_tag_at_head = |(name, id): &(&String, &String)| {
            name.starts_with("refs/tags/") && Some(*id) == head.parent.as_ref()
        };
        self.git_ref = match &head.branch {
            Some(branch) => format!("refs/heads/{branch}"),
            None => self
                .refs
                .iter()
                .find(is_tag_at_head)
                .map_or("refs/heads/detached", |(tag, _)| tag)
                .to_owned(),
        };
        let conventional_branch = ["main", "master"]
            .into_iter()
            .find(|name| self.refs.contains_key(&format!("refs/heads/{name}")));
        self.default_branch = default_branch
            .or(conventional_branch)
            .or(head.branch.as_deref())
            .unwrap_or("main")
            .to_owned();
        if head.is_truncated {
            self.refs.clear();
        }
        insert_ref(&mut self.refs, self.git_ref.clone(), head.commit.clone());
        self.commit = head.commit;
    }
}

/// Returns `git` configured with the index file `index` and gridci's author and committer identity.
pub(crate) fn with_temp_index(git: Git, index: &Path) -> Git {
    let git = git
        .with_env("GIT_INDEX_FILE", index)
        .with_config("core.splitIndex", "false")
        .with_config("core.safecrlf", "false");
    ["AUTHOR", "COMMITTER"].iter().fold(git, |git, role| {
        git.with_env(&format!("GIT_{role}_NAME"), "gridci")
            .with_env(&format!("GIT_{role}_EMAIL"), "snapshot@gridci.invalid")
    })
}

pub(crate) async fn commit_index(git: &Git, parent: Option<&str>) -> Result<String> {
    let tree = git.run(&["write-tree"]).await?;
    let mut arguments =
        vec!["commit-tree", "--no-gpg-sign", "-m", "Snapshot of the working tree", &tree];
    arguments.extend(parent.into_iter().flat_map(|parent| ["-p", parent]));
    git.run(&arguments).await
}

fn derive_repository_name(origin: Option<&str>, root: &Path) -> String {
    let remote_name =
        origin.filter(|url| url.contains(':') && !url.starts_with("file:")).and_then(|url| {
            let (name, owner) = url
                .trim_end_matches('/')
                .trim_end_matches(".git")
                .rsplit(['/', ':'])
                .next_tuple()?;
            Some(format!("{owner}/{name}"))
        });
    remote_name.filter(|name| is_repository_name(name)).unwrap_or_else(|| {
        let directory_name = root.file_name().unwrap_or("root".as_ref()).to_string_lossy();
        let name: String = directory_name
            .chars()
            .take(100)
            .map(|c| if is_repository_name_character(c) { c } else { '-' })
            .collect();
        format!("local/{name}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repository_name_is_derived_from_origin_without_credentials() {
        let derive_name = |origin| derive_repository_name(origin, Path::new("/home/me/my kernels"));
        assert_eq!(derive_name(Some("git@github.com:pytorch/FBGEMM.git")), "pytorch/FBGEMM");
        assert_eq!(
            derive_name(Some("https://me:hunter2@github.com/pytorch/FBGEMM/")),
            "pytorch/FBGEMM"
        );
        assert_eq!(derive_name(Some("https://me:hunter2@example.org/kernels")), "local/my-kernels");
        assert_eq!(derive_name(Some("/srv/git/kernels.git")), "local/my-kernels");
        assert_eq!(derive_name(None), "local/my-kernels");
    }
}
