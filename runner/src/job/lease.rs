//! The interface between a running job and its lease: identity, reporting and cancellation.

use std::fmt;
use std::path::PathBuf;

use chrono::TimeDelta;
use futures_util::future::BoxFuture;
use gridci_proto::{CellKey, Report};
use gridci_report::format::format_duration;
use tokio_util::sync::CancellationToken;

use crate::log::JobClock;

/// A job's view of its lease. The daemon implements it.
pub trait JobLease: Send + Sync {
    fn get_info(&self) -> &LeaseInfo;

    fn get_cancellation(&self) -> &Cancellation;

    /// Queues `report` for the controller, and returns its sequence number.
    fn send_report(&self, report: Report) -> u32;

    /// Waits until the controller has committed the report `number`.
    fn wait_until_committed(&self, number: u32) -> BoxFuture<'_, ()>;

    /// Cancels the job. Records `reason`, unless the job already has one or its result is final.
    fn stop(&self, reason: StopReason, mode: StopMode);

    /// Forcibly cancels the job, and marks it as lost unless its result is final.
    fn stop_as_lost(&self, cause: LossCause) {
        self.stop(StopReason::Lost(cause), StopMode::Forced);
    }

    /// Marks the job as lost even if its result is final, for a hardware fault that explains a
    /// failure.
    fn record_loss(&self, cause: LossCause);

    /// Marks the result as final before cleanup starts, so that a later timeout, cancellation or
    /// shutdown does not change it.
    fn finalize_result(&self);

    fn get_stop_reason(&self) -> Option<StopReason>;
}

/// The immutable properties of a lease.
pub struct LeaseInfo {
    pub key: CellKey,
    /// A directory that only the runner can access.
    pub private_directory: PathBuf,
    /// A directory for the files that steps access outside the workspace. Created on demand.
    pub shared_directory: PathBuf,
    pub clock: JobClock,
}

impl LeaseInfo {
    /// Returns the name for the job's containers and cgroup, which is unique on this host.
    pub fn format_label(&self) -> String {
        format!("gridci-{}", self.private_directory.file_name().unwrap_or_default().display())
    }
}

/// The tokens that signal a job's cancellation.
#[derive(Default)]
pub struct Cancellation {
    /// Cancelled in either [`StopMode`].
    pub stop_token: CancellationToken,
    /// Cancelled by [`StopMode::Forced`], and when the job's cancel timeout expires.
    pub kill_token: CancellationToken,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StopMode {
    /// Steps whose condition is true after a cancellation still run.
    Graceful,
    /// No further step runs.
    Forced,
}

/// The reason why a job was stopped before its steps had ended.
#[derive(Clone, Debug, PartialEq)]
pub enum StopReason {
    /// The controller cancelled the job, with this reason.
    Requested(String),
    Timeout(TimeDelta),
    Revoked,
    Lost(LossCause),
}

impl fmt::Display for StopReason {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Requested(reason) => formatter.write_str(reason),
            Self::Timeout(timeout) => {
                write!(formatter, "timed out after {}", format_duration(*timeout))
            }
            Self::Revoked => formatter.write_str("the job's lease was revoked"),
            Self::Lost(cause) => write!(formatter, "the runner {cause}"),
        }
    }
}

/// An infrastructure failure, after which the controller may retry the job. The message completes
/// the sentence "the runner ...".
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum LossCause {
    #[error("was stopped")]
    RunnerStopped,
    #[error("was restarted")]
    RunnerRestarted,
    #[error("cannot write to {}: {message}", directory.display())]
    UnwritableDirectory { directory: PathBuf, message: String },
    #[error("released the job, because it requires all GPUs of a host")]
    ExclusiveHostRequired,
    #[error("found the GPU {gpu} unhealthy before the job: {reason}")]
    UnhealthyGpu { gpu: String, reason: String },
    /// A GPU could not be allocated, or had a fault during the job.
    #[error("{0}")]
    GpuFailure(String),
}
