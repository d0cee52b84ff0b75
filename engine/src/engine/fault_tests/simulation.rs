//! One simulation: a phase with fault injection, then a fault-free phase in which every run must
//! finish.

use chrono::{DateTime, TimeDelta, Utc};
use fastrand::Rng;
use gridci_proto::RunId;

use super::connection::FakeConnection;
use super::controller::{CrashPoint, FakeController, LEASE_TIMEOUT};
use super::invariants::{EventCounts, InvariantChecker};
use super::runner::FakeRunner;
use super::workflows::generate_spec;
use crate::model::CancelRequest;

const STEP_COUNT: usize = 600;
const MAX_RUNS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultMode {
    All,
    ControllerOnly,
}

pub struct FaultSimulation {
    rng: Rng,
    fault_mode: FaultMode,
    now: DateTime<Utc>,
    controller: FakeController,
    runners: Vec<FakeRunner>,
    connections: Vec<FakeConnection>,
    checker: InvariantChecker,
}

impl FaultSimulation {
    pub fn new(seed: u64, fault_mode: FaultMode) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            fault_mode,
            now: DateTime::UNIX_EPOCH,
            controller: FakeController::new(),
            runners: [4, 2, 0]
                .map(|gpu_count| FakeRunner::new(format!("host-{gpu_count}"), gpu_count))
                .into(),
            connections: Vec::new(),
            checker: InvariantChecker::default(),
        }
    }

    pub fn run(mut self) -> EventCounts {
        // Some seeds inject faults rarely, so that jobs progress far before the first fault.
        let fault_interval = self.rng.u32(6..40);
        self.controller.submit_run(generate_spec(&mut self.rng));
        for _ in 0..STEP_COUNT {
            if self.fault_mode == FaultMode::All && self.rng.u32(..fault_interval) == 0 {
                self.inject_fault();
            } else {
                self.run_random_step(fault_interval);
            }
        }
        self.run_recovery_phase();
        let event_counts = self.checker.check_final_state(&self.controller.store);
        let engine = &self.controller.engine;
        assert!(engine.runs.is_empty() && engine.shared.concurrency_groups.is_empty());
        assert!(engine.shared.placement.is_idle(), "placement still tracks a job");
        assert!(
            self.runners.iter().all(|runner| runner.jobs.is_empty()),
            "a runner still has a job"
        );
        event_counts
    }

    fn run_random_step(&mut self, fault_interval: u32) {
        let index = self.rng.usize(..self.runners.len());
        let (runner, connections) = (&mut self.runners[index], &mut self.connections);
        let run_count = self.controller.store.specs.len();
        match self.rng.u8(..100) {
            0..2 if run_count < MAX_RUNS => {
                self.controller.submit_run(generate_spec(&mut self.rng))
            }
            2 if self.rng.u8(..8) == 0 => {
                let cancel =
                    CancelRequest { is_forced: self.rng.bool(), reason: "requested".into() };
                self.controller.engine.cancel_run(RunId(self.rng.u64(..=run_count as u64)), cancel);
            }
            3..12
                if runner
                    .connection_index
                    .is_none_or(|connection| connections[connection].is_closed) =>
            {
                runner.connect(connections)
            }
            12..25 => _ = runner.advance_jobs(connections, &mut self.rng, &mut self.checker),
            25..55 => _ = runner.receive_message(connections, &mut self.checker),
            55..80 => {
                // A closed connection delivers less often, so that its in-flight messages arrive
                // late.
                let is_deliverable = |connection: &FakeConnection| {
                    !connection.to_controller.is_empty() && (!connection.is_closed || index == 0)
                };
                let deliverable_indexes = Vec::from_iter(
                    (0..connections.len())
                        .filter(|&connection| is_deliverable(&connections[connection])),
                );
                if let Some(connection) = self.rng.choice(deliverable_indexes) {
                    self.controller.receive_message(connections, connection, &mut self.checker);
                }
            }
            80.. => {
                let crash = match self.rng.u32(..4 * fault_interval) {
                    0 => Some(CrashPoint::BeforeCommit),
                    1 => Some(CrashPoint::BeforeEffects),
                    _ => None,
                };
                self.commit(crash);
            }
            _ => {}
        }
    }

    fn inject_fault(&mut self) {
        let index = self.rng.usize(..self.runners.len());
        let (runner, connections, rng) =
            (&mut self.runners[index], &mut self.connections, &mut self.rng);
        let Some(connection) = runner.connection_index else { return };
        match rng.u8(..23) {
            0..6 => {
                self.checker.count_event("lost message", connections[connection].drop_message(rng))
            }
            6..12 => self
                .checker
                .count_event("duplicate message", connections[connection].duplicate_message(rng)),
            12..14 => connections[connection].close(),
            14..17 => self.controller.close_connection(connections, connection),
            17 => runner.restart(connections),
            18 => {
                self.checker.count_event("power failure", !runner.jobs.is_empty());
                runner.simulate_power_failure(rng);
                runner.restart(connections);
            }
            19 => {
                self.controller.close_connection(connections, connection);
                *runner = runner.create_replacement();
            }
            _ => self
                .advance_clock(TimeDelta::milliseconds(LEASE_TIMEOUT.num_milliseconds() * 2 / 3)),
        }
    }

    fn advance_clock(&mut self, duration: TimeDelta) {
        self.now += duration;
        self.controller.engine.set_time(self.now);
    }

    fn commit(&mut self, crash: Option<CrashPoint>) {
        self.checker.count_event("crash before a commit", crash == Some(CrashPoint::BeforeCommit));
        self.checker.count_event("crash after a commit", crash == Some(CrashPoint::BeforeEffects));
        self.controller.commit(&mut self.connections, &mut self.checker, crash, self.now);
        self.advance_clock(TimeDelta::milliseconds(1));
    }

    /// Runs without faults until all runs finish. Only broken connections are re-established,
    /// because a new `Hello` would resynchronize the state and hide engine bugs.
    fn run_recovery_phase(&mut self) {
        for connection in 0..self.connections.len() {
            if self.connections[connection].is_failing {
                self.connections[connection].to_controller.clear();
                self.controller.close_connection(&mut self.connections, connection);
            }
        }
        self.commit(None);
        self.run_until_idle();
        // Expires the leases of the runners that never reconnect.
        self.advance_clock(LEASE_TIMEOUT);
        self.commit(None);
        self.run_until_idle();
    }

    /// Runs the controller and the runners until none of them makes progress.
    fn run_until_idle(&mut self) {
        for _ in 0..STEP_COUNT {
            let mut is_busy = self.controller.clear_quarantines();
            self.checker.count_event("quarantine", is_busy);
            for runner in &mut self.runners {
                let connections = &mut self.connections;
                if runner
                    .connection_index
                    .is_none_or(|connection| connections[connection].is_closed)
                {
                    runner.connect(connections);
                }
                while runner.receive_message(connections, &mut self.checker) {}
                is_busy |= runner.advance_jobs(connections, &mut self.rng, &mut self.checker);
                while let Some(connection) = runner
                    .connection_index
                    .filter(|&connection| !connections[connection].to_controller.is_empty())
                {
                    self.controller.receive_message(connections, connection, &mut self.checker);
                    is_busy = true;
                }
            }
            if !is_busy {
                return;
            }
            self.commit(None);
        }
        panic!("the simulation is not idle after STEP_COUNT iterations");
    }
}
