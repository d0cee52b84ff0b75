//! A snapshot of a GitHub repository's refs. Commits are fetched into the controller's git store on
//! demand.

use std::sync::Arc;

use gridci_git::{GitError, Refs, Remote, Store};
use gridci_lang::Tuning;
use gridci_proto::Source;
use gridci_proto::names::is_object_id;
use tokio::sync::OwnedRwLockReadGuard;

use super::error::{GitHubError, Result};
use super::repositories::{Repositories, Repository};
use super::settings::Settings;
use crate::storage::Storage;

/// Opens the mirrors of the allowed repositories.
#[derive(Clone)]
pub struct Mirrors {
    pub server_url: String,
    pub repositories: Repositories,
    pub storage: Arc<Storage>,
}

pub struct Mirror {
    pub repository: Arc<Repository>,
    pub refs: Refs,
    pub store: Store,
    remote: Remote,
    /// Prevents the deletion of fetched commits until their runs are stored.
    _git_guard: OwnedRwLockReadGuard<()>,
}

impl Mirrors {
    /// Lists the current refs of the repository `name`, and opens its git store.
    pub async fn open(&self, name: &str) -> Result<Mirror> {
        let repository = self.repositories.get(name).await?;
        let token = repository.client.get_token().await?;
        let remote = Remote::new(&self.server_url, &repository.fields.full_name, &token)?;
        let refs = remote.list_refs("").await?;
        let source = Source { repository: repository.key.clone(), ..Source::default() };
        let _git_guard = self.storage.git_stores.lock_shared().await;
        let store = self.storage.git_stores.open_store(&source).await?;
        Ok(Mirror { repository, refs, store, remote, _git_guard })
    }
}

impl Mirror {
    /// Returns the full ref name and the commit ID of the default branch.
    pub fn get_default_branch(&self) -> Result<(&String, &String)> {
        let name = self.refs.default_branch.as_ref();
        name.and_then(|name| self.refs.ids.get_key_value(name)).ok_or(GitHubError::NoDefaultBranch)
    }

    /// Fetches the object `id` and returns its commit ID, dereferencing an annotated tag.
    pub async fn fetch_commit(&self, id: &str) -> Result<String, GitError> {
        self.remote.fetch(&self.store, &[id.to_owned()]).await?;
        self.resolve_revision(&format!("{id}^{{commit}}")).await
    }

    pub async fn resolve_revision(&self, revision: &str) -> Result<String, GitError> {
        self.store.git().run(&["rev-parse", "--verify", "--end-of-options", revision]).await
    }

    /// Returns true if the object `id` is in the store and does not dereference to a commit.
    pub async fn is_non_commit_object(&self, id: &str) -> bool {
        let object_type = self.store.git().run(&["cat-file", "-t", &format!("{id}^{{}}")]).await;
        object_type.is_ok_and(|object_type| object_type != "commit")
    }

    /// Returns true if the commit `id` is reachable from `tips`. Fetches only `tips`, so that an
    /// untrusted commit is never added to the store.
    pub async fn is_in_history(&self, id: &str, tips: &[String]) -> Result<bool> {
        if !is_object_id(id) || tips.is_empty() {
            return Ok(false);
        }
        self.remote.fetch(&self.store, tips).await?;
        // A submission from a shallow clone may have stored the commit without its parents.
        if !self.store.contains_commits(&[id.to_owned()]).await {
            return Ok(false);
        }
        let Ok(commit) = self.resolve_revision(&format!("{id}^{{commit}}")).await else {
            return Ok(false);
        };
        let range = format!("{commit}\n^{}\n", tips.join("\n^"));
        Ok(self.store.git().run_with_stdin(&["rev-list", "-1", "--stdin"], range).await?.is_empty())
    }

    /// Returns the `Source` for `commit`. Fetches all branches and tags, for checkouts that need
    /// the full history.
    pub async fn fetch_source(&self, commit: &str) -> Result<Source> {
        let source = Source {
            repository: self.repository.fields.full_name.clone(),
            commit: commit.to_owned(),
            refs: self.refs.ids.clone(),
            ..Source::default()
        };
        self.remote.fetch(&self.store, &source.list_tips()).await?;
        Ok(source)
    }

    pub async fn read_commit_message(&self, commit: &str) -> Result<String, GitError> {
        self.store.git().run(&["log", "-1", "--format=%B", "--end-of-options", commit]).await
    }

    /// Returns the paths changed in `range`, or `None` if git fails, e.g. because the old commit of
    /// a force push no longer exists.
    pub async fn list_changed_files(&self, range: &CommitRange) -> Option<Vec<String>> {
        self.fetch_commit(&range.base).await.ok()?;
        let revision_range = format!(
            "{}{}{}",
            range.base,
            if range.should_use_merge_base { "..." } else { ".." },
            range.head
        );
        let paths = self
            .store
            .git()
            .run(&["diff", "--name-only", "--no-renames", "-z", &revision_range, "--"])
            .await
            .ok()?;
        Some(paths.split_terminator('\0').map(str::to_owned).collect())
    }

    /// Returns the file name and the source of each workflow at `commit` that `settings` enables.
    pub async fn read_workflows(
        &self,
        commit: &str,
        settings: &Settings,
    ) -> Result<Vec<(String, Result<String, GitError>)>, GitError> {
        let is_enabled = |file_name: &str| settings.is_workflow_enabled(file_name);
        self.store.read_directory(commit, settings.get_workflows_directory(), is_enabled).await
    }

    pub async fn read_tuning(&self, commit: &str) -> Result<Option<String>> {
        let (directory, name) = Tuning::PATH.split_once('/').unwrap_or_default();
        let entry = self
            .store
            .read_directory(commit, directory, |file_name| file_name == name)
            .await?
            .pop();
        // An unreadable tuning file must be reported as invalid, not treated as absent.
        Ok(entry.map(|(_, text)| text.unwrap_or_else(|error| error.to_string())))
    }
}

/// The commit range whose changed files are matched against `paths` filters.
#[derive(Clone)]
pub struct CommitRange {
    pub base: String,
    pub head: String,
    pub should_use_merge_base: bool,
}
