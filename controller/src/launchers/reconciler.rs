//! The loop that reconciles the clusters' jobs with the engine's queue.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use gridci_common::{lock_mutex, now};
use gridci_lang::request::Request;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use super::launcher::{LaunchStore, Launcher, StartFailure};
use super::plan::{LauncherPlan, TOKEN_LIFETIME, compute_plan};
use super::state::LauncherState;
use crate::storage::Result;
use crate::storage::db::launches::{self, Launch};
use crate::storage::writer::EngineTransaction;

/// Minimum interval between reconciliations, which batches the changes of a busy engine.
const MIN_RECONCILE_INTERVAL: Duration = Duration::from_millis(500);
/// Reconciliation interval while jobs are queued, because a backoff can expire without an event.
const RECONCILE_INTERVAL: Duration = Duration::from_secs(2);

/// Requests a reconciliation, because a cell has changed or a launched runner has disconnected.
#[derive(Clone, Default)]
pub struct ReconcileSignal(Arc<Notify>);

impl ReconcileSignal {
    pub fn notify(&self) {
        self.0.notify_one();
    }
}

pub struct Reconciler {
    launchers: Vec<Launcher>,
    /// The state of each launcher, shared with the plan_request request on the driver thread.
    states: Arc<Mutex<Vec<LauncherState>>>,
    store: LaunchStore,
}

impl Reconciler {
    pub fn new(launchers: Vec<Launcher>, store: LaunchStore) -> Self {
        let states = launchers.iter().map(|launcher| LauncherState::new(launcher.settings.clone()));
        Self { states: Arc::new(Mutex::new(states.collect())), launchers, store }
    }

    pub async fn run_loop(mut self, signal: ReconcileSignal) {
        loop {
            let should_retry = self.reconcile_launches().await.unwrap_or_else(|error| {
                // The driver logs a failed commit.
                if !error.is_unavailable() {
                    tracing::error!("cannot plan the launches: {error}");
                }
                true
            });
            sleep(MIN_RECONCILE_INTERVAL).await;
            let poll_times = self.launchers.iter().map(|launcher| launcher.next_poll_at);
            let retry_time = should_retry.then(|| Instant::now() + RECONCILE_INTERVAL);
            let Some(deadline) = poll_times.chain(retry_time).min() else { return };
            let _ = timeout_at(deadline, signal.0.notified()).await;
        }
    }

    /// Runs one reconciliation. Returns true if a job that a launcher could serve is queued.
    async fn reconcile_launches(&mut self) -> Result<bool> {
        let listings = join_all(self.launchers.iter_mut().map(Launcher::poll_jobs)).await;
        let states = self.states.clone();
        let plan_request = self.store.writer.call(move |transaction| {
            let mut states = lock_mutex(&states);
            for (state, listing) in states.iter_mut().zip(listings) {
                if let Some(listing) = listing {
                    state.record_listing(listing);
                }
            }
            compute_and_record_plan(transaction, &mut states)
        });
        let (plans, has_queued_jobs) = plan_request.await?;
        let operations = (self.launchers.iter_mut().zip(plans))
            .map(|(launcher, plan)| launcher.apply_plan(plan, &self.store));
        let failures = join_all(operations).await;
        for (state, failures) in lock_mutex(&self.states).iter_mut().zip(failures) {
            for StartFailure { launch, error } in failures {
                let reason = error.to_string();
                state.record_failed_start(&launch.name, &launch.requirements_key, &reason, now());
            }
        }
        Ok(has_queued_jobs)
    }
}

/// Computes the plan and applies it to the database. Returns each launcher's cluster operations,
/// and whether a job that a launcher could serve is queued. Runs on the driver thread, so that no
/// runner can join while its launch is being cancelled.
fn compute_and_record_plan(
    transaction: &mut EngineTransaction,
    states: &mut [LauncherState],
) -> Result<(Vec<LauncherPlan>, bool)> {
    let (db, now, fleet) = (transaction.db, transaction.now, transaction.engine.fleet());
    let attach_status = |launch: Launch| {
        let runner_status = launch.runner_id.as_ref().map(|id| fleet.get_runner_status(id));
        (launch, runner_status.unwrap_or_default())
    };
    let launches = launches::list_all(db)?.into_iter().map(attach_status).collect();
    let demand = fleet.compute_demand(|request| is_served(states, request));
    let plan = compute_plan(states, launches, &demand, now);
    for (launch, reason) in plan.ended_launches {
        tracing::info!("launcher {}: {} {reason}", launch.launcher, launch.name);
        launches::delete(db, &launch.name)?;
        if let Some(runner_id) = launch.runner_id.filter(|_| launch.has_joined) {
            transaction.engine.fleet_mut().expire_runner_leases(&runner_id, &reason);
        }
    }
    for name in plan.extended_launches {
        launches::extend_token(db, &name, now + TOKEN_LIFETIME)?;
    }
    let engine = &mut transaction.engine;
    engine.fleet_mut().set_launch_statuses(plan.statuses, |request| is_served(states, request));
    Ok((plan.launcher_plans, !demand.is_empty()))
}

fn is_served(states: &[LauncherState], request: &Request) -> bool {
    states.iter().any(|state| state.can_serve(request))
}
