//! The runners: their enrolment, names, sessions and status, and administrative commands.

mod enrolment;
mod error;
mod identity;
mod registry;
mod sessions;
mod status;

use std::sync::Arc;
use std::time::Duration;

use gridci_engine::ManageRunnerError;
use gridci_proto::manage_runner_request::Kind;
use gridci_proto::{ManageRunnerRequest, Runner, RunnerId};

pub use self::enrolment::enrol_runner;
pub use self::error::{FleetError, SessionError};
use self::identity::revoke_runner;
pub use self::registry::SessionRegistry;
pub use self::sessions::RunnerSessions;
use self::status::FleetSnapshot;
pub use self::status::FleetStatus;
use crate::storage::db::{audit, runner_names, tokens};
use crate::storage::writer::{EngineTransaction, Writer};
use crate::storage::{self, Storage};

/// Revocations are polled, because `gridci token revoke` writes to the database from another
/// process.
const REVOCATION_POLL_INTERVAL: Duration = Duration::from_secs(2);

/// The administrator's operations on runners.
#[derive(Clone)]
pub struct Fleet {
    pub(super) storage: Arc<Storage>,
    pub(super) writer: Writer,
    pub(super) registry: SessionRegistry,
}

impl Fleet {
    pub async fn list_runners(&self) -> storage::Result<Vec<Runner>> {
        self.writer.query(|engine| engine.fleet().list_runners()).await
    }

    /// Returns the hosts with their jobs and utilization, and the queue.
    pub async fn get_status(&self) -> storage::Result<FleetStatus> {
        let snapshot = self.writer.query(FleetSnapshot::new).await?;
        self.storage.read(move |db| snapshot.into_status(db)).await
    }

    pub async fn manage_runner(
        &self,
        request: ManageRunnerRequest,
        actor: String,
    ) -> Result<(), FleetError> {
        let registry = self.registry.clone();
        let command = self.writer.call(move |transaction| {
            let runner_id = match apply_request(transaction, &request, &actor)? {
                Ok(runner_id) => runner_id,
                Err(error) => return Ok(Err(FleetError::NotFound(error))),
            };
            record_audit_entry(transaction, &request, &actor)?;
            if request.kind() == Kind::Revoke {
                tokens::delete_by_runner(transaction.db, &runner_id, transaction.now)?;
                let reason = format!("was revoked by {actor}");
                revoke_runner(transaction, &registry, &runner_id, &reason)?;
            }
            Ok(Ok(()))
        });
        command.await?
    }

    /// Revokes each runner whose token is revoked, until the future is dropped.
    pub async fn run_revocation_loop(self) {
        loop {
            // The driver logs a failed commit.
            if let Err(error) = self.apply_revocations().await
                && !error.is_unavailable()
            {
                tracing::error!("cannot check for revoked runners: {error}");
            }
            tokio::time::sleep(REVOCATION_POLL_INTERVAL).await;
        }
    }

    async fn apply_revocations(&self) -> storage::Result<()> {
        if !self.storage.read(tokens::has_revoked_runners).await? {
            return Ok(());
        }
        let registry = self.registry.clone();
        let revocation = self.writer.call(move |transaction| {
            for runner_id in tokens::take_revoked_runners(transaction.db)? {
                revoke_runner(transaction, &registry, &runner_id, "had its token revoked")?;
            }
            Ok(())
        });
        revocation.await
    }
}

/// Applies `request` to the engine, and returns the id of the runner that it names.
fn apply_request(
    transaction: &mut EngineTransaction,
    request: &ManageRunnerRequest,
    actor: &str,
) -> storage::Result<Result<RunnerId, ManageRunnerError>> {
    match (request.kind(), transaction.engine.fleet_mut().manage_runner(request, actor)) {
        // The engine has no entry for a disconnected host without jobs, but the host's credential
        // and stored name can still be revoked.
        (Kind::Revoke, Err(error @ ManageRunnerError::UnknownRunner { .. })) => {
            Ok(runner_names::find_runner_id(transaction.db, &request.runner)?.ok_or(error))
        }
        (_, result) => Ok(result),
    }
}

fn record_audit_entry(
    transaction: &EngineTransaction,
    request: &ManageRunnerRequest,
    actor: &str,
) -> storage::Result<()> {
    let action = match request.kind() {
        Kind::Drain => "runner.drain",
        Kind::Resume => "runner.resume",
        Kind::Unquarantine => "runner.unquarantine",
        Kind::Revoke => "runner.revoke",
    };
    let gpu = request.gpu.as_ref().map(|gpu| format!(": GPU {gpu}")).unwrap_or_default();
    let subject = format!("runner {}{gpu}", request.runner);
    audit::record_entry(transaction.db, actor, action, &subject, transaction.now)
}
