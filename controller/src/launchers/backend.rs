//! The cluster operations that a launcher needs, independent of the kind of cluster.

use std::collections::HashMap;
use std::time::Duration;

use super::error::BackendError;
use super::kubernetes::Kubernetes;
use super::slurm::Slurm;

/// Timeout for each cluster command or API request.
pub const BACKEND_TIMEOUT: Duration = Duration::from_secs(30);

/// The specification of one runner to start. The only workflow-controlled values are numbers and
/// the vendor name.
pub struct LaunchSpec {
    pub name: String,
    /// The value of `GRIDCI_TOKEN`.
    pub token: String,
    /// The command-line arguments of `gridci`.
    pub arguments: Vec<String>,
    pub gpu_count: u32,
    pub vendor: Option<&'static str>,
    /// This field and `memory_mib` are zero if the job does not specify them.
    pub cpu_count: u32,
    pub memory_mib: u64,
    pub time_limit: Duration,
}

/// The status of a cluster job. `detail` is a phrase that can follow the job's name in a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterJobStatus {
    pub state: ClusterJobState,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClusterJobState {
    /// The job is waiting in the cluster's queue, with no time limit.
    Queued,
    /// The runner is expected to connect: the job has started, or is blocked by something other
    /// than queueing.
    Starting,
    /// The job has ended, and the cluster removes it automatically.
    Ended,
}

/// Cluster job statuses by job name.
pub type ClusterJobStatuses = HashMap<String, ClusterJobStatus>;

pub enum Backend {
    Slurm(Slurm),
    Kubernetes(Box<Kubernetes>),
}

impl Backend {
    /// Starts a cluster job for `spec`. After an error, the job may or may not exist.
    pub async fn start_job(&self, spec: &LaunchSpec) -> Result<(), BackendError> {
        match self {
            Self::Slurm(slurm) => slurm.start_job(spec).await,
            Self::Kubernetes(kubernetes) => kubernetes.start_job(spec).await,
        }
    }

    /// Lists the cluster's jobs, including at least all unfinished jobs that this launcher started.
    pub async fn list_jobs(&self) -> Result<ClusterJobStatuses, BackendError> {
        match self {
            Self::Slurm(slurm) => slurm.list_jobs().await,
            Self::Kubernetes(kubernetes) => kubernetes.list_jobs().await,
        }
    }

    /// Removes the job `name`. Succeeds if the job does not exist.
    pub async fn remove_job(&self, name: &str) -> Result<(), BackendError> {
        match self {
            Self::Slurm(slurm) => slurm.remove_job(name).await,
            Self::Kubernetes(kubernetes) => kubernetes.remove_job(name).await,
        }
    }
}
