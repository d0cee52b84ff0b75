//! Endpoints for one repository: its pull requests, activity, collaborators and commit statuses.

use http::{HeaderMap, HeaderValue, StatusCode, header};
use octocrab::models::StatusState;
use octocrab::{FromResponse, Octocrab};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    ApiError, Caller, Client, PAGE_SIZE, PullRequest, WithJson, deserialize_or_default,
    percent_encode,
};

/// Sends requests for one repository, authenticated as the account that can access it.
pub struct RepositoryClient {
    pub(super) client: Client,
    account: u64,
    full_name: String,
}

/// The most recently updated pull requests, newest first, and the ETag of their response.
#[derive(Default)]
pub struct PullRequestCache {
    etag: Option<HeaderValue>,
    pub pull_requests: Vec<WithJson<PullRequest>>,
}

/// octocrab's `Status` also parses the creator, and rejects one with a null `gravatar_id`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CommitStatus {
    #[serde(deserialize_with = "deserialize_or_default")]
    pub context: String,
    /// `None` if GitHub reports an unknown state.
    #[serde(deserialize_with = "deserialize_or_default")]
    pub state: Option<StatusState>,
    pub description: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target_url: Option<String>,
}

/// `actor` is not octocrab's `Author`, because it becomes an event's `sender` verbatim.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Activity {
    #[serde(rename = "after")]
    after_sha: Option<String>,
    actor: Value,
}

/// octocrab's `RepoPermission` rejects the values `read`, `write` and `none`.
#[derive(Deserialize)]
struct CollaboratorPermission {
    permission: Option<String>,
}

impl RepositoryClient {
    pub fn new(client: Client, account: u64, full_name: String) -> Self {
        Self { client, account, full_name }
    }

    /// Returns a token with all permissions of the repository's account.
    pub async fn get_token(&self) -> Result<String, ApiError> {
        self.client.get_token(self.account).await
    }

    /// Fails if the account cannot read the repository.
    pub async fn check_access(&self) -> Result<(), ApiError> {
        let (owner, name) = self.full_name.split_once('/').unwrap_or_default();
        let request = |octocrab: Octocrab| async move { octocrab.repos(owner, name).get().await };
        self.client.call_as(self.get_caller(), request).await.map(drop)
    }

    pub async fn has_write_access(&self, login: &str) -> Result<bool, ApiError> {
        let path = self.build_path(&format!("collaborators/{}/permission", percent_encode(login)));
        let response: CollaboratorPermission = self.client.get(self.get_caller(), &path).await?;
        Ok(matches!(response.permission.as_deref(), Some("admin" | "write")))
    }

    pub async fn get_pull_request(&self, number: u64) -> Result<PullRequest, ApiError> {
        self.client.get(self.get_caller(), &self.build_path(&format!("pulls/{number}"))).await
    }

    pub async fn list_open_pull_requests(&self) -> Result<Vec<PullRequest>, ApiError> {
        self.client.list_items(self.get_caller(), &self.build_path("pulls?state=open")).await
    }

    /// Updates `cache` with a conditional request. A 304 response does not count against the rate
    /// limit.
    pub async fn refresh_pull_requests(
        &self,
        cache: &mut PullRequestCache,
    ) -> Result<(), ApiError> {
        let path = self.build_path(&format!(
            "pulls?state=all&sort=updated&direction=desc&per_page={PAGE_SIZE}"
        ));
        let headers =
            cache.etag.clone().map(|etag| HeaderMap::from_iter([(header::IF_NONE_MATCH, etag)]));
        let request =
            |octocrab: Octocrab| async move { octocrab._get_with_headers(path, headers).await };
        let response = self.client.call_as(self.get_caller(), request).await?;
        if response.status() != StatusCode::NOT_MODIFIED {
            let etag =
                response.headers().get(header::ETAG).filter(|etag| !etag.is_empty()).cloned();
            *cache = PullRequestCache { etag, pull_requests: Vec::from_response(response).await? };
        }
        Ok(())
    }

    /// Returns the user who pushed the object `id` to `git_ref`, or null if the recent activity has
    /// no such push.
    pub async fn find_pusher(&self, git_ref: &str, id: &str) -> Result<Value, ApiError> {
        let path = self.build_path(&format!("activity?ref={}", percent_encode(git_ref)));
        let activities: Vec<Activity> = self.client.get(self.get_caller(), &path).await?;
        let push =
            activities.into_iter().find(|activity| activity.after_sha.as_deref() == Some(id));
        Ok(push.unwrap_or_default().actor)
    }

    pub async fn create_status(&self, sha: &str, status: CommitStatus) -> Result<(), ApiError> {
        let path = self.build_path(&format!("statuses/{sha}"));
        let request = |octocrab: Octocrab| async move { octocrab.post(path, Some(&status)).await };
        let _: IgnoredAny = self.client.call_as(self.get_caller(), request).await?;
        Ok(())
    }

    /// Returns the statuses of the commit `sha`, newest first.
    pub async fn list_statuses(&self, sha: &str) -> Result<Vec<CommitStatus>, ApiError> {
        let path = self.build_path(&format!("commits/{sha}/statuses"));
        self.client.list_items(self.get_caller(), &path).await
    }

    pub(super) fn get_caller(&self) -> Caller {
        Caller::Account(self.account)
    }

    /// Returns the API path `/repos/{owner}/{name}/{subpath}`.
    pub(super) fn build_path(&self, subpath: &str) -> String {
        format!("/repos/{}/{subpath}", self.full_name)
    }
}
