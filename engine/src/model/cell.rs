//! Cells: the attempts of each matrix combination of a job, with their lifecycle state.

use std::collections::BTreeMap;

use chrono::serde::ts_milliseconds;
use chrono::{DateTime, TimeDelta, Utc};
use gridci_lang::gpu_inference::InferredGpus;
use gridci_lang::request::Request;
use gridci_lang::workflow::Concurrency;
use gridci_lang::{Strategy, Value};
use gridci_proto::{CellNumber, Conclusion, RunnerId, Status};
use serde::{Deserialize, Serialize};

use super::milliseconds;

/// The lifecycle of a cell. Phases are entered in order, and any phase can transition to `Done`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// The job's `needs` have not finished, so its `if` has not been evaluated.
    #[default]
    Blocked,
    /// The cell is delayed by `max-parallel`.
    #[serde(rename = "held")]
    Throttled,
    /// The cell is waiting for an approval or for a concurrency group.
    #[serde(rename = "gated")]
    Waiting,
    Queued,
    /// A runner holds the cell's lease, or the workflow that the cell calls has started.
    Running,
    Done,
}

/// One attempt of one combination of a job's matrix.
#[derive(Clone, Debug, Default)]
pub struct Cell {
    pub number: CellNumber,
    /// Sort key that orders cells as in the workflow files and matrices.
    pub position: String,
    pub attempt: u32,
    pub kind: CellKind,
    pub job_id: String,
    pub name: String,
    pub matrix: Value,
    pub phase: Phase,
    pub conclusion: Conclusion,
    pub reason: Option<String>,
    pub is_lost: bool,
    pub runner: Option<String>,
    pub current_step: Option<String>,
    pub outputs: Value,
    pub queued_at: Option<DateTime<Utc>>,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
    pub state: CellState,
}

/// Determines whether a cell appears in its run's job list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CellKind {
    #[default]
    #[serde(rename = "shown")]
    Current,
    /// A reusable workflow call, which is represented in the job list by the called workflow's
    /// jobs.
    #[serde(rename = "caller")]
    Call,
    /// An attempt that was replaced by a later attempt.
    Superseded,
}

/// The engine-internal state of a cell. It is written on every change of the cell, so fields that
/// usually have their default value are omitted from the JSON.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CellState {
    pub node: NodeId,
    /// `None` until the job's matrix has been expanded.
    pub strategy: Option<Strategy>,
    pub labels: Vec<String>,
    /// Set if `labels` has no GPU key, but a label or a container option implies GPUs.
    #[serde(skip_serializing_if = "is_default")]
    pub inferred_gpus: Option<InferredGpus>,
    #[serde(rename = "timeout_ms", with = "milliseconds")]
    pub timeout: TimeDelta,
    #[serde(rename = "cancel_timeout_ms", with = "milliseconds")]
    pub cancel_timeout: TimeDelta,
    #[serde(skip_serializing_if = "is_default")]
    pub continue_on_error: bool,
    /// The job's concurrency group, followed by the group of the workflow that the job calls.
    #[serde(rename = "gates", skip_serializing_if = "Vec::is_empty")]
    pub concurrency_groups: Vec<Concurrency>,
    #[serde(rename = "gates_passed", skip_serializing_if = "is_default")]
    pub acquired_group_count: usize,
    #[serde(rename = "gated_at", with = "ts_milliseconds", skip_serializing_if = "is_default")]
    pub group_joined_at: DateTime<Utc>,
    /// The `inputs` of the called workflow.
    #[serde(skip_serializing_if = "Value::is_null")]
    pub inputs: Value,
    #[serde(skip_serializing_if = "is_default")]
    pub cancel: Option<CancelRequest>,
    #[serde(skip_serializing_if = "is_default")]
    pub runner_id: Option<RunnerId>,
    #[serde(rename = "last_report", skip_serializing_if = "is_default")]
    pub last_report_number: u32,
    #[serde(rename = "exposed_secret", skip_serializing_if = "is_default")]
    pub has_exposed_secret: bool,
    #[serde(
        rename = "silence_timeout_ms",
        with = "milliseconds",
        skip_serializing_if = "is_default"
    )]
    pub no_output_timeout: TimeDelta,
    #[serde(rename = "in_container", skip_serializing_if = "is_default")]
    pub is_containerized: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub is_untrusted: bool,
    /// The environment name in lowercase.
    #[serde(skip_serializing_if = "is_default")]
    pub environment: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub awaits_approval: bool,
    /// For the root cell, the user who started the latest re-run.
    #[serde(skip_serializing_if = "is_default")]
    pub triggering_actor: Option<String>,
    /// The ids of the leased GPUs.
    #[serde(skip_serializing_if = "is_default")]
    pub gpus: Vec<String>,
    /// True if the job's containers can access every GPU of the host.
    #[serde(rename = "wants_whole_host", skip_serializing_if = "is_default")]
    pub requires_exclusive_host: bool,
    /// The reason why each earlier attempt ended.
    #[serde(rename = "retries", skip_serializing_if = "is_default")]
    pub retry_reasons: Vec<String>,
    /// The number of attempts that were lost after they had started.
    #[serde(rename = "losses", skip_serializing_if = "is_default")]
    pub lost_count: u32,
    /// The number of earlier attempts that failed. The tuning file sets the limit, `max_retries`.
    #[serde(rename = "failures", skip_serializing_if = "is_default")]
    pub failure_count: u32,
    #[serde(rename = "allowed_failures", skip_serializing_if = "is_default")]
    pub max_retries: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub is_safe_to_retry: bool,
    /// The runner of the previous attempt, which is used again only if no other runner has
    /// capacity.
    #[serde(rename = "avoids", skip_serializing_if = "is_default")]
    pub previous_runner_id: Option<RunnerId>,
    #[serde(rename = "junit", skip_serializing_if = "is_default")]
    pub junit_patterns: String,
    /// The status of the cell's dependencies, if its `if` was evaluated individually because of
    /// `needs-cell`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upstream: Option<UpstreamStatus>,
    /// Start order within the run, lowest first. Zero until the cell is ranked.
    pub rank: u32,
    #[serde(
        rename = "estimate_ms",
        with = "milliseconds::option",
        skip_serializing_if = "is_default"
    )]
    pub estimate: Option<TimeDelta>,
    #[serde(skip_serializing_if = "is_default")]
    pub priority: Priority,
    /// Keys of the data that a runner may have cached from an earlier job and would not need to
    /// fetch for this cell.
    #[serde(rename = "supplies")]
    pub locality_keys: Vec<String>,
    /// For the root cell, the names of the cells that pairwise reduction omitted, by job position.
    #[serde(rename = "omitted", skip_serializing_if = "BTreeMap::is_empty")]
    pub omitted_cells: BTreeMap<String, Vec<String>>,
}

/// The aggregate result of a set of jobs and their transitive dependencies.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct UpstreamStatus {
    pub all_succeeded: bool,
    pub any_failed: bool,
}

/// The scheduling priority of a run, derived from its event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Priority {
    MergeQueue,
    #[default]
    Normal,
    Scheduled,
}

impl Priority {
    pub fn from_event(event: &str) -> Self {
        match event {
            "merge_group" => Self::MergeQueue,
            "schedule" => Self::Scheduled,
            _ => Self::Normal,
        }
    }
}

/// Identifies one job in one workflow invocation.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct NodeId {
    pub caller: CellNumber,
    pub job: usize,
}

/// A cancellation request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CancelRequest {
    /// Also stops the jobs and steps that would still run after a normal cancellation.
    #[serde(rename = "force")]
    pub is_forced: bool,
    pub reason: String,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl CellState {
    pub fn build_strategy_context(&self) -> Value {
        self.strategy.map(Value::from).unwrap_or_default()
    }

    /// Returns the job's `max-parallel`, or zero if its matrix has not been expanded.
    pub fn get_max_parallel(&self) -> usize {
        self.strategy.map_or(0, |strategy| strategy.max_parallel)
    }

    pub fn build_request(&self) -> Request {
        let request = Request::new(&self.labels).with_inferred_gpus(self.inferred_gpus.as_ref());
        let is_containerized = self.is_containerized && request.rocm.is_some();
        Request {
            requires_whole_host: request.requires_whole_host || self.requires_exclusive_host,
            is_containerized,
            is_untrusted: self.is_untrusted,
            ..request
        }
    }
}

impl Cell {
    /// Returns true if `selector` is the cell's name, its job id, the job id of a caller, or its
    /// number.
    pub fn matches_selector(&self, selector: &str) -> bool {
        let matches_name = self.name == selector
            || self.job_id.eq_ignore_ascii_case(selector)
            || self.job_id.starts_with(&format!("{selector}/"));
        // Only a cell number can select a superseded attempt.
        (matches_name && self.kind == CellKind::Current)
            || (self.number.to_string() == selector && self.kind != CellKind::Call)
    }

    pub fn get_status(&self) -> Status {
        match self.phase {
            Phase::Done => Status::Completed,
            Phase::Running if self.started_at.is_some() => Status::Running,
            _ => Status::Queued,
        }
    }

    /// Converts the cell to a `Job` message without steps, annotations and artifacts.
    pub fn to_job(&self) -> gridci_proto::Job {
        gridci_proto::Job {
            number: self.number.0,
            id: self.job_id.clone(),
            name: self.name.clone(),
            matrix_json: self.matrix.to_json(),
            status: self.get_status().into(),
            conclusion: self.conclusion.into(),
            reason: self.reason.clone(),
            attempt: self.attempt,
            runner: self.runner.clone(),
            outputs_json: self.outputs.to_json(),
            queued_at: self.queued_at.as_ref().map(DateTime::timestamp_millis),
            started_at: self.started_at.as_ref().map(DateTime::timestamp_millis),
            finished_at: self.finished_at.as_ref().map(DateTime::timestamp_millis),
            is_lost: self.is_lost,
            current_step: self.current_step.clone(),
            gpus: self.state.gpus.clone(),
            retry_reasons: self.state.retry_reasons.clone(),
            position: self.position.clone(),
            labels: self.state.labels.clone(),
            is_flaky: self.state.failure_count > 0 && self.conclusion == Conclusion::Success,
            estimate_ms: self.state.estimate.as_ref().map(TimeDelta::num_milliseconds),
            awaits_approval: self.state.awaits_approval && self.phase == Phase::Waiting,
            ..Default::default()
        }
    }
}
