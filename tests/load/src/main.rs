//! Starts `gridci serve` on loopback, applies load over gRPC and prints the measurements.

mod deployment;
mod dispatch;
mod fleet;
mod latency;
mod overhead;
mod process;
mod report;
mod scale;
mod soak;
mod wide;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{Parser, Subcommand};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use report::Report;

/// Exits with 1 if a target is missed, and with 2 if the benchmark fails.
#[derive(Parser)]
struct Cli {
    /// The gridci binary to measure; the targets assume a release build
    binary: PathBuf,
    /// Print the measurements as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    benchmark: Benchmark,
}

#[derive(Subcommand)]
enum Benchmark {
    /// Memory, response times and restart time with a large fleet and a long queue
    Scale(scale::Options),
    /// Idle memory and CPU, job and log latency, and dispatch throughput
    Overhead(overhead::Options),
    /// CPU time per job in a large run, relative to a small run
    Wide(wide::Options),
    /// Growth in memory, file descriptors, threads, processes and temporary files
    Soak(soak::Options),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let cli = Cli::parse();
    match run_benchmark(&cli).await {
        Ok(report) => {
            println!("{}", if cli.json { report.render_json() } else { report.render_table() });
            ExitCode::from(u8::from(!report.are_targets_met()))
        }
        Err(error) => {
            eprintln!("gridci-load: {error:#}");
            ExitCode::from(2)
        }
    }
}

async fn run_benchmark(cli: &Cli) -> Result<Report> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let binary = cli.binary.canonicalize();
    let binary = binary.with_context(|| format!("cannot find {}", cli.binary.display()))?;
    let benchmark = async {
        match &cli.benchmark {
            Benchmark::Scale(options) => scale::measure_scale(&binary, options).await,
            Benchmark::Overhead(options) => overhead::measure_overhead(&binary, options).await,
            Benchmark::Wide(options) => wide::measure_wide_runs(&binary, options).await,
            Benchmark::Soak(options) => soak::run_soak_test(&binary, options).await,
        }
    };
    let mut sigterm = signal(SignalKind::terminate())?;
    // Dropping `benchmark` kills its processes and removes its directories.
    tokio::select! {
        result = benchmark => result,
        _ = tokio::signal::ctrl_c() => bail!("interrupted"),
        _ = sigterm.recv() => bail!("terminated"),
    }
}

/// Awaits `future` with a timeout, so that a hang becomes an error. The timeout is not a
/// performance target and is long enough for a debug build.
async fn await_with_timeout<T>(
    description: &str,
    future: impl Future<Output = Result<T>>,
) -> Result<T> {
    let result = tokio::time::timeout(Duration::from_secs(300), future).await;
    result
        .map_err(anyhow::Error::from)
        .flatten()
        .with_context(|| format!("waiting until {description}"))
}
