//! Arguments of the commands that start, inspect and cancel runs.

use std::path::PathBuf;

use clap::Args;
use gridci_proto::RunId;

use super::{CapacityArgs, Connection, DataDir, FollowArgs, GitHubServer, parse_pair};

/// Options shared by `run` and `submit`.
#[derive(Args)]
pub struct WorkflowArgs {
    /// The workflow file
    pub file: PathBuf,
    /// The event to run the workflow for. The filters under `on` are ignored
    #[arg(long, default_value = "push")]
    pub event: String,
    /// A JSON file with the event's payload
    #[arg(long, value_name = "FILE")]
    pub event_file: Option<PathBuf>,
    /// Set a workflow_dispatch input
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_pair)]
    pub input: Vec<(String, String)>,
    /// Set a secret. With only NAME, the value is read from the environment variable of that name
    #[arg(long, value_name = "NAME=VALUE")]
    pub secret: Vec<String>,
    /// Read secrets from a file of NAME=VALUE lines
    #[arg(long, value_name = "FILE")]
    pub secret_file: Vec<PathBuf>,
    /// Set a variable in the vars context
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_pair)]
    pub var: Vec<(String, String)>,
    /// The tuning file to use instead of .github/gridci.yml
    #[arg(long, value_name = "FILE")]
    pub tuning: Option<PathBuf>,
    /// Run only this job and the jobs that it depends on
    #[arg(long, value_name = "ID")]
    pub job: Vec<String>,
    /// Run only the matrix combinations (cells) with this value, in every job whose matrix has the
    /// axis
    #[arg(long, value_name = "AXIS=VALUE", value_parser = parse_pair)]
    pub matrix: Vec<(String, String)>,
    #[command(flatten)]
    pub server: GitHubServer,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub request: WorkflowArgs,
    /// Do not delete the jobs' workspaces after the run
    #[arg(long)]
    pub keep: bool,
    #[command(flatten)]
    pub capacity: CapacityArgs,
    #[command(flatten)]
    pub data: DataDir,
}

#[derive(Args)]
pub struct SubmitArgs {
    #[command(flatten)]
    pub request: WorkflowArgs,
    /// Show the run's progress until it ends, then print its report
    #[arg(long)]
    pub wait: bool,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Args)]
pub struct ShowArgs {
    pub run: RunId,
    /// Wait until the run has ended
    #[arg(long)]
    pub wait: bool,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Args)]
pub struct RunsArgs {
    /// Maximum number of runs to list
    #[arg(long, default_value_t = 30, value_name = "N")]
    pub limit: u32,
    /// List only runs older than the run with this ID
    #[arg(long, value_name = "RUN")]
    pub before: Option<RunId>,
    /// Print the runs as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Args)]
pub struct LogsArgs {
    pub run: RunId,
    /// A job's ID, name or number [default: all jobs]
    pub job: Option<String>,
    /// Continue to print new output until the run has ended
    #[arg(long, short)]
    pub follow: bool,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Args)]
pub struct CancelArgs {
    pub run: RunId,
    /// Also stop the jobs and steps that normally run after a cancellation, such as those with
    /// always()
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Args)]
pub struct RerunArgs {
    pub run: RunId,
    /// A job's ID, name or number [default: all jobs]. Jobs that depend on it are also rerun
    pub job: Option<String>,
    /// Rerun only the jobs that failed or were cancelled
    #[arg(long, conflicts_with = "job")]
    pub failed: bool,
    #[command(flatten)]
    pub follow: FollowArgs,
}

#[derive(Args)]
pub struct ArtifactsArgs {
    pub run: RunId,
    /// The name of one artifact [default: all artifacts]
    pub name: Option<String>,
    /// Download each artifact into DIR/NAME
    #[arg(long, short, value_name = "DIR")]
    pub output: Option<PathBuf>,
    /// Print the list as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub connection: Connection,
}
