//! Starts exactly one single-job runner in Slurm or Kubernetes for each queued job.
//!
//! Each [reconciliation](reconciler) polls the clusters whose interval has elapsed, [plans](plan)
//! and commits on the driver thread, and then applies the plan to the clusters. A reconciliation is
//! idempotent and can be interrupted at any point.

mod backend;
mod error;
mod kubernetes;
mod launcher;
mod plan;
mod reconciler;
mod settings;
mod slurm;
mod state;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use gridci_proto::RunnerId;
use itertools::Itertools;
use tokio_util::task::AbortOnDropHandle;

pub use self::error::SettingsError;
use self::launcher::{LaunchStore, Launcher};
pub use self::reconciler::ReconcileSignal;
use self::reconciler::Reconciler;
pub use self::settings::Settings;
use crate::storage::db::launches;
use crate::storage::writer::{EngineTransaction, Writer};
use crate::storage::{self, Storage};

/// Validates the settings of all launchers. `public_url` is the default for a launcher's `url`.
pub fn validate_settings(
    settings: &[Settings],
    public_url: Option<&str>,
) -> Result<(), SettingsError> {
    create_launchers(settings, public_url, "").map(drop)
}

/// Spawns the reconciliation loop, which runs until the returned handle is dropped. Returns `None`
/// if no launcher is configured.
pub fn spawn_launchers(
    settings: &[Settings],
    public_url: Option<&str>,
    storage: Arc<Storage>,
    writer: Writer,
    signal: ReconcileSignal,
) -> Option<AbortOnDropHandle<()>> {
    let launchers = create_launchers(settings, public_url, &storage.keys.sign("launchers", ""))
        .inspect_err(|error| tracing::error!("{error}"))
        .ok()
        .filter(|launchers| !launchers.is_empty())?;
    let reconciler = Reconciler::new(launchers, LaunchStore { storage, writer });
    Some(AbortOnDropHandle::new(tokio::spawn(reconciler.run_loop(signal))))
}

/// Handles the connection of a launched runner. It is assigned a job only on its first connection,
/// regardless of its `Hello`, because that job may have read the runner's credential.
pub fn handle_runner_connection(
    transaction: &mut EngineTransaction,
    launch: &str,
    runner_id: &RunnerId,
) -> storage::Result<()> {
    if let Some((requirements_key, false)) = launches::find(transaction.db, launch)? {
        let assignment =
            transaction.engine.fleet_mut().assign_to_launched_runner(runner_id, &requirements_key);
        let mismatch_reason = assignment.err().map(|mismatch| mismatch.to_string());
        launches::mark_joined(transaction.db, launch, mismatch_reason)?;
    }
    transaction.engine.fleet_mut().drain_runner(runner_id);
    Ok(())
}

/// Creates the configured launchers. `deployment_id` distinguishes this deployment's jobs from
/// those of other deployments in the same cluster.
fn create_launchers(
    settings: &[Settings],
    public_url: Option<&str>,
    deployment_id: &str,
) -> Result<Vec<Launcher>, SettingsError> {
    if let Some(name) = settings.iter().map(|settings| &settings.name).duplicates().next() {
        return Err(SettingsError::DuplicateName(name.clone()));
    }
    let create_launcher = |settings: &Settings| {
        Launcher::open(settings, public_url, deployment_id)
            .map_err(|cause| SettingsError::InvalidLauncher { name: settings.name.clone(), cause })
    };
    settings.iter().map(create_launcher).collect()
}
