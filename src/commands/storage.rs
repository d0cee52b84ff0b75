//! The `backup`, `restore` and `move` commands, which each copy all data of a deployment.

use std::process::ExitCode;

use anyhow::Result;
use gridci_controller::{CopySummary, Storage};

use crate::args::{BackupArgs, MoveArgs};
use crate::output::{print_line, print_stderr};
use crate::signals::Signals;

pub async fn create_backup(args: &BackupArgs) -> Result<ExitCode> {
    let storage = Storage::open_existing(&args.data.resolve_path()?)?;
    let summary = Signals::listen()?
        .run_until_signal(async {
            Ok(gridci_controller::create_backup(&storage, &args.directory).await?)
        })
        .await?;
    print_copy_summary(&summary, &format!("into {}", args.directory.display()))
}

pub async fn restore_backup(args: BackupArgs) -> Result<ExitCode> {
    let summary =
        gridci_controller::restore_backup(&args.directory, &args.data.create_if_missing()?).await?;
    print_copy_summary(&summary, &format!("from {}", args.directory.display()))
}

pub async fn move_storage(args: MoveArgs) -> Result<ExitCode> {
    let data_directory = args.data.resolve_path()?;
    let storage = Storage::open_existing(&data_directory)?;
    let summary = gridci_controller::move_storage(&storage, args.database, args.blobs).await?;
    print_copy_summary(
        &summary,
        &format!(
            "to the database and blob store that {} now specifies",
            data_directory.join("storage.yml").display()
        ),
    )
}

fn print_copy_summary(summary: &CopySummary, location: &str) -> Result<ExitCode> {
    for blob in &summary.missing_blobs {
        print_stderr(format!("warning: {blob} does not exist, and was skipped"));
    }
    print_line(format!(
        "Copied {} runs and {} files {location}",
        summary.run_count, summary.file_count
    ))?;
    Ok(ExitCode::SUCCESS)
}
