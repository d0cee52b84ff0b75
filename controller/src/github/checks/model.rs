//! The state that a check should have on GitHub, and the identifiers that GitHub returns in events.

use chrono::{DateTime, Utc};
use gridci_proto::{Conclusion, Status};
use serde_json::Value;

use crate::github::client::check_runs::CheckRunAction;
use crate::storage::db::github::checks::SentCheck;
use crate::storage::db::github::triggers::Trigger;

/// The slot of a trigger's summary check. The slot of a job's check is the position of its cell.
pub const SUMMARY_SLOT: &str = "summary";

/// An action that GitHub shows as a button on a check run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CheckAction {
    RerunAll,
    RerunFailed,
    RerunJob,
    Approve,
}

impl CheckAction {
    pub fn from_identifier(identifier: &str) -> Option<Self> {
        [Self::RerunAll, Self::RerunFailed, Self::RerunJob, Self::Approve]
            .into_iter()
            .find(|action| action.to_button().identifier == identifier)
    }

    pub(super) fn to_button(self) -> CheckRunAction {
        let (identifier, label, description) = match self {
            Self::RerunAll => ("all", "Re-run all jobs", "Re-run every job of the workflow"),
            Self::RerunFailed => ("failed", "Re-run failed jobs", "Includes their dependent jobs"),
            Self::RerunJob => ("job", "Re-run this job", "Includes its dependent jobs"),
            Self::Approve => ("approve", "Approve", "Allow execution on the runners"),
        };
        CheckRunAction { identifier, label, description }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CheckConclusion {
    Success,
    Failure,
    Cancelled,
    Skipped,
    ActionRequired,
}

impl CheckConclusion {
    pub(super) fn from_name(name: &str) -> Option<Self> {
        [Self::Success, Self::Failure, Self::Cancelled, Self::Skipped, Self::ActionRequired]
            .into_iter()
            .find(|conclusion| conclusion.as_str() == name)
    }

    /// Returns the name in GitHub's API and in the database.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Failure => "failure",
            Self::Cancelled => "cancelled",
            Self::Skipped => "skipped",
            Self::ActionRequired => "action_required",
        }
    }
}

#[derive(Clone, Copy, Default)]
pub enum CheckStatus {
    #[default]
    Queued,
    InProgress,
    Completed(CheckConclusion),
}

impl CheckStatus {
    /// Converts the status and the conclusion of a run or a job.
    pub fn new(status: Status, conclusion: Conclusion) -> Self {
        match conclusion {
            Conclusion::None if status == Status::Running => Self::InProgress,
            Conclusion::None => Self::Queued,
            Conclusion::Success => Self::Completed(CheckConclusion::Success),
            Conclusion::Failure => Self::Completed(CheckConclusion::Failure),
            Conclusion::Cancelled => Self::Completed(CheckConclusion::Cancelled),
            Conclusion::Skipped => Self::Completed(CheckConclusion::Skipped),
        }
    }

    /// Returns the name in GitHub's API and in the database.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Queued => "queued",
            Self::InProgress => "in_progress",
            Self::Completed(_) => "completed",
        }
    }

    pub fn conclusion(self) -> Option<CheckConclusion> {
        match self {
            Self::Completed(conclusion) => Some(conclusion),
            Self::Queued | Self::InProgress => None,
        }
    }
}

/// The state that a check should have on GitHub.
#[derive(Default)]
pub struct DesiredCheck {
    pub slot: String,
    pub name: String,
    pub attempt: u32,
    pub status: CheckStatus,
    pub title: String,
    pub summary: String,
    pub url: Option<String>,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
    /// Annotations in the format of GitHub's API.
    pub annotations: Vec<Value>,
    pub actions: Vec<CheckAction>,
    /// The SHA-256 of the displayed fields, used to detect changes.
    pub digest: String,
}

impl DesiredCheck {
    pub fn needs_update(&self, sent_check: &SentCheck) -> bool {
        sent_check.is_unconfirmed
            || sent_check.digest != self.digest
            || sent_check.annotation_count < self.annotations.len()
    }
}

pub fn format_external_id(trigger: &Trigger, slot: &str, sent_check: &SentCheck) -> String {
    format!("{}:{}:{slot}", trigger.id, sent_check.generation)
}

/// Parses a check's external ID into `(trigger_id, slot)`.
pub fn parse_external_id(id: &str) -> Option<(u64, &str)> {
    let (trigger, suffix) = id.split_once(':')?;
    Some((trigger.parse().ok()?, suffix.split_once(':')?.1))
}
