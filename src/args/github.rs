//! Arguments of the commands for GitHub repositories.

use std::net::SocketAddr;

use clap::{Args, Subcommand};

use super::{Connection, DataDir, GitHubServer, parse_pair};

#[derive(Subcommand)]
pub enum GithubCommand {
    /// Create a GitHub App for this controller, using your browser
    Setup {
        #[command(flatten)]
        connection_args: GithubConnectionArgs,
        /// The organisation that will own the App [default: your personal account]
        #[arg(long)]
        org: Option<String>,
        /// The controller's URL, used for webhooks and links. It does not have to be reachable from
        /// GitHub
        #[arg(long, value_name = "URL")]
        public_url: Option<String>,
        /// The App's name, which must be unique on GitHub [default: gridci-OWNER]
        #[arg(long)]
        name: Option<String>,
        /// Limit the write permissions of the App, and of every GITHUB_TOKEN, to checks and commit
        /// statuses
        #[arg(long)]
        read_only: bool,
        /// The address on which to serve the setup page
        #[arg(long, default_value = "127.0.0.1:0", value_name = "ADDRESS:PORT")]
        listen: SocketAddr,
    },
    /// Use a personal access token, read from standard input, instead of an App. Repositories that
    /// are already connected stay connected
    Token {
        #[command(flatten)]
        connection_args: GithubConnectionArgs,
    },
    /// Show the GitHub server, the App or token in use, and the connected repositories
    Status {
        /// Print the status as JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        data: DataDir,
    },
    /// Connect more repositories, using the stored App or token
    Add(GithubRepositories),
    /// Disconnect repositories. Their runs, caches and secrets are not deleted
    Remove(GithubRepositories),
}

#[derive(Args)]
pub struct GithubRepositories {
    /// A repository as owner/name, or owner/* for all repositories of an owner
    #[arg(long, required = true, value_name = "OWNER/NAME")]
    pub repo: Vec<String>,
    #[command(flatten)]
    pub data: DataDir,
}

#[derive(Args)]
pub struct GithubConnectionArgs {
    /// A repository that may use the runners, as owner/name, or owner/* for all repositories of an
    /// owner
    #[arg(long, required = true, value_name = "OWNER/NAME")]
    pub repo: Vec<String>,
    #[command(flatten)]
    pub server: GitHubServer,
    #[command(flatten)]
    pub data: DataDir,
}

#[derive(Args)]
pub struct DispatchArgs {
    /// The workflow's file name, such as release.yml
    pub workflow: String,
    #[arg(long, value_name = "OWNER/NAME")]
    pub repo: String,
    /// The branch or tag to run the workflow on [default: the repository's default branch]
    #[arg(long = "ref", value_name = "REF")]
    pub git_ref: Option<String>,
    /// Set an input of the workflow
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_pair)]
    pub input: Vec<(String, String)>,
    #[command(flatten)]
    pub follow: FollowArgs,
}

/// Options shared by the commands that start a run.
#[derive(Args)]
pub struct FollowArgs {
    /// Show the run's progress until it ends, then print its report
    #[arg(long)]
    pub wait: bool,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Args)]
pub struct ApproveArgs {
    /// The ID of a run whose jobs are waiting for environment approval or, with --repo, a commit
    /// from a fork
    #[arg(value_name = "RUN|COMMIT")]
    pub subject: String,
    /// The repository that the fork's pull request targets
    #[arg(long, value_name = "OWNER/NAME")]
    pub repo: Option<String>,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Args)]
pub struct SecretArgs {
    #[command(subcommand)]
    pub command: SecretCommand,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Subcommand)]
pub enum SecretCommand {
    /// Store a value read from standard input, without its trailing newline
    Set(SecretSelector),
    /// Delete a stored value
    Delete(SecretSelector),
    /// List the stored names. No command shows the values
    List {
        /// Print the list as JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
pub struct SecretSelector {
    pub name: String,
    /// The repository that the value applies to
    #[arg(
        long,
        value_name = "OWNER/NAME",
        required_unless_present = "org",
        conflicts_with = "org"
    )]
    pub repo: Option<String>,
    /// The user or organisation whose repositories the value applies to
    #[arg(long, value_name = "OWNER")]
    pub org: Option<String>,
    /// Apply the value only to the repository's jobs that use this environment
    #[arg(long, requires = "repo")]
    pub env: Option<String>,
}
