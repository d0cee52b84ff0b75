//! The arguments of `delete` and `cache`.

use clap::{Args, Subcommand};
use gridci_proto::RunId;

use super::{Connection, DataDir};

/// Selects a controller or, if neither a token nor a URL is set, the data directory of `gridci
/// run`.
#[derive(Args)]
pub struct ControllerTarget {
    #[command(flatten)]
    pub data: DataDir,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Args)]
pub struct DeleteArgs {
    pub run: RunId,
    /// Delete only the run's logs and the text derived from them; keep its results and timings
    #[arg(long)]
    pub logs: bool,
    #[command(flatten)]
    pub target: ControllerTarget,
}

#[derive(Subcommand)]
pub enum CacheCommand {
    /// List a repository's cache entries, most recently used first
    List {
        /// Print the entries as JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        repository: CacheRepository,
    },
    /// Delete the cache entries with the given key on every branch, or all entries
    Delete {
        #[arg(required_unless_present = "all")]
        key: Option<String>,
        /// Delete all of the repository's entries
        #[arg(long, conflicts_with = "key")]
        all: bool,
        #[command(flatten)]
        repository: CacheRepository,
    },
}

#[derive(Args)]
pub struct CacheRepository {
    /// The repository that owns the cache [default: the repository of the current directory]
    #[arg(long, value_name = "OWNER/NAME")]
    pub repo: Option<String>,
    #[command(flatten)]
    pub target: ControllerTarget,
}
