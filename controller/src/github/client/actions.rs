//! Endpoints for GitHub Actions runs. octocrab's `Run` has no actor or title, and both it and `Job`
//! require fields that can be null, such as `head_branch`.

use chrono::{DateTime, Utc};
use serde::Deserialize;

use super::{ApiError, Authentication, Caller, Client, USER_ACCOUNT, User};

#[derive(Deserialize)]
pub struct WorkflowRun {
    pub status: Option<String>,
    pub head_sha: Option<String>,
    pub head_branch: Option<String>,
    pub display_title: Option<String>,
    pub actor: Option<User>,
}

#[derive(Deserialize)]
pub struct WorkflowJob {
    pub name: Option<String>,
    pub conclusion: Option<JobConclusion>,
    pub created_at: Option<DateTime<Utc>>,
    pub started_at: Option<DateTime<Utc>>,
    pub completed_at: Option<DateTime<Utc>>,
    pub runner_name: Option<String>,
    pub labels: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobConclusion {
    Success,
    Skipped,
    Neutral,
    Cancelled,
    #[serde(other)]
    Other,
}

pub async fn get_run(client: &Client, repository: &str, id: u64) -> Result<WorkflowRun, ApiError> {
    client.get(get_caller(client), &format!("/repos/{repository}/actions/runs/{id}")).await
}

pub async fn list_jobs(
    client: &Client,
    repository: &str,
    run_id: u64,
) -> Result<Vec<WorkflowJob>, ApiError> {
    client
        .list_items(get_caller(client), &format!("/repos/{repository}/actions/runs/{run_id}/jobs"))
        .await
}

/// The runs of a public repository can be read without a token.
fn get_caller(client: &Client) -> Caller {
    match *client.authentication {
        Authentication::UserToken(_) => Caller::Account(USER_ACCOUNT),
        _ => Caller::Anonymous,
    }
}
