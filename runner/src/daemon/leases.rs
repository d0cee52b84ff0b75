//! Runs each assigned job, and uploads its log and its result.
//!
//! A job's private directory contains everything that a restarted runner needs to finish
//! reporting: `token`, `log`, `reports`, and `end` once the steps have finished.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gridci_common::{generate_random_hex, lock_mutex};
use gridci_proto::report::Event;
use gridci_proto::{Assignment, CellKey, Conclusion, JobEnd, Report, decode_timestamp};
use prost::Message;
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

use super::lease::Lease;
use super::outbox::Outbox;
use super::sender::SessionSender;
use crate::client::{ClientError, JobClient};
use crate::exec::container::unmount_bind_mounts;
use crate::host::disk::DiskMonitor;
use crate::job::{JobHost, JobLease, LeaseInfo, LossCause, run_job};
use crate::log::{Console, JobClock, LogAnalyzer};
use crate::workspace::remove_tree;

/// The subdirectory of the runner's home that contains the jobs' private directories.
pub(super) const JOBS_DIRECTORY: &str = "jobs";
/// The subdirectory of the runner's home that contains workspaces and shared directories.
pub(super) const WORK_DIRECTORY: &str = "work";
pub(super) const TOKEN_FILE: &str = "token";
pub(super) const LOG_FILE: &str = "log";
const REPORTS_FILE: &str = "reports";
const END_FILE: &str = "end";

/// Time to wait for the controller to acknowledge a job's first report before syncing to disk
/// instead. The acknowledgement usually arrives sooner.
const SYNC_DELAY: Duration = Duration::from_millis(100);

/// Owns a runner's leases and the tasks that run and report their jobs.
pub(super) struct LeaseManager {
    pub host: Arc<JobHost>,
    /// Tracks the task of each lease and its background cleanup.
    pub tasks: TaskTracker,
    sender: Arc<SessionSender>,
    disk_monitor: Option<Arc<DiskMonitor>>,
    leases: Mutex<HashMap<CellKey, Arc<Lease>>>,
    is_stopping: AtomicBool,
}

impl LeaseManager {
    pub fn new(
        host: JobHost,
        sender: Arc<SessionSender>,
        disk_monitor: Option<Arc<DiskMonitor>>,
        tasks: TaskTracker,
    ) -> Self {
        let (leases, is_stopping) = Default::default();
        Self { host: Arc::new(host), tasks, sender, disk_monitor, leases, is_stopping }
    }

    pub fn find_lease(&self, key: CellKey) -> Option<Arc<Lease>> {
        lock_mutex(&self.leases).get(&key).cloned()
    }

    pub fn list_leases(&self) -> Vec<Arc<Lease>> {
        lock_mutex(&self.leases).values().cloned().collect()
    }

    pub fn register_lease(
        &self,
        key: CellKey,
        private_directory: PathBuf,
        clock: JobClock,
    ) -> Arc<Lease> {
        let reports_path = self.is_recoverable().then(|| private_directory.join(REPORTS_FILE));
        let outbox = Outbox::open(key, reports_path.as_deref(), self.sender.clone());
        let work_directory = self.host.shared_resources.directories.home.join(WORK_DIRECTORY);
        let shared_directory =
            work_directory.join(private_directory.file_name().unwrap_or_default());
        let info = LeaseInfo { key, private_directory, shared_directory, clock };
        let lease = Arc::new(Lease::new(info, outbox));
        lock_mutex(&self.leases).insert(key, lease.clone());
        lease
    }

    pub fn revoke_lease(&self, key: CellKey) {
        if let Some(lease) = lock_mutex(&self.leases).remove(&key) {
            lease.revoke();
        }
    }

    /// Stops every current and future job as lost, and lets [`Self::tasks`] complete.
    pub fn stop_all_jobs(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.tasks.close();
        self.list_leases().iter().for_each(|lease| lease.stop_as_lost(LossCause::RunnerStopped));
    }

    pub fn abort_reporting(&self) {
        self.list_leases().iter().for_each(|lease| lease.reporting_aborted.cancel());
    }

    pub async fn wait_for_running_jobs(&self) {
        for lease in self.list_leases() {
            lease.execution_finished.cancelled().await;
        }
    }

    /// Starts the job in `assignment`. Returns false if the runner already has its lease.
    pub fn accept_assignment(self: &Arc<Self>, assignment: Assignment) -> bool {
        let key = CellKey::from(assignment.key.unwrap_or_default());
        if self.find_lease(key).is_some() {
            return false;
        }
        tracing::info!(run = key.run.0, job = key.cell.0, name = assignment.name, "job started");
        let name = format!("{key}-{}", generate_random_hex::<4>().unwrap_or_default());
        let directory = self.host.shared_resources.directories.home.join(JOBS_DIRECTORY).join(name);
        let log =
            create_job_directory(&directory, self.is_recoverable().then_some(&assignment.token));
        let clock = JobClock::start(assignment.controller_time_ms.map(decode_timestamp));
        let lease = self.register_lease(key, directory, clock);
        if self.is_stopping.load(Ordering::Relaxed) {
            lease.stop_as_lost(LossCause::RunnerStopped);
        }
        let (length_sender, log_length) = watch::channel(0);
        let token = assignment.token.clone();
        let execution = self.clone().execute_job(lease.clone(), assignment, log, length_sender);
        self.tasks.spawn(self.clone().complete_lease(lease, token, log_length, execution));
        true
    }

    /// Drives `execution`, uploads the log and reports the result. The result is reported only
    /// after all log bytes are stored, so the log of a finished job is always complete.
    pub async fn complete_lease(
        self: Arc<Self>,
        lease: Arc<Lease>,
        token: String,
        log_length: watch::Receiver<u64>,
        execution: impl Future<Output = Report>,
    ) {
        let LeaseInfo { key, .. } = lease.info;
        let execution = async {
            let report = execution.await;
            lease.execution_finished.cancel();
            report
        };
        let upload = self.upload_log(&lease, &token, log_length);
        let (report, upload_result) = tokio::select! {
            biased;
            results = async { tokio::join!(execution, lease.reporting_aborted.run_until_cancelled(upload)) } => results,
            never = lease.outbox.run_flush_loop() => never,
        };
        let mut is_acknowledged = false;
        if let Some(upload_result) = upload_result {
            if let Err(error) = upload_result {
                tracing::warn!("the log of job {key} is incomplete: {error}");
            }
            let outbox = &lease.outbox;
            let end_number = outbox.get_end_number().unwrap_or_else(|| outbox.push(report));
            let commit = outbox.wait_until_committed(end_number);
            is_acknowledged = lease.reporting_aborted.run_until_cancelled(commit).await.is_some();
        }
        if is_acknowledged || lease.is_revoked() {
            tracing::info!(run = key.run.0, job = key.cell.0, "job ended");
            lock_mutex(&self.leases).retain(|_, other_lease| !Arc::ptr_eq(other_lease, &lease));
            self.tasks.spawn_blocking(move || {
                delete_job_directory(&lease.info.private_directory);
                let _ = remove_tree(&lease.info.shared_directory);
            });
        }
    }

    /// Returns true if a later process can recover this runner's jobs. The runner of `gridci run`
    /// exits with its controller, so its jobs are never recovered.
    fn is_recoverable(&self) -> bool {
        !self.host.is_local
    }

    /// Runs the job with `log` as its log file, and returns its final report.
    async fn execute_job(
        self: Arc<Self>,
        lease: Arc<Lease>,
        assignment: Assignment,
        log: io::Result<File>,
        length_sender: watch::Sender<u64>,
    ) -> Report {
        let clock = lease.info.clock;
        let analyzer = LogAnalyzer::new(&assignment.rules_json, lease.progress.clone(), clock);
        let console = log.map(|log| Console::new(log, length_sender, analyzer));
        let mut job_end = match &console {
            Ok(console) => {
                // A separate task turns a panic into a failure of this job.
                let job = run_job(self.host.clone(), lease.clone(), assignment, console.clone());
                tokio::spawn(job).await.unwrap_or_else(|error| JobEnd {
                    conclusion: Conclusion::Failure.into(),
                    reason: Some(format!("internal error on the runner: {error}")),
                    finished_at: clock.now_ms(),
                    ..JobEnd::default()
                })
            }
            Err(error) => {
                let directory = lease.info.private_directory.clone();
                let message = error.to_string();
                lease.stop_as_lost(LossCause::UnwritableDirectory { directory, message });
                JobEnd { finished_at: clock.now_ms(), ..JobEnd::default() }
            }
        };
        lease.apply_loss(&mut job_end);
        // Check before reporting the end, so that the next job is not assigned to a full disk.
        if let Some(disk_monitor) = &self.disk_monitor {
            disk_monitor.check_disk();
        }
        let (annotations, log_length) = match console {
            Ok(console) => (console.take_annotations(), console.flush().await),
            Err(_) => Default::default(),
        };
        let report = Report { event: Some(Event::End(job_end)), annotations, ..Report::default() };
        if self.is_recoverable() {
            save_end_report(&lease, &report, log_length);
        }
        report
    }

    async fn upload_log(
        &self,
        lease: &Lease,
        token: &str,
        log_length: watch::Receiver<u64>,
    ) -> Result<(), ClientError> {
        let client = JobClient::new(self.host.bulk_channel.clone(), token)?;
        if self.is_recoverable() {
            persist_job_start(lease).await;
        }
        let path = lease.info.private_directory.join(LOG_FILE);
        client.upload_log(&path, log_length, &lease.progress, &lease.execution_finished).await
    }
}

/// Creates a job's private directory, stores `token` in it if set, and returns the log file.
fn create_job_directory(directory: &Path, token: Option<&str>) -> io::Result<File> {
    fs::create_dir(directory)?;
    if let Some(token) = token {
        fs::write(directory.join(TOKEN_FILE), token)?;
    }
    File::create(directory.join(LOG_FILE))
}

/// Deletes a job's private directory. Blocks the thread.
pub(super) fn delete_job_directory(directory: &Path) {
    unmount_bind_mounts(directory);
    let _ = remove_tree(directory);
}

/// Waits until the job's start is durable on the controller or on this host. Otherwise a power
/// failure could erase both records, the job would be assigned again, and its new log would be
/// appended to the old one.
async fn persist_job_start(lease: &Lease) {
    if tokio::time::timeout(SYNC_DELAY, lease.outbox.wait_until_committed(1)).await.is_err() {
        let jobs_directory = lease.info.private_directory.join("..");
        let _ = tokio::task::spawn_blocking(|| File::open(jobs_directory)?.sync_all()).await;
    }
}

/// Persists the job's final report for a later process, with its sequence number and `log_length`.
fn save_end_report(lease: &Lease, end_report: &Report, log_length: u64) {
    let numbered_report =
        Report { number: lease.outbox.get_last_number() + 1, ..end_report.clone() };
    let bytes = [numbered_report.encode_length_delimited_to_vec(), log_length.encode_to_vec()];
    let _ = fs::write(lease.info.private_directory.join(END_FILE), bytes.concat());
}

/// Loads the persisted final report. Returns `None` if it is missing, or if earlier reports or log
/// bytes are missing.
pub(super) fn load_end_report(lease: &Lease, log_length: u64) -> Option<Report> {
    let mut bytes = &fs::read(lease.info.private_directory.join(END_FILE)).ok()?[..];
    let end_report = Report::decode_length_delimited(&mut bytes).ok()?;
    let is_complete = end_report.number <= lease.outbox.get_last_number() + 1
        && u64::decode(bytes).ok()? <= log_length;
    is_complete.then_some(end_report)
}
