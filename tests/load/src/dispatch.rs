//! Measures dispatch throughput: the number of jobs dispatched and recorded per second.
//!
//! Rounds alternate between a controller with a short queue and one with a long queue, so that
//! background load affects both equally. Every runner is full at the start and at the end of a
//! round, so a round has as many assignments as completions.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use gridci_proto::{Conclusion, JobKey};

use crate::deployment::Deployment;
use crate::fleet::Fleet;
use crate::report::{Report, compute_median};
use crate::workload::{MatrixSize, Workload};

const MIN_JOBS_PER_SECOND: f64 = 2000.0;
const MIN_LONG_QUEUE_THROUGHPUT_PERCENT: f64 = 80.0;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Number of fake runners, which execute no steps
    #[arg(long, default_value_t = 100)]
    runners: usize,
    /// Minimum number of jobs in the long queue
    #[arg(long, default_value_t = 100_000)]
    queued: usize,
    #[arg(long, default_value_t = 15)]
    rounds: usize,
    /// Number of jobs per round, which is also the maximum length of the short queue
    #[arg(long, default_value_t = 2000)]
    jobs: usize,
    #[command(flatten)]
    shape: MatrixSize,
}

struct Benchmark {
    fleet: Fleet,
    deployment: Deployment,
    workload: Workload,
    rounds: Vec<Round>,
}

struct Round {
    job_count: f64,
    seconds: f64,
    cpu_seconds: f64,
    submission_cpu_seconds: f64,
}

pub async fn measure_dispatch(binary: &Path, options: &Options, report: &mut Report) -> Result<()> {
    let mut short_queue = Benchmark::start(binary, options, 0).await?;
    let mut long_queue = Benchmark::start(binary, options, options.queued).await?;
    for _ in 0..options.rounds {
        short_queue.run_round(options.jobs).await?;
        long_queue.run_round(options.jobs).await?;
    }
    let throughput_percents = short_queue
        .compute_rates()
        .zip(long_queue.compute_rates())
        .map(|(short_queue, long_queue)| 100.0 * long_queue / short_queue);
    report
        .add("Jobs per second, short queue", compute_median(short_queue.compute_rates()), "")
        .set_lower_bound(MIN_JOBS_PER_SECOND);
    report.add(
        format!("Jobs per second, {} queued", options.queued),
        compute_median(long_queue.compute_rates()),
        "",
    );
    report
        .add(
            "Long-queue throughput relative to the short queue",
            compute_median(throughput_percents),
            "%",
        )
        .set_lower_bound(MIN_LONG_QUEUE_THROUGHPUT_PERCENT);
    for (benchmark, queue) in [(short_queue, "short queue"), (long_queue, "long queue")] {
        let job_count: f64 = benchmark.rounds.iter().map(|round| round.job_count).sum();
        let compute_micros_per_job = |get_seconds: fn(&Round) -> f64| {
            benchmark.rounds.iter().map(get_seconds).sum::<f64>() * 1e6 / job_count
        };
        let dispatch_micros = compute_micros_per_job(|round| round.cpu_seconds);
        report.add(
            format!("CPU time to dispatch and record a job, {queue}"),
            dispatch_micros,
            "µs",
        );
        let submission_micros = compute_micros_per_job(|round| round.submission_cpu_seconds);
        report.add(format!("CPU time to accept and order a job, {queue}"), submission_micros, "µs");
        report
            .add(
                format!("Jobs recorded after kill -9, {queue}"),
                benchmark.count_recorded_jobs().await?,
                "",
            )
            .set_lower_bound(job_count);
    }
    Ok(())
}

impl Benchmark {
    async fn start(binary: &Path, options: &Options, queue_length: usize) -> Result<Self> {
        let deployment = Deployment::start(binary).await?;
        let mut workload = Workload::new(&deployment, options.shape);
        let fleet = Fleet::start(&deployment, options.runners, None).await?;
        workload.submit_jobs(&deployment, queue_length + fleet.get_capacity()).await?;
        fleet.wait_until_full().await?;
        Ok(Self { fleet, deployment, workload, rounds: Vec::new() })
    }

    async fn run_round(&mut self, job_count: usize) -> Result<()> {
        let read_cpu_seconds = || self.deployment.controller.read_cpu_seconds();
        let initial_cpu_seconds = read_cpu_seconds()?;
        let job_count = self.workload.submit_jobs(&self.deployment, job_count).await?;
        let (cpu_seconds_after_submit, start) = (read_cpu_seconds()?, Instant::now());
        self.fleet.finish_jobs(job_count).await?;
        self.fleet.wait_until_full().await?;
        self.rounds.push(Round {
            job_count: job_count as f64,
            seconds: start.elapsed().as_secs_f64(),
            cpu_seconds: read_cpu_seconds()? - cpu_seconds_after_submit,
            submission_cpu_seconds: cpu_seconds_after_submit - initial_cpu_seconds,
        });
        Ok(())
    }

    fn compute_rates(&self) -> impl Iterator<Item = f64> {
        self.rounds.iter().map(|round| round.job_count / round.seconds)
    }

    /// Restarts the controller and returns the number of acknowledged jobs that it reports as
    /// successful with their step recorded.
    async fn count_recorded_jobs(mut self) -> Result<f64> {
        let finished_jobs: BTreeSet<_> =
            self.fleet.get_stats().finished_jobs.iter().copied().collect();
        drop(self.fleet);
        self.deployment.restart().await?;
        let mut recorded_count = 0.0;
        for &run in &self.workload.run_ids {
            for job in self.deployment.get_run(run).await?.jobs {
                let key = JobKey { run, job: job.number };
                if job.conclusion() == Conclusion::Success && job.steps.len() == 1 {
                    ensure!(
                        finished_jobs.contains(&key),
                        "job {key} is recorded as successful but never ran"
                    );
                    recorded_count += 1.0;
                }
            }
        }
        Ok(recorded_count)
    }
}
