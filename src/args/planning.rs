//! Arguments of `plan`, `simulate`, `import` and `explain`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use gridci_proto::RunId;

use super::{DataDir, GitHubServer};

#[derive(Args)]
pub struct PlanArgs {
    /// The workflow file
    pub file: PathBuf,
    /// The value of github.event_name
    #[arg(long, default_value = "push")]
    pub event: String,
    /// The tuning file to use instead of .github/gridci.yml
    #[arg(long, value_name = "FILE")]
    pub tuning: Option<PathBuf>,
    /// Job durations for estimating the time that a suggestion saves [default: those of the
    /// workflow's last run in the data directory]
    #[arg(long, value_name = "CSV", requires = "fleet")]
    pub times: Option<PathBuf>,
    /// The machines to assume for that estimate: N machines with LABEL
    #[arg(long, value_name = "LABEL=N", num_args = 1.., value_parser = parse_machine_group, requires = "times")]
    pub fleet: Vec<(String, u32)>,
    /// Print the cells as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub data: DataDir,
}

#[derive(Args)]
pub struct SimulateArgs {
    /// The workflow file
    #[arg(required_unless_present = "run", requires_all = ["times", "fleet"])]
    pub file: Option<PathBuf>,
    /// A table of job names and durations, with the columns job and seconds
    #[arg(long, value_name = "CSV")]
    pub times: Option<PathBuf>,
    /// Simulate the stored run with this ID, by default on as many machines as it used
    #[arg(long, conflicts_with_all = ["file", "times", "commit"])]
    pub run: Option<RunId>,
    /// Simulate N machines that have LABEL (or several comma-separated labels) and run one job at a
    /// time
    #[arg(long, value_name = "LABEL=N", num_args = 1.., value_parser = parse_machine_group)]
    pub fleet: Vec<(String, u32)>,
    /// The value of github.event_name [default: push, or the stored run's event]
    #[arg(long)]
    pub event: Option<String>,
    /// The tuning file to use instead of .github/gridci.yml
    #[arg(long, value_name = "FILE")]
    pub tuning: Option<PathBuf>,
    /// The order in which ready jobs start
    #[arg(long, default_value = "history")]
    pub order: JobOrder,
    /// Estimated job durations to order the jobs by [default: the simulated durations]
    #[arg(long, value_name = "CSV")]
    pub estimates: Option<PathBuf>,
    /// The commit hash that determines which cells pairwise selection omits
    #[arg(long, default_value = "", hide_default_value = true)]
    pub commit: String,
    /// Store the result as a run, for `gridci report` and the web pages
    #[arg(long)]
    pub save: bool,
    /// Also print how long the scheduler's decisions took
    #[arg(long)]
    pub profile: bool,
    /// Print the schedule as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub data: DataDir,
}

#[derive(Args)]
pub struct ImportArgs {
    /// The workflow file, which defines the jobs' matrices
    pub file: PathBuf,
    /// A table of job names and durations, with the columns job and seconds
    #[arg(
        long,
        value_name = "CSV",
        required_unless_present = "github_run",
        conflicts_with = "github_run"
    )]
    pub times: Option<PathBuf>,
    /// The ID of a GitHub Actions run to import. A private repository requires GITHUB_TOKEN
    #[arg(long, value_name = "ID")]
    pub github_run: Option<u64>,
    /// The repository that the run belongs to [default: the repository of the current directory]
    #[arg(long, value_name = "OWNER/NAME")]
    pub repo: Option<String>,
    /// The value of github.event_name, for matrices that depend on it
    #[arg(long, default_value = "push")]
    pub event: String,
    #[command(flatten)]
    pub server: GitHubServer,
    #[command(flatten)]
    pub data: DataDir,
}

#[derive(Args)]
pub struct ExplainArgs {
    /// The log file of any build or test. Use "-" to read standard input
    pub log: PathBuf,
    /// The tuning file to read `causes` rules from, instead of .github/gridci.yml
    #[arg(long, value_name = "FILE")]
    pub tuning: Option<PathBuf>,
    /// Print the causes as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum JobOrder {
    /// Use job durations to finish the run as early as possible, as the controller does
    History,
    /// Use the order of the jobs in the workflow file
    File,
}

fn parse_machine_group(text: &str) -> Result<(String, u32), &'static str> {
    let machine_group = text
        .rsplit_once('=')
        .and_then(|(labels, count)| Some((labels.to_owned(), count.parse().ok()?)));
    machine_group
        .filter(|(labels, count)| !labels.is_empty() && *count > 0)
        .ok_or("expected a label and a number of machines above 0, such as gpu=8")
}
