//! Arguments of the commands for runners and their hosts.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::{Connection, DataDir, LogArgs, parse_name};

/// The resources, labels and configuration of a runner.
#[derive(Args)]
pub struct CapacityArgs {
    /// Maximum number of concurrent jobs [default: the number of CPU cores or of GPUs, whichever is
    /// larger]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4096))]
    pub slots: Option<u32>,
    /// A label that jobs can request in runs-on, in addition to self-hosted, linux and the CPU
    /// architecture
    #[arg(long, value_delimiter = ',')]
    pub label: Vec<String>,
    /// Read the host's GPUs from this file, in the format of `gridci gpus --json`. Disables GPU
    /// discovery and the driver's health checks
    #[arg(long, value_name = "FILE")]
    pub gpus: Option<PathBuf>,
    /// The runner's configuration file (YAML)
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

/// Options shared by `runner`, `join` and `doctor`.
#[derive(Args)]
pub struct HostArgs {
    /// The runner's name, as shown in reports [default: the host name]
    #[arg(long, value_parser = parse_name)]
    pub name: Option<String>,
    /// Do not accept jobs of pull requests from forks
    #[arg(long)]
    pub trusted_only: bool,
    #[command(flatten)]
    pub capacity: CapacityArgs,
    #[command(flatten)]
    pub data: DataDir,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Args)]
pub struct RunnerArgs {
    /// Run one job, then exit
    #[arg(long)]
    pub ephemeral: bool,
    /// For runners that a launcher starts: like --ephemeral, but return the job to the queue on
    /// SIGTERM, and exit if not connected within 10 minutes
    #[arg(long)]
    pub launched: bool,
    #[command(flatten)]
    pub host: HostArgs,
    #[command(flatten)]
    pub log: LogArgs,
}

#[derive(Args)]
pub struct JoinArgs {
    /// Write the service's files under this directory, and do not start the service
    #[arg(long, value_name = "DIR")]
    pub prefix: Option<PathBuf>,
    #[command(flatten)]
    pub host: HostArgs,
}

#[derive(Args)]
pub struct DoctorArgs {
    /// Print the results as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub host: HostArgs,
}

#[derive(Args)]
pub struct GpusArgs {
    /// Read this AMD KFD topology directory instead of querying the host's drivers
    #[arg(long, value_name = "DIR")]
    pub sysfs: Option<PathBuf>,
    /// Print the GPUs as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct RunnersArgs {
    #[command(subcommand)]
    pub command: Option<RunnersCommand>,
    /// Print the runners as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Subcommand)]
pub enum RunnersCommand {
    /// Stop assigning jobs to a runner, and let its current jobs finish
    Drain { runner: String },
    /// Assign jobs to a drained runner again
    Resume { runner: String },
    /// Release a runner and all of its GPUs from quarantine, or only the given GPU
    Unquarantine { runner: String, gpu: Option<String> },
    /// Revoke a runner's credential. Its jobs are retried on other runners
    Revoke { runner: String },
}
