//! Summarizes the fleet for a `ScheduleModel` as pools of machines that serve the same requests.

use gridci_lang::request::Request;
use gridci_proto::RunId;
use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;

use super::{Placement, classify_request};

/// Returns the units of each pool that are available to `run` and, for each of `requests`, the
/// pools that serve it and the units that it uses.
pub fn compute_capacity(
    placement: &Placement,
    run: RunId,
    requests: &IndexSet<Request>,
) -> (Vec<u32>, Vec<(Vec<usize>, u32)>) {
    // Keyed by the indexes of the requests that the pool serves. GPU jobs and CPU-only jobs use
    // separate pools, because they do not block each other.
    let mut pools = IndexMap::<Vec<usize>, u32>::new();
    for runner in placement.runners.values().filter(|runner| runner.accepts_jobs()) {
        let request_indexes =
            (0..requests.len()).filter(|&index| runner.can_serve(&requests[index]));
        let (gpu_requests, cpu_requests): (Vec<_>, Vec<_>) =
            request_indexes.partition(|&index| requests[index].gpus > 0);
        for request_indexes in [cpu_requests, gpu_requests]
            .into_iter()
            .filter(|request_indexes| !request_indexes.is_empty())
        {
            let units = request_indexes
                .iter()
                .map(|&index| {
                    runner.compute_max_concurrency(&requests[index]) * requests[index].gpus.max(1)
                })
                .max();
            *pools.entry(request_indexes).or_default() += units.unwrap_or(0);
        }
    }
    let resource_classes = requests.iter().enumerate().map(|(index, request)| {
        (
            pools.keys().positions(|request_indexes| request_indexes.contains(&index)).collect(),
            request.gpus.max(1),
        )
    });
    let units = pools.iter().map(|(request_indexes, &units)| {
        let min_units =
            request_indexes.iter().map(|&index| requests[index].gpus.max(1)).max().unwrap_or(1);
        ((f64::from(units)
            * compute_available_fraction(
                placement,
                run,
                &requests[request_indexes[0]],
                units / min_units,
            ))
        .round() as u32)
            .max(min_units)
    });
    (units.collect(), resource_classes.collect())
}

/// Returns the fraction of `job_capacity` that is available to `run`: the larger of the
/// fraction unused by other runs and its fair share.
fn compute_available_fraction(
    placement: &Placement,
    run: RunId,
    request: &Request,
    job_capacity: u32,
) -> f64 {
    let Some(shares) = placement.shares.get(&classify_request(request)) else { return 1.0 };
    let get_weight = |share: &super::queue::RunShare| 1.0 / share.priority.get_load_weight() as f64;
    let iter_other_shares =
        || shares.iter().filter(|(other_run, _)| **other_run != run).map(|(_, share)| share);
    let run_weight = get_weight(&shares.get(&run).copied().unwrap_or_default());
    let unused_fraction = 1.0
        - iter_other_shares()
            .map(|share| f64::from(share.running_count + share.queued_count))
            .sum::<f64>()
            / f64::from(job_capacity.max(1));
    unused_fraction
        .max(run_weight / (run_weight + iter_other_shares().map(get_weight).sum::<f64>()))
}
