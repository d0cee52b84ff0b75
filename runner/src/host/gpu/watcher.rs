//! A child process that samples one GPU for the duration of a job.
//!
//! A driver call for a faulty GPU may block forever, and only a separate process can be killed on a
//! timeout. It also ensures that an idle runner has no GPU open, which would prevent a GPU reset.

use std::io::{self, Write};
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result};
use gridci_proto::Gpu;
use nvml_wrapper::Nvml;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use super::health::HealthSample;
use super::{amd, nvidia};
use crate::sys::{CURRENT_EXECUTABLE, HELPER_COMMAND};

/// Prints one [`HealthSample`] for each line on standard input. `gpu` is a [`Gpu`] serialized as
/// JSON.
pub fn run_watcher(gpu: &str) -> Result<()> {
    let gpu: Gpu = serde_json::from_str(gpu)?;
    let nvml = gpu.is_nvidia().then(Nvml::init);
    let health_reader =
        nvml.iter().flatten().next().map(|nvml| nvidia::HealthReader::new(nvml, &gpu));
    let init_error = nvml.as_ref().and_then(|nvml| nvml.as_ref().err());
    for _ in io::stdin().lines().map_while(Result::ok) {
        let sample = match (&health_reader, init_error, &gpu.pci) {
            (Some(Ok(health_reader)), ..) => health_reader.read_sample(),
            (Some(Err(error)), ..) | (None, Some(error), _) => HealthSample {
                failure: Some(format!("its driver reports an error: {error}")),
                ..HealthSample::default()
            },
            (None, None, Some(pci)) => {
                amd::read_health_sample(&Path::new(amd::PCI_DEVICES_PATH).join(pci))
            }
            (None, None, None) => HealthSample::default(),
        };
        writeln!(io::stdout(), "{}", serde_json::to_string(&sample)?)?;
    }
    Ok(())
}

/// The runner's handle to a watcher process.
pub struct Watcher {
    requests: ChildStdin,
    responses: Lines<BufReader<ChildStdout>>,
    _process: Child,
}

impl Watcher {
    pub fn start(gpu: &Gpu) -> Result<Self> {
        let mut command = Command::new(CURRENT_EXECUTABLE);
        command.arg0("gridci").args([HELPER_COMMAND, "watch-gpu", &serde_json::to_string(gpu)?]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).kill_on_drop(true);
        let mut process = command.spawn().context("cannot start the GPU watcher process")?;
        let (requests, responses) = process
            .stdin
            .take()
            .zip(process.stdout.take())
            .context("the GPU watcher process has no pipes")?;
        Ok(Self { requests, responses: BufReader::new(responses).lines(), _process: process })
    }

    /// Requests one sample. Returns an error if the process has exited, for example because a job
    /// killed it.
    pub async fn read_sample(&mut self) -> Result<HealthSample> {
        self.requests.write_all(b"\n").await?;
        Ok(serde_json::from_str(
            &self.responses.next_line().await?.context("the watcher process has exited")?,
        )?)
    }
}
