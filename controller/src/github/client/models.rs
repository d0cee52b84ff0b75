//! The fields that gridci reads from objects that occur in both API responses and event payloads.
//!
//! octocrab's models do not fit these objects. Workflows receive them verbatim in `github.event`,
//! and the models both drop unknown fields and reject valid objects because of fields that gridci
//! does not read, e.g. a requested team without `privacy`.

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// Deserializes a field, or returns its default if the value is null or has another type, so that
/// one such field does not discard an event or a page of results.
pub fn deserialize_or_default<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(T::deserialize(Value::deserialize(deserializer)?).unwrap_or_default())
}

/// An object's parsed fields together with its complete JSON.
pub struct WithJson<T> {
    pub fields: T,
    pub json: Value,
}

impl<'de, T: for<'a> Deserialize<'a>> Deserialize<'de> for WithJson<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Value::deserialize(deserializer)?;
        Ok(Self { fields: T::deserialize(&json).map_err(D::Error::custom)?, json })
    }
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct User {
    #[serde(deserialize_with = "deserialize_or_default")]
    pub login: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RepositoryFields {
    #[serde(deserialize_with = "deserialize_or_default")]
    pub id: u64,
    /// `owner/name` with GitHub's capitalization.
    #[serde(deserialize_with = "deserialize_or_default")]
    pub full_name: String,
    pub owner: Option<User>,
    #[serde(rename = "private")]
    pub is_private: Option<bool>,
    /// The authenticated user's permissions.
    #[serde(deserialize_with = "deserialize_or_default")]
    pub permissions: Option<UserPermissions>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct UserPermissions {
    #[serde(rename = "push")]
    pub can_push: bool,
}

#[derive(Deserialize)]
pub struct PullRequest {
    pub number: u64,
    pub state: Option<String>,
    #[serde(default, deserialize_with = "deserialize_or_default")]
    pub head: PullRequestBranch,
    #[serde(default, deserialize_with = "deserialize_or_default")]
    pub base: PullRequestBranch,
    pub merged_at: Option<String>,
    pub merge_commit_sha: Option<String>,
    /// The list endpoint omits `merged`, `merged_by` and `mergeable`.
    #[serde(rename = "merged")]
    pub is_merged: Option<bool>,
    #[serde(default)]
    pub merged_by: Value,
    /// `None` while GitHub computes the merge commit.
    #[serde(rename = "mergeable")]
    pub is_mergeable: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PullRequestBranch {
    #[serde(rename = "ref", deserialize_with = "deserialize_or_default")]
    pub name: String,
    #[serde(deserialize_with = "deserialize_or_default")]
    pub sha: String,
    /// `None` if the repository was deleted.
    #[serde(rename = "repo", deserialize_with = "deserialize_or_default")]
    repository: Option<RepositoryFields>,
}

impl PullRequest {
    /// Returns the head commit, or `None` if the pull request is closed.
    pub fn get_open_head(&self) -> Option<&str> {
        (self.state.as_deref() == Some("open")).then_some(&self.head.sha)
    }

    pub fn is_from_fork(&self) -> bool {
        let head_repository = self.head.get_repository_name();
        head_repository.is_none() || head_repository != self.base.get_repository_name()
    }
}

impl PullRequestBranch {
    pub fn get_repository_name(&self) -> Option<&str> {
        self.repository.as_ref().map(|repository| &*repository.full_name)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn pull_request_without_a_head_repository_is_from_a_fork() {
        let base =
            json!({ "ref": "main", "sha": "1", "repo": { "full_name": "a/b", "owner": null } });
        for head in [json!(null), json!({ "ref": null, "sha": "2", "repo": null })] {
            let json = json!({ "number": 1, "state": "open", "head": head, "base": base });
            let pull_request = PullRequest::deserialize(json).unwrap();
            assert!(pull_request.is_from_fork());
            assert_eq!(pull_request.base.get_repository_name(), Some("a/b"));
        }
    }
}
