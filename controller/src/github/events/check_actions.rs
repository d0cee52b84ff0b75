//! Handles the actions that users request on gridci's check runs: re-run and approve.

use std::error::Error;
use std::sync::Arc;

use gridci_engine::RerunSelection;
use gridci_proto::{CellNumber, RunId};

use super::Approvals;
use super::kind::EventKind;
use super::payloads::{Action, CheckPayload, parse_payload};
use crate::github::checks::{CheckAction, SUMMARY_SLOT, parse_external_id};
use crate::github::credentials::AppIdentity;
use crate::github::error::{GitHubError, Rejection, Result};
use crate::github::repositories::Repositories;
use crate::storage::Storage;
use crate::storage::db::github::deliveries::Delivery;
use crate::storage::db::github::triggers;
use crate::storage::db::reports;

/// The commands on runs that check run actions invoke.
pub trait RunCommands: Send + Sync + 'static {
    fn rerun(
        &self,
        run: RunId,
        selection: RerunSelection,
        actor: String,
    ) -> impl Future<Output = Result<(), CommandError>> + Send;

    /// Approves a cell that waits for an environment review, if `actor` is one of its reviewers.
    fn approve_cell(
        &self,
        run: RunId,
        cell: CellNumber,
        actor: String,
    ) -> impl Future<Output = Result<(), CommandError>> + Send;
}

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    /// The state of the run does not allow the command.
    #[error(transparent)]
    Rejected(Box<dyn Error + Send + Sync>),
    /// The command may succeed if it is retried.
    #[error(transparent)]
    Failed(Box<dyn Error + Send + Sync>),
}

pub struct CheckActionHandler {
    pub app: AppIdentity,
    pub repositories: Repositories,
    pub approvals: Approvals,
    pub storage: Arc<Storage>,
}

impl CheckActionHandler {
    /// Returns the payload of `delivery` if it is an event of a check run or suite of the App.
    pub(super) fn parse_app_check_event(&self, delivery: &Delivery) -> Option<CheckPayload> {
        let kind = EventKind::from_name(&delivery.event);
        if !matches!(kind, EventKind::CheckRun | EventKind::CheckSuite) {
            return None;
        }
        let payload: CheckPayload = parse_payload(&delivery.payload).ok()?;
        self.app.has_id(payload.check.app.as_ref()?.id).then_some(payload)
    }

    pub(super) async fn handle_event(
        &self,
        delivery: &Delivery,
        payload: CheckPayload,
        commands: &impl RunCommands,
    ) -> Result<()> {
        if !matches!(payload.action, Action::Rerequested | Action::CheckActionRequested) {
            return Ok(());
        }
        let repository = self.repositories.get(&delivery.repository).await?;
        if !repository.client.has_write_access(&payload.sender.login).await? {
            return Err(Rejection::NoWriteAccess(payload.sender.login).into());
        }
        match EventKind::from_name(&delivery.event) {
            EventKind::CheckSuite => {
                self.rerun_suite(repository.key.clone(), payload, commands).await
            }
            _ => self.handle_check_run_action(&repository.key, payload, commands).await,
        }
    }

    async fn rerun_suite(
        &self,
        repository: String,
        payload: CheckPayload,
        commands: &impl RunCommands,
    ) -> Result<()> {
        let sha = payload.check.head_sha;
        let triggers = self.storage.read(move |db| triggers::list_by_commit(db, &repository, &sha));
        for run in triggers.await?.into_iter().filter_map(|trigger| trigger.run) {
            let actor = payload.sender.login.clone();
            ignore_rejection(commands.rerun(run, RerunSelection::All, actor).await)?;
        }
        Ok(())
    }

    async fn handle_check_run_action(
        &self,
        repository: &str,
        payload: CheckPayload,
        commands: &impl RunCommands,
    ) -> Result<()> {
        let (actor, sha) = (payload.sender.login, payload.check.head_sha);
        let external_id = payload.check.external_id.unwrap_or_default();
        let build_unknown_check_error = || Rejection::UnknownCheck(external_id.clone());
        let (trigger_id, slot) =
            parse_external_id(&external_id).ok_or_else(build_unknown_check_error)?;
        let trigger = self.storage.read(move |db| triggers::find(db, trigger_id)).await?;
        let trigger = trigger
            .filter(|trigger| trigger.repository == repository && trigger.sha == sha)
            .ok_or_else(build_unknown_check_error)?;
        let action = payload
            .requested_action
            .and_then(|action| CheckAction::from_identifier(&action.identifier));
        let Some(run) = trigger.run else {
            let check = trigger.details.standalone_check.unwrap_or_default();
            if action != Some(CheckAction::Approve) || !check.is_approval_request {
                return Ok(());
            }
            return match self.approvals.approve_commit(repository, &sha, &actor).await {
                Err(GitHubError::Rejected(reason)) => {
                    ignore_rejection(Err(CommandError::Rejected(reason.into())))
                }
                result => result,
            };
        };
        let cells = self.storage.read(move |db| reports::list_cells(db, run)).await?;
        let cell = cells.iter().rfind(|cell| cell.position == slot).map(|cell| cell.number);
        let selection = match (action, cell) {
            (Some(CheckAction::Approve), Some(cell)) => {
                return ignore_rejection(commands.approve_cell(run, cell, actor).await);
            }
            (Some(CheckAction::RerunAll), _) => RerunSelection::All,
            (Some(CheckAction::RerunFailed), _) => RerunSelection::Failed,
            // GitHub's built-in "Re-run failed checks" sends this request for the summary check and
            // for each failed job.
            _ if slot == SUMMARY_SLOT => RerunSelection::Failed,
            (_, cell) => {
                RerunSelection::Job(cell.ok_or_else(build_unknown_check_error)?.to_string())
            }
        };
        ignore_rejection(commands.rerun(run, selection, actor).await)
    }
}

/// Treats a rejection as success, because a late or duplicate action must not be retried.
fn ignore_rejection(result: Result<(), CommandError>) -> Result<()> {
    match result {
        Ok(()) => {}
        Err(CommandError::Rejected(reason)) => {
            tracing::info!("a check run action is ignored: {reason}");
        }
        Err(CommandError::Failed(error)) => return Err(GitHubError::Command(error)),
    }
    Ok(())
}
