//! An event resolved to the commit and the refs that it applies to.

use chrono::{DateTime, TimeDelta, Utc};
use gridci_report::format::shorten_ref;
use serde_json::{Value, json};

use super::kind::EventKind;
use crate::github::credentials::AppIdentity;
use crate::github::error::{Rejection, Result};
use crate::github::mirror::{CommitRange, Mirror};
use crate::storage::db::github::deliveries::Delivery;

/// How long after an event a transient failure to fetch a reusable workflow is retried.
const FETCH_RETRY_TIMEOUT: TimeDelta = TimeDelta::hours(1);

#[derive(Clone, Default)]
pub struct TriggerEvent {
    /// The value of `github.event_name`.
    pub name: String,
    /// Distinguishes this event from others of the same type, for deduplication.
    pub key: String,
    /// The value of `github.event`. Its schema depends on the event type.
    pub payload: Value,
    pub git_ref: String,
    /// The commit that is checked out and that the workflows are read from.
    pub commit: String,
    /// A pull request's head commit. If set, the checks are published on it instead of on `commit`.
    pub head: Option<String>,
    /// The commit that the tuning file is read from, if not `commit`: a pull request's base.
    pub tuning_commit: Option<String>,
    /// `branch`, `tag` and `changes` are the inputs of the workflow's trigger filters.
    pub branch: Option<String>,
    pub tag: Option<String>,
    pub changes: Option<CommitRange>,
    pub is_from_fork: bool,
    pub is_stale: bool,
    pub has_conflicts: bool,
    /// Until this time, a transient fetch failure is retried instead of failing the check.
    pub retry_deadline: DateTime<Utc>,
}

impl TriggerEvent {
    pub fn from_delivery(delivery: &Delivery) -> Self {
        Self {
            name: delivery.event.clone(),
            key: delivery.guid.clone(),
            payload: delivery.payload.clone(),
            retry_deadline: delivery.received_at + FETCH_RETRY_TIMEOUT,
            ..Self::default()
        }
    }

    pub fn kind(&self) -> EventKind {
        EventKind::from_name(&self.name)
    }

    pub fn with_commit(self, git_ref: &str, commit: String) -> Self {
        Self { git_ref: git_ref.to_owned(), commit, ..self }
    }

    pub async fn resolve_ref(self, mirror: &Mirror, name: &str) -> Result<Self> {
        let git_ref = mirror.refs.qualify_name(name).ok_or_else(|| Rejection::RefNotFound {
            repository: mirror.repository.fields.full_name.clone(),
            name: name.to_owned(),
        })?;
        Ok(self.with_commit(&git_ref, mirror.fetch_commit(&mirror.refs.ids[&git_ref]).await?))
    }

    pub async fn resolve_default_branch(self, mirror: &Mirror) -> Result<Self> {
        self.resolve_ref(mirror, mirror.get_default_branch()?.0).await
    }

    /// Returns the string at the JSON pointer `pointer` in the payload.
    pub fn get_payload_string(&self, pointer: &str) -> Option<&str> {
        self.payload.pointer(pointer)?.as_str()
    }

    pub fn get_actor(&self) -> &str {
        get_sender_login(&self.payload)
    }

    /// Returns true if a job's token caused the event and it is not a dispatch or `workflow_run`
    /// event. Such events start no runs, which prevents infinite recursion.
    pub fn is_self_triggered(&self, app: &AppIdentity) -> bool {
        use EventKind::{RepositoryDispatch, WorkflowDispatch, WorkflowRun};
        app.is_bot(self.get_actor())
            && !matches!(self.kind(), WorkflowDispatch | RepositoryDispatch | WorkflowRun)
    }

    pub fn get_check_commit(&self) -> &String {
        self.head.as_ref().unwrap_or(&self.commit)
    }

    /// Returns the file name of the workflow that a `schedule` or `workflow_dispatch` event
    /// targets.
    pub fn get_target_workflow(&self) -> Option<&str> {
        let file_name = self.get_payload_string("/workflow").unwrap_or_default().rsplit('/').next();
        file_name
            .filter(|_| matches!(self.kind(), EventKind::Schedule | EventKind::WorkflowDispatch))
    }

    /// Returns the fields of a run's `workflow_run` event that derive from this event.
    pub fn build_workflow_run_fields(&self) -> Value {
        let head_branch = self.get_payload_string("/pull_request/head/ref");
        let head_repository = self
            .get_payload_string("/pull_request/head/repo/full_name")
            .or(self.get_payload_string("/repository/full_name"))
            .unwrap_or_default();
        let number = self.payload["pull_request"]["number"].as_u64();
        let parent_depth = self.payload["workflow_run"]["depth"].as_u64();
        json!({
            "head_sha": self.get_check_commit(),
            "head_branch": head_branch.unwrap_or(shorten_ref(&self.git_ref)),
            "head_repository": { "full_name": head_repository, "fork": self.is_from_fork },
            "pull_requests": Vec::from_iter(number.map(|number| json!({ "number": number }))),
            "depth": parent_depth.map_or(0, |depth| depth.saturating_add(1)),
        })
    }
}

/// Returns the login of the user who caused an event, or `""` if `payload` has none.
pub fn get_sender_login(payload: &Value) -> &str {
    payload["sender"]["login"].as_str().unwrap_or_default()
}
