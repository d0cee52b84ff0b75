//! Endpoints for check runs. octocrab's calls cannot send actions or filter a commit's check runs,
//! and its `CheckRun` has neither `status` nor `external_id`.

use octocrab::Octocrab;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{ApiError, MAX_PAGES, PAGE_SIZE, RepositoryClient, percent_encode};

#[derive(Serialize)]
pub struct CheckRunRequest<'a> {
    pub name: &'a str,
    /// Set only when the check run is created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub head_sha: Option<&'a str>,
    pub external_id: String,
    pub status: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub conclusion: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub details_url: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completed_at: Option<String>,
    pub output: CheckRunOutput<'a>,
    pub actions: Vec<CheckRunAction>,
}

#[derive(Serialize)]
pub struct CheckRunOutput<'a> {
    pub title: String,
    pub summary: String,
    /// GitHub appends these to the existing annotations.
    pub annotations: Vec<&'a Value>,
}

#[derive(Serialize)]
pub struct CheckRunAction {
    pub identifier: &'static str,
    pub label: &'static str,
    pub description: &'static str,
}

#[derive(Default, Deserialize)]
pub struct CheckRun {
    pub id: Option<u64>,
    pub external_id: Option<String>,
    pub status: Option<String>,
    output: Option<OutputCounts>,
}

#[derive(Deserialize)]
struct OutputCounts {
    annotations_count: Option<usize>,
}

#[derive(Deserialize)]
struct CheckRunPage {
    check_runs: Vec<CheckRun>,
}

impl CheckRun {
    pub fn count_annotations(&self) -> usize {
        self.output.as_ref().and_then(|output| output.annotations_count).unwrap_or(0)
    }
}

/// Updates the check run `id`, or creates one if `id` is `None`.
pub async fn write_check_run(
    repository: &RepositoryClient,
    id: Option<u64>,
    body: &CheckRunRequest<'_>,
) -> Result<CheckRun, ApiError> {
    let path = repository.build_path("check-runs");
    let request = |octocrab: Octocrab| async move {
        match id {
            Some(id) => octocrab.patch(format!("{path}/{id}"), Some(body)).await,
            None => octocrab.post(path, Some(body)).await,
        }
    };
    repository.client.call_as(repository.get_caller(), request).await
}

/// Returns the check run of the commit `sha` with `name` and `external_id`, even if a newer check
/// run has the same name.
pub async fn find_check_run(
    repository: &RepositoryClient,
    sha: &str,
    name: &str,
    external_id: &str,
) -> Result<Option<CheckRun>, ApiError> {
    let query = format!("filter=all&check_name={}&per_page={PAGE_SIZE}", percent_encode(name));
    // octocrab's `Page` does not recognize the `check_runs` field.
    for page_number in 1..=MAX_PAGES {
        let path =
            repository.build_path(&format!("commits/{sha}/check-runs?{query}&page={page_number}"));
        let page: CheckRunPage = repository.client.get(repository.get_caller(), &path).await?;
        let is_last_page = page.check_runs.len() < usize::from(PAGE_SIZE);
        let check_run = page
            .check_runs
            .into_iter()
            .find(|check_run| check_run.external_id.as_deref() == Some(external_id));
        if check_run.is_some() || is_last_page {
            return Ok(check_run);
        }
    }
    Ok(None)
}
