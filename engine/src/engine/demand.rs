//! The demand for launched runners.
//!
//! A launched runner has the GPUs and the time limit for one set of requirements, so it is excluded
//! from normal placement. When it connects, it is either assigned a job with those requirements or
//! shut down.

use chrono::{DateTime, TimeDelta, Utc};
use gridci_lang::request::Request;
use gridci_proto::{CellKey, decode_duration};
use indexmap::IndexMap;
use itertools::Itertools;

use super::Engine;

/// Maximum number of runners per launcher, and therefore the number of queue entries scanned to
/// compute demand.
pub const MAX_LAUNCHED_RUNNERS: usize = 2000;

/// The resources and the time limit that a job requires. Launched runners are interchangeable
/// between jobs with equal requirements.
#[derive(Clone, Debug, Default)]
pub struct LaunchRequirements {
    pub request: Request,
    /// The job's timeout plus its cancellation timeout.
    pub duration: TimeDelta,
}

/// The queued jobs that have the same `LaunchRequirements`.
#[derive(Clone, Debug, Default)]
pub struct Demand {
    pub requirements: LaunchRequirements,
    pub job_count: usize,
    /// The time at which the oldest job was queued, if a connected runner could run these jobs once
    /// it has capacity.
    pub hosts_busy_since: Option<DateTime<Utc>>,
}

impl LaunchRequirements {
    /// Returns the stored form: `duration` in milliseconds, a space, and the serialized request.
    pub fn to_key(&self) -> String {
        format!("{} {}", self.duration.num_milliseconds(), build_request_key(&self.request))
    }
}

fn build_request_key(request: &Request) -> String {
    let labels = request.labels.iter().chain(request.source_labels.values()).collect_vec();
    let flags = [request.is_untrusted, request.requires_whole_host, request.is_containerized];
    serde_json::json!([labels, flags]).to_string()
}

fn get_max_duration(engine: &Engine, key: CellKey) -> Option<TimeDelta> {
    engine.get_cell(key).map(|cell| cell.state.timeout + cell.state.cancel_timeout)
}

pub fn compute_demand(engine: &Engine, is_served: impl Fn(&Request) -> bool) -> Vec<Demand> {
    let mut demand = Vec::new();
    for queue in engine.shared.placement.list_queues(engine.shared.now, is_served) {
        let keys = queue.jobs.take(MAX_LAUNCHED_RUNNERS);
        let mut job_counts = IndexMap::<TimeDelta, usize>::new();
        for duration in keys.filter_map(|key| get_max_duration(engine, key)) {
            *job_counts.entry(duration).or_default() += 1;
        }
        demand.extend(job_counts.into_iter().map(|(duration, job_count)| Demand {
            requirements: LaunchRequirements { request: queue.request.clone(), duration },
            job_count,
            hosts_busy_since: queue.hosts_busy_since,
        }));
    }
    demand
}

/// Returns the first queued cell in scheduling order whose requirements have `requirements_key`.
pub fn find_queued_cell(engine: &Engine, requirements_key: &str) -> Option<(CellKey, Request)> {
    let (duration_ms, request_key) = requirements_key.split_once(' ')?;
    let duration = decode_duration(duration_ms.parse().ok()?);
    let has_request_key = |request: &Request| build_request_key(request) == request_key;
    let queues = engine.shared.placement.list_queues(engine.shared.now, has_request_key);
    queues.into_iter().find_map(|mut queue| {
        let key = queue.jobs.find(|&key| get_max_duration(engine, key) == Some(duration))?;
        Some((key, queue.request.clone()))
    })
}
