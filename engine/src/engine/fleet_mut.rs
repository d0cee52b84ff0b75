//! Handles runner connections and disconnections, operators' restrictions, and launched runners.

use std::collections::BTreeMap;

use gridci_lang::request::Request;
use gridci_proto::manage_runner_request::Kind;
use gridci_proto::{Hello, HelloResponse, ManageRunnerRequest, RunnerId};

use super::{Engine, demand};
use crate::lifecycle::lease;
use crate::model::RunnerRestrictions;
use crate::{Effect, LaunchMismatch, LaunchStatus};

/// Applies the events that concern an engine's runners.
pub struct FleetMut<'a> {
    pub(super) engine: &'a mut Engine,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ManageRunnerError {
    #[error("there is no runner '{runner}'; `gridci runners` lists them")]
    UnknownRunner { runner: String },
    #[error("{runner} has no GPU '{gpu}' in quarantine")]
    GpuNotQuarantined { runner: String, gpu: String },
}

impl FleetMut<'_> {
    /// Registers a runner and reconciles its leases with `hello.active_jobs`.
    pub fn connect_runner(&mut self, hello: &Hello) {
        let (id, shared) = (RunnerId(hello.runner_id.clone()), &mut self.engine.shared);
        // Discards pending effects for the previous session. After a power failure, the runner may
        // reuse a report number for a different report.
        shared.output.effects.retain(|(runner, _)| *runner != id);
        shared.placement.connect_runner(hello);
        let leases = shared.placement.list_runner_jobs(&id);
        let active_jobs = hello.active_jobs.iter().copied();
        let response = HelloResponse {
            revoked_jobs: active_jobs.filter(|&key| !leases.contains(&key.into())).collect(),
            controller_time_ms: shared.now.timestamp_millis(),
            name: hello.name.clone(),
        };
        shared.push_effect(id, Effect::HelloResponse(response));
        for key in leases {
            let is_on_runner = hello.active_jobs.contains(&key.into());
            self.engine.update_run(key.run, |context| {
                lease::reconcile_lease(context, key.cell, is_on_runner)
            });
        }
    }

    /// Starts the lease timeout of runner `id`.
    pub fn disconnect_runner(&mut self, id: &RunnerId) {
        let shared = &mut self.engine.shared;
        shared.placement.disconnect_runner(id, shared.now);
    }

    /// Ends the leases of runner `id` immediately. `reason` completes the sentence "the runner
    /// NAME".
    pub fn revoke_runner(&mut self, id: &RunnerId, reason: &str) {
        self.disconnect_runner(id);
        self.engine.end_leases(id, reason);
    }

    /// Drains runner `id` for shutdown: it keeps its current jobs and is assigned no new ones.
    pub fn drain_runner(&mut self, id: &RunnerId) {
        self.engine.shared.placement.update_runner(id, |runner| runner.is_shutting_down = true);
        self.engine.shared.push_effect(id.clone(), Effect::AcknowledgeDrain);
    }

    /// Pauses runner `id`, or resumes it if `reason` is empty.
    pub fn pause_runner(&mut self, id: &RunnerId, reason: String) {
        self.engine.shared.placement.update_runner(id, |runner| runner.pause_reason = reason);
    }

    /// Applies an operator's `request` to a runner and returns the runner's id.
    pub fn manage_runner(
        &mut self,
        request: &ManageRunnerRequest,
        actor: &str,
    ) -> Result<RunnerId, ManageRunnerError> {
        let shared = &mut self.engine.shared;
        let Some(id) = shared.placement.find_runner_id(&request.runner) else {
            return Err(ManageRunnerError::UnknownRunner { runner: request.runner.clone() });
        };
        shared
            .update_restrictions(&id, |restrictions| apply_request(restrictions, request, actor))?;
        Ok(id)
    }

    /// Assigns a queued cell that matches `requirements_key`, if any, to the newly connected runner
    /// `id`.
    pub fn assign_to_launched_runner(
        &mut self,
        id: &RunnerId,
        requirements_key: &str,
    ) -> Result<(), LaunchMismatch> {
        let Some((key, request)) = demand::find_queued_cell(self.engine, requirements_key) else {
            return Ok(());
        };
        let Engine { runs, shared, .. } = &mut *self.engine;
        let cell = &runs[&key.run].cells[&key.cell];
        let allocation = shared.placement.place_on_runner(id, &request, key, cell, shared.now)?;
        self.engine
            .update_run(key.run, |context| lease::assign_cell(context, key.cell, allocation));
        Ok(())
    }

    /// Ends the leases of runner `id` without waiting for the lease timeout, and clears its
    /// restrictions. Used when the runner will never reconnect.
    pub fn expire_runner_leases(&mut self, id: &RunnerId, reason: &str) {
        self.engine.end_leases(id, reason);
        let shared = &mut self.engine.shared;
        if shared.placement.get_runner(id).is_some_and(|runner| !runner.restrictions.is_empty()) {
            shared.update_restrictions(id, std::mem::take);
        }
    }

    /// Stores the launcher status for each request, which is included in the wait reason of its
    /// jobs.
    pub fn set_launch_statuses(
        &mut self,
        statuses: BTreeMap<Request, LaunchStatus>,
        is_served: impl Fn(&Request) -> bool,
    ) {
        self.engine.shared.placement.set_launch_statuses(statuses, is_served);
    }
}

fn apply_request(
    restrictions: &mut RunnerRestrictions,
    request: &ManageRunnerRequest,
    actor: &str,
) -> Result<(), ManageRunnerError> {
    match (request.kind(), &request.gpu) {
        (Kind::Drain, _) => restrictions.drain_reason = Some(format!("by {actor}")),
        (Kind::Resume, _) => restrictions.drain_reason = None,
        (Kind::Revoke, _) => *restrictions = RunnerRestrictions::default(),
        (Kind::Unquarantine, Some(gpu)) => {
            if restrictions.quarantined_gpus.remove(gpu).is_none() {
                let (runner, gpu) = (request.runner.clone(), gpu.clone());
                return Err(ManageRunnerError::GpuNotQuarantined { runner, gpu });
            }
        }
        (Kind::Unquarantine, None) => {
            restrictions.quarantine_reason = None;
            restrictions.quarantined_gpus.clear();
        }
    }
    Ok(())
}
