//! Launches runners as Slurm batch jobs using `sbatch`, `squeue` and `scancel`.

use std::process::Stdio;

use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::backend::{
    BACKEND_TIMEOUT, ClusterJobState, ClusterJobStatus, ClusterJobStatuses, LaunchSpec,
};
use super::error::{BackendError, InvalidSetting};

const TERMINAL_STATES: &str =
    "COMPLETED FAILED CANCELLED TIMEOUT NODE_FAIL OUT_OF_MEMORY PREEMPTED BOOT_FAIL DEADLINE";

/// Substrings of the pending reasons with which a job cannot start without manual intervention.
const PERMANENT_PENDING_REASONS: [&str; 7] = [
    "PartitionConfig",
    "PartitionNodeLimit",
    "PartitionTimeLimit",
    "BadConstraints",
    "PerJob",
    "JobHeld",
    "held",
];

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Slurm {
    /// The `TYPE` in `--gres=gpu:TYPE:N`.
    gpu_type: Option<String>,
    /// Additional options for `sbatch`.
    options: Vec<String>,
    /// Bash commands that run before the runner starts.
    setup: String,
    /// The path of gridci on the nodes. Defaults to the path of the controller's executable.
    program: Option<String>,
    /// A command prefix for every Slurm command, such as `sudo`.
    prefix: Vec<String>,
}

/// Returns the path of the job's output file on the node.
fn build_output_path(name: &str) -> String {
    format!("/tmp/{name}.log")
}

impl Slurm {
    /// Validates `options`. `sbatch` would interpret a positional argument as the script, and a
    /// space as part of the option name.
    pub fn validate(&self) -> Result<(), InvalidSetting> {
        for option in &self.options {
            let name = option.split('=').next().unwrap_or_default();
            if !name.starts_with('-') || name.contains(' ') {
                return Err(InvalidSetting::SlurmOption(option.clone()));
            }
        }
        Ok(())
    }

    pub async fn start_job(&self, spec: &LaunchSpec) -> Result<(), BackendError> {
        let (options, script) = (self.build_options(spec), self.build_script(spec)?);
        self.run_command("sbatch", &options, &script).await.map(drop)
    }

    pub async fn list_jobs(&self) -> Result<ClusterJobStatuses, BackendError> {
        let options = ["--me", "--all", "--states=all", "--noheader", "--format=%i|%T|%N|%r|%j"];
        let output = self.run_command("squeue", &options, "").await?;
        Ok(output.lines().filter_map(parse_squeue_line).collect())
    }

    pub async fn remove_job(&self, name: &str) -> Result<(), BackendError> {
        self.run_command("scancel", &["--quiet", &format!("--name={name}")], "").await.map(drop)
    }

    /// Returns the `sbatch` options. The last occurrence of an option takes precedence, so the
    /// operator's options follow the defaults and precede the required options.
    fn build_options(&self, spec: &LaunchSpec) -> Vec<String> {
        let mut options = vec![
            format!("--time={}", spec.time_limit.as_secs().div_ceil(60)),
            format!("--output={}", build_output_path(&spec.name)),
            "--chdir=/tmp".into(),
        ];
        options.extend(self.options.iter().cloned());
        options.push(format!("--job-name={}", spec.name));
        options
            .extend(["--nodes=1", "--ntasks=1", "--no-requeue", "--export=NONE"].map(Into::into));
        let gpu_type_prefix =
            self.gpu_type.as_ref().map(|gpu_type| format!("{gpu_type}:")).unwrap_or_default();
        options.extend(
            (spec.gpu_count > 0).then(|| format!("--gres=gpu:{gpu_type_prefix}{}", spec.gpu_count)),
        );
        options.extend((spec.cpu_count > 0).then(|| format!("--cpus-per-task={}", spec.cpu_count)));
        options.extend((spec.memory_mib > 0).then(|| format!("--mem={}M", spec.memory_mib)));
        options
    }

    /// Returns the batch script. The token is in the script because Slurm shows it only to the
    /// job's owner and to operators. It is exported on the first line, because bash logs killed
    /// commands and all commands after `set -x`.
    fn build_script(&self, spec: &LaunchSpec) -> Result<String, BackendError> {
        let program = match &self.program {
            Some(program) => program.clone(),
            None => {
                let path = std::env::current_exe().map_err(BackendError::CurrentExecutable)?;
                // The `/proc/self/exe` link has this suffix after an upgrade has replaced the
                // executable.
                path.to_string_lossy().trim_end_matches(" (deleted)").into()
            }
        };
        let command_line = [&program].into_iter().chain(&spec.arguments).map(String::as_str);
        let command = shlex::try_join(command_line).map_err(BackendError::Script)?;
        let token = shlex::try_quote(&spec.token).map_err(BackendError::Script)?;
        let setup = &self.setup;
        let output = build_output_path(&spec.name);
        // Slurm sets these variables only for jobs with GPUs. Without them, a CPU-only runner would
        // advertise all GPUs of the node.
        let gpu_environment =
            if spec.gpu_count == 0 { "CUDA_VISIBLE_DEVICES= ROCR_VISIBLE_DEVICES= " } else { "" };
        Ok(format!(
            r#"#!/bin/bash
export GRIDCI_TOKEN={token}
{setup}
data=$(mktemp -d --tmpdir gridci.XXXXXXXX) || exit
trap 'chmod -R u+rwX "$data"; rm -rf "$data"' EXIT
trap : TERM
GRIDCI_DATA_DIR=$data {gpu_environment}{command} && rm -f {output}
"#
        ))
    }

    async fn run_command(
        &self,
        program: &'static str,
        arguments: &[impl AsRef<str>],
        input: &str,
    ) -> Result<String, BackendError> {
        let mut command_line = self.prefix.iter().map(String::as_str).chain([program]);
        let executable = command_line.next().unwrap_or(program);
        let mut command = Command::new(executable);
        command.args(command_line).args(arguments.iter().map(AsRef::as_ref)).kill_on_drop(true);
        // These variables act as filters, and a job that is missing from the listing is treated as
        // ended.
        for (name, _) in std::env::vars_os() {
            if ["SQUEUE_", "SCANCEL_"]
                .iter()
                .any(|prefix| name.to_string_lossy().starts_with(prefix))
            {
                command.env_remove(name);
            }
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let to_process_error =
            |cause| BackendError::Process { executable: executable.into(), cause };
        let mut child = command.spawn().map_err(to_process_error)?;
        let completion = async {
            if let Some(mut stdin) = child.stdin.take() {
                // Ignores write errors: a command that rejects its options exits without reading
                // stdin and reports the error on stderr.
                let _ = stdin.write_all(input.as_bytes()).await;
            }
            child.wait_with_output().await
        };
        let output = match tokio::time::timeout(BACKEND_TIMEOUT, completion).await {
            Ok(result) => result.map_err(to_process_error)?,
            Err(_) => return Err(BackendError::CommandTimeout { program }),
        };
        if !output.status.success() {
            let stderr = String::from_utf8_lossy(&output.stderr).trim().to_owned();
            return Err(BackendError::CommandFailed { program, status: output.status, stderr });
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

fn parse_squeue_line(line: &str) -> Option<(String, ClusterJobStatus)> {
    let [id, state, node, reason, name] =
        line.splitn(5, '|').collect::<Vec<_>>().try_into().ok()?;
    let job_state = match state {
        _ if TERMINAL_STATES.split(' ').any(|terminal_state| terminal_state == state) => {
            ClusterJobState::Ended
        }
        _ if PERMANENT_PENDING_REASONS.iter().any(|pattern| reason.contains(pattern)) => {
            ClusterJobState::Starting
        }
        "PENDING" | "CONFIGURING" => ClusterJobState::Queued,
        _ => ClusterJobState::Starting,
    };
    let mut detail = format!("is {} as Slurm's job {id}", state.to_lowercase());
    if reason != "None" {
        detail += &format!(" ({reason})");
    }
    if state == "FAILED" {
        detail += &format!("; its output is on {node}, by default in {}", build_output_path(name));
    }
    Some((name.to_owned(), ClusterJobStatus { state: job_state, detail }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn permanently_pending_job_is_not_classified_as_queued() {
        let parse_state = |line| parse_squeue_line(line).map(|(_, status)| status.state);
        assert_eq!(parse_state("7|PENDING||Resources|a"), Some(ClusterJobState::Queued));
        assert_eq!(
            parse_state("7|PENDING||QOSMaxJobsPerUserLimit|a"),
            Some(ClusterJobState::Queued)
        );
        assert_eq!(
            parse_state("7|PENDING||QOSMaxWallDurationPerJobLimit|a"),
            Some(ClusterJobState::Starting)
        );
        assert_eq!(parse_state("7|PENDING||PartitionTimeLimit|a"), Some(ClusterJobState::Starting));
        assert_eq!(parse_state("7|SOME_NEW_STATE|n1|None|a|b"), Some(ClusterJobState::Starting));
        assert_eq!(parse_state("7|NODE_FAIL|n1|NodeDown|a"), Some(ClusterJobState::Ended));
        assert_eq!(parse_state("CLUSTER: other"), None);
    }

    #[test]
    fn held_job_is_not_classified_as_queued() {
        for reason in ["JobHeldUser", "JobHeldAdmin", "launch failed requeued held"] {
            let (_, status) = parse_squeue_line(&format!("7|PENDING||{reason}|a")).unwrap();
            assert_eq!(status.state, ClusterJobState::Starting, "{reason}");
        }
    }
}
