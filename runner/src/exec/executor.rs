//! Starts, logs and terminates the processes of one job.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use gridci_proto::Usage;
use rustix::process::Signal;
use tokio::net::unix::pipe::Receiver;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::container::JobContainer;
use super::supervisor::{Launch, Supervisor};
use super::target::Target;
use super::{ExecError, Invocation};
use crate::host::isolation::{Cgroup, Confinement};
use crate::log::Console;
use crate::sys::Env;
use crate::toolkit::Toolkit;
use crate::workspace::Workspace;

/// The signals that terminate a step, each with the time to wait before sending the next. The
/// values match GitHub's.
const SIGNAL_ESCALATION: [(Signal, Duration); 3] = [
    (Signal::INT, Duration::from_millis(7500)),
    (Signal::TERM, Duration::from_millis(2500)),
    (Signal::KILL, Duration::ZERO),
];

/// The maximum time to wait for a background process to close a finished step's stdout and stderr.
const OUTPUT_CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// A process that is blocked in a driver cannot be killed, and must not delay the job's report
/// indefinitely.
const KILL_TIMEOUT: Duration = Duration::from_secs(60);
/// The maximum time to read the output that remains in the pipes after all writers have exited.
const OUTPUT_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// The settings of an [`Executor`].
pub struct ExecutorOptions {
    /// The base environment of steps that run on the host.
    pub host_env: Env,
    /// The user and cgroup of steps that run on the host.
    pub confinement: Confinement,
    /// The maximum time that a process may produce no output.
    pub no_output_timeout: Option<Duration>,
    /// When cancelled, skips the remaining waits of the signal escalation.
    pub kill_token: CancellationToken,
}

/// Runs the processes of one job, one at a time, through a [`Supervisor`].
pub struct Executor {
    supervisor: Supervisor,
    target: Target,
    console: Console,
    workspace: Arc<Workspace>,
    no_output_timeout: Option<Duration>,
    kill_token: CancellationToken,
    /// The tasks that read process output, which background processes may keep open.
    output_readers: JoinSet<()>,
}

/// The read ends of the stdout and stderr pipes of a process.
pub struct Pipes {
    pub stdout: Receiver,
    pub stderr: Receiver,
}

/// The result of killing all processes of a job.
pub struct Shutdown {
    /// The resource usage of the job's processes on the host.
    pub usage: Usage,
    pub has_unkillable_process: bool,
    /// The supervisor, if another job can reuse it.
    pub supervisor: Option<Supervisor>,
}

/// Whether a running process is a step in the executor's [`Target`], or one of the runner's tools.
#[derive(Clone, Copy)]
enum ProcessKind {
    Step,
    Tool,
}

impl Executor {
    /// Creates an executor whose steps run on the host.
    pub fn new(
        supervisor: Supervisor,
        console: Console,
        workspace: Arc<Workspace>,
        options: ExecutorOptions,
    ) -> Self {
        let ExecutorOptions { host_env, confinement, no_output_timeout, kill_token } = options;
        Self {
            supervisor,
            target: Target::Host { env: host_env, confinement },
            console,
            workspace,
            no_output_timeout,
            kill_token,
            output_readers: JoinSet::new(),
        }
    }

    /// Makes all later steps run in `container`.
    pub(super) fn enter_container(&mut self, container: JobContainer) {
        self.target = Target::Container(container.into());
        self.workspace.enter_container();
    }

    pub fn get_container(&self) -> Option<&JobContainer> {
        match &self.target {
            Target::Container(container) => Some(container),
            Target::Host { .. } => None,
        }
    }

    /// Returns the command line with which a step starts gridci.
    pub fn get_gridci_command(&self) -> Vec<String> {
        self.target.get_gridci_command()
    }

    /// Makes `toolkit` reachable for steps, and returns the variables with which they connect.
    pub async fn connect_toolkit(&mut self, toolkit: &mut Toolkit) -> anyhow::Result<Env> {
        let port = self.target.expose_toolkit(toolkit, &self.workspace).await?;
        toolkit.build_variables(port)
    }

    /// Returns true if no process of the job remained when the latest one exited.
    pub fn is_idle(&self) -> bool {
        self.supervisor.is_idle()
    }

    /// Registers `launch` to run if the runner dies before the job has ended.
    pub(super) fn set_cleanup_command(&mut self, launch: Launch) -> anyhow::Result<()> {
        self.supervisor.set_cleanup_command(launch)
    }

    /// Runs `invocation`, logs its output and returns its exit code. Cancelling `stop_token`
    /// terminates the process with escalating signals.
    pub async fn run(
        &mut self,
        invocation: Invocation,
        stop_token: &CancellationToken,
    ) -> Result<i32, ExecError> {
        let pipes = self.start(invocation)?;
        self.monitor_process(pipes, stop_token, ProcessKind::Step).await
    }

    /// Like [`run`](Self::run), for one of the runner's tools, which always runs on the host.
    pub(super) async fn run_tool(
        &mut self,
        launch: Launch,
        stop_token: &CancellationToken,
    ) -> Result<i32, ExecError> {
        let pipes = self.launch_process(launch)?;
        self.monitor_process(pipes, stop_token, ProcessKind::Tool).await
    }

    /// Starts `invocation`. The caller must read the returned pipes and call
    /// [`wait_for_exit`](Self::wait_for_exit).
    pub fn start(&mut self, invocation: Invocation) -> Result<Pipes, ExecError> {
        let launch = self.target.prepare_launch(invocation, &self.workspace)?;
        Ok(self.launch_process(launch)?)
    }

    /// Waits for the most recently started process, and returns its exit code.
    pub async fn wait_for_exit(&mut self) -> Result<i32, ExecError> {
        Ok(self.supervisor.wait().await?)
    }

    /// Kills the most recently started step and its process group.
    pub async fn kill_process(&mut self) {
        self.send_signal(Signal::KILL, ProcessKind::Step).await;
    }

    fn launch_process(&mut self, launch: Launch) -> anyhow::Result<Pipes> {
        let ((stdout, stdout_writer), (stderr, stderr_writer)) = (io::pipe()?, io::pipe()?);
        self.supervisor.launch(launch, [stdout_writer.as_fd(), stderr_writer.as_fd()])?;
        Ok(Pipes {
            stdout: Receiver::from_owned_fd(stdout.into())?,
            stderr: Receiver::from_owned_fd(stderr.into())?,
        })
    }

    /// Logs the output of the running process until it exits, is cancelled or times out.
    async fn monitor_process(
        &mut self,
        pipes: Pipes,
        stop_token: &CancellationToken,
        kind: ProcessKind,
    ) -> Result<i32, ExecError> {
        let (stdout, stderr) =
            (self.console.log_stream(pipes.stdout), self.console.log_stream(pipes.stderr));
        let (closed_sender, closed_receiver) = tokio::sync::oneshot::channel::<()>();
        while self.output_readers.try_join_next().is_some() {}
        self.output_readers.spawn(async move {
            tokio::join!(biased; stdout, stderr);
            drop(closed_sender);
        });
        let exit_code = tokio::select! {
            biased;
            exit_code = self.supervisor.wait() => exit_code.map_err(ExecError::from),
            () = stop_token.cancelled() => self.terminate_process(kind).await,
            timeout = self.console.wait_for_output_timeout(self.no_output_timeout) => {
                self.terminate_process(kind).await.and(Err(ExecError::NoOutput { timeout }))
            }
        };
        let close_timeout = if stop_token.is_cancelled() {
            OUTPUT_CLOSE_TIMEOUT / 20
        } else {
            OUTPUT_CLOSE_TIMEOUT
        };
        let output_closed = self.console.wait_for_readers(closed_receiver, close_timeout);
        self.kill_token.run_until_cancelled(output_closed).await;
        exit_code
    }

    async fn terminate_process(&mut self, kind: ProcessKind) -> Result<i32, ExecError> {
        for (signal, timeout) in SIGNAL_ESCALATION {
            self.send_signal(signal, kind).await;
            let exit_future = tokio::time::timeout(timeout, self.supervisor.wait());
            if let Some(Ok(exit_code)) = self.kill_token.run_until_cancelled(exit_future).await {
                return Ok(exit_code?);
            }
        }
        self.supervisor.send_signal(Signal::KILL);
        self.wait_for_exit().await
    }

    async fn send_signal(&mut self, signal: Signal, kind: ProcessKind) {
        match kind {
            ProcessKind::Step => self.target.send_signal(signal, &mut self.supervisor).await,
            ProcessKind::Tool => self.supervisor.send_signal(signal),
        }
    }

    /// If the job has a container, stops its toolkit relay and returns the resource usage of its
    /// steps. [`Shutdown::usage`] then covers only the container engine's client.
    pub fn finish_container(&mut self) -> Option<Usage> {
        match &mut self.target {
            Target::Container(container) => Some(container.finish(&self.workspace)),
            Target::Host { .. } => None,
        }
    }

    /// Kills all processes of the job, removes its `cgroup`, and logs the remaining output.
    pub async fn shut_down(self, cgroup: Option<&Cgroup>) -> Shutdown {
        let Self { mut supervisor, mut output_readers, console, .. } = self;
        let kill_result = tokio::time::timeout(KILL_TIMEOUT, supervisor.kill_descendants()).await;
        let mut shutdown = Shutdown {
            usage: Usage::default(),
            has_unkillable_process: kill_result.is_err(),
            supervisor: None,
        };
        match kill_result {
            Ok(Ok(usage)) => (shutdown.usage, shutdown.supervisor) = (usage, Some(supervisor)),
            Ok(Err(error)) if cgroup.is_none() => {
                supervisor.kill_session();
                console.log_warning(format!("{error:#}, so processes of this job may still run"));
            }
            _ => {}
        }
        if let Some(cgroup) = cgroup {
            shutdown.has_unkillable_process = !cgroup.remove().await;
        }
        if shutdown.has_unkillable_process {
            console.log_warning(
                "a process of this job cannot be killed; it may be blocked in a driver",
            );
        }
        let drain_output = async { while output_readers.join_next().await.is_some() {} };
        console.wait_for_readers(drain_output, OUTPUT_DRAIN_TIMEOUT).await;
        output_readers.shutdown().await;
        shutdown
    }
}
