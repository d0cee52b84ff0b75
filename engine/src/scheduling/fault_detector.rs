//! Detects GPUs and hosts on which jobs repeatedly fail although they succeed elsewhere.
//!
//! A failure counts against a resource only if the identical job, on the same commit, succeeded on
//! equivalent hardware and failed nowhere else. Any success on the resource resets its count. The
//! state is in memory only: a restart resets the counts, but quarantines persist.

use std::collections::{HashMap, VecDeque};

use gridci_proto::RunnerId;
use itertools::Itertools;

pub const FAILURE_THRESHOLD: usize = 3;
const MAX_TRACKED_JOBS: usize = 20_000;
/// Maximum number of results stored per job, and of failures stored per resource.
const MAX_RESULTS: usize = 16;

/// A runner id and a GPU id. The GPU id is `None` for a job without GPUs.
pub type ResourceId = (RunnerId, Option<String>);

#[derive(Default)]
pub struct FaultDetector {
    /// Keyed by a hash of all inputs that identify a job.
    results: HashMap<u64, Vec<JobResult>>,
    eviction_queue: VecDeque<u64>,
    /// `(job_hash, sequence_number)` of each failure since the last success on the resource.
    failure_streaks: HashMap<ResourceId, Vec<(u64, u64)>>,
    sequence_number: u64,
}

struct JobResult {
    resources: Vec<ResourceId>,
    /// A hash of the runner's labels and GPU properties.
    hardware_hash: u64,
    has_passed: bool,
    sequence_number: u64,
}

fn push_bounded<T>(list: &mut Vec<T>, item: T) {
    // Avoids overallocation, because most lists only ever have one element.
    list.reserve_exact(1);
    list.push(item);
    list.drain(..list.len().saturating_sub(MAX_RESULTS));
}

impl FaultDetector {
    /// Records a job result and returns the resources that now reach the failure threshold.
    pub fn record_result(
        &mut self,
        job_hash: u64,
        resources: Vec<ResourceId>,
        hardware_hash: u64,
        has_passed: bool,
    ) -> Vec<ResourceId> {
        self.sequence_number += 1;
        for resource in &resources {
            match has_passed {
                true => drop(self.failure_streaks.remove(resource)),
                false => push_bounded(
                    self.failure_streaks.entry(resource.clone()).or_default(),
                    (job_hash, self.sequence_number),
                ),
            }
        }
        if !self.results.contains_key(&job_hash) {
            self.eviction_queue.push_back(job_hash);
        }
        push_bounded(
            self.results.entry(job_hash).or_default(),
            JobResult {
                resources,
                hardware_hash,
                has_passed,
                sequence_number: self.sequence_number,
            },
        );
        let candidates = self.results[&job_hash]
            .iter()
            .filter(|result| !result.has_passed)
            .flat_map(|result| &result.resources);
        let faulty_resources = candidates
            .unique()
            .filter(|resource| self.exceeds_threshold(resource))
            .cloned()
            .collect_vec();
        faulty_resources.iter().for_each(|resource| drop(self.failure_streaks.remove(resource)));
        if self.eviction_queue.len() > MAX_TRACKED_JOBS {
            let evicted_results =
                self.eviction_queue.pop_front().and_then(|job_hash| self.results.remove(&job_hash));
            // Removes streaks that refer only to evicted jobs, so that entries of removed runners
            // do not accumulate.
            for resource in evicted_results.iter().flatten().flat_map(|result| &result.resources) {
                if self.failure_streaks.get(resource).is_some_and(|streak| {
                    streak.iter().all(|(job_hash, _)| !self.results.contains_key(job_hash))
                }) {
                    self.failure_streaks.remove(resource);
                }
            }
        }
        faulty_resources
    }

    /// Returns the sequence number of the job's first success on equivalent hardware, provided that
    /// it always failed on `resource` and always succeeded elsewhere.
    fn find_success_elsewhere(&self, job_hash: u64, resource: &ResourceId) -> Option<u64> {
        let results = self.results.get(&job_hash)?;
        let hardware_hash = results.iter().find(|result| !result.has_passed)?.hardware_hash;
        let is_consistent =
            results.iter().all(|result| result.has_passed != result.resources.contains(resource));
        results
            .iter()
            .find(|result| {
                is_consistent && result.has_passed && result.hardware_hash == hardware_hash
            })
            .map(|result| result.sequence_number)
    }

    fn exceeds_threshold(&self, resource: &ResourceId) -> bool {
        let streak = self.failure_streaks.get(resource).into_iter().flatten();
        let (failures, successes): (Vec<_>, Vec<_>) = streak
            .filter_map(|&(job_hash, sequence_number)| {
                Some((sequence_number, self.find_success_elsewhere(job_hash, resource)?))
            })
            .unzip();
        // If all failures precede all successes, the cause may have been a transient outage.
        failures.len() >= FAILURE_THRESHOLD && failures.last() > successes.iter().min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the GPUs that are detected as faulty. Each token of `script` is a job, a GPU, and
    /// `+` (success) or `-` (failure). GPU `z` has a different hardware type.
    fn detect_faulty_gpus(script: &str) -> String {
        let mut detector = FaultDetector::default();
        let faulty_resources = script.split_whitespace().flat_map(|token| {
            let (job_hash, gpu, result) = token.chars().collect_tuple().unwrap();
            let resources = vec![("host".into(), Some(gpu.into()))];
            detector.record_result(job_hash as u64, resources, (gpu == 'z').into(), result == '+')
        });
        faulty_resources.filter_map(|(_, gpu)| gpu).join(" ")
    }

    #[test]
    fn detector_flags_gpu_after_three_failures_of_jobs_passing_elsewhere() {
        assert_eq!(detect_faulty_gpus("1b+ 2b+ 3c+ 1a- 2a- 3a-"), "a");
        assert_eq!(detect_faulty_gpus("1a- 1b+ 2a- 2b+ 3a- 3b+"), "a");
    }

    #[test]
    fn detector_ignores_failures_with_other_possible_causes() {
        let cases = [
            ("the jobs never succeeded", "4b+ 5b+ 1a- 2a- 3a- 1a-"),
            ("the job is flaky", "1b+ 1c- 1a- 1a- 1a-"),
            ("another job succeeded on the GPU", "1b+ 1a- 1a- 2a+ 1a-"),
            ("the job succeeded only on different hardware", "1z+ 1a- 1a- 1a-"),
            ("a transient outage has ended", "1a- 2a- 3a- 1b+ 2b+ 3b+"),
        ];
        cases.into_iter().for_each(|(description, script)| {
            assert_eq!(detect_faulty_gpus(script), "", "{description}")
        });
    }
}
