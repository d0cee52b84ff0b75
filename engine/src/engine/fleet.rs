//! Queries on the runners, their running jobs and the queues.

use std::collections::HashMap;

use chrono::serde::ts_milliseconds;
use chrono::{DateTime, Utc};
use gridci_lang::request::Request;
use gridci_proto::{CellNumber, Hello, RunId, RunnerId};
use itertools::Itertools;
use serde::Serialize;

use super::deadlines::add_saturating;
use super::{Demand, Engine, demand};
use crate::SchedulerStats;
use crate::model::Phase;
use crate::scheduling::placement::explain_wait;

/// A read-only view of an engine's runners and queues.
#[derive(Clone, Copy)]
pub struct Fleet<'a> {
    pub(super) engine: &'a Engine,
}

/// The connection and lease state of a runner.
#[derive(Clone, Copy, Debug, Default)]
pub struct RunnerStatus {
    pub is_connected: bool,
    pub has_job: bool,
}

#[derive(Clone, Serialize)]
pub struct RunningJob {
    pub run: RunId,
    pub job: CellNumber,
    pub name: String,
    #[serde(with = "ts_milliseconds")]
    pub started_at: DateTime<Utc>,
}

/// The queued cells of one run that have the same resource request.
#[derive(Serialize)]
pub struct QueuedGroup {
    pub run: RunId,
    pub repository: String,
    /// The number of cells.
    #[serde(rename = "jobs")]
    pub job_count: usize,
    /// The time at which the oldest cell was queued.
    #[serde(rename = "since", with = "ts_milliseconds")]
    pub oldest_queued_at: DateTime<Utc>,
    pub reason: String,
}

impl Fleet<'_> {
    /// Returns the first of `hello.name`, `NAME-2` and so on that is neither reserved nor used by
    /// another connected runner.
    pub fn choose_runner_name(self, hello: &Hello, is_reserved: impl Fn(&str) -> bool) -> String {
        self.engine.shared.placement.choose_name(hello, is_reserved)
    }

    /// Returns true if the lease timeout has elapsed since `disconnected_at`, excluding controller
    /// downtime.
    pub fn has_disconnect_timed_out(self, disconnected_at: DateTime<Utc>) -> bool {
        let Engine { started_at, shared, .. } = self.engine;
        add_saturating(disconnected_at.max(*started_at), shared.config.lease_timeout) <= shared.now
    }

    pub fn get_runner_status(self, id: &RunnerId) -> RunnerStatus {
        let placement = &self.engine.shared.placement;
        RunnerStatus {
            is_connected: placement.is_connected(id),
            has_job: !placement.list_runner_jobs(id).is_empty(),
        }
    }

    pub fn list_runners(self) -> Vec<gridci_proto::Runner> {
        self.engine.shared.placement.describe_runners()
    }

    /// Returns each running job with the name of its runner.
    pub fn list_running_jobs(self) -> Vec<(String, RunningJob)> {
        let mut jobs = Vec::new();
        for (&run, graph) in &self.engine.runs {
            for cell in graph.cells.values().filter(|cell| cell.phase == Phase::Running) {
                if let (Some(runner), Some(started_at)) = (&cell.runner, cell.started_at) {
                    let job =
                        RunningJob { run, job: cell.number, name: cell.name.clone(), started_at };
                    jobs.push((runner.clone(), job));
                }
            }
        }
        jobs
    }

    /// Returns the groups of queued cells, oldest first.
    pub fn list_queued_jobs(self) -> Vec<QueuedGroup> {
        let placement = &self.engine.shared.placement;
        let (mut groups, mut reasons) = (Vec::new(), HashMap::new());
        for (&run, graph) in &self.engine.runs {
            let queued_cells = graph.cells.values().filter(|cell| cell.phase == Phase::Queued);
            let cells_by_request = queued_cells
                .into_group_map_by(|cell| (&cell.state.labels, &cell.state.inferred_gpus));
            for (request, cells) in cells_by_request {
                let reason = reasons
                    .entry((request, graph.spec.is_from_fork))
                    .or_insert_with(|| explain_wait(placement, &cells[0].state).to_string());
                groups.push(QueuedGroup {
                    run,
                    repository: graph.spec.source.repository.clone(),
                    job_count: cells.len(),
                    oldest_queued_at: cells
                        .iter()
                        .filter_map(|cell| cell.queued_at)
                        .min()
                        .unwrap_or_default(),
                    reason: reason.clone(),
                });
            }
        }
        groups
            .sort_by(|a, b| (a.oldest_queued_at, &a.reason).cmp(&(b.oldest_queued_at, &b.reason)));
        groups
    }

    /// Returns the demand for the requests that `is_served` accepts, in scheduling order.
    pub fn compute_demand(self, is_served: impl Fn(&Request) -> bool) -> Vec<Demand> {
        demand::compute_demand(self.engine, is_served)
    }

    pub fn collect_stats(self) -> SchedulerStats {
        SchedulerStats::collect(&self.engine.shared.placement, self.engine.runs.len())
    }
}
