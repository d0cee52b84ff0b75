//! Runs the processes of a job, on the host or in containers. This module does not evaluate
//! expressions.

pub mod container;
mod executor;
pub mod supervisor;
mod target;

use std::time::Duration;

use gridci_report::format::format_duration_ms;
use serde::{Deserialize, Serialize};

use crate::host::isolation::Confinement;
use crate::sys::Env;
pub use executor::{Executor, ExecutorOptions, Pipes, Shutdown};
use supervisor::Launch;

/// The reason why a process has no exit code.
#[derive(Debug, thiserror::Error)]
pub enum ExecError {
    /// The process was terminated, because it produced no output for `timeout`.
    #[error("it printed nothing for {}", format_duration_ms(timeout.as_millis() as i64))]
    NoOutput { timeout: Duration },
    #[error("the step was cancelled before its process started")]
    Cancelled,
    /// The process could not be started, or its supervisor was killed.
    #[error("{0:#}")]
    Other(anyhow::Error),
}

impl From<anyhow::Error> for ExecError {
    fn from(error: anyhow::Error) -> Self {
        Self::Other(error)
    }
}

/// A process to start, with paths that are valid for the job's steps.
#[derive(Serialize, Deserialize)]
pub struct Invocation {
    pub argv: Vec<String>,
    /// Variables that override the environment of the host or the container.
    pub env: Env,
    /// Directories to prepend to `PATH`, in order.
    pub path: Vec<String>,
    pub directory: String,
}

impl Invocation {
    fn into_launch(self, mut env: Env, confinement: Confinement) -> Launch {
        env.extend(self.env);
        if !self.path.is_empty() {
            let path = itertools::join(self.path.iter().chain(env.get("PATH")), ":");
            env.insert("PATH".into(), path);
        }
        Launch { argv: self.argv, env, directory: self.directory.into(), confinement }
    }
}
