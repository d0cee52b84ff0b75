//! Measures the controller's memory, response times and restart time with a large fleet and a long
//! queue.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::deployment::Deployment;
use crate::fleet::Fleet;
use crate::report::Report;
use crate::workload::{MatrixSize, Workload};

const MAX_MEGABYTES: f64 = 500.0;
const MAX_RESTART_SECONDS: f64 = 10.0;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = 2000)]
    runners: usize,
    /// Number of queued jobs, in addition to the running jobs that fill the runners
    #[arg(long, default_value_t = 100_000)]
    queued: usize,
    #[command(flatten)]
    shape: MatrixSize,
}

pub async fn measure_scale(binary: &Path, options: &Options) -> Result<Report> {
    let mut report = Report::default();
    let mut deployment = Deployment::start(binary).await?;
    let mut workload = Workload::new(&deployment, options.shape);
    let start = Instant::now();
    let fleet = Fleet::start(&deployment, options.runners, None).await?;
    report.add("Enrolling and connecting the runners", start.elapsed().as_secs_f64(), "s");
    report.add("Memory with idle runners", deployment.controller.read_rss_megabytes()?, "MB");

    // Build up history, so that later runs have estimates and their cells are ordered by a search.
    for _ in 0..8 {
        fleet.finish_jobs(workload.submit_jobs(&deployment, 1).await?).await?;
    }
    let (start, initial_cpu_seconds) = (Instant::now(), deployment.controller.read_cpu_seconds()?);
    workload.submit_jobs(&deployment, options.queued + fleet.get_capacity()).await?;
    fleet.wait_until_full().await?;
    report.add("Submitting the runs", start.elapsed().as_secs_f64(), "s");
    report.add(
        "CPU time to submit the runs",
        deployment.controller.read_cpu_seconds()? - initial_cpu_seconds,
        "s",
    );
    let run = *workload.run_ids.last().context("no run was submitted")?;
    measure_queries(&deployment, options, run, "", &mut report).await?;

    let (start, session_count) = (Instant::now(), fleet.get_stats().session_count);
    deployment.restart().await?;
    deployment.fetch_page("/healthz").await?;
    report
        .add("From kill -9 to serving again", start.elapsed().as_secs_f64(), "s")
        .set_upper_bound(MAX_RESTART_SECONDS);
    report.add("CPU time to restart", deployment.controller.read_cpu_seconds()?, "s");
    fleet
        .wait_until("all runners have reconnected", |stats| {
            stats.session_count >= session_count + options.runners
        })
        .await?;
    report.add(
        "From kill -9 until all runners have reconnected",
        start.elapsed().as_secs_f64(),
        "s",
    );
    measure_queries(&deployment, options, run, ", after the restart", &mut report).await?;

    // Check that the leases survived the restart and that queued jobs are still dispatched.
    workload.submit_jobs(&deployment, fleet.get_capacity()).await?;
    fleet.finish_jobs(fleet.get_capacity()).await?;
    fleet.wait_until_full().await?;
    report
        .add(
            "Peak memory after one job per slot has finished",
            deployment.controller.read_peak_megabytes()?,
            "MB",
        )
        .set_upper_bound(MAX_MEGABYTES);
    Ok(report)
}

/// Times the user-facing commands and pages, and checks their output against `options`.
async fn measure_queries(
    deployment: &Deployment,
    options: &Options,
    run: u64,
    name_suffix: &str,
    report: &mut Report,
) -> Result<()> {
    let mut time_query =
        async |name: &str, query: &mut (dyn Future<Output = Result<String>> + Unpin)| {
            let start = Instant::now();
            let response = crate::await_with_timeout(&format!("{name} responds"), query).await?;
            report.add(format!("{name}{name_suffix}"), start.elapsed().as_secs_f64() * 1e3, "ms");
            anyhow::Ok(response)
        };
    let runners =
        time_query("`gridci runners`", &mut Box::pin(deployment.run_client(&["runners"]))).await?;
    let page = time_query("The fleet page", &mut Box::pin(deployment.fetch_page("/fleet"))).await?;
    ensure!(
        page.contains(&format!("host-{}-0", options.runners - 1)),
        "the fleet page does not list the last host"
    );
    let show_arguments = ["show", &run.to_string(), "--json"];
    let run_json =
        time_query("`gridci show`", &mut Box::pin(deployment.run_client(&show_arguments))).await?;
    let run_json: serde_json::Value = serde_json::from_str(&run_json)?;
    let job_count = run_json["jobs"].as_array().map_or(0, Vec::len);
    ensure!(job_count == options.shape.count_jobs(), "run {run} unexpectedly has {job_count} jobs");

    let connected_count = runners.lines().filter(|line| line.contains("connected")).count();
    report
        .add(format!("Connected runners{name_suffix}"), connected_count as f64, "")
        .set_lower_bound(options.runners as f64);
    let fleet: serde_json::Value =
        serde_json::from_str(&deployment.fetch_page("/api/fleet").await?)?;
    let queue = fleet["queue"].as_array().into_iter().flatten();
    report
        .add(
            format!("Queued jobs{name_suffix}"),
            queue.filter_map(|line| line["jobs"].as_f64()).sum(),
            "",
        )
        .set_lower_bound(options.queued as f64);
    report
        .add(
            format!("Peak memory{name_suffix}"),
            deployment.controller.read_peak_megabytes()?,
            "MB",
        )
        .set_upper_bound(MAX_MEGABYTES);
    Ok(())
}
