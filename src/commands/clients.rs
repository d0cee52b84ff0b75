//! The commands that call a controller's API.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use gridci_common::now;
use gridci_proto::RunId;
use gridci_proto::update::Update;
use gridci_proto::{Artifact, CancelRequest, ListRequest, RerunRequest, Run, WatchRequest};
use gridci_report::format::{format_duration, format_size, format_timestamp_ms};
use gridci_report::prelude::*;
use itertools::Itertools;

use crate::args::{
    ArtifactsArgs, CancelArgs, FollowArgs, LogsArgs, RerunArgs, RunsArgs, ShowArgs, SubmitArgs,
};
use crate::client::{Client, list_artifacts};
use crate::output::{
    self, print_json, print_line, print_report, print_stderr, print_table, sanitize_for_terminal,
};
use crate::progress::{LogPrefixer, ProgressTask};
use crate::signals::Signals;
use crate::submission;

pub async fn submit_run(args: SubmitArgs) -> Result<ExitCode> {
    let mut client = args.connection.create_client()?;
    let mut signals = Signals::listen()?;
    let (submission, snapshot) =
        signals.run_until_signal(submission::prepare_submission(&args.request)).await?;
    if !snapshot.untracked_paths.is_empty() {
        let paths =
            snapshot.untracked_paths.iter().map(|path| sanitize_for_terminal(path)).join("\n  ");
        let print_untracked_files =
            move || print_stderr(format!("Sending these untracked files too:\n  {paths}"));
        signals.run_print_task(print_untracked_files).await;
    }
    let id = signals.run_until_signal(client.submit_run(&snapshot, submission)).await?;
    drop(snapshot);
    follow_run(
        client,
        id,
        &FollowArgs { wait: args.wait, json: args.request.json, connection: args.connection },
    )
    .await
}

pub async fn rerun_jobs(
    RerunArgs { run, job, failed, follow: follow_args }: RerunArgs,
) -> Result<ExitCode> {
    let mut client = follow_args.connection.create_client()?;
    client.rpc.rerun(RerunRequest { run: run.0, failed_only: failed, job }).await?;
    follow_run(client, run, &follow_args).await
}

/// Prints the ID of a newly started run or, with `args.wait`, follows the run and prints its
/// report.
pub async fn follow_run(mut client: Client, id: RunId, args: &FollowArgs) -> Result<ExitCode> {
    // If there are several controllers, only the leader serves the page, so print all URLs.
    let format_page_url = |url: &str| format!("{}/runs/{id}", url.trim().trim_end_matches('/'));
    print_stderr(format!(
        "Timing page: {}",
        args.connection.url().split(',').map(format_page_url).join(" or ")
    ));
    if !args.wait {
        if args.json {
            print_json(&client.get_run(id).await?.to_json(now()))?
        } else {
            print_line(id)?
        }
        return Ok(ExitCode::SUCCESS);
    }
    client.should_retry = true;
    let wait_reasons = client
        .get_run(id)
        .await?
        .jobs
        .into_iter()
        .filter_map(|job| job.reason.filter(|_| job.is_unservable));
    wait_reasons
        .unique()
        .for_each(|reason| print_stderr(format!("Waiting: {}", sanitize_for_terminal(&reason))));
    let (mut signals, mut progress_task) =
        (Signals::listen()?, ProgressTask::start(client.clone(), id));
    let final_run = async {
        progress_task.wait().await?;
        client.get_run(id).await
    };
    let run = tokio::select! {
        run = final_run => run?,
        _ = signals.wait_for_next() => {
            progress_task.stop_token().await;
            signals.run_print_task(move || print_stderr(format!("Run {id} continues; `gridci cancel {id}` cancels it."))).await;
            return Ok(ExitCode::FAILURE);
        }
    };
    let is_json = args.json;
    signals
        .run_print_task(move || print_report(&run, is_json))
        .await
        .unwrap_or(Ok(ExitCode::FAILURE))
}

pub async fn show_run(args: ShowArgs) -> Result<ExitCode> {
    let mut client = args.connection.create_client()?;
    if args.wait {
        if client.get_run(args.run).await?.status() != gridci_proto::Status::Completed {
            print_stderr(format!("Waiting for run {} to end.", args.run));
        }
        client.should_retry = true;
        client
            .watch_run(
                WatchRequest { run: args.run.0, follow: true, logs: false, job: None },
                |_| Ok(()),
            )
            .await?;
    }
    print_report(&client.get_run(args.run).await?, args.json)
}

pub async fn list_runs(args: RunsArgs) -> Result<ExitCode> {
    let runs = args
        .connection
        .create_client()?
        .rpc
        .list(ListRequest { limit: args.limit, before_id: args.before.map(|run| run.0) })
        .await?
        .into_inner()
        .runs;
    if args.json {
        print_json(&runs.iter().map(Run::to_summary_json).collect_vec())?;
    } else {
        let to_row = |run: Run| {
            let (state, wall_time, branch) = (
                run.state_name().into(),
                format_duration(run.compute_wall_time(now())),
                run.ref_name().into(),
            );
            [
                run.id.to_string(),
                state,
                wall_time,
                format_timestamp_ms(run.created_at),
                run.repository,
                branch,
                run.workflow,
            ]
        };
        print_table(
            [">RUN", "RESULT", ">TIME", "STARTED", "REPOSITORY", "BRANCH", "WORKFLOW"],
            runs.into_iter().map(to_row),
        )?;
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn print_logs(args: LogsArgs) -> Result<ExitCode> {
    let mut client = args.connection.create_client()?;
    // A single job's log is printed without prefixes. A job ID may refer to several cells that are
    // not expanded yet.
    let jobs = client.get_run(args.run).await?.jobs;
    let is_single_job = args.job.as_ref().is_some_and(|requested_job| {
        let matching_jobs =
            jobs.iter().filter(|job| job.name == *requested_job || job.id == *requested_job).collect_vec();
        requested_job.parse::<u32>().is_ok()
            || matches!(matching_jobs[..], [job] if job.started_at.is_some() || job.id != *requested_job)
    });
    let mut prefixer = LogPrefixer::default();
    let print_log = |update: Update| match &update {
        Update::Log(log_chunk) if is_single_job => output::write_stdout(&log_chunk.data),
        _ => output::write_stdout(&prefixer.format_update(&update)),
    };
    client
        .watch_run(
            WatchRequest { run: args.run.0, follow: args.follow, logs: true, job: args.job },
            print_log,
        )
        .await?;
    Ok(ExitCode::SUCCESS)
}

pub async fn cancel_run(args: CancelArgs) -> Result<ExitCode> {
    args.connection
        .create_client()?
        .rpc
        .cancel(CancelRequest { run: args.run.0, force: args.force })
        .await?;
    print_stderr(format!(
        "Cancelling run {}. Jobs and steps with always() or cancelled() still run, unless you add --force.",
        args.run
    ));
    Ok(ExitCode::SUCCESS)
}

pub async fn list_or_download_artifacts(args: ArtifactsArgs) -> Result<ExitCode> {
    let mut client = args.connection.create_client()?;
    let run = client.get_run(args.run).await?;
    let mut artifacts = list_artifacts(&run);
    if let Some(name) = &args.name {
        artifacts.retain(|artifact| artifact.name == *name);
        ensure!(!artifacts.is_empty(), "run {} has no artifact named '{name}'", run.id);
    }
    if let Some(output_directory) = &args.output {
        client.download_artifacts(args.run, &artifacts, output_directory).await?;
        print_stderr(format!("Downloaded into {}", output_directory.display()));
    }
    if args.json {
        print_json(&artifacts.into_iter().map(Artifact::to_json).collect_vec())?;
    } else {
        let to_row = |artifact: &Artifact| {
            [artifact.name.clone(), format_size(artifact.bytes), artifact.sha256.clone()]
        };
        print_table(["NAME", ">SIZE", "SHA-256"], artifacts.into_iter().map(to_row))?;
    }
    Ok(ExitCode::SUCCESS)
}
