//! Fetches reusable workflows, using only the access rights of the calling repository.

use gridci_git::{GitError, Remote};
use gridci_lang::Origin;

use super::trigger_event::TriggerEvent;
use crate::github::client::ApiError;
use crate::github::mirror::Mirror;
use crate::github::repositories::Repositories;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("cannot get a token for its repository: {0}")]
    Token(ApiError),
    #[error(transparent)]
    Git(#[from] GitError),
}

impl ReadError {
    /// Returns true for a network or API failure, after which the workflow may still exist.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Token(_) | Self::Git(GitError::RemoteUnavailable(_)))
    }
}

/// Reads the reusable workflows that the workflows of `event` call.
pub struct ReusableWorkflowReader<'a> {
    pub server_url: &'a str,
    pub repositories: &'a Repositories,
    pub mirror: &'a Mirror,
    pub event: &'a TriggerEvent,
}

impl ReusableWorkflowReader<'_> {
    pub async fn read_workflow(&self, origin: Origin) -> Result<String, ReadError> {
        match origin {
            Origin::Local(path) => {
                Ok(self.mirror.store.read_text(&self.event.commit, &path).await?)
            }
            Origin::Remote(file) => {
                let token = self.get_token(&file.repository).await.map_err(ReadError::Token)?;
                let remote = Remote::new(self.server_url, &file.repository, &token)?;
                Ok(remote.read_file(&file.git_ref, &file.path).await?)
            }
        }
    }

    /// Returns a token for `repository`, or `""` if the calling repository may only access it
    /// anonymously.
    async fn get_token(&self, repository: &str) -> Result<String, ApiError> {
        let caller = &self.mirror.repository;
        // A parse error would expose lines of a private file to every reader of the checks.
        let can_read_owner_repositories =
            caller.fields.is_private == Some(true) && !self.event.is_from_fork;
        match self.repositories.list().await?.get(&repository.to_lowercase()) {
            Some(callee)
                if callee.key == caller.key
                    || (can_read_owner_repositories
                        && callee.fields.owner == caller.fields.owner) =>
            {
                callee.client.get_token().await
            }
            _ => Ok(String::new()),
        }
    }
}
