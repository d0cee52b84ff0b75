//! The query parameters that several routes share, and the data that they select.

use gridci_proto::{Run, RunId};
use gridci_report::timing::trend::Trend;
use serde::Deserialize;

use crate::api::ApiError;
use crate::auth::Principal;
use crate::runs::{QueryError, RunQueries};
use crate::storage::db::overview::RunFilter;

pub const RUNS_PER_PAGE: usize = 50;

#[derive(Deserialize)]
pub struct PaginationQuery {
    #[serde(rename = "before")]
    pub before_id: Option<RunId>,
}

#[derive(Deserialize)]
pub struct BranchQuery {
    pub branch: Option<String>,
    /// If true, selects the runs submitted from working trees; if false, the runs triggered by
    /// GitHub.
    #[serde(rename = "submitted")]
    pub is_submitted: Option<bool>,
}

impl BranchQuery {
    /// Returns the workflow's latest run, and its trend over the runs that match this query.
    pub async fn load_trend(
        &self,
        queries: &RunQueries,
        principal: &Principal,
        (owner, name, path): (String, String, String),
    ) -> Result<(Run, Trend), QueryError> {
        let filter = self.is_submitted.map(|is_submitted| {
            if is_submitted { RunFilter::Submitted } else { RunFilter::Trusted }
        });
        let repository = format!("{owner}/{name}");
        queries.get_trend(principal, repository, path, self.to_git_ref(), filter).await
    }

    pub fn to_git_ref(&self) -> Option<String> {
        self.branch.as_ref().filter(|name| !name.is_empty()).map(|name| {
            if name.starts_with("refs/") { name.clone() } else { format!("refs/heads/{name}") }
        })
    }
}

#[derive(Deserialize)]
pub struct CompareQuery {
    #[serde(rename = "before")]
    before_id: RunId,
    #[serde(rename = "after")]
    after_id: RunId,
}

impl CompareQuery {
    /// Returns the runs `before_id` and `after_id`, in that order.
    pub async fn load_runs(
        &self,
        queries: &RunQueries,
        principal: &Principal,
    ) -> Result<(Run, Run), QueryError> {
        tokio::try_join!(
            queries.get_run(principal, self.before_id),
            queries.get_run(principal, self.after_id)
        )
    }
}

#[derive(Deserialize)]
pub struct CacheSelection {
    key: Option<String>,
    #[serde(default, rename = "all")]
    is_all_selected: bool,
}

impl CacheSelection {
    /// Returns the selected key, or `None` if all entries are selected.
    pub fn into_key(self) -> Result<Option<String>, ApiError> {
        if self.is_all_selected == self.key.is_some() {
            return Err(ApiError::invalid_argument("specify either key=KEY or all=true"));
        }
        Ok(self.key)
    }
}
