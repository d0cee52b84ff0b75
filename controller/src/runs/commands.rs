//! Cancels, re-runs and approves runs. The caller checks access to the run first.

use std::io;
use std::sync::Arc;

use gridci_engine::model::CancelRequest;
use gridci_engine::{ApprovalError, RerunError, RerunSelection, StoredRun};
use gridci_proto::{CellNumber, RunId};

use super::queries::{QueryError, load_authorized_run};
use crate::auth::Principal;
use crate::github::{self, TrustRules};
use crate::storage::db::github::triggers;
use crate::storage::db::{Connection, audit, runs, secrets, sources};
use crate::storage::writer::{EngineTransaction, Writer};
use crate::storage::{self, Storage, StorageError};

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error(transparent)]
    Rejected(#[from] Rejection),
    #[error(transparent)]
    Query(#[from] QueryError),
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error(transparent)]
    Blob(io::Error),
    #[error("{0:#}")]
    Internal(anyhow::Error),
}

/// The reason why a command does not apply to a run in its current state.
#[derive(Debug, thiserror::Error)]
pub enum Rejection {
    #[error("run {run} has already ended: {conclusion}")]
    AlreadyEnded { run: RunId, conclusion: &'static str },
    #[error("run {0} has not ended; cancel it with `gridci cancel {0}`")]
    NotEnded(RunId),
    #[error("run {0} belongs to a `gridci run` process; press Ctrl-C in its terminal to cancel it")]
    OwnedByLocalRun(RunId),
    #[error("cannot re-run run {run}: {reason}")]
    Rerun { run: RunId, reason: RerunRejection },
    #[error(transparent)]
    Approval(ApprovalError),
}

#[derive(Debug, thiserror::Error)]
pub enum RerunRejection {
    #[error("it was deleted")]
    Deleted,
    #[error("it was imported, or belongs to a `gridci run`, so its code is not stored")]
    OtherOwner,
    #[error("retention has removed its code")]
    SourceExpired,
    #[error("the controller is no longer connected to GitHub")]
    GitHubDisconnected,
    #[error("its secrets were erased when it ended; submit it again")]
    SecretsErased,
    #[error(transparent)]
    SecretsUnreadable(StorageError),
    #[error(transparent)]
    Engine(RerunError),
}

#[derive(Clone)]
pub struct Commands {
    pub(super) storage: Arc<Storage>,
    pub(super) writer: Writer,
    /// The name of this process's lock. Only its runs can be cancelled or re-run.
    pub(super) owner: Arc<str>,
    /// `None` if the deployment is not connected to GitHub.
    pub(super) trust_rules: Option<TrustRules>,
}

impl Commands {
    pub async fn cancel_run(
        &self,
        principal: &Principal,
        run: RunId,
        is_forced: bool,
    ) -> Result<(), CommandError> {
        let actor = principal.name.clone();
        let cancellation = self.writer.call(move |transaction| {
            let request = CancelRequest { is_forced, reason: format!("cancelled by {actor}") };
            let is_active = transaction.engine.cancel_run(run, request);
            if is_active {
                let subject = format!("run {run}{}", if is_forced { ": by force" } else { "" });
                audit::record_entry(
                    transaction.db,
                    &actor,
                    "run.cancel",
                    &subject,
                    transaction.now,
                )?;
            }
            Ok(is_active)
        });
        if cancellation.await? {
            return Ok(());
        }
        let report = load_authorized_run(&self.storage, &self.owner, principal, run).await?;
        Err(CommandError::Rejected(match report.conclusion().as_str() {
            Some(conclusion) => Rejection::AlreadyEnded { run, conclusion },
            None => Rejection::OwnedByLocalRun(run),
        }))
    }

    pub async fn rerun(
        &self,
        run: RunId,
        selection: RerunSelection,
        actor: String,
    ) -> Result<(), CommandError> {
        let commands = self.clone();
        let rerun = self
            .writer
            .call(move |transaction| commands.start_rerun(transaction, run, &selection, &actor));
        Ok(rerun.await?.map_err(|reason| Rejection::Rerun { run, reason })?)
    }

    /// Approves the jobs of `run` that wait for an environment review, or only `cell` if it is set.
    pub async fn approve_run(
        &self,
        run: RunId,
        cell: Option<CellNumber>,
        actor: String,
        is_admin: bool,
    ) -> Result<(), CommandError> {
        let approval = self.writer.call(move |transaction| {
            let can_approve = |reviewers: &[String]| {
                is_admin || reviewers.iter().any(|name| name.eq_ignore_ascii_case(&actor))
            };
            let approval = transaction.engine.approve_cells(run, cell, can_approve);
            if approval.is_ok() {
                let job = cell.map(|cell| format!(": job {cell}")).unwrap_or_default();
                let subject = format!("run {run}{job}");
                audit::record_entry(
                    transaction.db,
                    &actor,
                    "run.approve",
                    &subject,
                    transaction.now,
                )?;
            }
            Ok(approval)
        });
        Ok(approval.await?.map_err(Rejection::Approval)?)
    }

    fn start_rerun(
        &self,
        transaction: &mut EngineTransaction,
        run: RunId,
        selection: &RerunSelection,
        actor: &str,
    ) -> storage::Result<Result<(), RerunRejection>> {
        let db = transaction.db;
        let ended_run = if transaction.engine.is_run_active(run) {
            None
        } else {
            match self.load_ended_run(db, run)? {
                Ok(ended_run) => Some(ended_run),
                Err(rejection) => return Ok(Err(rejection)),
            }
        };
        let refreshed_state =
            ended_run.as_ref().map(|ended_run| (ended_run.spec.clone(), ended_run.secrets.clone()));
        if let Err(error) = transaction.engine.start_rerun(run, ended_run, selection, actor) {
            return Ok(Err(RerunRejection::Engine(error)));
        }
        if let Some((spec, run_secrets)) = refreshed_state {
            runs::replace_spec(db, run, &spec)?;
            runs::save_secrets(db, &self.storage.keys, run, &run_secrets)?;
        }
        triggers::reopen(db, run)?;
        let subject = match selection {
            RerunSelection::All => format!("run {run}"),
            RerunSelection::Failed => format!("run {run}: the failed jobs"),
            RerunSelection::Job(job) => format!("run {run}: job {job}"),
        };
        audit::record_entry(db, actor, "run.rerun", &subject, transaction.now)?;
        Ok(Ok(()))
    }

    /// Loads the ended `run` in the state in which the engine re-runs it.
    fn load_ended_run(
        &self,
        db: &Connection,
        run: RunId,
    ) -> storage::Result<Result<StoredRun, RerunRejection>> {
        let Some((repository, owner)) = runs::find(db, run)? else {
            return Ok(Err(RerunRejection::Deleted));
        };
        if owner != *self.owner {
            return Ok(Err(RerunRejection::OtherOwner));
        }
        if !sources::is_stored(db, run)? {
            return Ok(Err(RerunRejection::SourceExpired));
        }
        let mut ended_run = runs::load(db, &self.storage.keys, run)?;
        Ok(self.refresh_secrets(db, &repository, &mut ended_run).map(|()| ended_run))
    }

    /// Loads the current secrets into `run`, so that a re-run uses a corrected secret, together
    /// with the current rules that protect them.
    fn refresh_secrets(
        &self,
        db: &Connection,
        repository: &str,
        run: &mut StoredRun,
    ) -> Result<(), RerunRejection> {
        let github_context = &run.spec.github;
        let Some(trust_policy) = &mut run.spec.trust_policy else {
            let has_erased_secrets = github_context.get("secret_source").to_text() != "None";
            return if has_erased_secrets { Err(RerunRejection::SecretsErased) } else { Ok(()) };
        };
        let trust_rules = self.trust_rules.as_ref().ok_or(RerunRejection::GitHubDisconnected)?;
        trust_policy.environments =
            trust_rules.get_protections(repository, &github_context.get("ref").to_text());
        let trust_policy = trust_rules.restrict_policy(trust_policy.clone());
        run.secrets = secrets::load_run_secrets(db, &self.storage.keys, repository, &trust_policy)
            .map_err(RerunRejection::SecretsUnreadable)?;
        Ok(())
    }
}

impl github::RunCommands for Commands {
    async fn rerun(
        &self,
        run: RunId,
        selection: RerunSelection,
        actor: String,
    ) -> Result<(), github::CommandError> {
        Ok(Commands::rerun(self, run, selection, actor).await?)
    }

    async fn approve_cell(
        &self,
        run: RunId,
        cell: CellNumber,
        actor: String,
    ) -> Result<(), github::CommandError> {
        Ok(self.approve_run(run, Some(cell), actor, false).await?)
    }
}

impl From<CommandError> for github::CommandError {
    fn from(error: CommandError) -> Self {
        match error {
            CommandError::Rejected(rejection) => Self::Rejected(rejection.into()),
            error => Self::Failed(error.into()),
        }
    }
}
