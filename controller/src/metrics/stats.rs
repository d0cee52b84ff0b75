//! Gauges for the current state of the queue and the runners.

use gridci_common::now;
use gridci_engine::SchedulerStats;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::Label;

pub fn register_metrics(registry: &mut Registry, stats: SchedulerStats) {
    let run_count = ConstGauge::new(stats.run_count as i64);
    registry.register("runs_under_way", "Runs that have not ended", run_count);
    let queue_times = stats.oldest_queued_at.into_iter();
    let queue_times = queue_times
        .map(|(kind, queued_at)| (kind, (now() - queued_at).num_seconds().max(0) as usize))
        .collect();
    let kinds = &SchedulerStats::JOB_KINDS[..];
    for (name, help, label, values, counts) in [
        ("jobs_queued", "Jobs that wait for a runner", "kind", kinds, stats.queued_jobs),
        ("jobs_running", "Jobs that are leased to a runner", "kind", kinds, stats.running_jobs),
        ("queue_oldest_seconds", "The longest wait in the queue", "kind", kinds, queue_times),
        ("runners", "Runners", "state", &SchedulerStats::RUNNER_STATES, stats.runners),
        ("gpus", "GPUs", "state", &SchedulerStats::GPU_STATES, stats.gpus),
    ] {
        let family = Family::<Label, Gauge>::default();
        for (value, count) in values.iter().map(|value| (*value, 0)).chain(counts) {
            family.get_or_create(&[(label, value)]).set(count as i64);
        }
        registry.register(name, help, family);
    }
}
