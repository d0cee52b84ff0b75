//! The status of the hosts and of the queue, as the fleet page and its JSON route show it.

use std::ops::Range;

use chrono::{DateTime, TimeDelta, Utc};
use gridci_common::now;
use gridci_engine::{Engine, QueuedGroup, RunningJob};
use gridci_proto::{CellKey, Runner};
use itertools::Itertools;
use serde::Serialize;

use crate::storage::Result;
use crate::storage::db::{Connection, overview};

const UTILIZATION_HOURS: usize = 24;
const HOUR: TimeDelta = TimeDelta::hours(1);

#[derive(Serialize)]
pub struct FleetStatus {
    pub hosts: Vec<HostStatus>,
    pub queue: Vec<QueuedGroup>,
}

#[derive(Serialize)]
pub struct HostStatus {
    pub name: String,
    pub state: String,
    pub reason: Option<String>,
    pub labels: Vec<String>,
    pub slots: u32,
    pub jobs: Vec<RunningJob>,
    pub gpus: Vec<GpuStatus>,
    /// For each of the last 24 hours, the fraction of the host's GPUs that jobs used, or of its
    /// slots if it has no GPUs.
    #[serde(rename = "hourly_use")]
    pub hourly_utilization: Vec<f64>,
}

#[derive(Serialize)]
pub struct GpuStatus {
    pub id: String,
    pub model: Option<String>,
    #[serde(rename = "holder")]
    pub running_job: Option<RunningJob>,
    pub quarantine: Option<String>,
}

/// A copy of the engine's fleet state, from which another thread builds the status.
pub(super) struct FleetSnapshot {
    created_at: DateTime<Utc>,
    runners: Vec<Runner>,
    /// Each job with the name of its runner.
    running_jobs: Vec<(String, RunningJob)>,
    queue: Vec<QueuedGroup>,
}

impl FleetSnapshot {
    pub fn new(engine: &Engine) -> Self {
        let fleet = engine.fleet();
        Self {
            created_at: now(),
            runners: fleet.list_runners(),
            running_jobs: fleet.list_running_jobs(),
            queue: fleet.list_queued_jobs(),
        }
    }

    /// Builds the status. The utilization covers the running jobs and the finished jobs in `db`.
    pub fn into_status(self, db: &Connection) -> Result<FleetStatus> {
        let window_start = self.created_at - HOUR * UTILIZATION_HOURS as i32;
        let mut jobs_by_runner = self.running_jobs.into_iter().into_group_map();
        let build_host = |runner: Runner| {
            let jobs = jobs_by_runner.remove(&runner.name).unwrap_or_default();
            let mut host = HostStatus::new(runner, jobs);
            for job in host.jobs.clone() {
                let gpu_count = host.iter_allocated_gpus(&job).count() as u32;
                host.add_utilization(window_start, job.started_at..self.created_at, gpu_count);
            }
            host
        };
        let mut hosts = self.runners.into_iter().map(build_host).collect_vec();
        hosts.sort_by(|host, other_host| host.name.cmp(&other_host.name));
        let add_interval = |(runner, started_at, finished_at, gpu_count): (String, _, _, _)| {
            let first_index = hosts.partition_point(|host| host.name < runner);
            for host in hosts[first_index..].iter_mut().take_while(|host| host.name == runner) {
                host.add_utilization(window_start, started_at..finished_at, gpu_count);
            }
        };
        // One day can have millions of jobs, so they are streamed and not collected.
        overview::for_each_job_interval(db, window_start, add_interval)?;
        Ok(FleetStatus { hosts, queue: self.queue })
    }
}

impl HostStatus {
    fn new(runner: Runner, jobs: Vec<RunningJob>) -> Self {
        let find_job = |key: CellKey| jobs.iter().find(|job| get_cell_key(job) == key).cloned();
        let gpus = runner.hardware.unwrap_or_default().gpus.into_iter().map(|gpu| GpuStatus {
            running_job: runner.jobs_by_gpu.get(&gpu.id).and_then(|&key| find_job(key.into())),
            quarantine: runner.quarantine_reasons.get(&gpu.id).cloned(),
            model: gpu.model.or(gpu.arch),
            id: gpu.id,
        });
        Self {
            gpus: gpus.collect(),
            jobs,
            hourly_utilization: vec![0.0; UTILIZATION_HOURS],
            name: runner.name,
            state: runner.state,
            reason: runner.reason,
            labels: runner.labels,
            slots: runner.slots,
        }
    }

    pub fn has_gpu_allocated_to(&self, job: &RunningJob) -> bool {
        self.iter_allocated_gpus(job).next().is_some()
    }

    fn iter_allocated_gpus(&self, job: &RunningJob) -> impl Iterator<Item = &GpuStatus> {
        let key = get_cell_key(job);
        self.gpus.iter().filter(move |gpu| gpu.running_job.as_ref().map(get_cell_key) == Some(key))
    }

    /// Adds a job that used `gpu_count` GPUs during `interval` to the hourly utilization.
    /// `window_start` is the start of the first hour.
    fn add_utilization(
        &mut self,
        window_start: DateTime<Utc>,
        interval: Range<DateTime<Utc>>,
        gpu_count: u32,
    ) {
        let fraction = match self.gpus.len() {
            0 => 1.0 / f64::from(self.slots.max(1)),
            total_gpus => f64::from(gpu_count) / total_gpus as f64,
        };
        // Uses offsets from `window_start`, because `TimeDelta` arithmetic is faster than `DateTime`
        // arithmetic.
        let (start_offset, end_offset) =
            (interval.start - window_start, interval.end - window_start);
        let mut hour_start = TimeDelta::zero();
        for utilization in &mut self.hourly_utilization {
            let hour_end = hour_start + HOUR;
            let overlap_ms =
                (end_offset.min(hour_end) - start_offset.max(hour_start)).num_milliseconds().max(0);
            let used_fraction = fraction * overlap_ms as f64 / HOUR.num_milliseconds() as f64;
            *utilization = f64::min(1.0, *utilization + used_fraction);
            hour_start = hour_end;
        }
    }
}

fn get_cell_key(job: &RunningJob) -> CellKey {
    CellKey { run: job.run, cell: job.job }
}
