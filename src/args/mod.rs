//! Definitions of the command-line arguments. Their doc comments are the `--help` texts.

mod admin;
mod deletion;
mod github;
mod hosts;
mod language;
mod logs;
mod planning;
mod runs;
mod storage;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

pub use admin::*;
pub use deletion::*;
pub use github::*;
pub use hosts::*;
pub use language::*;
pub use logs::*;
pub use planning::*;
pub use runs::*;
pub use storage::*;

#[derive(Parser)]
#[command(
    version,
    about,
    after_help = "Exit codes: 0 success, 1 a failed run or check, 2 invalid usage or a workflow that cannot start."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a workflow on this machine, using a snapshot of the working tree
    Run(RunArgs),
    /// Validate workflow files without network access
    Check(CheckArgs),
    /// List a workflow's jobs, with one row for each matrix combination (cell)
    Plan(PlanArgs),
    /// Simulate a run from recorded job durations, to estimate the effect of more machines or other
    /// settings
    Simulate(SimulateArgs),
    /// Find the cause of a failure in a log file
    Explain(ExplainArgs),
    /// Evaluate a workflow expression and print its value as JSON
    Eval(EvalArgs),
    /// Start the controller
    Serve(ServeArgs),
    /// Start a runner, which executes jobs for a controller
    Runner(RunnerArgs),
    /// Register this host with a controller, then install and start its runner as a systemd service
    Join(JoinArgs),
    /// List the GPUs that a runner on this host would offer
    Gpus(GpusArgs),
    /// Check whether this host is ready to be a runner
    Doctor(DoctorArgs),
    /// Create, list or revoke tokens
    #[command(subcommand)]
    Token(TokenCommand),
    /// Back up the controller's data to a new directory. The controller may be running
    Backup(BackupArgs),
    /// Restore a backup into an unused data directory, database or bucket
    Restore(BackupArgs),
    /// Move the controller's data to PostgreSQL or S3. The controller must be stopped
    Move(MoveArgs),
    /// List the entries of the audit log
    Audit(AuditArgs),
    /// Send a workflow and a snapshot of the working tree to the controller
    Submit(SubmitArgs),
    /// Show a run's jobs and their durations
    Show(ShowArgs),
    /// List the most recent runs
    Runs(RunsArgs),
    /// Print the logs of a run, or of some of its jobs
    Logs(LogsArgs),
    /// Cancel a run
    Cancel(CancelArgs),
    /// Rerun all jobs of a run, its failed jobs, or one job
    Rerun(RerunArgs),
    /// Delete a finished run, or only its logs
    Delete(DeleteArgs),
    /// List or delete a repository's cache entries
    #[command(subcommand)]
    Cache(CacheCommand),
    /// Connect the controller to GitHub, or show or change the connected repositories
    #[command(subcommand)]
    Github(GithubCommand),
    /// Start a workflow_dispatch run of a workflow that is stored on GitHub
    Dispatch(DispatchArgs),
    /// Approve a fork's commit to run, or a run's jobs to use their environments
    Approve(ApproveArgs),
    /// Set, delete or list the secrets for runs that GitHub triggers
    Secret(SecretArgs),
    /// Set, delete or list the variables for runs that GitHub triggers
    Variable(SecretArgs),
    /// List or download a run's artifacts
    Artifacts(ArtifactsArgs),
    /// List the controller's runners, or drain, resume, unquarantine or revoke one
    Runners(RunnersArgs),
    /// Import a past run's job durations for timing pages and scheduling history, and print the new
    /// run's ID
    Import(ImportArgs),
    /// Print a run's timing page as a self-contained HTML file
    Report(ReportArgs),
}

#[derive(Args)]
pub struct GitHubServer {
    /// The server that hosts repositories, actions and workflows. Set it to use GitHub Enterprise
    /// Server
    #[arg(
        long,
        env = "GITHUB_SERVER_URL",
        default_value = "https://github.com",
        value_name = "URL"
    )]
    pub github_url: String,
}

#[derive(Args)]
pub struct DataDir {
    /// The directory in which gridci stores its data [default: ~/.local/share/gridci]
    #[arg(long, env = "GRIDCI_DATA_DIR", value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Controller")]
pub struct Connection {
    /// The controller's URL, or the comma-separated URLs of a deployment's controllers [default:
    /// http://127.0.0.1:7878]
    #[arg(long, env = "GRIDCI_URL", global = true)]
    pub url: Option<String>,
    /// A token from `gridci token create`. Prefer the environment variable, because other users can
    /// read command-line arguments
    #[arg(long, env = "GRIDCI_TOKEN", global = true, hide_env_values = true)]
    pub token: Option<String>,
    /// A PEM file of CA certificates to trust instead of the system's
    #[arg(long, env = "GRIDCI_CA", global = true, value_name = "FILE")]
    pub ca: Option<PathBuf>,
}

fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) =
        text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

fn parse_name(text: &str) -> Result<String, &'static str> {
    let is_valid_name = text.starts_with(char::is_alphanumeric)
        && text.len() <= 100
        && !text.contains(|c: char| c == '/' || c.is_control());
    is_valid_name.then(|| text.to_owned()).ok_or(
        "the name must start with a letter or digit, contain no '/', and be at most 100 bytes long",
    )
}
