//! The `serve` and `runner` commands, which run until they receive a termination signal.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use gridci_controller::Service;
use tokio::signal::unix::SignalKind;
use tokio_util::sync::CancellationToken;

use crate::args::{LogArgs, RunnerArgs, ServeArgs};
use crate::input::read_config;
use crate::signals::Signals;

/// Limits the time for which a launched runner tries to connect, because it occupies its GPUs
/// meanwhile.
const LAUNCH_CONNECT_TIMEOUT: Duration = Duration::from_secs(10 * 60);

pub async fn run_controller(args: ServeArgs) -> Result<ExitCode> {
    let mut signals = prepare_process(&args.log)?;
    let config = read_config(args.config.as_ref())?;
    let data_directory = args.data.create_if_missing()?;
    let service = Service { data_directory, config, address: args.listen, requires_tls: args.tls };
    tokio::select! {
        result = service.run() => match result? {},
        _ = signals.wait_for_next() => tracing::info!("stopping; running jobs continue, and report after the controller restarts"),
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn run_runner(args: RunnerArgs) -> Result<ExitCode> {
    let mut signals = prepare_process(&args.log)?;
    let daemon = args.host.open_daemon(args.ephemeral || args.launched)?;
    let (drain_token, stop_token) = (daemon.get_drain_token(), CancellationToken::new());
    let signal_stop_token = stop_token.clone();
    tokio::spawn(async move {
        if signals.wait_for_next().await == SignalKind::terminate() && !args.launched {
            tracing::info!(
                "draining; running jobs continue until they finish; a second signal terminates them"
            );
            drain_token.cancel();
            signals.wait_for_next().await;
        }
        tracing::info!("stopping; running jobs are terminated, and retried on other runners");
        signal_stop_token.cancel();
    });
    let connect_result =
        tokio::time::timeout(LAUNCH_CONNECT_TIMEOUT, daemon.wait_until_connected());
    tokio::select! {
        result = daemon.run(stop_token) => result?,
        Err(_) = connect_result, if args.launched => bail!("no controller accepted this runner before the timeout"),
    }
    Ok(ExitCode::SUCCESS)
}

/// Prepares a long-running process: raises the open file limit, starts logging and installs signal
/// handlers.
pub fn prepare_process(log: &LogArgs) -> Result<Signals> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit { current: limit.current.max(limit.maximum.min(Some(65_536))), ..limit },
    );
    crate::logging::init(log);
    Signals::listen()
}
