//! Submits runs while killing processes and partitioning hosts at random, then verifies the
//! results.

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::deployment::Deployment;
use super::workload::{self, JOBS_PER_RUN};
use crate::support::Process;

/// If no job starts for this duration, the next fault is injected anyway.
const MAX_FAULT_INTERVAL: Duration = Duration::from_secs(10);
/// Prevents a broken test from hanging; a passing test takes much less time.
const TEST_TIMEOUT: Duration = Duration::from_secs(1800);

/// Parameters of a fault injection test.
pub struct ChaosConfig {
    /// The test continues until it has submitted `min_jobs` jobs and killed `min_kills` processes.
    pub min_jobs: usize,
    pub min_kills: usize,
    pub max_partition_s: u64,
    /// If true, only controllers are killed, and no host is partitioned.
    pub is_controller_only: bool,
}

enum RecoveryAction {
    Restart,
    Reconnect,
}

#[derive(Debug, Default)]
struct FaultCounts {
    controller_kills: usize,
    runner_kills: usize,
    partitions: usize,
    failed_submissions: usize,
}

struct ChaosState {
    deployment: Deployment,
    rng: Rng,
    fault_counts: FaultCounts,
    /// Scheduled recoveries, as `(deadline, node index, action)`.
    pending_recoveries: Vec<(Instant, usize, RecoveryAction)>,
    submission: Option<Process>,
    /// IDs of the runs that the controller has acknowledged.
    run_ids: Vec<String>,
}

impl ChaosConfig {
    pub fn run_test(&self, deployment: Deployment) {
        workload::prepare_repository(&deployment.sandbox);
        let (fault_counts, pending_recoveries, submission, run_ids) = Default::default();
        let mut state = ChaosState {
            deployment,
            rng: Rng::with_seed(9),
            fault_counts,
            pending_recoveries,
            submission,
            run_ids,
        };
        let start = Instant::now();
        let (mut last_fault_at, mut next_fault_attempt) = (start, 1);
        loop {
            assert!(
                start.elapsed() < TEST_TIMEOUT,
                "{} runs, {:?}",
                state.run_ids.len(),
                state.fault_counts
            );
            let (started_count, job_count) = (
                workload::count_started_attempts(&state.deployment.sandbox),
                state.run_ids.len() * JOBS_PER_RUN,
            );
            let kill_count = state.fault_counts.controller_kills + state.fault_counts.runner_kills;
            let should_continue = job_count < self.min_jobs || kill_count < self.min_kills;
            if !should_continue
                && state.submission.is_none()
                && started_count + JOBS_PER_RUN / 2 > job_count
            {
                break;
            }
            state.poll_submission(should_continue && job_count < started_count + JOBS_PER_RUN);
            if started_count >= next_fault_attempt || last_fault_at.elapsed() > MAX_FAULT_INTERVAL {
                // The random delay keeps faults from always coinciding with the start of a job.
                std::thread::sleep(Duration::from_millis(state.rng.u64(..100)));
                state.inject_fault(self);
                last_fault_at = Instant::now();
                // Spread the remaining kills over the remaining jobs.
                let jobs_per_kill = self.min_jobs.saturating_sub(started_count)
                    / self.min_kills.saturating_sub(kill_count).max(1);
                next_fault_attempt =
                    started_count + state.rng.usize(1..=(jobs_per_kill * 3 / 2).max(1));
            }
            state.apply_recoveries(Instant::now());
            std::thread::sleep(Duration::from_millis(25));
        }
        state.apply_recoveries(Instant::now() + TEST_TIMEOUT);

        let outcomes = workload::verify_runs(&state.deployment, &state.run_ids);
        println!(
            "{:?}: {} runs, {:?}, {outcomes:?}",
            start.elapsed(),
            state.run_ids.len(),
            state.fault_counts
        );
        assert!(outcomes.verified_count > self.min_jobs * 3 / 4);
        if self.is_controller_only {
            assert_eq!((outcomes.retried_count, outcomes.lost_count), (0, 0));
            assert!(workload::has_no_duplicate_starts(&state.deployment.sandbox));
        }
    }
}

impl ChaosState {
    /// Collects the result of a finished submission, or starts a new one if `should_submit` is
    /// true. Submissions run in the background so that a fault can interrupt them.
    fn poll_submission(&mut self, should_submit: bool) {
        let sandbox = &self.deployment.sandbox;
        if let Some(mut finished_process) =
            self.submission.take_if(|process| process.0.try_wait().unwrap().is_some())
        {
            if finished_process.wait_for_exit() == Some(0) {
                let run_id = sandbox.read_file("submit.out").trim_end().to_owned();
                assert!(!self.run_ids.contains(&run_id), "run {run_id} was acknowledged twice");
                self.run_ids.push(run_id);
            } else {
                self.fault_counts.failed_submissions += 1;
            }
        } else if should_submit && self.submission.is_none() {
            let mut submit_command =
                self.deployment.client.build_command(sandbox, &workload::SUBMIT_ARGUMENTS);
            self.submission = Some(sandbox.spawn_process("submit", &mut submit_command));
        }
    }

    fn inject_fault(&mut self, config: &ChaosConfig) {
        let Self { deployment, rng, fault_counts, pending_recoveries, .. } = self;
        let is_controller_fault = config.is_controller_only || rng.u8(..5) < 2;
        let node_index = if is_controller_fault {
            (0..deployment.controller_count)
                .find(|&controller| deployment.is_leader(controller))
                .unwrap_or(0)
        } else {
            rng.usize(deployment.controller_count..deployment.nodes.len())
        };
        // Occasionally a runner stays disconnected for longer than the lease timeout.
        let is_long_outage = !is_controller_fault && rng.u8(..8) == 0;
        let (duration_ms, recovery) = if !config.is_controller_only && rng.u8(..5) == 0 {
            deployment.nodes[node_index].host.disconnect();
            fault_counts.partitions += 1;
            let max_duration_ms = if is_long_outage { config.max_partition_s * 1000 } else { 2000 };
            (rng.u64(max_duration_ms * 3 / 4..max_duration_ms), RecoveryAction::Reconnect)
        } else if let Some(mut process) = deployment.nodes[node_index].process.take() {
            assert_eq!(
                process.0.try_wait().unwrap(),
                None,
                "node {node_index} exited unexpectedly"
            );
            *(if is_controller_fault {
                &mut fault_counts.controller_kills
            } else {
                &mut fault_counts.runner_kills
            }) += 1;
            (if is_long_outage { 6000 } else { rng.u64(..500) }, RecoveryAction::Restart)
        } else {
            return;
        };
        pending_recoveries.push((
            Instant::now() + Duration::from_millis(duration_ms),
            node_index,
            recovery,
        ));
    }

    fn apply_recoveries(&mut self, cutoff: Instant) {
        for (_, node_index, recovery) in
            self.pending_recoveries.extract_if(.., |(deadline, ..)| *deadline <= cutoff)
        {
            match recovery {
                RecoveryAction::Restart => self.deployment.start_node(node_index),
                RecoveryAction::Reconnect => self.deployment.nodes[node_index].host.reconnect(),
            }
        }
    }
}
