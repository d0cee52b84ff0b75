//! The `run` command: a controller, a runner and a client in one process, connected by gRPC over a
//! private Unix socket.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail};
use gridci_controller::{Listener, Server};
use gridci_proto::RunId;
use gridci_proto::{CancelRequest, Run, Submission, WatchRequest};
use gridci_runner::{Daemon, LocalOptions, Options, RunnerAuth};
use gridci_transport::Address;
use tokio::signal::unix::SignalKind;
use tokio_util::sync::CancellationToken;

use super::services::prepare_process;
use crate::args::RunArgs;
use crate::client::{Client, list_artifacts};
use crate::input::read_config;
use crate::output::{print_report, print_stderr, sanitize_for_terminal};
use crate::progress::ProgressTask;
use crate::signals::{OUTPUT_GRACE_PERIOD, Signals};
use crate::submission;

pub const RUNNER_NAME: &str = "local";

/// Returns the name under which this user's runs and audit entries are recorded.
pub fn get_actor() -> String {
    std::env::var("USER").unwrap_or_else(|_| "local".into())
}

pub async fn run_locally(args: RunArgs) -> Result<ExitCode> {
    let mut signals = prepare_process(&crate::args::LogArgs::QUIET)?;
    let runner_config: gridci_runner::Config = read_config(args.capacity.config.as_ref())?;
    let inventory = args.capacity.load_inventory()?;
    let data_directory = args.data.create_if_missing()?;
    let config = gridci_controller::Config {
        github_url: args.request.server.github_url.clone(),
        shares_gpus: !inventory.gpus.is_empty(),
        ..Default::default()
    };
    let open_task = tokio::task::spawn_blocking({
        let data_directory = data_directory.clone();
        move || Server::new_private(&data_directory, config, &get_actor())
    });
    let preparation_result = tokio::select! {
        preparation_result = submission::prepare_submission(&args.request) => preparation_result,
        _ = signals.wait_for_next() => Err(anyhow::anyhow!("interrupted before the run started")),
    };
    let (server, client_token, token) = open_task.await??;
    let (submission, snapshot) = preparation_result?;

    // The socket is not in the data directory, because a socket path is limited to 107 bytes.
    let socket_directory = tempfile::Builder::new().prefix("gridci-").tempdir()?;
    let socket = socket_directory.path().join("socket");
    let address = Address::from_socket_path(&socket)?;
    let home = server.scratch_directory().join("runner");
    // The server runs until the process exits. Dropping it earlier would start SQLite's closing
    // checkpoint, whose syncs delay the exit. All of its state is already committed.
    tokio::spawn(server.serve(Listener::bind_unix(&socket)?));
    let retained_workspace_root = args.keep.then(|| data_directory.join("kept"));
    // Restrict access to the owner, because a workspace may contain secrets.
    retained_workspace_root.iter().try_for_each(|retained_workspace_root| {
        DirBuilder::new().recursive(true).mode(0o700).create(retained_workspace_root)
    })?;
    let daemon = Daemon::open(Options {
        address: address.clone(),
        auth: RunnerAuth::Credential(token),
        name: RUNNER_NAME.into(),
        labels: args.capacity.resolve_labels(),
        slots: args.capacity.resolve_slot_count(&inventory),
        inventory,
        is_ephemeral: false,
        is_trusted_only: false,
        home: home.clone(),
        cache: data_directory.join("cache"),
        config: runner_config.with_local_permissions(),
        local_options: Some(LocalOptions {
            object_directories: snapshot.object_directories.clone(),
            retained_workspace_root: retained_workspace_root.clone(),
            secret_names: submission.secrets.iter().map(|secret| secret.key.clone()).collect(),
        }),
    })?;
    let (connection_future, stop_token) = (daemon.wait_until_connected(), CancellationToken::new());
    let mut runner_task = tokio::spawn(daemon.run(stop_token.clone()));
    let client = Client::new(&address, &client_token)?;
    let run_result = tokio::select! {
        run = async { connection_future.await; submit_and_follow(client, submission, &mut signals, &data_directory).await } => run,
        result = &mut runner_task => bail!("the runner has stopped: {:#}", result?.err().unwrap_or_else(|| anyhow::anyhow!("no reason"))),
    };
    stop_token.cancel();
    runner_task.await??;
    let _ = std::fs::remove_dir_all(home.parent().unwrap_or(&home));

    drop((snapshot, socket_directory));

    let (run, is_json) = (run_result?, args.request.json);
    let paths =
        format_output_paths(&run, &args, &data_directory, retained_workspace_root.as_deref());
    let exit_code =
        signals.run_print_task(move || print_report(&run, is_json)).await.transpose()?;
    signals.run_print_task(move || print_stderr(paths)).await;
    Ok(exit_code.unwrap_or(ExitCode::FAILURE))
}

async fn submit_and_follow(
    mut client: Client,
    submission: Submission,
    signals: &mut Signals,
    data_directory: &Path,
) -> Result<Run> {
    let id = RunId(client.rpc.submit(submission).await?.into_inner().id);
    let mut progress_task = ProgressTask::start(client.clone(), id);
    tokio::select! {
        follow_result = progress_task.wait() => follow_result?,
        result = cancel_on_signals(client.clone(), id, signals) => result?,
    }
    let run = client.get_run(id).await?;
    let artifacts = list_artifacts(&run);
    if !artifacts.is_empty()
        && let Err(error) = client
            .download_artifacts(id, &artifacts, &data_directory.join(format!("artifacts/{id}")))
            .await
    {
        let warning =
            format!("warning: the artifacts are stored, but not all could be unpacked: {error:#}");
        signals.run_print_task(move || print_stderr(warning)).await;
    }
    Ok(run)
}

/// The first SIGINT cancels the run, and any other signal forces the cancellation. Returns
/// [`OUTPUT_GRACE_PERIOD`] after a cancelled run has ended.
async fn cancel_on_signals(mut client: Client, run: RunId, signals: &mut Signals) -> Result<()> {
    let is_forced = signals.wait_for_next().await != SignalKind::interrupt();
    if !is_forced {
        std::thread::spawn(|| {
            print_stderr("Cancelling. Press Ctrl-C again to skip the clean-up steps too.")
        });
    }
    // This fails if the run has already ended.
    let _ = client.rpc.cancel(CancelRequest { run: run.0, force: is_forced }).await;
    let mut rpc = client.rpc.clone();
    let force_on_signal = async {
        loop {
            signals.wait_for_next().await;
            let _ = rpc.cancel(CancelRequest { run: run.0, force: true }).await;
        }
    };
    let request = WatchRequest { run: run.0, follow: true, logs: false, job: None };
    tokio::select! {
        result = client.watch_run(request, |_| Ok(())) => result?,
        () = force_on_signal => {}
    }
    tokio::time::sleep(OUTPUT_GRACE_PERIOD).await;
    Ok(())
}

fn format_output_paths(
    run: &Run,
    args: &RunArgs,
    data_directory: &Path,
    retained_workspace_root: Option<&Path>,
) -> String {
    let (id, mut lines) = (run.id, Vec::new());
    if !list_artifacts(run).is_empty() {
        lines.push(format!(
            "Artifacts:   {}",
            data_directory.join(format!("artifacts/{id}")).display()
        ));
    }
    lines.extend(retained_workspace_root.map(|retained_workspace_root| {
        format!("Workspaces:  {}", retained_workspace_root.join(id.to_string()).display())
    }));
    let quote_argument = |text: &str| {
        shlex::try_quote(&sanitize_for_terminal(text)).map(String::from).unwrap_or_default()
    };
    let data_flag = args
        .data
        .data_dir
        .as_ref()
        .map(|path| format!(" --data-dir {}", quote_argument(&path.to_string_lossy())))
        .unwrap_or_default();
    lines.push(format!(
        "Logs:        {}",
        data_directory.join(format!("blobs/logs/{id}")).display()
    ));
    lines.push(format!("Timing page: gridci report {id}{data_flag} > run-{id}.html"));
    lines.join("\n")
}
