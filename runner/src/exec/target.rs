//! The environments in which a job's steps can run, and the operations that differ between them.

use anyhow::Result;
use rustix::process::Signal;

use super::Invocation;
use super::container::JobContainer;
use super::supervisor::{Launch, Supervisor};
use crate::host::isolation::Confinement;
use crate::sys::{CURRENT_EXECUTABLE, Env};
use crate::toolkit::Toolkit;
use crate::workspace::Workspace;

/// The environment in which a job's steps run.
pub(super) enum Target {
    Host { env: Env, confinement: Confinement },
    Container(Box<JobContainer>),
}

impl Target {
    /// Returns the host process that runs `invocation` in this environment.
    pub fn prepare_launch(
        &mut self,
        invocation: Invocation,
        workspace: &Workspace,
    ) -> Result<Launch> {
        match self {
            Self::Host { env, confinement } => {
                Ok(invocation.into_launch(env.clone(), confinement.clone()))
            }
            Self::Container(container) => container.prepare_exec(workspace, invocation),
        }
    }

    /// Sends `signal` to the most recently started step and its process group.
    pub async fn send_signal(&self, signal: Signal, supervisor: &mut Supervisor) {
        match self {
            Self::Host { .. } => supervisor.send_signal(signal),
            Self::Container(container) => container.send_signal(signal).await,
        }
    }

    pub fn get_gridci_command(&self) -> Vec<String> {
        match self {
            Self::Host { .. } => vec![CURRENT_EXECUTABLE.into()],
            Self::Container(container) => container.gridci_command().to_vec(),
        }
    }

    /// Returns a port on this environment's loopback interface that is connected to `toolkit`.
    pub async fn expose_toolkit(
        &mut self,
        toolkit: &mut Toolkit,
        workspace: &Workspace,
    ) -> Result<u16> {
        match self {
            Self::Host { .. } => toolkit.listen_on_loopback().await,
            Self::Container(container) => {
                container.get_or_start_relay(&toolkit.listen_on_socket(workspace)?).await
            }
        }
    }
}
