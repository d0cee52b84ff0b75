//! Measures job start latency and log line latency with a real runner.
//!
//! The step prints the current time, which is comparable because all processes use this host's
//! clock.

use std::process::Stdio;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use gridci_proto::Submission;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::deployment::{Deployment, create_pair};
use crate::report::{Report, compute_median, compute_percentile};

const MAX_MEDIAN_START_MS: f64 = 10.0;
const MAX_P99_START_MS: f64 = 50.0;
const MAX_LINE_LATENCY_MS: f64 = 100.0;
/// The pause before and after each submission, so that the runner is idle and the controller serves
/// no other request.
const SAMPLE_DELAY: Duration = Duration::from_millis(50);

/// Measures the time from when the engine queues a job, before that is committed, until the job's
/// shell runs.
pub async fn measure_job_latency(
    deployment: &Deployment,
    sample_count: usize,
    report: &mut Report,
) -> Result<()> {
    let submission =
        deployment.build_submission("stamp.yml", include_str!("../workflows/stamp.yml"));
    let mut latencies = Vec::new();
    for _ in 0..sample_count {
        tokio::time::sleep(SAMPLE_DELAY).await;
        let run = deployment.start_run(submission.clone()).await?;
        tokio::time::sleep(SAMPLE_DELAY).await;
        let log = deployment.follow_log(run, None).await?;
        let started_ms =
            log.lines().find_map(parse_timestamp_ms).context("the step printed no timestamp")?;
        let queued_ms = deployment.get_run(run).await?.jobs.first().and_then(|job| job.queued_at);
        latencies.push(started_ms - queued_ms.context("the job was never queued")? as f64);
    }
    let name = "From a job being ready to its first process";
    report
        .add(format!("{name}, median"), compute_median(latencies.clone()), "ms")
        .set_upper_bound(MAX_MEDIAN_START_MS);
    report
        .add(format!("{name}, p99"), compute_percentile(latencies, 99), "ms")
        .set_upper_bound(MAX_P99_START_MS);
    Ok(())
}

pub async fn measure_log_latency(
    deployment: &Deployment,
    sample_count: usize,
    report: &mut Report,
) -> Result<()> {
    let marker_path = deployment.workspace.get_path("follower-ready");
    let run = deployment.start_run(Submission {
        vars: vec![
            create_pair("LINES", sample_count),
            create_pair("MARKER_PATH", marker_path.display()),
        ],
        ..deployment.build_submission("lines.yml", include_str!("../workflows/lines.yml"))
    });
    let mut command =
        deployment.build_client_command(&["logs", "--follow", &run.await?.to_string()])?;
    let mut follower = command.stdout(Stdio::piped()).spawn()?;
    let mut lines =
        BufReader::new(follower.stdout.take().context("stdout of `logs --follow` is not piped")?)
            .lines();
    let mut latencies = Vec::new();
    crate::await_with_timeout("the log ends", async {
        while let Some(line) = lines.next_line().await? {
            let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64() * 1e3;
            match parse_timestamp_ms(&line) {
                Some(written_ms) if marker_path.exists() => latencies.push(now - written_ms),
                Some(_) => std::fs::write(&marker_path, "")?,
                None => {}
            }
        }
        Ok(())
    })
    .await?;
    ensure!(
        latencies.len() == sample_count,
        "{} of {sample_count} lines have arrived",
        latencies.len()
    );
    let name = "A log line, from the step to `logs --follow`";
    report.add(format!("{name}, median"), compute_median(latencies.clone()), "ms");
    report
        .add(format!("{name}, p99"), compute_percentile(latencies, 99), "ms")
        .set_upper_bound(MAX_LINE_LATENCY_MS);
    Ok(())
}

fn parse_timestamp_ms(line: &str) -> Option<f64> {
    Some(line.split_once("time=")?.1.parse::<f64>().ok()? * 1e3)
}
