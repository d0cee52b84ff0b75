//! Clones from one of the runner's mirrors, with the same result as `actions/checkout` cloning from
//! GitHub.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use gridci_common::compute_sha256;
use gridci_git::{Git, Remote, Store, quote_config_value};
use gridci_proto::names::is_object_id;
use gridci_proto::{RunId, Source};
use itertools::Itertools;

use crate::host::mirrors::Mirrors;
use crate::workspace::remove_tree;

const MAX_SUBMODULE_DEPTH: usize = 20;

pub(super) struct CloneOptions {
    /// The fetch depth. `None` fetches the complete history and all branches and tags.
    pub depth: Option<u32>,
    pub should_fetch_tags: bool,
    pub sparse_patterns: Vec<String>,
    pub is_cone_mode: bool,
    pub should_fetch_lfs: bool,
    pub submodules: SubmoduleMode,
    /// Entries to add to the clone's git config.
    pub config_entries: Vec<(String, String)>,
}

#[derive(PartialEq, Eq)]
pub(super) enum SubmoduleMode {
    None,
    Direct,
    Recursive,
}

/// The commit to check out, and a mirror that contains it.
pub(super) struct Origin {
    pub store: Store,
    pub refs: BTreeMap<String, String>,
    pub id: String,
    /// The full name of the ref that resolved to `id`.
    pub git_ref: Option<String>,
    pub remote: Remote,
    /// Set if the commits come from the run's snapshot, which may not exist on `remote`.
    pub snapshot: Option<Source>,
}

/// Creates the clone of one checkout step, including its submodules.
pub(super) struct Cloner<'a> {
    pub mirrors: &'a Mirrors,
    pub run_id: RunId,
    pub options: CloneOptions,
    /// The directory for the local repositories that substitute for `origin`.
    pub views_directory: PathBuf,
}

impl Cloner<'_> {
    pub async fn resolve_remote_origin(
        &self,
        remote: Remote,
        requested_ref: Option<String>,
    ) -> Result<Origin> {
        let remote_refs = self
            .mirrors
            .list_remote_refs(self.run_id, &remote, requested_ref.as_deref().unwrap_or_default())
            .await?;
        let (id, git_ref) = match requested_ref
            .or(remote_refs.default_branch.clone())
            .with_context(|| format!("{} is empty", remote.url))?
        {
            id if is_object_id(&id) => (id, None),
            name => {
                let name = remote_refs
                    .qualify_name(&name)
                    .with_context(|| format!("{} has no branch or tag '{name}'", remote.url))?;
                (remote_refs.ids[&name].clone(), Some(name))
            }
        };
        let refs: BTreeMap<_, _> = remote_refs
            .ids
            .clone()
            .into_iter()
            .filter(|(name, _)| self.should_fetch_ref(name))
            .collect();
        let store = self
            .mirrors
            .fetch_remote(&remote, &refs.values().chain([&id]).cloned().unique().collect_vec())
            .await?;
        Ok(Origin { store, refs, id, git_ref, remote, snapshot: None })
    }

    /// Returns true if the ref `name` is fetched in addition to the checked-out ref.
    fn should_fetch_ref(&self, name: &str) -> bool {
        self.options.depth.is_none()
            || (self.options.should_fetch_tags && name.starts_with("refs/tags/"))
    }

    /// Clones `origin` into `directory` and returns the id of the checked-out commit.
    pub async fn clone_into(&self, origin: &Origin, directory: &Path) -> Result<String> {
        self.clone_at_depth(origin, directory, 0).await
    }

    fn clone_at_depth<'a>(
        &'a self,
        origin: &'a Origin,
        directory: &'a Path,
        depth: usize,
    ) -> BoxFuture<'a, Result<String>> {
        async move {
            ensure!(
                depth <= MAX_SUBMODULE_DEPTH,
                "submodules are nested deeper than the limit of {MAX_SUBMODULE_DEPTH}"
            );
            fs::create_dir_all(directory)?;
            let git = Git::new(directory)
                .with_config("core.hooksPath", "/dev/null")
                .with_config("gc.auto", "0")
                .with_config("maintenance.auto", "false");
            let git = git
                .with_config("fetch.unpackLimit", "1")
                .with_config("core.fsync", "none")
                .with_env("GIT_LFS_SKIP_SMUDGE", "1");
            git.run(&["init", "--quiet", "--initial-branch=master"]).await?;
            let view = origin.store.create_view(
                &self
                    .views_directory
                    .join(&compute_sha256(directory.as_os_str().as_encoded_bytes())[..8]),
                &origin.refs,
            )?;
            self.write_config(&git, origin, &view, directory).await?;
            self.fetch_refs(&git, origin, &view).await?;
            if depth == 0 && !self.options.sparse_patterns.is_empty() {
                let mode = if self.options.is_cone_mode { "--cone" } else { "--no-cone" };
                git.run(&["sparse-checkout", "init", mode]).await?;
                git.run_with_stdin(
                    &["sparse-checkout", "set", "--stdin"],
                    self.options.sparse_patterns.join("\n"),
                )
                .await?;
            }
            match origin.git_ref.as_deref().and_then(|name| name.strip_prefix("refs/heads/")) {
                Some(branch) => {
                    git.run(&[
                        "checkout",
                        "--quiet",
                        "--force",
                        "-B",
                        branch,
                        &format!("refs/remotes/origin/{branch}"),
                        "--",
                    ])
                    .await?
                }
                None => {
                    git.run(&["checkout", "--quiet", "--force", "--detach", &origin.id, "--"])
                        .await?
                }
            };
            let commit = git.run(&["rev-parse", "HEAD"]).await?;
            if self.options.should_fetch_lfs {
                checkout_lfs_files(&git, origin, directory, &commit)
                    .await
                    .context("cannot check out the LFS files")?;
            }
            let should_clone_submodules = self.options.submodules == SubmoduleMode::Recursive
                || (self.options.submodules == SubmoduleMode::Direct && depth == 0);
            if should_clone_submodules && directory.join(".gitmodules").is_file() {
                self.clone_submodules(&git, origin, directory, depth).await?;
            }
            Ok(commit)
        }
        .boxed()
    }

    async fn write_config(
        &self,
        git: &Git,
        origin: &Origin,
        view: &Store,
        directory: &Path,
    ) -> Result<()> {
        let url = quote_config_value(&origin.remote.url);
        let mut config = format!(
            "[gc]\n\tauto = 0\n[remote \"origin\"]\n\turl = {url}\n\tfetch = +refs/heads/*:refs/remotes/origin/*\n"
        );
        if origin.snapshot.is_some() && !origin.refs.is_empty() {
            // Redirects the URL so that a `git fetch` in a step receives the snapshot's history.
            config += &format!(
                "[url {}]\n\tinsteadOf = {url}\n",
                quote_config_value(&view.path().to_string_lossy())
            );
        }
        std::io::Write::write_all(
            &mut fs::OpenOptions::new().append(true).open(directory.join(".git/config"))?,
            config.as_bytes(),
        )?;
        for (key, value) in &self.options.config_entries {
            // Write a placeholder and substitute `value` in the file, because other users can read
            // the arguments of a process.
            git.run(&["config", "--add", key, "gridci-placeholder"]).await?;
            let path = directory.join(".git/config");
            fs::write(
                &path,
                fs::read_to_string(&path)?
                    .replace("gridci-placeholder", &quote_config_value(value)),
            )?;
        }
        Ok(())
    }

    async fn fetch_refs(&self, git: &Git, origin: &Origin, view: &Store) -> Result<()> {
        let build_refspec = |name: &str, id: &str| match name
            .strip_prefix("refs/heads/")
            .or(name.strip_prefix("refs/").filter(|suffix| suffix.starts_with("pull/")))
        {
            Some(suffix) => format!(
                "+{id}:refs/remotes/{}{suffix}",
                if name.starts_with("refs/heads/") { "origin/" } else { "" }
            ),
            None => format!("+{id}:{name}"),
        };
        let primary_refspec = origin
            .git_ref
            .as_ref()
            .map_or(origin.id.clone(), |name| build_refspec(name, &origin.id));
        let additional_refs = origin.refs.iter().filter(|(name, _)| {
            self.should_fetch_ref(name) && origin.git_ref.as_ref() != Some(name)
        });
        let refspecs = additional_refs
            .map(|(name, id)| build_refspec(name, id))
            .chain([primary_refspec])
            .join("\n")
            + "\n";
        let depth = self
            .options
            .depth
            .map_or("--update-shallow".into(), |depth| format!("--depth={depth}"));
        let url = view.path().to_string_lossy();
        let arguments = [
            "fetch",
            "--quiet",
            "--no-tags",
            "--no-recurse-submodules",
            &depth,
            "--stdin",
            "--",
            &url,
        ];
        git.clone()
            .with_config("protocol.file.allow", "always")
            .run_with_stdin(&arguments, refspecs)
            .await?;
        Ok(())
    }

    async fn clone_submodules(
        &self,
        git: &Git,
        origin: &Origin,
        directory: &Path,
        depth: usize,
    ) -> Result<()> {
        let submodule_config = git
            .run(&["config", "--file", ".gitmodules", "--no-includes", "--null", "--list"])
            .await?;
        let submodule_config: BTreeMap<_, _> =
            submodule_config.split('\0').filter_map(|entry| entry.split_once('\n')).collect();
        for (path, id) in git.list_submodules("HEAD").await? {
            let name = submodule_config
                .iter()
                .find_map(|(key, value)| key.strip_suffix(".path").filter(|_| *value == path));
            let url = name.and_then(|name| submodule_config.get(&*format!("{name}.url")));
            // A sparse checkout may omit the submodule's directory.
            let is_present = directory
                .join(&path)
                .canonicalize()
                .is_ok_and(|canonical_path| canonical_path == directory.join(&path));
            let Some(url) = url.filter(|_| is_present) else { continue };
            let is_in_snapshot = origin.snapshot.is_some()
                && origin.store.contains_commits(std::slice::from_ref(&id)).await;
            let submodule_origin = if is_in_snapshot {
                let remote =
                    origin.remote.resolve_submodule(url).unwrap_or_else(|_| origin.remote.clone());
                Origin {
                    store: origin.store.clone(),
                    refs: BTreeMap::new(),
                    id,
                    git_ref: None,
                    remote,
                    snapshot: origin.snapshot.clone(),
                }
            } else {
                self.resolve_remote_origin(origin.remote.resolve_submodule(url)?, Some(id)).await?
            };
            self.clone_at_depth(&submodule_origin, &directory.join(&path), depth + 1)
                .await
                .with_context(|| format!("in the submodule {path}"))?;
            git.run(&["--literal-pathspecs", "submodule", "--quiet", "init", "--", &path]).await?;
        }
        git.run(&["submodule", "--quiet", "absorbgitdirs"]).await?;
        Ok(())
    }
}

async fn checkout_lfs_files(
    git: &Git,
    origin: &Origin,
    directory: &Path,
    commit: &str,
) -> Result<()> {
    let git = git.clone().with_env("GIT_LFS_SKIP_SMUDGE", "0");
    git.run(&["lfs", "install", "--local", "--skip-repo"])
        .await
        .context("the runner needs git-lfs")?;
    let lfs_directory = directory.join(".git/lfs");
    match origin.snapshot.as_ref().and_then(|source| source.lfs_commit.as_ref()) {
        Some(lfs_commit) => {
            fs::create_dir_all(lfs_directory.join("objects"))?;
            let store = origin
                .store
                .git()
                .with_env("GIT_INDEX_FILE", lfs_directory.join("index"))
                .with_env("GIT_WORK_TREE", lfs_directory.join("objects"));
            store
                .with_env("GIT_DIR", origin.store.path())
                .run(&["read-tree", "-u", "--reset", lfs_commit])
                .await?;
        }
        // The clone temporarily uses the mirror's LFS directory, so each object is fetched only
        // once.
        None => {
            fs::create_dir_all(origin.store.path().join("lfs"))?;
            tokio::task::block_in_place(|| remove_tree(&lfs_directory))?;
            std::os::unix::fs::symlink(origin.store.path().join("lfs"), &lfs_directory)?;
        }
    }
    // If all objects are present locally, this makes no network request.
    origin.remote.authorize(git.clone()).run(&["lfs", "fetch", "origin", commit]).await?;
    git.run(&["lfs", "checkout"]).await?;
    if lfs_directory.is_symlink() {
        fs::remove_file(lfs_directory)?;
    }
    Ok(())
}
