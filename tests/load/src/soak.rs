//! Repeats the same round of work to detect resource leaks.
//!
//! Samples are taken between rounds. The first half of the rounds is the warm-up, in which caches
//! and bounded tables fill. The median of the last sixth is compared with the median of the sixth
//! that follows the warm-up.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gridci_proto::{CancelRequest, Conclusion};
use tokio::time::MissedTickBehavior;

use crate::deployment::{CONTROLLER_NAME, Deployment, ENDLESS_WORKFLOW};
use crate::fleet::Fleet;
use crate::process::Process;
use crate::report::{Report, compute_median};
use crate::workload::{MatrixSize, Workload};

/// With this value, 500 of 2,000 fake runners reconnect in each round. A connection's buffers
/// become resident only when their pages are reused, and with fewer reconnections that growth
/// continues past the warm-up.
const ROUNDS_PER_SESSION: u32 = 4;
const REAL_RUNNERS: [&str; 2] = ["runner-1", "runner-2"];
const PIPELINE_WORKFLOW: &str = ".github/workflows/pipeline.yml";

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    minutes: u32,
    /// Interval between the starts of consecutive rounds
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=3600))]
    round_seconds: u64,
    /// Number of fake runners, in addition to two real runners
    #[arg(long, default_value_t = 2000)]
    runners: usize,
    #[command(flatten)]
    shape: MatrixSize,
}

struct Gauge {
    name: &'static str,
    unit: &'static str,
    /// Reads the value from a process and its home directory.
    read_value: fn(&Process, &Path) -> Result<f64>,
    /// Returns the random variation that is tolerated at a given baseline value.
    tolerance: fn(f64) -> f64,
}

const GAUGES: [Gauge; 5] = [
    Gauge {
        name: "memory",
        unit: "MB",
        read_value: |process, _| process.read_rss_megabytes(),
        tolerance: |baseline_megabytes| 1.0 + baseline_megabytes * 0.02,
    },
    Gauge {
        name: "descriptors",
        unit: "",
        read_value: |process, _| process.count_descriptors(),
        tolerance: |_| 4.0,
    },
    Gauge {
        name: "threads",
        unit: "",
        read_value: |process, _| process.count_threads(),
        tolerance: |_| 4.0,
    },
    Gauge {
        name: "child processes",
        unit: "",
        read_value: |process, _| process.count_children(),
        tolerance: |_| 1.0,
    },
    Gauge {
        name: "temporary files",
        unit: "",
        read_value: |_, home| Ok(count_temporary_files(home)),
        tolerance: |_| 0.0,
    },
];

pub async fn run_soak_test(binary: &Path, options: &Options) -> Result<Report> {
    let deployment = Deployment::start(binary).await?;
    let mut workload = Workload::new(&deployment, options.shape);
    deployment
        .workspace
        .commit_file(PIPELINE_WORKFLOW, include_str!("../workflows/pipeline.yml"))
        .await?;
    let real_runners =
        futures_util::future::try_join_all(REAL_RUNNERS.map(|name| deployment.start_runner(name)))
            .await?;
    let round_interval = Duration::from_secs(options.round_seconds);
    let fleet =
        Fleet::start(&deployment, options.runners, Some(round_interval * ROUNDS_PER_SESSION))
            .await?;
    let processes = REAL_RUNNERS
        .into_iter()
        .zip(&real_runners)
        .chain([(CONTROLLER_NAME, &deployment.controller)]);
    let mut series: Vec<_> = itertools::iproduct!(processes, &GAUGES)
        .map(|((name, process), gauge)| (name, process, gauge, Vec::new()))
        .collect();

    let (start, initial_cpu_seconds, mut round_count) =
        (Instant::now(), deployment.controller.read_cpu_seconds()?, 0_usize);
    let mut ticker = tokio::time::interval_at((start + round_interval).into(), round_interval);
    ticker.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while start.elapsed() < Duration::from_secs(60) * options.minutes || round_count < 6 {
        round_count += 1;
        let round_future = async {
            fleet.finish_jobs(workload.submit_jobs(&deployment, 1).await?).await?;
            run_real_workload(&deployment, round_count).await
        };
        crate::await_with_timeout(&format!("round {round_count} ends"), round_future).await?;
        ticker.tick().await;
        for (name, process, gauge, samples) in &mut series {
            samples.push((gauge.read_value)(process, &deployment.workspace.get_path(name))?);
        }
        if round_count % 6 == 0 {
            let memory = deployment.controller.read_rss_megabytes()?;
            eprintln!("After {round_count} rounds the controller uses {memory:.1} MB");
        }
    }

    let mut report = Report::default();
    let seconds = start.elapsed().as_secs_f64();
    report.add("Duration", seconds / 60.0, "min");
    report.add("Rounds, each with two runs on real runners", round_count as f64, "");
    report.add("Jobs on fake runners", fleet.get_stats().finished_jobs.len() as f64, "");
    report.add("Connections of fake runners", fleet.get_stats().session_count as f64, "");
    let cpu_percent =
        100.0 * (deployment.controller.read_cpu_seconds()? - initial_cpu_seconds) / seconds;
    report.add("Controller CPU usage", cpu_percent, "%");
    for (name, _, gauge, samples) in series {
        let compute_window_median = |start_index: usize| {
            compute_median(samples[start_index..][..round_count / 6].iter().copied())
        };
        let (baseline, final_value) = (
            compute_window_median(round_count / 2),
            compute_window_median(round_count - round_count / 6),
        );
        report.add(format!("{name}, {}, after warm-up", gauge.name), baseline, gauge.unit);
        report
            .add(format!("{name}, {}, at the end", gauge.name), final_value, gauge.unit)
            .set_upper_bound(baseline + (gauge.tolerance)(baseline));
    }
    Ok(report)
}

/// Runs workflows for a new commit on the real runners, while clients follow logs, disconnect,
/// cancel a run and load pages.
async fn run_real_workload(deployment: &Deployment, round: usize) -> Result<()> {
    deployment.workspace.commit_file("round", &round.to_string()).await?;
    let (pipeline_run, endless_run) = (
        deployment.submit_workflow(PIPELINE_WORKFLOW).await?,
        deployment.submit_workflow(ENDLESS_WORKFLOW).await?,
    );
    let log = deployment.follow_log(endless_run, Some("BEGUN")).await?;
    ensure!(log.contains("BEGUN"), "run {endless_run} ended before it was cancelled");
    deployment.runs_client().cancel(CancelRequest { run: endless_run, force: false }).await?;
    for (run, expected) in
        [(endless_run, Conclusion::Cancelled), (pipeline_run, Conclusion::Success)]
    {
        deployment.follow_log(run, None).await?;
        let run_details = deployment.get_run(run).await?;
        ensure!(
            run_details.conclusion() == expected,
            "run {run} did not end with {expected:?}: {run_details:?}"
        );
    }

    let run_details = deployment.get_run(pipeline_run).await?;
    let artifact = run_details.jobs.iter().flat_map(|job| &job.artifacts).next();
    let artifact = artifact.context("the pipeline uploaded no artifact")?;
    let (run, job) = (format!("/runs/{pipeline_run}"), artifact.job);
    let pages = [
        "/".into(),
        format!("{run}/jobs/{job}"),
        format!("{run}/jobs/{job}/log"),
        format!("{run}/artifacts/{}", artifact.id),
        format!("/api{run}/jobs/{job}/lines"),
        format!("/workflows/{}/{PIPELINE_WORKFLOW}", run_details.repository),
        // The run on the fake runners.
        format!("/runs/{}", pipeline_run - 1),
        run,
    ];
    for page in pages.into_iter().chain(round.is_multiple_of(6).then(|| "/fleet".into())) {
        deployment.fetch_page(&page).await?;
    }
    Ok(())
}

/// Counts the files in a process's `TMPDIR` and work directories, and the `.tmp*` files anywhere
/// under `home`.
fn count_temporary_files(home: &Path) -> f64 {
    let directories = ["tmp", "data/owners"].map(|directory| home.join(directory));
    let is_temporary = |entry: &walkdir::DirEntry| {
        let relative_path = entry.path().parent().and_then(|parent| parent.strip_prefix(home).ok());
        entry.file_name().as_encoded_bytes().starts_with(b".tmp")
            || directories.iter().any(|directory| entry.path().starts_with(directory))
            || relative_path.is_some_and(|relative_path| {
                relative_path.iter().any(|name| name == "jobs" || name == "work")
            })
    };
    walkdir::WalkDir::new(home).into_iter().flatten().filter(is_temporary).count() as f64
}
