//! The entry points of the engine: events and queries for runs, and the scheduling loop. Those for
//! runners are in [`Fleet`] and [`FleetMut`].

mod deadlines;
mod demand;
mod fleet;
mod fleet_mut;
mod restore;
mod wait_reasons;

#[cfg(test)]
mod fault_tests;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use gridci_lang::Bundle;
use gridci_proto::{
    Acknowledgement, CellKey, CellNumber, Conclusion, Report, RunId, RunnerId, Stop, stop,
};
use gridci_report::format::format_duration;

use crate::graph::{Graph, permissions};
use crate::history::History;
use crate::lifecycle::{
    RunContext, approval, cancellation, completion, expansion, lease, ranking, rerun, run_task,
};
use crate::model::{CancelRequest, Cell, Phase, RunSecrets, Spec, StoredRunner};
use crate::scheduling::placement::explain_wait;
use crate::state::SharedState;
use crate::{
    ApprovalError, Effect, EngineConfig, Output, RerunError, RerunSelection, ScheduleSnapshot,
};

pub use demand::{Demand, LaunchRequirements, MAX_LAUNCHED_RUNNERS};
pub use fleet::{Fleet, QueuedGroup, RunnerStatus, RunningJob};
pub use fleet_mut::{FleetMut, ManageRunnerError};
pub use restore::StoredRun;
pub use wait_reasons::WaitReason;

/// The state of all unfinished runs and of the runners.
pub struct Engine {
    /// Timeouts count from this time at the earliest, which excludes controller downtime.
    started_at: DateTime<Utc>,
    runs: BTreeMap<RunId, Graph>,
    shared: SharedState,
}

impl Engine {
    /// Restores the engine from unfinished runs. Also returns the ids of the runs whose stored
    /// state is inconsistent.
    pub fn new(
        config: EngineConfig,
        stored_runs: Vec<StoredRun>,
        runners: Vec<StoredRunner>,
        now: DateTime<Utc>,
    ) -> (Self, Vec<RunId>) {
        let mut shared = SharedState { config, now, ..SharedState::default() };
        runners.into_iter().for_each(|runner| shared.placement.restore_runner(runner, now));
        let (mut runs, mut invalid_runs) = (BTreeMap::new(), Vec::new());
        for run in stored_runs {
            let id = run.id;
            match run.into_graph() {
                Some(graph) => drop(runs.insert(id, graph)),
                None => invalid_runs.push(id),
            }
        }
        restore::restore_shared_state(&mut shared, &runs);
        (Self { started_at: now, runs, shared }, invalid_runs)
    }

    pub fn set_time(&mut self, now: DateTime<Utc>) {
        self.shared.now = now;
    }

    pub fn fleet(&self) -> Fleet<'_> {
        Fleet { engine: self }
    }

    pub fn fleet_mut(&mut self) -> FleetMut<'_> {
        FleetMut { engine: self }
    }

    pub fn submit_run(
        &mut self,
        run: RunId,
        spec: Spec,
        bundle: Bundle,
        secrets: RunSecrets,
        history: History,
    ) {
        self.runs.insert(run, Graph::new(spec.into(), bundle, secrets, history));
        self.update_run(run, expansion::start_run);
    }

    /// Cancels `run`. Returns false if the run is not active in this engine.
    pub fn cancel_run(&mut self, run: RunId, cancel: CancelRequest) -> bool {
        self.update_run(run, |context| cancellation::cancel_cell(context, CellNumber::ROOT, cancel))
            .is_some()
    }

    /// Approves the cells of `run` that await approval, or only `cell_filter` if set, for which
    /// `is_authorized` accepts the environment's reviewers. Fails if no cell was approved.
    pub fn approve_cells(
        &mut self,
        run: RunId,
        cell_filter: Option<CellNumber>,
        is_authorized: impl Fn(&[String]) -> bool,
    ) -> Result<(), ApprovalError> {
        self.update_run(run, |context| approval::approve_cells(context, cell_filter, is_authorized))
            .ok_or(ApprovalError::RunNotActive(run))?
    }

    /// Starts new attempts of the cells in `selection`. `stored_run` is required only if the run
    /// has finished.
    pub fn start_rerun(
        &mut self,
        run: RunId,
        stored_run: Option<StoredRun>,
        selection: &RerunSelection,
        actor: &str,
    ) -> Result<(), RerunError> {
        if let Some(stored_run) = stored_run {
            self.runs.insert(run, stored_run.into_graph().ok_or(RerunError::InconsistentRun)?);
        }
        self.update_run(run, |context| rerun::start_rerun(context, selection, actor))
            .ok_or(RerunError::RunNotActive(run))?
    }

    /// Applies and acknowledges `report`, or revokes its job if `runner` does not hold the lease.
    pub fn apply_report(&mut self, runner: &RunnerId, report: Report) {
        let job_key = report.key.unwrap_or_default();
        let key = CellKey::from(job_key);
        let leased_cell = self.get_leased_cell(key);
        let Some(cell) = leased_cell.filter(|cell| cell.state.runner_id.as_ref() == Some(runner))
        else {
            let (kind, reason) = (stop::Kind::Revoke.into(), "its lease has ended".into());
            let stop = Stop { key: Some(job_key), kind, reason };
            return self.shared.push_effect(runner.clone(), Effect::Stop(stop));
        };
        // An out-of-order report is not applied, so only the last applied report is acknowledged.
        let last_number = cell.state.last_report_number;
        let number = if report.number > last_number + 1 { last_number } else { report.number };
        let acknowledgement = Acknowledgement { key: Some(job_key), number };
        self.shared.push_effect(runner.clone(), Effect::Acknowledge(acknowledgement));
        self.update_run(key.run, |context| lease::apply_report(context, key.cell, report));
    }

    /// Returns the next time at which [`drain_output`](Self::drain_output) must be called even if
    /// no event occurs.
    pub fn get_next_deadline(&self) -> Option<DateTime<Utc>> {
        let lease_deadline = deadlines::get_lease_deadline(self).map(|(deadline, _)| deadline);
        let queue_deadline = deadlines::get_queue_deadline(self).map(|(deadline, _)| deadline);
        lease_deadline.into_iter().chain(queue_deadline).min()
    }

    /// Handles expired deadlines, assigns cells to free slots, and returns all output since the
    /// last call.
    pub fn drain_output(&mut self) -> Output {
        loop {
            if let Some(run) = self.shared.unranked_runs.pop_first() {
                self.update_run(run, ranking::rank_cells);
            } else if let Some(runner) = deadlines::find_timed_out_runner(self) {
                let timeout = format_duration(self.shared.config.lease_timeout);
                self.end_leases(&runner, &format!("was unreachable for {timeout}"));
            } else if let Some((key, allocation)) =
                self.shared.placement.place_next_cell(self.shared.now)
            {
                self.update_run(key.run, |context| {
                    lease::assign_cell(context, key.cell, allocation)
                });
            } else if let Some(key) = deadlines::find_timed_out_cell(self) {
                let timeout = format_duration(self.shared.config.queue_timeout);
                self.fail_queued_cell(key, &format!("timed out in the queue after {timeout}: "));
            } else if self.shared.config.is_fleet_fixed
                && let Some(key) = self.shared.placement.find_unservable_cell()
            {
                self.fail_queued_cell(key, "");
            } else {
                return self.shared.take_output();
            }
        }
    }

    pub fn is_run_active(&self, run: RunId) -> bool {
        self.runs.contains_key(&run)
    }

    /// Returns the `Spec` of the cell's run, or `None` if no runner holds a lease for `key`.
    pub fn get_leased_spec(&self, key: CellKey) -> Option<Arc<Spec>> {
        self.get_leased_cell(key).map(|_| self.runs[&key.run].spec.clone())
    }

    /// Returns `(scope, can_write)` for each scope of the `GITHUB_TOKEN` of the leased cell `key`.
    pub fn get_token_scopes(&self, key: CellKey) -> Option<Vec<(&'static str, bool)>> {
        self.get_leased_cell(key)?;
        permissions::resolve_token_scopes(&self.runs[&key.run], key.cell)
    }

    /// Returns the wait reason of each cell of `run` whose reason is not stored because it depends
    /// on the fleet or on paired cells.
    pub fn get_wait_reasons(&self, run: RunId) -> HashMap<CellNumber, WaitReason> {
        let list_reasons = |graph| wait_reasons::list_wait_reasons(graph, &self.shared);
        self.runs.get(&run).map(list_reasons).unwrap_or_default()
    }

    /// Captures the remaining work of `run` at `now`, without simulating it. Returns `None` if the
    /// run is not active or its finish time is unpredictable.
    pub fn snapshot_schedule(&self, run: RunId, now: DateTime<Utc>) -> Option<ScheduleSnapshot> {
        ScheduleSnapshot::new(run, self.runs.get(&run)?, &self.shared.placement, now)
    }

    fn get_cell(&self, key: CellKey) -> Option<&Cell> {
        self.runs.get(&key.run)?.cells.get(&key.cell)
    }

    fn get_leased_cell(&self, key: CellKey) -> Option<&Cell> {
        self.get_cell(key)
            .filter(|cell| cell.phase == Phase::Running && cell.state.runner_id.is_some())
    }

    /// Marks all jobs of `runner` as lost. `cause` completes the sentence "the runner NAME".
    fn end_leases(&mut self, runner: &RunnerId, cause: &str) {
        for key in self.shared.placement.list_runner_jobs(runner) {
            self.update_run(key.run, |context| lease::mark_lost(context, key.cell, cause, true));
        }
    }

    fn fail_queued_cell(&mut self, key: CellKey, prefix: &str) {
        self.update_run(key.run, |context| {
            let wait = explain_wait(&context.shared.placement, &context.get_cell(key.cell).state);
            completion::finish_cell(
                context,
                key.cell,
                Conclusion::Failure,
                Some(format!("{prefix}{wait}")),
            );
        });
    }

    /// Applies `update` to `run`, then processes all resulting follow-up tasks. Returns `None` if
    /// the run is not active.
    fn update_run<T>(
        &mut self,
        run: RunId,
        update: impl FnOnce(&mut RunContext) -> T,
    ) -> Option<T> {
        let result = self.with_run(run, update);
        while let Some((run, task)) = self.shared.tasks.pop_front() {
            self.with_run(run, |context| run_task(context, task));
        }
        result
    }

    /// Applies `update` to `run`, and removes the run if it has finished.
    fn with_run<T>(&mut self, run: RunId, update: impl FnOnce(&mut RunContext) -> T) -> Option<T> {
        let graph = self.runs.get_mut(&run)?;
        let result = update(&mut RunContext { run, graph, shared: &mut self.shared });
        if graph.cells[&CellNumber::ROOT].phase == Phase::Done {
            self.runs.remove(&run);
        }
        Some(result)
    }
}
