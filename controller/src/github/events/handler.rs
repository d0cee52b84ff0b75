//! Resolves each delivery to a commit and a ref, and detects duplicate and stale events.

use std::sync::Arc;

use gridci_engine::model::CancelRequest;

use super::kind::EventKind;
use super::payloads::{
    Action, Deployment, DeploymentPayload, MergeGroup, MergeGroupPayload, PushPayload, RefPayload,
    ReleasePayload, WorkflowRunPayload, parse_payload,
};
use super::trigger_event::TriggerEvent;
use super::{
    CheckActionHandler, DeliveryOutcome, NULL_SHA, PullRequestHandler, RunCommands, RunStarter,
};
use crate::github::credentials::AppIdentity;
use crate::github::error::{Rejection, Result};
use crate::github::mirror::{CommitRange, Mirror, Mirrors};
use crate::github::settings::{ForkEvent, Settings};
use crate::storage::db::github::deliveries::Delivery;
use crate::storage::db::github::ref_states::{self, RefState};
use crate::storage::db::github::triggers;
use crate::storage::writer::Writer;

/// The maximum depth of a chain of `workflow_run` events, the same as on GitHub.
const MAX_CHAIN_DEPTH: u64 = 3;

pub struct EventHandler {
    pub check_actions: CheckActionHandler,
    pub pull_requests: PullRequestHandler,
    pub app: AppIdentity,
    pub settings: Arc<Settings>,
    pub mirrors: Mirrors,
    pub run_starter: Arc<RunStarter>,
    pub writer: Writer,
}

impl EventHandler {
    pub(super) async fn handle_delivery(
        &self,
        delivery: &Delivery,
        commands: &impl RunCommands,
    ) -> Result<DeliveryOutcome> {
        if let Some(payload) = self.check_actions.parse_app_check_event(delivery) {
            self.check_actions.handle_event(delivery, payload, commands).await?;
            return Ok(DeliveryOutcome::Completed);
        }
        let mirror = &self.mirrors.open(&delivery.repository).await?;
        let event = TriggerEvent::from_delivery(delivery);
        let event = match event.kind() {
            EventKind::PullRequest
            | EventKind::PullRequestReview
            | EventKind::PullRequestReviewComment => {
                return self.pull_requests.handle_event(mirror, delivery, event).await;
            }
            EventKind::Push => self.resolve_push(mirror, event).await?,
            EventKind::MergeGroup => self.resolve_merge_group(mirror, event).await?,
            EventKind::WorkflowRun => self.resolve_workflow_run(mirror, event).await?,
            EventKind::WorkflowDispatch | EventKind::Create => {
                let RefPayload { name } = parse_payload(&event.payload)?;
                Some(event.resolve_ref(mirror, &name).await?)
            }
            EventKind::Release => resolve_release(mirror, event).await?,
            EventKind::Deployment | EventKind::DeploymentStatus => {
                Some(resolve_deployment(mirror, event).await?)
            }
            _ => Some(event.resolve_default_branch(mirror).await?),
        };
        if let Some(event) = event.filter(|event| !event.is_self_triggered(&self.app)) {
            self.run_starter.start_runs(mirror, &event).await?;
        }
        Ok(DeliveryOutcome::Completed)
    }

    async fn resolve_push(
        &self,
        mirror: &Mirror,
        event: TriggerEvent,
    ) -> Result<Option<TriggerEvent>> {
        let PushPayload { git_ref, before_sha, after_sha } = parse_payload(&event.payload)?;
        let current_id = mirror.refs.ids.get(&git_ref).map_or(NULL_SHA, String::as_str);
        let [repository, subject, value, current_value] =
            [&mirror.repository.key, &git_ref, &after_sha, current_id].map(str::to_owned);
        let ref_state = self.writer.call(move |transaction| {
            ref_states::record_ref_state(
                transaction.db,
                &repository,
                &subject,
                &value,
                &current_value,
            )
        });
        let RefState { key, is_stale } = ref_state.await?;
        if after_sha == NULL_SHA {
            return Ok(None);
        }
        let commit = mirror.fetch_commit(&after_sha).await?;
        let is_new_ref = before_sha == NULL_SHA;
        let base_commit = if is_new_ref {
            let default_branch = mirror.get_default_branch().ok();
            default_branch.filter(|(name, _)| **name != git_ref).map(|(_, id)| id.clone())
        } else {
            Some(before_sha)
        };
        Ok(Some(TriggerEvent {
            key,
            is_stale,
            changes: base_commit.map(|base| CommitRange {
                base,
                head: commit.clone(),
                should_use_merge_base: is_new_ref,
            }),
            tag: git_ref.strip_prefix("refs/tags/").map(str::to_owned),
            branch: git_ref.strip_prefix("refs/heads/").map(str::to_owned),
            ..event.with_commit(&git_ref, commit)
        }))
    }

    async fn resolve_merge_group(
        &self,
        mirror: &Mirror,
        event: TriggerEvent,
    ) -> Result<Option<TriggerEvent>> {
        let MergeGroupPayload { action, merge_group } = parse_payload(&event.payload)?;
        let MergeGroup { head_ref, head_sha, base_ref } = merge_group;
        if action == Action::Destroyed {
            self.cancel_merge_group_runs(mirror.repository.key.clone(), head_sha).await?;
            return Ok(None);
        }
        // The `destroyed` event may have been delivered first.
        if mirror.refs.ids.get(&head_ref) != Some(&head_sha) {
            return Ok(None);
        }
        let branch = Some(base_ref.trim_start_matches("refs/heads/").to_owned());
        let commit = mirror.fetch_commit(&head_sha).await?;
        Ok(Some(TriggerEvent { branch, key: head_sha, ..event.with_commit(&head_ref, commit) }))
    }

    async fn cancel_merge_group_runs(&self, repository: String, sha: String) -> Result<()> {
        let cancellation = self.writer.call(move |transaction| {
            for trigger in triggers::list_by_commit(transaction.db, &repository, &sha)? {
                let (event_name, _) = trigger.event_key.split_once(' ').unwrap_or_default();
                if let (EventKind::MergeGroup, Some(run)) =
                    (EventKind::from_name(event_name), trigger.run)
                {
                    let reason = "it has left the merge queue".into();
                    transaction.engine.cancel_run(run, CancelRequest { is_forced: false, reason });
                }
            }
            Ok(())
        });
        Ok(cancellation.await?)
    }

    async fn resolve_workflow_run(
        &self,
        mirror: &Mirror,
        event: TriggerEvent,
    ) -> Result<Option<TriggerEvent>> {
        let WorkflowRunPayload { workflow_run: run } = parse_payload(&event.payload)?;
        let is_from_fork = run.head_repository.is_fork;
        if run.depth >= MAX_CHAIN_DEPTH
            || (is_from_fork && !self.settings.fork_events.contains(&ForkEvent::WorkflowRun))
        {
            return Ok(None);
        }
        let event = event.resolve_default_branch(mirror).await?;
        Ok(Some(TriggerEvent { is_from_fork, branch: Some(run.head_branch), ..event }))
    }
}

async fn resolve_release(mirror: &Mirror, event: TriggerEvent) -> Result<Option<TriggerEvent>> {
    let ReleasePayload { release } = parse_payload(&event.payload)?;
    // A draft release has no tag yet.
    if release.is_draft {
        return Ok(None);
    }
    event.resolve_ref(mirror, &format!("refs/tags/{}", release.tag_name)).await.map(Some)
}

/// Resolves a deployment event, and verifies that its commit is in the history of its ref. A
/// deployment can specify any commit on GitHub, including a fork's, with any ref.
async fn resolve_deployment(mirror: &Mirror, event: TriggerEvent) -> Result<TriggerEvent> {
    let DeploymentPayload { deployment } = parse_payload(&event.payload)?;
    let Deployment { id, ref_name: name, sha } = deployment;
    let ref_ids = &mirror.refs.ids;
    let (git_ref, tips) = match mirror.refs.qualify_name(&name).filter(|_| name != sha) {
        Some(git_ref) => (git_ref.clone(), Vec::from_iter(ref_ids.get(&git_ref).cloned())),
        None if !name.is_empty() && sha.starts_with(&name) => {
            (format!("refs/deployments/{id}"), ref_ids.values().cloned().collect())
        }
        None => return Err(Rejection::DeploymentRefNotFound(name).into()),
    };
    if !mirror.is_in_history(&sha, &tips).await? {
        return Err(Rejection::DeploymentCommitNotInRef { sha, name }.into());
    }
    Ok(event.with_commit(&git_ref, mirror.fetch_commit(&sha).await?))
}
