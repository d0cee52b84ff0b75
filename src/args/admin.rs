//! Arguments of the commands that operate on the controller's data directory.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use gridci_proto::RunId;

use super::{DataDir, LogArgs, parse_name};

#[derive(Args)]
pub struct ServeArgs {
    /// The address for gRPC and the web pages. Any address other than loopback uses TLS
    #[arg(long, default_value = "127.0.0.1:7878", value_name = "ADDRESS:PORT")]
    pub listen: SocketAddr,
    /// Use TLS on a loopback address too
    #[arg(long)]
    pub tls: bool,
    /// The controller's configuration file (YAML)
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub data: DataDir,
    #[command(flatten)]
    pub log: LogArgs,
}

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Create a token and print it. It cannot be shown again
    Create {
        #[arg(long)]
        role: Role,
        /// A repository that a user token may access, as owner/name, or owner/* for all
        /// repositories of an owner
        #[arg(long, value_name = "OWNER/NAME")]
        repo: Vec<String>,
        /// The token's name, which is shown as the actor of its runs and is used to revoke it
        #[arg(long, value_parser = parse_name)]
        name: Option<String>,
        /// The token's lifetime, such as 12h, 90d or never [default: 24h for a runner token,
        /// otherwise never]
        #[arg(long, value_name = "DURATION", value_parser = parse_lifetime)]
        expires: Option<Duration>,
        #[command(flatten)]
        data: DataDir,
    },
    /// List the tokens by name
    List {
        #[command(flatten)]
        data: DataDir,
    },
    /// Revoke a token, and the browser sessions and host credentials that were created with it
    Revoke {
        name: String,
        #[command(flatten)]
        data: DataDir,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Role {
    /// Access to the runs of all repositories
    Admin,
    /// Access to the runs of the repositories given with --repo
    User,
    /// Allows hosts to join as runners
    Runner,
    /// Read access to /metrics only
    Metrics,
}

#[derive(Args)]
pub struct ReportArgs {
    pub run: RunId,
    /// The controller's configuration file, from which prices are read
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub data: DataDir,
}

/// Parses a token lifetime. Returns [`Duration::MAX`] for `never`.
fn parse_lifetime(text: &str) -> Result<Duration, humantime::DurationError> {
    if text == "never" { Ok(Duration::MAX) } else { humantime::parse_duration(text) }
}
