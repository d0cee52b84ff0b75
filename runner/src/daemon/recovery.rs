//! Recovers the jobs of a previous runner process before the runner accepts new jobs.
//!
//! A job's files are not synced, so after a power failure any of them may be truncated or missing.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use gridci_proto::report::Event;
use gridci_proto::{CellKey, JobEnd, Report};
use itertools::Itertools;
use tokio::sync::watch;

use super::leases::{
    JOBS_DIRECTORY, LOG_FILE, LeaseManager, TOKEN_FILE, delete_job_directory, load_end_report,
};
use crate::job::{JobHost, LeaseInfo, LossCause};
use crate::log::JobClock;

const REMOVAL_RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub(super) async fn recover_jobs(leases: &Arc<LeaseManager>) -> io::Result<()> {
    for entry in fs::read_dir(leases.host.shared_resources.directories.home.join(JOBS_DIRECTORY))? {
        let directory = entry?.path();
        let Some(key) = parse_cell_key(&directory) else {
            tokio::task::block_in_place(|| delete_job_directory(&directory));
            continue;
        };
        let token = fs::read_to_string(directory.join(TOKEN_FILE)).unwrap_or_default();
        let log_bytes = fs::metadata(directory.join(LOG_FILE)).map(|log| log.len());
        let lease = leases.register_lease(key, directory, JobClock::default());
        remove_orphans(&leases.host, &lease.info, token.is_empty() || log_bytes.is_err()).await;
        let log_bytes = log_bytes.unwrap_or(0);
        let end_report = load_end_report(&lease, log_bytes)
            .unwrap_or_else(|| build_lost_report(&lease.info.clock));
        let (log_length, execution) = (watch::channel(log_bytes).1, async { end_report });
        leases.tasks.spawn(leases.clone().complete_lease(lease, token, log_length, execution));
    }
    Ok(())
}

/// Parses the name of a job's private directory, which is `RUN-CELL-RANDOM`.
fn parse_cell_key(directory: &Path) -> Option<CellKey> {
    let (run, cell, _) = directory.file_name()?.to_str()?.split('-').collect_tuple()?;
    Some(CellKey { run: run.parse().ok()?, cell: cell.parse().ok()? })
}

/// Returns the final report of a job that was still running when the previous process ended.
fn build_lost_report(clock: &JobClock) -> Report {
    let job_end = JobEnd {
        is_lost: true,
        reason: Some(LossCause::RunnerRestarted.to_string()),
        finished_at: clock.now_ms(),
        ..JobEnd::default()
    };
    Report { event: Some(Event::End(job_end)), ..Report::default() }
}

/// Removes the job's remaining containers and processes. There are none unless the job's supervisor
/// also terminated.
async fn remove_orphans(host: &JobHost, lease: &LeaseInfo, is_corrupt: bool) {
    let LeaseInfo { key, private_directory, .. } = lease;
    let (runtime, label) = (&host.shared_resources.container_runtime, lease.format_label());
    let mut has_warned = false;
    // Retry until it succeeds: a container may be using a GPU, and the engine may start later than
    // the runner.
    while let Err(error) =
        runtime.remove_stale_containers(private_directory, &label, is_corrupt).await
    {
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!(
                "taking no jobs until the containers of job {key} are removed: {error:#}; if they no longer exist, delete {}",
                private_directory.display()
            );
        }
        tokio::time::sleep(REMOVAL_RETRY_INTERVAL).await;
    }
    if let Some(cgroup) = host.gpus.get_cgroup(&label)
        && !cgroup.remove().await
    {
        tracing::warn!("a process of job {key} cannot be killed");
    }
}
