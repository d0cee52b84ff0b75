//! Reads runs, trends, logs and artifacts.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::anyhow;
use chrono::{DateTime, Utc};
use gridci_common::now;
use gridci_proto::{Artifact, CellKey, CellNumber, Run, RunId};
use gridci_report::format::format_timestamp;
use gridci_report::timing::trend::Trend;
use tokio::task::spawn_blocking;

use super::events::RunEventBus;
use crate::auth::Principal;
use crate::storage::db::overview::{self, RunFilter};
use crate::storage::db::{Connection, artifacts, deletion, expiry, reports, runs};
use crate::storage::writer::Writer;
use crate::storage::{self, Storage, StorageError};

const MAX_TREND_RUNS: usize = 100;

#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    #[error(transparent)]
    NotFound(#[from] NotFound),
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error(transparent)]
    Blob(io::Error),
}

/// A requested object that does not exist, or that the caller cannot access.
#[derive(Debug, thiserror::Error)]
pub enum NotFound {
    #[error("there is no run {0} that this token can access")]
    Run(RunId),
    #[error("there is no such workflow that this token can access")]
    Workflow,
    #[error("run {run} has no job with the id, name or number '{selector}'")]
    Job { run: RunId, selector: String },
    #[error("run {run} has no artifact {id}")]
    Artifact { run: RunId, id: u64 },
    #[error("this log was deleted at {}", format_timestamp(*.0))]
    DeletedLog(DateTime<Utc>),
    #[error("retention removed this log at {}", format_timestamp(*.0))]
    ExpiredLog(DateTime<Utc>),
}

/// A run that a principal may access.
pub struct AuthorizedRun {
    pub repository: String,
    /// The name of the process lock under which the run was stored.
    pub owner: String,
}

#[derive(Clone)]
pub struct RunQueries {
    pub(super) storage: Arc<Storage>,
    pub(super) writer: Writer,
    pub(super) event_bus: Arc<RunEventBus>,
    /// The name of this process's lock.
    pub(super) owner: Arc<str>,
}

impl RunQueries {
    /// Fails with [`NotFound::Run`] both if `run` does not exist and if `principal` cannot access
    /// it.
    pub async fn authorize(
        &self,
        principal: &Principal,
        run: RunId,
    ) -> Result<AuthorizedRun, QueryError> {
        authorize_run(&self.storage, principal, run).await
    }

    /// Returns the report of the run `id`, with the in-memory state of an unfinished run.
    pub async fn get_run(&self, principal: &Principal, id: RunId) -> Result<Run, QueryError> {
        let mut run = load_authorized_run(&self.storage, &self.owner, principal, id).await?;
        if run.finished_at.is_none() {
            self.add_live_state(id, &mut run).await;
        }
        Ok(run)
    }

    /// Adds the progress and wait reason of each job, and the estimated finish time. Only the
    /// progress is added while the engine is unavailable.
    async fn add_live_state(&self, id: RunId, run: &mut Run) {
        for job in &mut run.jobs {
            let key = CellKey { run: id, cell: CellNumber(job.number) };
            job.progress = self.event_bus.get_progress(key);
        }
        let query = self.writer.query(move |engine| {
            (engine.get_wait_reasons(id), engine.snapshot_schedule(id, now()))
        });
        let Ok((mut wait_reasons, snapshot)) = query.await else { return };
        for job in run.jobs.iter_mut().filter(|job| job.started_at.or(job.finished_at).is_none()) {
            if let Some(reason) = wait_reasons.remove(&CellNumber(job.number)) {
                (job.reason, job.is_unservable) = (Some(reason.message), reason.is_unservable);
            }
        }
        if let Some(snapshot) = snapshot {
            let estimate = spawn_blocking(move || snapshot.estimate_finish()).await;
            run.estimated_finish_at = estimate.ok().map(|time| time.timestamp_millis());
        }
    }

    /// Returns up to `limit` runs that `principal` can access, newest first.
    pub async fn list_runs(
        &self,
        principal: Principal,
        before_id: Option<RunId>,
        limit: usize,
    ) -> Result<Vec<Run>, QueryError> {
        let query = self.storage.run_blocking(move |storage| {
            storage.cancel_orphaned_runs()?;
            let is_visible = |repository: &str| principal.can_access(repository);
            storage.database.read(|db| reports::list_runs(db, before_id, limit, is_visible))
        });
        Ok(query.await?)
    }

    /// Returns a workflow's newest run and its trend. Without a `filter`, the trend covers the
    /// trusted runs if the workflow has any, and otherwise the submitted runs.
    pub async fn get_trend(
        &self,
        principal: &Principal,
        repository: String,
        path: String,
        git_ref: Option<String>,
        filter: Option<RunFilter>,
    ) -> Result<(Run, Trend), QueryError> {
        if !principal.can_access(&repository) {
            return Err(NotFound::Workflow.into());
        }
        let query = self
            .storage
            .read(move |db| load_trend(db, &repository, &path, git_ref.as_deref(), filter));
        Ok(query.await?.ok_or(NotFound::Workflow)?)
    }

    /// Returns the artifact `id` of `run` and its blob name.
    pub async fn get_artifact(
        &self,
        run: RunId,
        id: u64,
    ) -> Result<(Artifact, String), QueryError> {
        load_artifact(&self.storage, run, id).await
    }

    /// Returns the path of a job's log file, or `None` if the job has no log. Fails if a user or
    /// retention has deleted the log.
    pub async fn fetch_log(&self, key: CellKey) -> Result<Option<PathBuf>, QueryError> {
        if let Some(path) = self.storage.blobs.fetch_log(key).await.map_err(QueryError::Blob)? {
            return Ok(Some(path));
        }
        let removal = self.storage.read(move |db| match deletion::find_log_deletion(db, key)? {
            Some(deleted_at) => Ok(Some(NotFound::DeletedLog(deleted_at))),
            None => Ok(expiry::find_log_expiry(db, key)?.map(NotFound::ExpiredLog)),
        });
        removal.await?.map_or(Ok(None), |removal| Err(removal.into()))
    }
}

pub(super) async fn authorize_run(
    storage: &Arc<Storage>,
    principal: &Principal,
    run: RunId,
) -> Result<AuthorizedRun, QueryError> {
    match storage.read(move |db| runs::find(db, run)).await? {
        Some((repository, owner)) if principal.can_access(&repository) => {
            Ok(AuthorizedRun { repository, owner })
        }
        _ => Err(NotFound::Run(run).into()),
    }
}

/// Loads the stored report of `run`. If its owner is not `process_owner` and has exited, the run is
/// cancelled first.
pub(super) async fn load_authorized_run(
    storage: &Arc<Storage>,
    process_owner: &str,
    principal: &Principal,
    run: RunId,
) -> Result<Run, QueryError> {
    let has_other_owner = authorize_run(storage, principal, run).await?.owner != process_owner;
    let query = storage.run_blocking(move |storage| {
        if has_other_owner {
            storage.cancel_orphaned_runs()?;
        }
        let report = storage.database.read(|db| reports::load_run(db, run))?;
        Ok(report.ok_or_else(|| anyhow!("run {run} has no stored state"))?)
    });
    Ok(query.await?)
}

pub(super) async fn load_artifact(
    storage: &Arc<Storage>,
    run: RunId,
    id: u64,
) -> Result<(Artifact, String), QueryError> {
    let stored_artifact = storage.read(move |db| artifacts::find(db, run, id)).await?;
    let stored_artifact = stored_artifact.ok_or(NotFound::Artifact { run, id })?;
    Ok((stored_artifact.artifact, stored_artifact.blob))
}

fn load_trend(
    db: &Connection,
    repository: &str,
    path: &str,
    git_ref: Option<&str>,
    filter: Option<RunFilter>,
) -> storage::Result<Option<(Run, Trend)>> {
    let list_runs =
        |filter, git_ref, limit| overview::list_runs(db, filter, repository, path, git_ref, limit);
    let newest_run = match list_runs(RunFilter::Trusted, None, 1)?.pop() {
        None => list_runs(RunFilter::All, None, 1)?.pop(),
        trusted_run => trusted_run,
    };
    let Some(newest_run) = newest_run else { return Ok(None) };
    let default_filter =
        if newest_run.is_submitted { RunFilter::Submitted } else { RunFilter::Trusted };
    let filter = filter.unwrap_or(default_filter);
    let runs = overview::load_attempts(db, list_runs(filter, git_ref, MAX_TREND_RUNS)?)?;
    let is_submitted = filter == RunFilter::Submitted;
    Ok(Some((newest_run, Trend { is_submitted, ..Trend::from_runs(&runs, now()) })))
}
