//! Runs an operator-configured command, such as a GPU health probe, with a timeout.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::process::Stdio;
use std::time::Duration;

use gridci_report::format::format_duration_ms;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Command;

use crate::sys::Env;

const MAX_EXCERPT_CHARACTERS: usize = 300;

/// A failure of a command. Callers prefix the message with the command's name.
#[derive(Debug, thiserror::Error)]
pub enum HookError {
    #[error("could not be run: {0}")]
    Io(io::Error),
    #[error("did not exit within {}", format_duration_ms(.0.as_millis() as i64))]
    Timeout(Duration),
    /// `detail` is the last line of the command's output, or else its exit status.
    #[error("failed: {detail}")]
    Failed { detail: String },
}

impl From<io::Error> for HookError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// Runs `script` with `/bin/sh`, and kills its process group after `timeout`.
pub async fn run_command(script: &str, env: Env, timeout: Duration) -> Result<(), HookError> {
    // Use a memfd instead of a pipe, which a background process of the command could keep open.
    let output = File::from(memfd_create("output", MemfdFlags::CLOEXEC).map_err(io::Error::from)?);
    let mut child = Command::new("/bin/sh")
        .args(["-c", script])
        .env_clear()
        .envs(env)
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(output.try_clone()?)
        .process_group(0)
        .kill_on_drop(true)
        .spawn()?;
    let process_group = child.id().and_then(|id| Pid::from_raw(id as i32));
    let Ok(status) = tokio::time::timeout(timeout, child.wait()).await else {
        process_group.map(|process_group| kill_process_group(process_group, Signal::KILL));
        return Err(HookError::Timeout(timeout));
    };
    let status = status?;
    if status.success() {
        return Ok(());
    }
    Err(HookError::Failed { detail: read_last_line(output).unwrap_or_else(|| status.to_string()) })
}

/// Returns the last non-empty line of `output`, truncated to `MAX_EXCERPT_CHARACTERS`.
fn read_last_line(mut output: File) -> Option<String> {
    let mut bytes = Vec::new();
    let _ = output.rewind().and_then(|()| output.read_to_end(&mut bytes));
    let text = String::from_utf8_lossy(&bytes);
    let last_line = text.lines().map(str::trim).rfind(|line| !line.is_empty())?;
    Some(last_line.chars().take(MAX_EXCERPT_CHARACTERS).collect())
}
