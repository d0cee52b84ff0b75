//! Reads a completed GitHub Actions run for `gridci import`.

use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};
use gridci_proto::names::is_repository_name;
use gridci_proto::{Conclusion, Submission};

use super::client::actions::{self, JobConclusion, WorkflowJob};
use super::client::{ApiError, Client};

/// A completed job, read from a table of durations or from GitHub's API.
#[derive(Clone, Default)]
pub struct ImportedJob {
    pub name: String,
    pub duration: TimeDelta,
    pub conclusion: Conclusion,
    /// The job's `(queued_at, started_at)` timestamps.
    pub timestamps: Option<(DateTime<Utc>, DateTime<Utc>)>,
    pub runner: Option<String>,
    pub labels: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ActionsRunError {
    #[error("'{0}' is not a repository's owner/name")]
    InvalidRepository(String),
    #[error("cannot read the run; a private repository needs GITHUB_TOKEN: {0}")]
    RunUnreadable(ApiError),
    #[error("run {0} has not ended")]
    NotCompleted(u64),
    #[error("run {0} has no jobs")]
    NoJobs(u64),
    #[error(transparent)]
    Api(#[from] ApiError),
}

/// Returns the jobs and the actor of the run `run_id`, and sets the commit, ref and title in
/// `submission`. `token` may be empty for a public repository.
pub async fn read_actions_run(
    server_url: &str,
    token: &str,
    run_id: u64,
    submission: &mut Submission,
) -> Result<(Vec<ImportedJob>, String), ActionsRunError> {
    let source = submission.source.get_or_insert_default();
    if !is_repository_name(&source.repository) {
        return Err(ActionsRunError::InvalidRepository(source.repository.clone()));
    }
    let mut client = Client::new(server_url.trim_end_matches('/'), Arc::new(gridci_common::now))?;
    if !token.is_empty() {
        client = client.with_user_token(token);
    }
    let run = actions::get_run(&client, &source.repository, run_id)
        .await
        .map_err(ActionsRunError::RunUnreadable)?;
    if run.status.as_deref() != Some("completed") {
        return Err(ActionsRunError::NotCompleted(run_id));
    }
    source.commit = run.head_sha.unwrap_or_default();
    submission.git_ref = format!("refs/heads/{}", run.head_branch.as_deref().unwrap_or("main"));
    submission.commit_message = run.display_title.unwrap_or_default();
    let jobs = actions::list_jobs(&client, &source.repository, run_id).await?;
    if jobs.is_empty() {
        return Err(ActionsRunError::NoJobs(run_id));
    }
    Ok((jobs.into_iter().map(convert_job).collect(), run.actor.unwrap_or_default().login))
}

fn convert_job(job: WorkflowJob) -> ImportedJob {
    let duration = job.completed_at.zip(job.started_at).map(|(end, start)| end - start);
    ImportedJob {
        name: job.name.unwrap_or_default(),
        duration: duration.unwrap_or_default().max(TimeDelta::zero()),
        conclusion: match job.conclusion {
            Some(JobConclusion::Success) => Conclusion::Success,
            Some(JobConclusion::Skipped | JobConclusion::Neutral) => Conclusion::Skipped,
            Some(JobConclusion::Cancelled) => Conclusion::Cancelled,
            Some(JobConclusion::Other) | None => Conclusion::Failure,
        },
        timestamps: job.started_at.map(|start| (job.created_at.unwrap_or(start).min(start), start)),
        runner: job.runner_name,
        labels: job.labels.unwrap_or_default(),
    }
}
