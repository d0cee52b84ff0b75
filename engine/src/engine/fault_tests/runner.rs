//! A fake runner that implements the protocol like `runner/src/daemon`, with no-op steps.

use std::collections::BTreeMap;

use fastrand::Rng;
use gridci_proto::from_runner::Message;
use gridci_proto::report::Event;
use gridci_proto::stop::Kind;
use gridci_proto::{Assignment, CellKey, Conclusion, Gpu, Hardware, Hello, JobEnd, Report, Step};
use serde_json::json;

use super::connection::FakeConnection;
use super::invariants::InvariantChecker;
use crate::Effect;

pub const SLOT_COUNT: usize = 3;

#[derive(Default)]
pub struct FakeRunner {
    pub id: String,
    gpu_count: usize,
    /// The index of the runner's current connection.
    pub connection_index: Option<usize>,
    is_registered: bool,
    pub jobs: BTreeMap<CellKey, FakeJob>,
}

#[derive(Default)]
pub struct FakeJob {
    /// The reports that are persisted on the runner's disk.
    reports: Vec<Report>,
    acknowledged_count: u32,
    /// For each remaining step, in reverse order, whether the step has access to a secret.
    steps: Vec<bool>,
    /// The last report announces a step with a secret, which must not start until the report is
    /// acknowledged.
    awaits_acknowledgement: bool,
    is_stopped: bool,
}

impl FakeJob {
    fn has_ended(&self) -> bool {
        matches!(self.reports.last(), Some(Report { event: Some(Event::End(_)), .. }))
    }

    fn push_report(&mut self, key: CellKey, event: Event) -> Report {
        let report = Report {
            key: Some(key.into()),
            number: self.reports.len() as u32 + 1,
            exposes_secret: self.awaits_acknowledgement && matches!(event, Event::Step(_)),
            event: Some(event),
            ..Report::default()
        };
        self.reports.push(report.clone());
        report
    }

    /// Advances the job by one step and returns its report. Returns `None` if the job has finished
    /// or awaits an acknowledgement.
    fn advance_step(
        &mut self,
        key: CellKey,
        rng: &mut Rng,
        checker: &mut InvariantChecker,
    ) -> Option<Report> {
        if self.has_ended() {
            return None;
        }
        if self.awaits_acknowledgement && !self.is_stopped {
            if (self.acknowledged_count as usize) < self.reports.len() {
                return None;
            }
            checker.record_secret_step(key);
        }
        if let Some(has_secret) = self.steps.pop().filter(|_| !self.is_stopped) {
            self.awaits_acknowledgement = has_secret;
            return Some(self.push_report(key, Event::Step(Step::default())));
        }
        let conclusion = match (self.is_stopped, rng.u8(..8)) {
            (true, _) => Conclusion::Cancelled,
            (false, 0) => Conclusion::Failure,
            (false, _) => Conclusion::Success,
        };
        let outputs_json = json!({ "n": "[1, 2]", "nonce": rng.u64(..).to_string() }).to_string();
        let end = JobEnd { conclusion: conclusion.into(), outputs_json, ..JobEnd::default() };
        Some(self.push_report(key, Event::End(end)))
    }
}

impl FakeRunner {
    pub fn new(id: String, gpu_count: usize) -> Self {
        Self { id, gpu_count, ..Self::default() }
    }

    /// Returns a new runner with the same hardware and an empty disk.
    pub fn create_replacement(&self) -> Self {
        Self::new(format!("{}+", self.id), self.gpu_count)
    }

    pub fn disconnect(&mut self, connections: &mut [FakeConnection]) {
        self.connection_index
            .take()
            .into_iter()
            .for_each(|connection| connections[connection].close());
        self.is_registered = false;
    }

    pub fn connect(&mut self, connections: &mut Vec<FakeConnection>) {
        self.disconnect(connections);
        let create_gpu = |number| Gpu {
            vendor: Gpu::NVIDIA.into(),
            id: format!("GPU-{number}"),
            ..Gpu::default()
        };
        let hello = Hello {
            runner_id: self.id.clone(),
            name: self.id.clone(),
            labels: vec!["x".into()],
            slots: SLOT_COUNT as u32,
            active_jobs: self.jobs.keys().map(|&key| key.into()).collect(),
            hardware: Some(Hardware {
                gpus: (0..self.gpu_count).map(create_gpu).collect(),
                ..Hardware::default()
            }),
            ..Hello::default()
        };
        let mut connection =
            FakeConnection { runner: self.id.as_str().into(), ..FakeConnection::default() };
        connection.send_to_controller(Message::Hello(hello.into()));
        self.connection_index = Some(connections.len());
        connections.push(connection);
    }

    /// Handles the next message from the controller. Returns false if there was none.
    pub fn receive_message(
        &mut self,
        connections: &mut [FakeConnection],
        checker: &mut InvariantChecker,
    ) -> bool {
        let Some(connection) = self.connection_index.map(|connection| &mut connections[connection])
        else {
            return false;
        };
        let Some(effect) = connection.to_runner.pop_front() else { return false };
        match effect {
            Effect::HelloResponse(response) => {
                self.jobs.retain(|&key, _| !response.revoked_jobs.contains(&key.into()));
                self.is_registered = true;
                for job in self.jobs.values() {
                    for report in job.reports.iter().skip(job.acknowledged_count as usize) {
                        connection.send_to_controller(Message::Report(report.clone().into()));
                    }
                }
            }
            Effect::Assign(assignment) => self.accept_assignment(&assignment, checker),
            Effect::Acknowledge(acknowledgement) => {
                if let Some(job) = self.jobs.get_mut(&CellKey::from(acknowledgement.key.unwrap())) {
                    job.acknowledged_count = job.acknowledged_count.max(acknowledgement.number);
                }
                self.jobs.retain(|_, job| {
                    !job.has_ended() || (job.acknowledged_count as usize) < job.reports.len()
                });
            }
            Effect::Stop(stop) if stop.kind() == Kind::Revoke => {
                self.jobs.remove(&CellKey::from(stop.key.unwrap()));
            }
            Effect::Stop(stop) => {
                self.jobs
                    .entry(CellKey::from(stop.key.unwrap()))
                    .and_modify(|job| job.is_stopped = true);
            }
            _ => {}
        }
        true
    }

    fn accept_assignment(&mut self, assignment: &Assignment, checker: &mut InvariantChecker) {
        let key = CellKey::from(assignment.key.unwrap());
        self.jobs.entry(key).or_insert_with(|| {
            checker.record_attempt_start(key);
            FakeJob {
                steps: vec![assignment.secrets.contains_key("KEY"), false],
                ..FakeJob::default()
            }
        });
    }

    /// Advances each job by one step. Returns true if any job made progress.
    pub fn advance_jobs(
        &mut self,
        connections: &mut [FakeConnection],
        rng: &mut Rng,
        checker: &mut InvariantChecker,
    ) -> bool {
        let mut has_progressed = false;
        for (&key, job) in &mut self.jobs {
            let Some(report) = job.advance_step(key, rng, checker) else { continue };
            has_progressed = true;
            if let Some(connection) = self.connection_index.filter(|_| self.is_registered) {
                connections[connection].send_to_controller(Message::Report(report.into()));
            }
        }
        has_progressed
    }

    /// Simulates a power failure by discarding unsynced writes: some jobs entirely, and the last
    /// reports of others.
    pub fn simulate_power_failure(&mut self, rng: &mut Rng) {
        self.jobs.retain(|_, job| {
            job.reports.truncate(rng.usize(..=job.reports.len()));
            rng.u8(..3) > 0
        });
    }

    /// Simulates a process restart: recovers the jobs from disk and reports the unfinished ones as
    /// lost.
    pub fn restart(&mut self, connections: &mut [FakeConnection]) {
        self.disconnect(connections);
        for (&key, job) in &mut self.jobs {
            job.acknowledged_count = 0;
            if !job.has_ended() {
                job.push_report(key, Event::End(JobEnd { is_lost: true, ..JobEnd::default() }));
            }
        }
    }
}
