//! Caches the repositories that the operator has allowed and that the credentials can access.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use chrono::{DateTime, TimeDelta, Utc};
use gridci_common::lock_mutex;
use gridci_proto::names::is_repository_name;
use serde_json::Value;

use super::client::apps::Permissions;
use super::client::{
    ApiError, Client, RepositoryClient, RepositoryFields, USER_ACCOUNT, WithJson, apps, users,
};
use super::clock::Clock;
use super::error::{GitHubError, Rejection, Result};
use crate::auth::matches_any_pattern;

const CACHE_TTL: TimeDelta = TimeDelta::minutes(5);
/// The maximum cache age after a miss. It is short because the App may just have been installed on
/// the repository.
const CACHE_MISS_TTL: TimeDelta = TimeDelta::seconds(2);

pub struct Repository {
    /// The `owner/name` in lower case.
    pub key: String,
    /// The ID of the App's installation, or [`USER_ACCOUNT`].
    pub account: u64,
    /// The permissions of the App's installation.
    pub permissions: Permissions,
    pub fields: RepositoryFields,
    /// The repository object from the REST API, for event payloads.
    pub json: Value,
    pub client: RepositoryClient,
}

/// Repositories, keyed by [`Repository::key`].
type RepositoryMap = BTreeMap<String, Arc<Repository>>;

#[derive(Clone, Default)]
struct Cache {
    repositories: Arc<RepositoryMap>,
    fetched_at: DateTime<Utc>,
}

#[derive(Clone)]
pub struct Repositories {
    client: Client,
    allowed_patterns: Arc<[String]>,
    cache: Arc<Mutex<Cache>>,
    clock: Clock,
}

impl Repositories {
    pub(super) fn new(client: Client, allowed_patterns: Vec<String>, clock: Clock) -> Self {
        Self { client, allowed_patterns: allowed_patterns.into(), cache: Arc::default(), clock }
    }

    /// Queries GitHub for whether `login` currently has write access to `repository`.
    pub async fn has_write_access(&self, repository: &str, login: &str) -> Result<bool> {
        Ok(self.get(repository).await?.client.has_write_access(login).await?)
    }

    pub(super) fn allowed_patterns(&self) -> &[String] {
        &self.allowed_patterns
    }

    pub(super) fn is_allowed(&self, name: &str) -> bool {
        matches_any_pattern(name, &self.allowed_patterns)
    }

    pub(super) async fn list(&self) -> Result<Arc<RepositoryMap>, ApiError> {
        self.get_or_fetch(CACHE_TTL).await
    }

    pub(super) async fn get(&self, name: &str) -> Result<Arc<Repository>> {
        if !self.is_allowed(name) {
            return Err(Rejection::RepositoryNotAllowed(name.to_owned()).into());
        }
        let key = name.to_lowercase();
        // A cache hit is used regardless of its age, because the poller refreshes the cache.
        if let Some(repository) = lock_mutex(&self.cache).repositories.get(&key) {
            return Ok(repository.clone());
        }
        let repository = self.get_or_fetch(CACHE_MISS_TTL).await?.get(&key).cloned();
        repository.ok_or_else(|| GitHubError::RepositoryNotAccessible(name.to_owned()))
    }

    async fn get_or_fetch(&self, max_age: TimeDelta) -> Result<Arc<RepositoryMap>, ApiError> {
        let Cache { repositories, fetched_at } = lock_mutex(&self.cache).clone();
        if (self.clock)() - fetched_at < max_age && !repositories.is_empty() {
            return Ok(repositories);
        }
        let repositories = Arc::new(self.fetch_repositories().await?);
        *lock_mutex(&self.cache) =
            Cache { repositories: repositories.clone(), fetched_at: (self.clock)() };
        Ok(repositories)
    }

    async fn fetch_repositories(&self) -> Result<RepositoryMap, ApiError> {
        let mut repositories = RepositoryMap::new();
        let mut add_repositories =
            |account, permissions: Permissions, items: Vec<WithJson<RepositoryFields>>| {
                for WithJson { fields, json } in items {
                    let key = fields.full_name.to_lowercase();
                    if !self.is_allowed(&key) || !is_repository_name(&key) {
                        continue;
                    }
                    let client = RepositoryClient::new(
                        self.client.clone(),
                        account,
                        fields.full_name.clone(),
                    );
                    let permissions = permissions.clone();
                    let repository = Repository { key, account, permissions, fields, json, client };
                    repositories.insert(repository.key.clone(), repository.into());
                }
            };
        if self.client.is_app() {
            for installation in apps::list_installations(&self.client).await? {
                if installation.suspended_at.is_none() {
                    let items =
                        apps::list_installation_repositories(&self.client, installation.id).await?;
                    add_repositories(installation.id, installation.permissions, items);
                }
            }
        } else {
            let items = users::list_repositories(&self.client).await?;
            add_repositories(USER_ACCOUNT, Permissions::new(), items);
        }
        Ok(repositories)
    }
}
