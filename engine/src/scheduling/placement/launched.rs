//! Exposes the queues to launchers, and places cells on the runners that were launched for them.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use gridci_lang::request::Request;
use gridci_proto::{CellKey, RunnerId};
use itertools::Itertools;

use super::queue::QueueEntry;
use super::{Placement, RunnerAllocation, RunnerState};
use crate::model::Cell;

/// The status of the runner launches for one request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LaunchStatus {
    pub message: String,
    /// True if `message` describes a failure rather than a pending launch.
    pub is_failing: bool,
}

/// The reason why a launched runner cannot run the cell that it was launched for. The message
/// completes the sentence "its runner".
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LaunchMismatch {
    #[error("is not registered")]
    UnknownRunner,
    #[error("is {}", [state.as_str()].into_iter().chain(reason.as_deref()).join(": "))]
    Unavailable { state: RunnerState, reason: Option<String> },
    #[error("lacks {}", requirements.join(", "))]
    UnmetRequirements { requirements: Vec<String> },
}

/// A read-only view of one queue.
pub struct QueueView<'a, Jobs> {
    pub request: &'a Request,
    /// The queued jobs in scheduling order.
    pub jobs: Jobs,
    pub hosts_busy_since: Option<DateTime<Utc>>,
}

impl Placement {
    /// Returns the queues whose request `is_included` accepts, in scheduling order.
    pub fn list_queues<F: Fn(&Request) -> bool>(
        &self,
        now: DateTime<Utc>,
        is_included: F,
    ) -> Vec<QueueView<'_, impl Iterator<Item = CellKey> + use<'_, F>>> {
        let included_queues = self.queues.iter().filter(|(request, _)| is_included(request));
        let views =
            included_queues.sorted_by_key(|(_, queue)| queue.peek(now)).map(|(request, queue)| {
                QueueView {
                    request,
                    jobs: queue.iter_entries(now).map(|entry| entry.key),
                    hosts_busy_since: queue
                        .offers
                        .first()
                        .and(queue.get_oldest_entry())
                        .map(|(queued_at, _)| queued_at),
                }
            });
        views.collect()
    }

    /// Places `cell` on runner `id`.
    pub fn place_on_runner(
        &mut self,
        id: &RunnerId,
        request: &Request,
        key: CellKey,
        cell: &Cell,
        now: DateTime<Utc>,
    ) -> Result<RunnerAllocation, LaunchMismatch> {
        let runner = self.runners.get(id).ok_or(LaunchMismatch::UnknownRunner)?;
        if !runner.accepts_jobs() {
            let (state, reason) = runner.get_state();
            return Err(LaunchMismatch::Unavailable { state, reason: reason.map(str::to_owned) });
        }
        let gpus =
            runner.can_serve(request).then(|| runner.select_lease_gpus(request, &[])).flatten();
        let gpus = gpus.ok_or_else(|| LaunchMismatch::UnmetRequirements {
            requirements: runner.find_unmet_requirements(request).0,
        })?;
        Ok(self.place_cell(request, QueueEntry::from_cell(key, cell), id.clone(), gpus, now))
    }

    pub fn set_launch_statuses(
        &mut self,
        statuses: BTreeMap<Request, LaunchStatus>,
        is_served: impl Fn(&Request) -> bool,
    ) {
        let unserved_requests = self.queues.keys().filter(|request| !is_served(request));
        let statuses = statuses.into_iter().map(|(request, status)| (request, Some(status)));
        self.launch_statuses =
            statuses.chain(unserved_requests.map(|request| (request.clone(), None))).collect();
    }

    pub fn is_connected(&self, id: &RunnerId) -> bool {
        self.runners.get(id).is_some_and(|runner| runner.disconnected_at.is_none())
    }
}
