//! Arguments for logging and for the `audit` command.

use clap::{Args, ValueEnum};

use super::DataDir;

#[derive(Args)]
#[command(next_help_heading = "Log")]
pub struct LogArgs {
    /// The format of the log on standard error
    #[arg(long, env = "GRIDCI_LOG_FORMAT", default_value = "text", value_name = "FORMAT")]
    pub log_format: LogFormat,
    /// The minimum severity of the messages to log
    #[arg(long, env = "GRIDCI_LOG_LEVEL", default_value = "info", value_name = "LEVEL")]
    pub log_level: LogLevel,
}

impl LogArgs {
    /// Settings for `gridci run`, which uses standard error for job output.
    pub const QUIET: Self = Self { log_format: LogFormat::Text, log_level: LogLevel::Warn };
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

#[derive(Args)]
pub struct AuditArgs {
    /// Maximum number of entries to list [default: 100]
    #[arg(long, value_name = "N")]
    pub limit: Option<u32>,
    /// List only entries older than the entry with this ID
    #[arg(long, value_name = "ID")]
    pub before: Option<u64>,
    /// List only entries newer than the entry with this ID, oldest first
    #[arg(long, value_name = "ID")]
    pub after: Option<u64>,
    /// List only actions by this token or user
    #[arg(long, value_name = "NAME")]
    pub actor: Option<String>,
    /// List only this action, such as secret.set, or this category of actions, such as secret
    #[arg(long)]
    pub action: Option<String>,
    /// Print the entries as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub data: DataDir,
}
