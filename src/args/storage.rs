//! The arguments of `backup`, `restore` and `move`.

use std::path::PathBuf;

use clap::{ArgGroup, Args};

use super::DataDir;

#[derive(Args)]
pub struct BackupArgs {
    /// The backup directory
    pub directory: PathBuf,
    #[command(flatten)]
    pub data: DataDir,
}

#[derive(Args)]
#[command(group(ArgGroup::new("to").required(true).multiple(true)))]
pub struct MoveArgs {
    /// An empty destination database, as postgres://USER@HOST/NAME. The password can be set in
    /// PGPASSWORD
    #[arg(long, value_name = "URL", group = "to")]
    pub database: Option<String>,
    /// The destination for logs, artifacts and caches, as s3://BUCKET/PREFIX. Other settings are
    /// read from the AWS_* environment variables
    #[arg(long, value_name = "URL", group = "to")]
    pub blobs: Option<String>,
    #[command(flatten)]
    pub data: DataDir,
}
