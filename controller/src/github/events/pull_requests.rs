//! Handles the events of pull requests: deduplicates them, requires an approval for a fork's
//! commit, and finds the merge commit to test.

use std::sync::Arc;
use std::time::Duration;

use super::kind::EventKind;
use super::payloads::{Action, PullRequestPayload, parse_payload};
use super::trigger_event::TriggerEvent;
use super::{
    Approvals, CLOSED_STATE, DeliveryOutcome, POLL_GUID_PREFIX, RunStarter,
    format_pull_request_subject, get_pull_request_state,
};
use crate::github::client::PullRequest;
use crate::github::credentials::AppIdentity;
use crate::github::error::{GitHubError, Result};
use crate::github::mirror::{CommitRange, Mirror};
use crate::github::settings::{ForkEvent, Settings};
use crate::storage::db::github::deliveries::Delivery;
use crate::storage::db::github::ref_states::{self, RefState};
use crate::storage::writer::Writer;

/// The delays between the requests that wait for GitHub to create a merge commit.
const MERGE_RETRY_DELAYS_MS: [u64; 4] = [100, 400, 1000, 2000];

pub struct PullRequestHandler {
    pub app: AppIdentity,
    pub settings: Arc<Settings>,
    pub approvals: Approvals,
    pub run_starter: Arc<RunStarter>,
    pub writer: Writer,
}

/// A pull request as an event reports it, and as it is now.
struct PullRequestChange {
    action: Action,
    event_snapshot: PullRequest,
    current_snapshot: PullRequest,
    is_base_edited: bool,
}

impl PullRequestChange {
    fn is_closed(&self) -> bool {
        self.current_snapshot.get_open_head().is_none()
    }

    fn is_merge(&self) -> bool {
        self.action == Action::Closed && self.current_snapshot.is_merged == Some(true)
    }

    /// Returns true if the pull request has changed since the event.
    fn is_outdated(&self) -> bool {
        match self.current_snapshot.get_open_head() {
            Some(head) => head != self.event_snapshot.head.sha,
            None => self.action != Action::Closed,
        }
    }

    fn has_new_base(&self) -> bool {
        self.action == Action::Edited && self.is_base_edited && !self.is_outdated()
    }
}

impl PullRequestHandler {
    pub(super) async fn handle_event(
        &self,
        mirror: &Mirror,
        delivery: &Delivery,
        mut event: TriggerEvent,
    ) -> Result<DeliveryOutcome> {
        let PullRequestPayload { action, pull_request: event_snapshot, changes } =
            parse_payload(&delivery.payload)?;
        let current_snapshot =
            mirror.repository.client.get_pull_request(event_snapshot.number).await?;
        let is_base_edited = changes["base"].is_object();
        let change = PullRequestChange { action, event_snapshot, current_snapshot, is_base_edited };
        if event.kind() == EventKind::PullRequest
            && matches!(
                action,
                Action::Opened | Action::Reopened | Action::Synchronize | Action::Closed
            )
        {
            let ref_state = self.record_state(mirror, delivery, &change).await?;
            (event.key, event.is_stale) = (ref_state.key, ref_state.is_stale);
        }
        // GitHub has no merge commit for an outdated head, and the new head has a separate event.
        if event.is_self_triggered(&self.app)
            || (change.is_outdated() && action == Action::Synchronize)
        {
            return Ok(DeliveryOutcome::Completed);
        }
        let head = &change.event_snapshot.head.sha;
        event.is_from_fork = change.event_snapshot.is_from_fork();
        if event.is_from_fork
            && !change.is_merge()
            && !self.approvals.is_approved(&mirror.repository.key, head).await?
        {
            if change.is_outdated() || change.is_closed() {
                return Ok(DeliveryOutcome::Completed);
            }
            self.approvals.request_approval(delivery, head).await?;
            return Ok(DeliveryOutcome::Deferred);
        }
        self.resolve_and_start_runs(mirror, event, change).await?;
        Ok(DeliveryOutcome::Completed)
    }

    /// Records the state that `delivery` reports. Returns the event's deduplication key, and
    /// whether the event is stale.
    async fn record_state(
        &self,
        mirror: &Mirror,
        delivery: &Delivery,
        change: &PullRequestChange,
    ) -> Result<RefState> {
        let subject = format_pull_request_subject(&change.event_snapshot);
        let value = if change.action == Action::Closed {
            CLOSED_STATE
        } else {
            &change.event_snapshot.head.sha
        };
        let [repository, value, current_value, guid] = [
            &mirror.repository.key,
            value,
            get_pull_request_state(&change.current_snapshot),
            &delivery.guid,
        ]
        .map(str::to_owned);
        let can_recur = matches!(change.action, Action::Closed | Action::Reopened);
        let ref_state = self.writer.call(move |transaction| {
            let db = transaction.db;
            let state =
                ref_states::record_ref_state(db, &repository, &subject, &value, &current_value)?;
            // A polled delivery is always deduplicated against the webhook for the same change.
            let is_first_report = guid.starts_with(POLL_GUID_PREFIX)
                || ref_states::claim_first_report(db, &repository, &state.key, &guid)?;
            // A pull request can be closed and reopened before either event is handled, which
            // leaves its state unchanged. Each event then uses its delivery's GUID as the key.
            Ok(if can_recur && !is_first_report { RefState { key: guid, ..state } } else { state })
        });
        Ok(ref_state.await?)
    }

    /// Starts the runs for `pull_request_target` on the default branch, and then those for `event`
    /// on the merge commit.
    async fn resolve_and_start_runs(
        &self,
        mirror: &Mirror,
        event: TriggerEvent,
        change: PullRequestChange,
    ) -> Result<()> {
        let PullRequest { head, base, .. } = &change.event_snapshot;
        let base_tip = mirror.refs.ids.get(&format!("refs/heads/{}", base.name));
        let base_id = base_tip.filter(|_| !change.is_merge()).unwrap_or(&base.sha);
        let base_commit = mirror.fetch_commit(base_id).await?;
        let event = TriggerEvent {
            changes: Some(CommitRange {
                base: base_commit.clone(),
                head: mirror.fetch_commit(&head.sha).await?,
                should_use_merge_base: true,
            }),
            branch: Some(base.name.clone()),
            head: Some(head.sha.clone()),
            ..event
        };
        let has_new_base = change.has_new_base();
        if event.kind() == EventKind::PullRequest
            && (!event.is_from_fork
                || self.settings.fork_events.contains(&ForkEvent::PullRequestTarget))
        {
            let target_event = TriggerEvent { name: "pull_request_target".into(), ..event.clone() };
            let target_event = target_event.resolve_default_branch(mirror).await?;
            self.start_runs(mirror, target_event, has_new_base).await?;
        }
        let event = TriggerEvent { tuning_commit: Some(base_commit), ..event };
        match resolve_merge_commit(mirror, event, change).await? {
            Some(event) => self.start_runs(mirror, event, has_new_base).await,
            None => Ok(()),
        }
    }

    /// Starts the runs for `event`. If `has_new_base`, also starts those for `synchronize`, because
    /// the diff and the merge commit have changed. Both calls use the same key, so a workflow that
    /// subscribes to both actions runs once.
    async fn start_runs(
        &self,
        mirror: &Mirror,
        mut event: TriggerEvent,
        has_new_base: bool,
    ) -> Result<()> {
        self.run_starter.start_runs(mirror, &event).await?;
        if has_new_base {
            event.payload["action"] = "synchronize".into();
            self.run_starter.start_runs(mirror, &event).await?;
        }
        Ok(())
    }
}

/// Sets the ref and the commit that `event` runs on. Returns `None` if the event is outdated.
async fn resolve_merge_commit(
    mirror: &Mirror,
    mut event: TriggerEvent,
    change: PullRequestChange,
) -> Result<Option<TriggerEvent>> {
    let PullRequest { number, head, base, .. } = &change.event_snapshot;
    if change.is_merge() {
        let commit = fetch_reported_merge_commit(mirror, &change.current_snapshot).await?;
        return Ok(Some(event.with_commit(&format!("refs/heads/{}", base.name), commit)));
    }
    if change.is_outdated() {
        return Ok(None);
    }
    let mut commit = head.sha.clone();
    if !change.is_closed() {
        match wait_for_merge_commit(mirror, change.current_snapshot, &head.sha).await? {
            Some(merge_commit) => {
                event.payload["pull_request"]["merge_commit_sha"] = merge_commit.clone().into();
                commit = merge_commit;
            }
            None => event.has_conflicts = true,
        }
    }
    Ok(Some(event.with_commit(&format!("refs/pull/{number}/merge"), commit)))
}

/// Returns the merge commit for `head`, or `None` if there are conflicts. GitHub computes it on
/// demand, and returns the merge commit of an earlier head in the meantime.
async fn wait_for_merge_commit(
    mirror: &Mirror,
    mut pull_request: PullRequest,
    head: &str,
) -> Result<Option<String>> {
    let (number, mut delays_ms) = (pull_request.number, MERGE_RETRY_DELAYS_MS.into_iter());
    loop {
        if pull_request.get_open_head() != Some(head) {
            return Err(GitHubError::PullRequestChanged(number));
        }
        match pull_request.is_mergeable {
            Some(false) => return Ok(None),
            Some(true) => {
                let commit = fetch_reported_merge_commit(mirror, &pull_request).await?;
                let second_parent = mirror.resolve_revision(&format!("{commit}^2")).await;
                if second_parent.is_ok_and(|parent| parent == head) {
                    return Ok(Some(commit));
                }
            }
            None => {}
        }
        let delay_ms = delays_ms.next().ok_or(GitHubError::MergeCommitPending(number))?;
        tokio::time::sleep(Duration::from_millis(delay_ms)).await;
        pull_request = mirror.repository.client.get_pull_request(number).await?;
    }
}

async fn fetch_reported_merge_commit(
    mirror: &Mirror,
    pull_request: &PullRequest,
) -> Result<String> {
    Ok(mirror.fetch_commit(pull_request.merge_commit_sha.as_deref().unwrap_or_default()).await?)
}
