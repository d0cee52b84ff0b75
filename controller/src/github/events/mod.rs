//! Converts GitHub's events to runs.
//!
//! The webhook receiver, the pollers and the scheduler put deliveries in the inbox. The inbox
//! worker passes each to the event handler, which resolves it to a commit and calls the run
//! starter.

mod approvals;
mod check_actions;
mod delivery_log;
mod dispatcher;
mod handler;
mod inbox_worker;
mod kind;
mod payloads;
mod polled_events;
mod poller;
mod pull_requests;
mod repository_poller;
mod reusable_workflows;
mod run_builder;
mod run_starter;
mod scheduler;
mod time_zone;
mod trigger_event;
mod trust;
mod webhooks;

use std::time::Duration;

use chrono::TimeDelta;

use super::client::PullRequest;
use super::error::{GitHubError, Result};
pub use approvals::Approvals;
pub use check_actions::{CheckActionHandler, CommandError, RunCommands};
pub use delivery_log::DeliveryLogPoller;
pub use dispatcher::Dispatcher;
pub use handler::EventHandler;
pub use inbox_worker::InboxWorker;
pub use poller::Poller;
pub use pull_requests::PullRequestHandler;
pub use repository_poller::RepositoryPoller;
pub use run_builder::RunBuilder;
pub use run_starter::RunStarter;
pub use scheduler::{ScheduleError, Scheduler};
pub use trust::TrustRules;
pub use webhooks::{WebhookError, WebhookReceiver};

/// The object ID that GitHub uses for a nonexistent ref.
const NULL_SHA: &str = "0000000000000000000000000000000000000000";
/// The recorded state of a closed pull request. That of an open one is its head commit.
const CLOSED_STATE: &str = "closed";
/// GitHub's placeholder login for an unknown or deleted user.
const GHOST_LOGIN: &str = "ghost";
/// The prefix of the GUID of each delivery that the repository poller generates.
const POLL_GUID_PREFIX: &str = "poll ";

/// How long a delivery is retried after transient errors.
const RETRY_TIMEOUT: TimeDelta = TimeDelta::hours(24);
/// The timeout for handling one delivery or polling one repository. It is long enough for the
/// initial fetch of a very large repository.
const OPERATION_TIMEOUT: Duration = Duration::from_secs(60 * 60);

/// The outcome of handling a delivery.
enum DeliveryOutcome {
    Completed,
    /// The delivery is stored as awaiting approval.
    Deferred,
}

async fn run_with_timeout<T>(operation: impl Future<Output = Result<T>>) -> Result<T> {
    let result = tokio::time::timeout(OPERATION_TIMEOUT, operation).await;
    result.map_err(|_| GitHubError::Timeout(OPERATION_TIMEOUT))?
}

/// Returns the subject under which the states of `pull_request` are recorded.
fn format_pull_request_subject(pull_request: &PullRequest) -> String {
    format!("pull/{}", pull_request.number)
}

/// Returns the head commit of `pull_request` if it is open, otherwise [`CLOSED_STATE`].
fn get_pull_request_state(pull_request: &PullRequest) -> &str {
    pull_request.get_open_head().unwrap_or(CLOSED_STATE)
}
