//! Issues each job's `GITHUB_TOKEN`, scoped to its repository and `permissions`, and revokes it
//! when the job finishes.

use std::sync::Arc;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use chrono::{DateTime, Utc};
use gridci_proto::{CellKey, GitHubToken, TOKEN_RENEWAL_THRESHOLD};
use tokio::sync::Notify;

use super::client::Client;
use super::client::apps::{self, InstallationToken, Permissions, TokenScope};
use super::clock::{Clock, IDLE_INTERVAL, wait_for_notification};
use super::error::{GitHubError, Result};
use super::repositories::Repositories;
use crate::storage::db::github::job_tokens::{self, JobToken};
use crate::storage::writer::Writer;
use crate::storage::{Storage, StorageError};

const REVOCATION_BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_max_delay(Duration::from_secs(60)).without_max_times();

#[derive(Debug, thiserror::Error)]
pub enum JobTokenError {
    #[error("the job has no lease with a token")]
    NoLease,
    /// The engine could not be queried for the job's lease.
    #[error(transparent)]
    Writer(StorageError),
    #[error(transparent)]
    GitHub(#[from] GitHubError),
}

/// Issues the tokens of running jobs.
#[derive(Clone)]
pub struct JobTokens {
    pub(super) client: Client,
    pub(super) repositories: Repositories,
    /// Limits every token to read access, in shadow mode.
    pub(super) is_read_only: bool,
    pub(super) revocation_signal: Arc<Notify>,
    pub(super) storage: Arc<Storage>,
    pub(super) writer: Writer,
    pub(super) clock: Clock,
}

impl JobTokens {
    /// Returns the stored token of the job `key`, or a new one if that is about to expire.
    pub async fn get_token(&self, key: CellKey) -> Result<GitHubToken, JobTokenError> {
        // Unlike `Writer::query`, a transaction fails if this controller is no longer the leader.
        let lease = self.writer.call(move |transaction| {
            let engine = &transaction.engine;
            Ok(engine.get_leased_spec(key).zip(engine.get_token_scopes(key)))
        });
        let (spec, scopes) =
            lease.await.map_err(JobTokenError::Writer)?.ok_or(JobTokenError::NoLease)?;
        Ok(self.issue_token(key, &spec.source.repository, scopes).await?)
    }

    /// `scopes` has the name of each requested permission, and whether it needs write access.
    async fn issue_token(
        &self,
        key: CellKey,
        repository: &str,
        scopes: Vec<(&str, bool)>,
    ) -> Result<GitHubToken> {
        let repository = self.repositories.get(repository).await?;
        let (permissions, missing_permissions) =
            self.resolve_permissions(&scopes, &repository.permissions);
        let token = match self.find_reusable_token(key).await? {
            Some(token) => token,
            None => {
                let scope = TokenScope { repository_id: repository.fields.id, permissions };
                let token =
                    apps::create_token(&self.client, repository.account, Some(scope)).await?;
                self.store_token(key, &token).await?;
                token
            }
        };
        let lifetime_ms = self.compute_lifetime(token.expires_at).as_millis() as u64;
        Ok(GitHubToken { token: token.value, missing_permissions, lifetime_ms })
    }

    /// Limits `scopes` to the installation's `granted_permissions`. Also returns a description of
    /// each scope that is not granted in full.
    fn resolve_permissions(
        &self,
        scopes: &[(&str, bool)],
        granted_permissions: &Permissions,
    ) -> (Permissions, Vec<String>) {
        // With an empty `permissions` map, GitHub would grant all permissions.
        let mut permissions = Permissions::from([("metadata".into(), "read".into())]);
        let mut missing_permissions = Vec::new();
        for &(scope, is_write_required) in scopes {
            let name = scope.replace('-', "_");
            let requested_level =
                if is_write_required && !self.is_read_only { "write" } else { "read" };
            let level = match granted_permissions.get(&name).map(String::as_str) {
                Some("write" | "admin") => Some(requested_level),
                granted_level => granted_level,
            };
            if level != Some(requested_level) {
                missing_permissions.push(format!("{scope}: {requested_level}"));
            }
            permissions.extend(level.map(|level| (name, level.to_owned())));
        }
        (permissions, missing_permissions)
    }

    async fn find_reusable_token(&self, key: CellKey) -> Result<Option<InstallationToken>> {
        let tokens = self.storage.read(job_tokens::list_tokens).await?;
        let is_reusable = |token: &&JobToken| {
            token.key == key && self.compute_lifetime(token.expires_at) > TOKEN_RENEWAL_THRESHOLD
        };
        let Some(token) = tokens.iter().find(is_reusable) else { return Ok(None) };
        let value = decrypt_token(&self.storage, token)?;
        Ok(Some(InstallationToken { value, expires_at: token.expires_at }))
    }

    async fn store_token(
        &self,
        key: CellKey,
        token: &InstallationToken,
    ) -> Result<(), StorageError> {
        let ciphertext =
            self.storage.keys.seal(key.to_string().as_bytes(), token.value.clone().into())?;
        let token = JobToken { key, ciphertext, expires_at: token.expires_at };
        self.writer.call(move |transaction| job_tokens::insert(transaction.db, &token)).await?;
        self.revocation_signal.notify_one();
        Ok(())
    }

    fn compute_lifetime(&self, expires_at: DateTime<Utc>) -> Duration {
        (expires_at - (self.clock)()).to_std().unwrap_or_default()
    }
}

/// The background task that revokes the tokens of jobs whose lease has ended.
pub struct TokenRevoker {
    pub client: Client,
    /// Notified when a token is issued or a run changes.
    pub signal: Arc<Notify>,
    pub storage: Arc<Storage>,
    pub writer: Writer,
    pub clock: Clock,
}

impl TokenRevoker {
    pub async fn run(self: Arc<Self>) {
        loop {
            // Retries until it succeeds.
            let _ = (|| self.revoke_unused_tokens())
                .retry(REVOCATION_BACKOFF)
                .notify(|error, _| tracing::warn!("cannot revoke a job's token yet: {error}"))
                .await;
            wait_for_notification(&self.signal, IDLE_INTERVAL).await;
        }
    }

    async fn revoke_unused_tokens(&self) -> Result<()> {
        let mut tokens = self.storage.read(job_tokens::list_tokens).await?;
        if tokens.is_empty() {
            return Ok(());
        }
        // The transaction fails on a former leader, whose engine does not have the current leases.
        let unused_tokens = self.writer.call(move |transaction| {
            tokens.retain(|token| transaction.engine.get_leased_spec(token.key).is_none());
            Ok(tokens)
        });
        for token in unused_tokens.await? {
            if token.expires_at > (self.clock)() {
                let value = decrypt_token(&self.storage, &token)?;
                match apps::revoke_token(&self.client, &value).await {
                    // GitHub rejects the request if the token is already revoked.
                    Err(error) if error.is_permanent() => {}
                    result => result?,
                }
            }
            self.writer
                .call(move |transaction| job_tokens::delete(transaction.db, &token.ciphertext))
                .await?;
        }
        Ok(())
    }
}

fn decrypt_token(storage: &Storage, token: &JobToken) -> Result<String, StorageError> {
    let plaintext = storage.keys.open(token.key.to_string().as_bytes(), &token.ciphertext)?;
    Ok(String::from_utf8_lossy(&plaintext).into_owned())
}
