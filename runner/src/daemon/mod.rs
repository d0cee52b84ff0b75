//! The runner daemon: manages the runner's home directory, its leases and its session with the
//! controller.

mod credential;
pub mod doctor;
mod lease;
mod leases;
mod options;
mod outbox;
mod recovery;
mod sender;
mod session;
mod startup;

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::exec::supervisor::Supervisor;
use crate::host::disk::DiskMonitor;
pub use credential::{Credential, RunnerAuth};
use leases::LeaseManager;
pub use options::{LocalOptions, Options};
use session::Session;

/// The maximum time that a stopping runner waits for the controller's acknowledgements.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
/// The maximum time that a drained runner waits for the acknowledgement of its job reports.
const DRAINED_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(60);

/// A runner that holds the lock on its home directory.
pub struct Daemon {
    session: Session,
    leases: Arc<LeaseManager>,
    /// `None` for the runner of `gridci run`.
    disk_monitor: Option<Arc<DiskMonitor>>,
    _lock: File,
}

impl Daemon {
    /// Obtains and stores the host's credential, without retrying.
    pub async fn join_controller(self) -> Result<()> {
        self.session.verify_access(self.leases.host.bulk_channel.clone()).await
    }

    /// Returns a future that resolves once the controller has accepted this runner, or the daemon
    /// has been dropped.
    pub fn wait_until_connected(&self) -> impl Future<Output = ()> + use<> {
        let mut is_accepted = self.session.is_accepted.subscribe();
        async move { drop(is_accepted.wait_for(|is_accepted| *is_accepted).await) }
    }

    /// Returns the drain token. After it is cancelled, the runner accepts no new jobs, finishes its
    /// current jobs and exits.
    pub fn get_drain_token(&self) -> CancellationToken {
        self.session.drain_token.clone()
    }

    /// Runs jobs until the runner has drained, `stop_token` is cancelled, or the controller
    /// permanently rejects the runner. Jobs that are still running then end as lost, so that they
    /// can be retried on another runner.
    pub async fn run(self, stop_token: CancellationToken) -> Result<()> {
        let Self { session, leases, .. } = &self;
        if leases.host.is_local {
            // A local run always has a job, so start its supervisor while the runner connects.
            leases.host.supervisors.release(Supervisor::start()?);
        }
        tokio::select! {
            biased;
            recovery_result = recovery::recover_jobs(leases) => recovery_result?,
            () = stop_token.cancelled() => return Ok(()),
            () = session.drain_token.cancelled() => return Ok(()),
        }
        let _disk_monitor_task = self.disk_monitor.clone().map(|disk_monitor| {
            disk_monitor.check_disk();
            AbortOnDropHandle::new(tokio::spawn(disk_monitor.run()))
        });
        let mut session_loop = std::pin::pin!(session.run());
        let rejection = tokio::select! {
            rejection = &mut session_loop => Some(rejection),
            () = stop_token.cancelled() => None,
            () = self.wait_until_drained() => None,
        };
        session.start_draining();
        leases.stop_all_jobs();
        let shutdown = async {
            leases.wait_for_running_jobs().await;
            tokio::time::sleep(if rejection.is_none() { SHUTDOWN_TIMEOUT } else { Duration::ZERO })
                .await;
            // Unacknowledged reports remain on disk for the next start.
            leases.abort_reporting();
            std::future::pending().await
        };
        tokio::select! {
            () = leases.tasks.wait() => {}
            () = shutdown => {}
            () = async { drop(session_loop.await); std::future::pending().await }, if rejection.is_none() => {}
        }
        rejection.map_or(Ok(()), |rejection| Err(rejection.into()))
    }

    async fn wait_until_drained(&self) {
        self.session.drain_token.cancelled().await;
        // Wait for the controller's acknowledgement, because an assignment may be in flight.
        self.session.request_drain_acknowledgement(SHUTDOWN_TIMEOUT).await;
        self.leases.tasks.close();
        self.leases.wait_for_running_jobs().await;
        // An ephemeral runner's disk may be deleted when it exits, so it waits until every report
        // is acknowledged.
        let timeout = if self.session.profile.is_ephemeral {
            Duration::MAX
        } else {
            DRAINED_SHUTDOWN_TIMEOUT
        };
        let _ = tokio::time::timeout(timeout, self.leases.tasks.wait()).await;
    }
}
