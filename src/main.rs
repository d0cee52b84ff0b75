//! The `gridci` binary: parses the arguments, calls the library crates and prints the results.

mod args;
mod client;
mod commands;
mod input;
mod logging;
mod output;
mod progress;
mod signals;
mod submission;
mod times;
mod workflows;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;

use args::{Cli, Command};
use commands::{
    admin, audit, clients, deletion, explain, fleet, github, host, import, join, language, local,
    planning, services, storage,
};
use signals::Interrupted;

/// With glibc's allocator, the heap of a controller with many runners fragments and grows for
/// hours.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// Exit code for invalid usage, or for a workflow that cannot start.
const USAGE_ERROR_EXIT_CODE: u8 = 2;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os()
        .skip(1)
        .map(|argument| argument.to_string_lossy().into_owned())
        .collect();
    let helper_result = match arguments.first().map(String::as_str) {
        Some(gridci_runner::SUPERVISOR_COMMAND) => gridci_runner::run_supervisor(),
        Some(gridci_runner::HELPER_COMMAND) => gridci_runner::helper_main(&arguments[1..]),
        _ => {
            let exit_code =
                run_command(Cli::parse().command).unwrap_or_else(|error| report_error(&error));
            logging::flush();
            return exit_code;
        }
    };
    output::to_exit_code(
        helper_result.map_err(|error| output::print_stderr(format!("{error:#}"))).is_ok(),
    )
}

fn report_error(error: &anyhow::Error) -> ExitCode {
    if error.is::<output::StdoutClosed>() {
        return ExitCode::SUCCESS;
    } else if let Some(Interrupted(signal)) = error.downcast_ref() {
        return ExitCode::from(128 + signal.as_raw_value() as u8);
    }
    let message = error.downcast_ref().map_or_else(|| format!("{error:#}"), client::format_status);
    match logging::is_json() {
        true => tracing::error!("{message}"),
        false => {
            logging::flush();
            output::print_stderr(format!("gridci: {message}"));
        }
    }
    ExitCode::from(USAGE_ERROR_EXIT_CODE)
}

fn run_command(command: Command) -> Result<ExitCode> {
    match command {
        Command::Check(args) => language::check_workflows(&args),
        Command::Explain(args) => explain::explain_log(&args),
        Command::Eval(args) => language::evaluate_expression(&args),
        Command::Plan(args) => planning::print_plan(&args),
        Command::Simulate(args) => planning::run_simulation(args),
        Command::Token(command) => admin::manage_tokens(command),
        Command::Audit(args) => audit::list_audit_entries(args),
        Command::Gpus(args) => host::list_gpus(&args),
        Command::Report(args) => admin::print_timing_page(&args),
        Command::Backup(args) => block_on(storage::create_backup(&args))
            .inspect_err(|_| gridci_controller::remove_incomplete_backups(&args.directory)),
        Command::Restore(args) => block_on(storage::restore_backup(args)),
        Command::Move(args) => block_on(storage::move_storage(args)),
        Command::Import(args) => block_on(import::import_run(args)),
        Command::Run(args) => block_on(local::run_locally(args)),
        Command::Serve(args) => block_on(services::run_controller(args)),
        Command::Runner(args) => block_on(services::run_runner(args)),
        Command::Join(args) => block_on(join::join_controller(args)),
        Command::Doctor(args) => block_on(host::run_doctor(args)),
        Command::Submit(args) => block_on(clients::submit_run(args)),
        Command::Show(args) => block_on(clients::show_run(args)),
        Command::Runs(args) => block_on(clients::list_runs(args)),
        Command::Logs(args) => block_on(clients::print_logs(args)),
        Command::Cancel(args) => block_on(clients::cancel_run(args)),
        Command::Delete(args) => block_on(deletion::delete_run(args)),
        Command::Cache(command) => block_on(deletion::manage_caches(command)),
        Command::Rerun(args) => block_on(clients::rerun_jobs(args)),
        Command::Github(command) => block_on(github::manage_connection(command)),
        Command::Dispatch(args) => block_on(github::dispatch_workflow(args)),
        Command::Approve(args) => block_on(github::send_approval(args)),
        Command::Secret(args) => block_on(github::manage_secrets(args, false)),
        Command::Variable(args) => block_on(github::manage_secrets(args, true)),
        Command::Artifacts(args) => block_on(clients::list_or_download_artifacts(args)),
        Command::Runners(args) => block_on(fleet::manage_runners(args)),
    }
}

fn block_on(future: impl Future<Output = Result<ExitCode>>) -> Result<ExitCode> {
    // Limit the thread count, because on a host with hundreds of cores more threads would only use
    // more memory.
    let thread_count = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 8);
    // The stack must fit nine nested composite actions, each with an expression that is nested
    // fifty levels deep.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(thread_count)
        .thread_stack_size(8 << 20)
        .enable_all()
        .build()?;
    let result = runtime.block_on(future);
    match &result {
        // Blocking tasks of the dropped future may still be writing files that the caller deletes.
        Err(error) if error.is::<Interrupted>() => runtime.shutdown_timeout(Duration::from_secs(5)),
        _ => runtime.shutdown_background(),
    }
    result
}
