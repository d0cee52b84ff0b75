//! Deletes a run, or only its logs, on a user's request.

use std::sync::Arc;

use gridci_proto::RunId;

use super::commands::{CommandError, Rejection};
use super::queries::authorize_run;
use crate::auth::Principal;
use crate::github::ChangedRuns;
use crate::storage::db::github::triggers;
use crate::storage::db::{audit, deletion, runs};
use crate::storage::writer::{EngineTransaction, Writer};
use crate::storage::{self, Storage};

#[derive(Clone)]
pub struct RunDeletion {
    pub(super) storage: Arc<Storage>,
    pub(super) writer: Writer,
    pub(super) changed_runs: ChangedRuns,
}

impl RunDeletion {
    /// Deletes `run`, or only its logs if `is_logs_only`. The logs are deleted first, so that an
    /// interrupted call can be retried.
    pub async fn delete_run(
        &self,
        principal: &Principal,
        run: RunId,
        is_logs_only: bool,
    ) -> Result<(), CommandError> {
        authorize_run(&self.storage, principal, run).await?;
        self.storage.run_blocking(Storage::cancel_orphaned_runs).await?;
        let audit_action = if is_logs_only { "run.delete-logs" } else { "run.delete" };
        self.delete_logs(run, principal.name.clone(), audit_action).await?;
        if !is_logs_only {
            self.delete_rows_and_artifacts(run).await?;
        }
        self.changed_runs.mark_changed([run]);
        Ok(self.storage.run_blocking(|storage| storage.database.truncate_journal()).await?)
    }

    async fn delete_logs(
        &self,
        run: RunId,
        actor: String,
        audit_action: &'static str,
    ) -> Result<(), CommandError> {
        let last_cell =
            self.update_ended_run(run, move |&EngineTransaction { db, now, .. }| {
                audit::record_entry(db, &actor, audit_action, &format!("run {run}"), now)?;
                // The GitHub check runs quote the failure causes, so they must be updated.
                triggers::reopen_if_latest(db, run)?;
                deletion::delete_log_text(db, run, now)
            });
        self.storage.blobs.remove_logs(run, last_cell.await?).await.map_err(CommandError::Blob)
    }

    async fn delete_rows_and_artifacts(&self, run: RunId) -> Result<(), CommandError> {
        let blobs = &self.storage.blobs;
        // Garbage collection cannot find a git store of format 8 after the run's spec is deleted.
        let spec = self.storage.read(move |db| runs::load_spec(db, run)).await?;
        let source = spec.map(|spec| spec.source).unwrap_or_default();
        let migration = self.storage.git_stores.migrate_shallow_store(&source).await;
        migration.map_err(|error| CommandError::Internal(error.into()))?;
        let unused_blobs = self.update_ended_run(run, move |&EngineTransaction { db, .. }| {
            let unused_blobs = deletion::mark_deleted(db, run)?;
            if !triggers::is_open(db, run)? {
                deletion::purge_run(db, run)?;
            }
            Ok(unused_blobs)
        });
        blobs.discard(unused_blobs.await?).await;
        blobs.remove_empty_directory(&format!("artifacts/{run}")).await;
        Ok(())
    }

    /// Runs `update` only if `run` has ended. The check and `update` share one transaction.
    async fn update_ended_run<T: Send + 'static>(
        &self,
        run: RunId,
        update: impl FnOnce(&EngineTransaction) -> storage::Result<T> + Send + 'static,
    ) -> Result<T, CommandError> {
        let update_result = self.writer.call(move |transaction| {
            // The database does not yet reflect a re-run that started in the same transaction.
            let has_ended =
                !transaction.engine.is_run_active(run) && deletion::has_ended(transaction.db, run)?;
            has_ended.then(|| update(transaction)).transpose()
        });
        Ok(update_result.await?.ok_or(Rejection::NotEnded(run))?)
    }
}
