//! Starts the [helper](super::helper) process and collects its output.

use anyhow::{Result, ensure};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;

use super::StepContext;
use super::files::{MatchSummary, Search};
use super::helper::Task;
use crate::exec::{Executor, Invocation, Pipes};
use crate::sys::HELPER_COMMAND;

const MAX_OUTPUT_BYTES: u64 = 1 << 20;

/// Runs `task` in a helper process and returns its stdout.
pub async fn run_helper(context: &mut StepContext<'_>, task: &Task) -> Result<String> {
    let Pipes { stdout, stderr } = start_helper(context, task)?;
    let (output, helper_result) =
        tokio::join!(read_output(stdout), wait_for_helper(&mut context.runtime.executor, stderr));
    helper_result.map(|()| output)
}

pub(super) async fn count_files(
    context: &mut StepContext<'_>,
    search: &Search,
) -> Result<MatchSummary> {
    Ok(serde_json::from_str(&run_helper(context, &Task::CountFiles(search.clone())).await?)?)
}

/// Starts a helper process for `task`. The caller must read its stdout and call
/// [`wait_for_helper`].
pub(super) fn start_helper(context: &mut StepContext, task: &Task) -> Result<Pipes> {
    let name = context.environment.generate_file_name("_task");
    let file = context.workspace.write_temp_file(&name, serde_json::to_vec(task)?)?;
    let mut argv = context.runtime.executor.get_gridci_command();
    argv.extend([HELPER_COMMAND.into(), file.step_path]);
    let mut env = context.environment.build_env(&context.step.env);
    env.retain(|name, _| name == "HOME" || name == "RUNNER_TEMP");
    // Use the workspace root, because a step may have deleted `GITHUB_WORKSPACE`.
    let directory = context.workspace.resolve_path("").step_path;
    Ok(context.runtime.executor.start(Invocation { argv, env, path: Vec::new(), directory })?)
}

/// Waits until the helper has exited. If it failed, returns the content of `stderr` as the error.
pub(super) async fn wait_for_helper(executor: &mut Executor, stderr: Receiver) -> Result<()> {
    let error_message = read_output(stderr).await;
    let exit_code = executor.wait_for_exit().await?;
    ensure!(
        exit_code == 0,
        "{}",
        Some(error_message.trim())
            .filter(|text| !text.is_empty())
            .unwrap_or("the helper process was killed")
    );
    Ok(())
}

async fn read_output(pipe: Receiver) -> String {
    let mut bytes = Vec::new();
    let _ = pipe.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes).await;
    String::from_utf8_lossy(&bytes).into_owned()
}
