//! The runner's handle to a relay: a process in a container that forwards a loopback port to the
//! toolkit endpoint.

use std::process::Stdio;

use anyhow::{Context, Result, bail};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

/// A running relay. Dropping it closes the stdin of the process, which then exits.
pub(super) struct Relay {
    pub port: u16,
    _process: Child,
}

impl Relay {
    /// Starts `command`, and waits until it prints the port on which it listens.
    pub async fn start(mut command: Command) -> Result<Self> {
        let mut process = command.stdin(Stdio::piped()).kill_on_drop(false).spawn()?;
        let stdout = process.stdout.take().context("the relay has no stdout pipe")?;
        let first_line = BufReader::new(stdout).lines().next_line().await?;
        let Some(port) = first_line.and_then(|line| line.trim().parse().ok()) else {
            let stderr = process.wait_with_output().await?.stderr;
            bail!("cannot start a container: {}", String::from_utf8_lossy(&stderr).trim());
        };
        Ok(Self { port, _process: process })
    }
}
