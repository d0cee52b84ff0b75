//! A process under test and its resource usage, as reported by `/proc`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

pub struct Process {
    child: Child,
    log_path: PathBuf,
}

impl Process {
    pub fn start(command: &mut Command, log: &Path) -> Result<Self> {
        Ok(Self { child: command.stderr(File::create(log)?).spawn()?, log_path: log.to_owned() })
    }

    /// Waits until the process's log contains `text`, and returns the next word.
    pub async fn wait_for_log(&mut self, text: &str) -> Result<String> {
        crate::await_with_timeout(
            &format!("{} contains '{text}'", self.log_path.display()),
            async {
                loop {
                    let log = fs::read_to_string(&self.log_path)?;
                    if let Some((word, _)) = log
                        .split_once(text)
                        .and_then(|(_, remainder)| remainder.split_once([' ', '\n']))
                    {
                        return Ok(word.to_owned());
                    }
                    ensure!(self.child.try_wait()?.is_none(), "the process exited: {log}");
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
            },
        )
        .await
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    fn get_proc_path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.child.id()).into()
    }

    fn read_status_field(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(self.get_proc_path("status"))?;
        let value = status.split_whitespace().skip_while(|word| *word != field).nth(1);
        Ok(value
            .with_context(|| {
                format!("the process that logs to {} has exited", self.log_path.display())
            })?
            .parse()?)
    }

    pub fn read_rss_megabytes(&self) -> Result<f64> {
        Ok(self.read_status_field("VmRSS:")? * 1024.0 / 1e6)
    }

    /// Returns the anonymous resident memory. It excludes the pages of the executable and its
    /// libraries, whose residency is up to the kernel.
    pub fn read_anonymous_megabytes(&self) -> Result<f64> {
        Ok(self.read_status_field("RssAnon:")? * 1024.0 / 1e6)
    }

    pub fn read_peak_megabytes(&self) -> Result<f64> {
        Ok(self.read_status_field("VmHWM:")? * 1024.0 / 1e6)
    }

    pub fn count_threads(&self) -> Result<f64> {
        self.read_status_field("Threads:")
    }

    pub fn count_descriptors(&self) -> Result<f64> {
        Ok(fs::read_dir(self.get_proc_path("fd"))?.count() as f64)
    }

    /// Returns the number of child processes, including zombies.
    pub fn count_children(&self) -> Result<f64> {
        let parent_pid = self.child.id().to_string();
        let is_child = |process: &fs::DirEntry| {
            read_stat_fields(&process.path().join("stat"))
                .is_ok_and(|fields| fields.get(1) == Some(&parent_pid))
        };
        Ok(fs::read_dir("/proc")?.flatten().filter(is_child).count() as f64)
    }

    /// Returns the user and system CPU time, excluding child processes.
    pub fn read_cpu_seconds(&self) -> Result<f64> {
        let fields = read_stat_fields(&self.get_proc_path("stat"))?;
        let ticks: f64 = fields
            .iter()
            .skip(11)
            .take(2)
            .map(|field| field.parse::<f64>())
            .try_fold(0.0, |sum, ticks| ticks.map(|ticks| sum + ticks))?;
        Ok(ticks / rustix::param::clock_ticks_per_second() as f64)
    }
}

/// Returns the fields of the `stat` file at `path` that follow the command name, which may contain
/// spaces.
fn read_stat_fields(path: &Path) -> Result<Vec<String>> {
    let text = fs::read_to_string(path)?;
    let (_, fields) = text.rsplit_once(')').context("the stat file has no command name")?;
    Ok(fields.split_whitespace().map_into().collect())
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
