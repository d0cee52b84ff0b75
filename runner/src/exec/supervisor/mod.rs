//! Starts a job's processes, and ensures that none outlives the job.
//!
//! A supervisor is a small child process of the runner that serves one job at a time. As a
//! subreaper, it becomes the parent of every orphaned process of the job, including daemonized
//! ones. If the runner dies, even by `kill -9`, the supervisor's socket closes and it kills all of
//! these processes.

pub mod meter;
mod process;

use std::io::{IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use gridci_proto::Usage;
use rustix::fs::Access;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use crate::host::isolation::Confinement;
use crate::sys::{CURRENT_EXECUTABLE, Env};
pub use process::run_supervisor;

/// The hidden command-line argument for which the binary must call [`run_supervisor`].
pub const SUPERVISOR_COMMAND: &str = "__supervise";

const SUPERVISOR_KILLED_MESSAGE: &str = "the job's supervisor was killed";

/// The specification of a process to start.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub argv: Vec<String>,
    /// The complete environment. No variable is inherited.
    pub env: Env,
    pub directory: PathBuf,
    pub confinement: Confinement,
}

impl Launch {
    /// Creates a `Launch` for one of the runner's tools, which runs with the runner's privileges.
    pub fn new_unconfined(argv: Vec<String>, env: Env) -> Self {
        Self { argv, env, directory: "/".into(), confinement: Confinement::default() }
    }

    /// Builds the command, with standard input redirected to `/dev/null`.
    pub fn build_command(&self) -> Result<std::process::Command> {
        let (program, arguments) = self.argv.split_first().context("the command is empty")?;
        ensure!(
            self.directory.is_dir(),
            "the working directory {} does not exist",
            self.directory.display()
        );
        // Resolve the program here: with a bare name and a custom `PATH`, `Command` uses `fork`
        // instead of the cheaper `posix_spawn`.
        let directories = self
            .env
            .get("PATH")
            .filter(|_| !program.contains('/') && self.confinement.is_empty())
            .into_iter()
            .flat_map(|path| path.split(':'));
        let is_executable =
            |file: &PathBuf| rustix::fs::access(file, Access::EXEC_OK).is_ok() && file.is_file();
        let program_path = directories
            .map(|directory| self.directory.join(directory).join(program))
            .find(is_executable);
        let mut command =
            std::process::Command::new(program_path.unwrap_or_else(|| program.into()));
        command.args(arguments).env_clear().envs(&self.env).stdin(Stdio::null());
        if self.confinement.is_empty() {
            command.current_dir(&self.directory);
        } else {
            self.confinement.apply(&mut command, &self.directory)?;
        }
        Ok(command)
    }

    pub fn format_spawn_error(&self) -> String {
        format!("cannot start {}", self.argv.first().map_or("", String::as_str))
    }
}

/// A message to the supervisor, sent as a length prefix followed by JSON. File descriptors are
/// attached to the prefix.
#[derive(Serialize, Deserialize)]
enum Request {
    /// Starts a process. The attached descriptors are its standard output and standard error.
    Launch(u64, Launch),
    /// Sends a signal to the process group of the latest launch.
    Signal(i32),
    /// Registers a command to run if the runner dies before the next `KillDescendants`.
    SetCleanupCommand(Launch),
    /// Keeps the attached locked file open until all of the job's processes have exited.
    HoldLock,
    KillDescendants,
}

/// A message from the supervisor, sent as one line of JSON.
#[derive(Serialize, Deserialize)]
enum Reply {
    /// `is_idle` is true if no process of the job remains.
    LaunchEnded {
        launch_id: u64,
        outcome: LaunchOutcome,
        is_idle: bool,
    },
    DescendantsKilled(Usage),
}

#[derive(Serialize, Deserialize)]
enum LaunchOutcome {
    Exited { exit_code: i32 },
    SpawnFailed { message: String },
}

/// The runner's handle to a supervisor process.
pub struct Supervisor {
    requests: UnixStream,
    replies: Lines<BufReader<ChildStdout>>,
    launch_count: u64,
    is_idle: bool,
    process: Child,
    pid: Option<Pid>,
}

impl Supervisor {
    pub fn start() -> Result<Self> {
        let (requests, child_socket) = UnixStream::pair()?;
        let mut command = Command::new(CURRENT_EXECUTABLE);
        command.arg0("gridci").arg(SUPERVISOR_COMMAND).env_clear().current_dir("/");
        let child = command
            .stdin(OwnedFd::from(child_socket))
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn();
        let mut child = child.context("cannot start the job's supervisor")?;
        let replies = child.stdout.take().context("the supervisor has no stdout pipe")?;
        let pid = child.id().and_then(|id| Pid::from_raw(id as i32));
        Ok(Self {
            requests,
            replies: BufReader::new(replies).lines(),
            launch_count: 0,
            is_idle: true,
            process: child,
            pid,
        })
    }

    pub fn is_alive(&mut self) -> bool {
        matches!(self.process.try_wait(), Ok(None))
    }

    /// Returns true if no job process remained when the latest launch exited.
    pub fn is_idle(&self) -> bool {
        self.is_idle
    }

    fn send_request(&mut self, request: &Request, descriptors: &[BorrowedFd]) -> Result<()> {
        let body = serde_json::to_vec(request)?;
        let mut control_buffer = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut control_buffer);
        control.push(SendAncillaryMessage::ScmRights(descriptors));
        let length = (body.len() as u64).to_ne_bytes();
        let message = [&length[..], &body].concat();
        let sent_bytes =
            sendmsg(&self.requests, &[IoSlice::new(&message)], &mut control, SendFlags::NOSIGNAL);
        self.requests
            .write_all(&message[sent_bytes.context(SUPERVISOR_KILLED_MESSAGE)?..])
            .context(SUPERVISOR_KILLED_MESSAGE)
    }

    async fn read_reply(&mut self) -> Result<Reply> {
        Ok(serde_json::from_str(
            &self.replies.next_line().await?.context(SUPERVISOR_KILLED_MESSAGE)?,
        )?)
    }

    pub fn launch(&mut self, launch: Launch, output: [BorrowedFd; 2]) -> Result<()> {
        (self.launch_count, self.is_idle) = (self.launch_count + 1, false);
        self.send_request(&Request::Launch(self.launch_count, launch), &output)
    }

    /// Waits for the latest launch and returns its exit code, or 128 plus the signal number if a
    /// signal killed it.
    pub async fn wait(&mut self) -> Result<i32> {
        loop {
            if let Reply::LaunchEnded { launch_id, outcome, is_idle } = self.read_reply().await?
                && launch_id == self.launch_count
            {
                self.is_idle = is_idle;
                return match outcome {
                    LaunchOutcome::Exited { exit_code } => Ok(exit_code),
                    LaunchOutcome::SpawnFailed { message } => Err(anyhow::Error::msg(message)),
                };
            }
        }
    }

    pub fn send_signal(&mut self, signal: Signal) {
        let _ = self.send_request(&Request::Signal(signal.as_raw()), &[]);
    }

    /// Registers `launch` to run if the runner exits before the next `kill_descendants`. It cleans
    /// up resources other than child processes, such as containers.
    pub fn set_cleanup_command(&mut self, launch: Launch) -> Result<()> {
        self.send_request(&Request::SetCleanupCommand(launch), &[])
    }

    /// Passes `lock` to the supervisor, so that it stays locked while job processes exist, even if
    /// the runner is killed.
    pub fn hold_lock(&mut self, lock: BorrowedFd) -> Result<()> {
        self.send_request(&Request::HoldLock, &[lock])
    }

    /// Kills all of the job's processes, waits until they have exited, and returns their resource
    /// usage.
    pub async fn kill_descendants(&mut self) -> Result<Usage> {
        self.send_request(&Request::KillDescendants, &[])?;
        loop {
            if let Reply::DescendantsKilled(usage) = self.read_reply().await? {
                return Ok(usage);
            }
        }
    }

    /// Kills all processes in the supervisor's session, for when the supervisor itself was killed.
    /// Processes that started a new session are not killed.
    pub fn kill_session(&self) {
        self.pid.inspect(|&pid| process::kill_matching_processes(process::SESSION_FIELD, pid));
    }
}
