//! Measures the overhead of `gridci serve` and a separate runner: idle usage, latency and cost per
//! job.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use crate::deployment::Deployment;
use crate::process::Process;
use crate::report::Report;
use crate::{dispatch, latency};

const MAX_CONTROLLER_MEGABYTES: f64 = 30.0;
const MAX_RUNNER_MEGABYTES: f64 = 15.0;
/// Not zero, because the kernel counts CPU time in 10 ms ticks and a single ping can add a tick.
const MAX_IDLE_CPU_PERCENT: f64 = 0.1;
/// Long enough to include every ping and every periodic check of the credential and the disk.
const IDLE_DURATION: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Options {
    /// Number of jobs and log lines whose latency is measured
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u16).range(1..=2000))]
    samples: u16,
    /// Run only this measurement
    #[arg(long)]
    only: Option<Section>,
    #[command(flatten)]
    dispatch: dispatch::Options,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Section {
    Idle,
    Delays,
    Dispatch,
}

pub async fn measure_overhead(binary: &Path, options: &Options) -> Result<Report> {
    let mut report = Report::default();
    let is_selected =
        |section| options.only.is_none_or(|selected_section| selected_section == section);
    let deployment = Deployment::start(binary).await?;
    let runner = deployment.start_runner("runner").await?;
    if is_selected(Section::Idle) {
        measure_idle_usage(&deployment.controller, &runner, &mut report).await?;
    }
    if is_selected(Section::Delays) {
        latency::measure_job_latency(&deployment, options.samples.into(), &mut report).await?;
        latency::measure_log_latency(&deployment, options.samples.into(), &mut report).await?;
        report.add(
            "Memory after the jobs, controller",
            deployment.controller.read_rss_megabytes()?,
            "MB",
        );
        report.add("Memory after the jobs, runner", runner.read_rss_megabytes()?, "MB");
    }
    drop((runner, deployment));
    if is_selected(Section::Dispatch) {
        dispatch::measure_dispatch(binary, &options.dispatch, &mut report).await?;
    }
    Ok(report)
}

async fn measure_idle_usage(
    controller: &Process,
    runner: &Process,
    report: &mut Report,
) -> Result<()> {
    let processes = [
        ("controller", controller, controller.read_cpu_seconds()?, MAX_CONTROLLER_MEGABYTES),
        ("runner", runner, runner.read_cpu_seconds()?, MAX_RUNNER_MEGABYTES),
    ];
    tokio::time::sleep(IDLE_DURATION).await;
    for (name, process, initial_cpu_seconds, max_megabytes) in processes {
        let cpu_percent = 100.0 * (process.read_cpu_seconds()? - initial_cpu_seconds)
            / IDLE_DURATION.as_secs_f64();
        report
            .add(format!("Idle memory, {name}"), process.read_rss_megabytes()?, "MB")
            .set_upper_bound(max_megabytes);
        report.add(
            format!("Idle anonymous memory, {name}"),
            process.read_anonymous_megabytes()?,
            "MB",
        );
        report
            .add(format!("Idle CPU usage, {name}"), cpu_percent, "%")
            .set_upper_bound(MAX_IDLE_CPU_PERCENT);
    }
    Ok(())
}
