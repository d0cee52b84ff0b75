//! Fake runners. Each has its own credential and connection and implements the real protocol, but
//! executes no steps: it keeps a job running until it acquires a permit to finish one.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use gridci_common::now_ms;
use gridci_proto::fleet_client::FleetClient;
use gridci_proto::report::Event;
use gridci_proto::{
    Conclusion, Enrolment, FromRunner, Gpu, Hardware, Hello, JobEnd, JobKey, PROTOCOL_VERSION,
    Report, Step, Usage, from_runner, stop, to_runner,
};
use gridci_transport::{Address, Bearer};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Status};

use crate::deployment::Deployment;

/// Each job requests four of a host's eight GPUs.
pub const JOBS_PER_HOST: usize = 2;
const GPUS_PER_HOST: usize = 8;
const FINAL_REPORT_NUMBER: u32 = 2;

pub struct Fleet {
    shared_state: Arc<SharedState>,
    host_count: usize,
    _hosts: JoinSet<()>,
}

struct SharedState {
    address: Address,
    runner_token: Bearer,
    /// The mean duration of a host's session. `None` keeps hosts connected indefinitely.
    session_duration: Option<Duration>,
    /// One permit for each job that may finish.
    finish_permits: Semaphore,
    stats: watch::Sender<FleetStats>,
}

#[derive(Default)]
pub struct FleetStats {
    pub connected_count: usize,
    /// The number of sessions that the controller has accepted.
    pub session_count: usize,
    pub assigned_count: usize,
    /// The jobs whose final report the controller has acknowledged.
    pub finished_jobs: Vec<JobKey>,
    /// A fatal error. No benchmark revokes a lease or causes the controller to reject a host.
    fatal_error: Option<String>,
}

impl Fleet {
    /// Starts `size` fake runners and waits until all are connected.
    pub async fn start(
        deployment: &Deployment,
        size: usize,
        session_duration: Option<Duration>,
    ) -> Result<Self> {
        let shared_state = Arc::new(SharedState {
            address: deployment.address.clone(),
            runner_token: Bearer::new(&deployment.runner_token)?,
            session_duration,
            finish_permits: Semaphore::new(0),
            stats: watch::Sender::default(),
        });
        let hosts =
            (0..size).map(|number| FakeRunner::new(shared_state.clone(), number).run()).collect();
        let fleet = Self { shared_state, host_count: size, _hosts: hosts };
        fleet
            .wait_until("all runners are connected", |stats| stats.connected_count == size)
            .await?;
        Ok(fleet)
    }

    pub fn get_capacity(&self) -> usize {
        self.host_count * JOBS_PER_HOST
    }

    pub fn get_stats(&self) -> watch::Ref<'_, FleetStats> {
        self.shared_state.stats.borrow()
    }

    pub async fn wait_until(
        &self,
        description: &str,
        condition: impl Fn(&FleetStats) -> bool,
    ) -> Result<()> {
        let mut stats = self.shared_state.stats.subscribe();
        crate::await_with_timeout(description, async {
            match &stats
                .wait_for(|stats| stats.fatal_error.is_some() || condition(stats))
                .await?
                .fatal_error
            {
                Some(fatal_error) => bail!("{fatal_error}"),
                None => Ok(()),
            }
        })
        .await
    }

    pub async fn wait_until_full(&self) -> Result<()> {
        let is_full = |stats: &FleetStats| {
            stats.assigned_count - stats.finished_jobs.len() == self.get_capacity()
        };
        self.wait_until("every runner is full", is_full).await
    }

    /// Allows `job_count` jobs to finish and waits until the controller has acknowledged all of
    /// them.
    pub async fn finish_jobs(&self, job_count: usize) -> Result<()> {
        let expected_count = self.get_stats().finished_jobs.len() + job_count;
        self.shared_state.finish_permits.add_permits(job_count);
        self.wait_until("the final reports are acknowledged", |stats| {
            stats.finished_jobs.len() >= expected_count
        })
        .await
    }
}

struct FakeRunner {
    shared_state: Arc<SharedState>,
    number: usize,
    /// The number of earlier hosts that had the same `number`.
    generation: u32,
    credential: Option<Bearer>,
    rng: fastrand::Rng,
    is_connected: bool,
    running_jobs: VecDeque<JobKey>,
    /// The jobs whose final report has been sent but not yet acknowledged.
    unacknowledged_jobs: BTreeSet<JobKey>,
}

impl FakeRunner {
    fn new(shared_state: Arc<SharedState>, number: usize) -> Self {
        let (generation, credential, is_connected, running_jobs, unacknowledged_jobs) =
            Default::default();
        let rng = fastrand::Rng::with_seed(number as u64);
        Self {
            shared_state,
            number,
            generation,
            credential,
            rng,
            is_connected,
            running_jobs,
            unacknowledged_jobs,
        }
    }

    fn update_stats(&self, update: impl FnOnce(&mut FleetStats)) {
        self.shared_state.stats.send_modify(update);
    }

    async fn run(mut self) {
        loop {
            let result = self.run_session().await;
            if std::mem::take(&mut self.is_connected) {
                self.update_stats(|stats| stats.connected_count -= 1);
            }
            match result {
                Ok(()) => {}
                Err(status) if is_transient(&status) => {
                    tokio::time::sleep(Duration::from_millis(self.rng.u64(100..1000))).await
                }
                Err(status) => {
                    let fatal_error = format!(
                        "{}: {}",
                        self.format_id(),
                        gridci_transport::describe_status(&status)
                    );
                    return self.update_stats(|stats| stats.fatal_error = Some(fatal_error));
                }
            }
        }
    }

    fn format_id(&self) -> String {
        format!("host-{}-{}", self.number, self.generation)
    }

    /// Runs one session until the connection fails or the session's duration has elapsed.
    async fn run_session(&mut self) -> Result<(), Status> {
        let shared_state = self.shared_state.clone();
        let channel = shared_state.address.create_channel();
        let credential = match &self.credential {
            Some(credential) => credential,
            None => {
                let enrolment = Enrolment {
                    runner_id: self.format_id(),
                    name: self.format_id(),
                    ..Enrolment::default()
                };
                let mut fleet =
                    FleetClient::new(shared_state.runner_token.wrap_channel(channel.clone()));
                let bearer = Bearer::new(&fleet.enrol(enrolment).await?.into_inner().token);
                self.credential
                    .insert(bearer.map_err(|error| Status::data_loss(error.to_string()))?)
            }
        };
        let mut fleet = FleetClient::new(credential.wrap_channel(channel));
        let (sender, receiver) = mpsc::unbounded_channel();
        let send = |message| drop(sender.send(FromRunner { message: Some(message) }));
        send(from_runner::Message::Hello(self.build_hello().into()));
        let mut responses =
            fleet.attend(UnboundedReceiverStream::new(receiver)).await?.into_inner();
        let session_timeout = shared_state
            .session_duration
            .map(|session_timeout| session_timeout.mul_f64(2.0 * self.rng.f64()));
        let mut session_timeout =
            std::pin::pin!(tokio::time::sleep(session_timeout.unwrap_or(Duration::MAX)));
        // Half of the sessions end by draining, after which a new host replaces this one.
        let (mut is_draining, mut is_drain_acknowledged) = (false, false);
        while !(is_drain_acknowledged
            && self.running_jobs.is_empty()
            && self.unacknowledged_jobs.is_empty())
        {
            tokio::select! {
                message = responses.message() => {
                    match message?.and_then(|message| message.message) {
                        Some(to_runner::Message::DrainAcknowledgement(_)) => is_drain_acknowledged = true,
                        Some(message) => self.handle_message(message, send)?,
                        None => return Err(Status::unavailable("the controller closed the stream")),
                    }
                }
                Ok(permit) = shared_state.finish_permits.acquire(), if self.is_connected && !self.running_jobs.is_empty() => {
                    permit.forget();
                    let key = self.running_jobs.pop_front().unwrap_or_default();
                    self.unacknowledged_jobs.insert(key);
                    build_reports(key).for_each(send);
                }
                () = &mut session_timeout, if self.is_connected && !is_draining => {
                    if self.rng.bool() {
                        return Ok(());
                    }
                    is_draining = true;
                    send(from_runner::Message::Draining(Default::default()));
                }
            }
        }
        (self.generation, self.credential) = (self.generation + 1, None);
        Ok(())
    }

    fn handle_message(
        &mut self,
        message: to_runner::Message,
        send: impl Fn(from_runner::Message),
    ) -> Result<(), Status> {
        let lease_lost_error =
            |key| Err(Status::data_loss(format!("job {key} has lost its lease")));
        match message {
            to_runner::Message::HelloResponse(hello_response) => {
                for key in hello_response.revoked_jobs {
                    // The job's acknowledgement was lost when the previous connection closed.
                    if !self.mark_finished(key) {
                        return lease_lost_error(key);
                    }
                }
                self.unacknowledged_jobs.iter().flat_map(|&key| build_reports(key)).for_each(send);
                self.is_connected = true;
                self.update_stats(|stats| {
                    (stats.connected_count, stats.session_count) =
                        (stats.connected_count + 1, stats.session_count + 1)
                });
            }
            to_runner::Message::Assignment(assignment) => {
                self.running_jobs.extend(assignment.key);
                self.update_stats(|stats| stats.assigned_count += 1);
            }
            to_runner::Message::Acknowledgement(acknowledgement)
                if acknowledgement.number == FINAL_REPORT_NUMBER =>
            {
                self.mark_finished(acknowledgement.key.unwrap_or_default());
            }
            to_runner::Message::Stop(stop) => {
                let key = stop.key.unwrap_or_default();
                if stop.kind() == stop::Kind::Revoke
                    && !self.mark_finished(key)
                    && self.running_jobs.contains(&key)
                {
                    return lease_lost_error(key);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Marks the job `key` as finished. Returns false if it was not awaiting an acknowledgement.
    fn mark_finished(&mut self, key: JobKey) -> bool {
        self.unacknowledged_jobs
            .take(&key)
            .map(|key| self.update_stats(|stats| stats.finished_jobs.push(key)))
            .is_some()
    }

    fn build_hello(&self) -> Hello {
        let format_gpu_id = |gpu| format!("GPU-{:08x}-0000-0000-0000-{gpu:012x}", self.number);
        let gpus = (0..GPUS_PER_HOST).map(|gpu| Gpu {
            vendor: Gpu::NVIDIA.into(),
            id: format_gpu_id(gpu),
            arch: Some("sm_90".into()),
            memory_mib: Some(81_559),
            model: Some("NVIDIA H100 80GB HBM3".into()),
            cuda: Some("12.8".into()),
            links: (0..GPUS_PER_HOST).filter(|&peer| peer != gpu).map(format_gpu_id).collect(),
            pci: Some(format!("0000:{gpu:02x}:00.0")),
            devices: vec![format!("/dev/nvidia{gpu}")],
            ..Gpu::default()
        });
        let hardware = Hardware {
            gpus: gpus.collect(),
            cpus: 128,
            memory_bytes: 1 << 40,
            ..Default::default()
        };
        Hello {
            protocol_version: PROTOCOL_VERSION,
            runner_id: self.format_id(),
            name: self.format_id(),
            labels: ["self-hosted", "linux", "x64", "fake"].map(String::from).into(),
            slots: GPUS_PER_HOST as u32,
            active_jobs: self
                .running_jobs
                .iter()
                .chain(&self.unacknowledged_jobs)
                .copied()
                .collect(),
            hardware: Some(hardware),
            ..Hello::default()
        }
    }
}

fn is_transient(status: &Status) -> bool {
    matches!(status.code(), Code::Unavailable | Code::ResourceExhausted)
        || std::error::Error::source(status).is_some()
}

/// Returns the reports of a successful job: one step and the final report.
fn build_reports(key: JobKey) -> impl Iterator<Item = from_runner::Message> {
    let (conclusion, finished_at) = (Conclusion::Success.into(), now_ms());
    // Varying run times make the controller search for the best order of cells.
    let started_at = Some(finished_at - 1000 * i64::from(60 + key.job * 7 % 100));
    let step = Step {
        number: 1,
        name: "Test".into(),
        conclusion,
        outcome: conclusion,
        exit_code: Some(0),
        started_at,
        finished_at: Some(finished_at),
        ..Step::default()
    };
    let usage = Some(Usage::default());
    let job_end = JobEnd { conclusion, started_at, finished_at, usage, ..JobEnd::default() };
    let events = [(1, Event::Step(step)), (FINAL_REPORT_NUMBER, Event::End(job_end))];
    events.into_iter().map(move |(number, event)| {
        let report = Report { key: Some(key), number, event: Some(event), ..Report::default() };
        from_runner::Message::Report(report.into())
    })
}
