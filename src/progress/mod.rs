//! Displays a run's progress on standard error.

mod live;
mod prefix;

use std::io::{IsTerminal, Write};

use anyhow::Result;
use gridci_proto::RunId;
use gridci_proto::update::Update;
use gridci_proto::{Job, Status, WatchRequest};
use gridci_report::format::format_duration;
use gridci_report::prelude::*;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::client::Client;
use crate::output::{print_stderr, sanitize_for_terminal};
use crate::signals::OUTPUT_GRACE_PERIOD;
pub use prefix::LogPrefixer;

/// Displays a run's progress on a dedicated thread, so that a blocked standard error blocks no
/// other task.
pub struct ProgressTask {
    task: JoinHandle<Result<()>>,
    stop_token: CancellationToken,
}

impl ProgressTask {
    pub fn start(mut client: Client, run: RunId) -> Self {
        let (stop, runtime) = (CancellationToken::new(), Handle::current());
        let task = tokio::task::spawn_blocking({
            let stop = stop.clone();
            move || {
                runtime
                    .block_on(stop.run_until_cancelled(display_progress(&mut client, run)))
                    .unwrap_or(Ok(()))
            }
        });
        Self { task, stop_token: stop }
    }

    /// Returns when the run has ended and all of its output is written.
    pub async fn wait(&mut self) -> Result<()> {
        (&mut self.task).await?
    }

    /// Clears the terminal's progress lines, unless standard error is blocked.
    pub async fn stop_token(self) {
        self.stop_token.cancel();
        if !self.task.is_finished() {
            let _ = tokio::time::timeout(OUTPUT_GRACE_PERIOD, self.task).await;
        }
    }
}

async fn display_progress(client: &mut Client, run: RunId) -> Result<()> {
    let request = WatchRequest { run: run.0, follow: true, logs: true, job: None };
    if std::io::stderr().is_terminal()
        && std::env::var("TERM").is_ok_and(|terminal| terminal != "dumb")
    {
        let mut view = live::ProgressView::new()?;
        let handle_update = |update| {
            view.apply_update(update);
            Ok(())
        };
        return client.watch_run(request, handle_update).await;
    }
    let mut prefixer = LogPrefixer::default();
    let handle_update = |update: Update| {
        let _ = std::io::stderr().write_all(&prefixer.format_update(&update));
        if let Update::Job(job) = update
            && job.status() == Status::Completed
        {
            print_stderr(format!(
                "[{}] {}",
                sanitize_for_terminal(&job.name),
                format_job_result(&job)
            ));
        }
        Ok(())
    };
    client.watch_run(request, handle_update).await
}

/// Formats the result of `job`, for example `failure after 3.2s: 'Build' failed with exit code 2`.
fn format_job_result(job: &Job) -> String {
    let time = job
        .compute_run_time(gridci_common::now())
        .map(|time| format!(" after {}", format_duration(time)))
        .unwrap_or_default();
    let reason = job
        .reason
        .as_ref()
        .map(|reason| format!(": {}", sanitize_for_terminal(reason)))
        .unwrap_or_default();
    format!("{}{time}{reason}", job.state_name())
}
