//! The `runners` command, which lists and manages the controller's runners and their GPUs.

use std::process::ExitCode;

use anyhow::Result;
use gridci_proto::manage_runner_request::Kind;
use gridci_proto::{Empty, Gpu, Hardware, Runner};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::args::{RunnersArgs, RunnersCommand};
use crate::output::{print_json, print_line, print_stderr, print_table};

pub async fn manage_runners(args: RunnersArgs) -> Result<ExitCode> {
    let mut client = args.connection.create_client()?;
    if let Some(command) = args.command {
        let (kind, runner, gpu, outcome) = match command {
            RunnersCommand::Drain { runner } => (
                Kind::Drain,
                runner,
                None,
                "is drained: it finishes its jobs and receives no new ones",
            ),
            RunnersCommand::Resume { runner } => {
                (Kind::Resume, runner, None, "is no longer drained")
            }
            RunnersCommand::Unquarantine { runner, gpu } => {
                (Kind::Unquarantine, runner, gpu, "is released from quarantine")
            }
            RunnersCommand::Revoke { runner } => (Kind::Revoke, runner, None, "is revoked"),
        };
        let subject = gpu.clone().unwrap_or_else(|| runner.clone());
        client
            .rpc
            .manage_runner(gridci_proto::ManageRunnerRequest { kind: kind.into(), runner, gpu })
            .await?;
        print_stderr(format!("{subject} {outcome}."));
        return Ok(ExitCode::SUCCESS);
    }
    let mut runners = client.rpc.list_runners(Empty {}).await?.into_inner().runners;
    runners.sort_by(|a, b| a.name.cmp(&b.name));
    if args.json {
        print_json(&runners.iter().map(to_json).collect_vec())?;
        return Ok(ExitCode::SUCCESS);
    }
    print_table(
        ["NAME", "STATE", ">BUSY", "GPUS", "ISOLATION", "JOBS RUN AS", "LABELS", "NOTE"],
        runners.iter().map(to_row),
    )?;
    let quarantines = runners.iter().flat_map(|runner| {
        runner
            .quarantine_reasons
            .iter()
            .map(|(gpu, reason)| [runner.name.clone(), gpu.clone(), reason.clone()])
    });
    if quarantines.clone().next().is_some() {
        print_line("")?;
        print_table(["RUNNER", "QUARANTINED GPU", "REASON"], quarantines)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns the mechanism that restricts a job outside a container to its GPUs. A container is
/// always restricted by its device list.
fn get_isolation_mechanism(hardware: &Hardware) -> Option<&'static str> {
    (!hardware.gpus.is_empty()).then_some(if hardware.has_device_cgroups {
        "cgroup"
    } else {
        "variables"
    })
}

fn get_gpu_state(runner: &Runner, gpu: &Gpu) -> &'static str {
    match (
        runner.quarantine_reasons.contains_key(&gpu.id),
        runner.jobs_by_gpu.contains_key(&gpu.id),
    ) {
        (true, _) => "quarantined",
        (false, true) => "leased",
        (false, false) => "free",
    }
}

fn to_row(runner: &Runner) -> [String; 8] {
    let hardware = runner.hardware.clone().unwrap_or_default();
    let states =
        hardware.gpus.iter().map(|gpu| get_gpu_state(runner, gpu)).sorted().dedup_with_count();
    [
        runner.name.clone(),
        runner.state.clone(),
        format!("{}/{}", runner.running_job_count, runner.slots),
        states.map(|(count, state)| format!("{count} {state}")).join(", "),
        get_isolation_mechanism(&hardware).unwrap_or_default().into(),
        hardware.job_user.unwrap_or_default(),
        runner.labels.join(", "),
        runner.reason.clone().unwrap_or_default(),
    ]
}

fn to_json(runner: &Runner) -> Value {
    let hardware = runner.hardware.clone().unwrap_or_default();
    let gpu_to_json = |gpu: &Gpu| {
        let mut gpu_json = json!(gpu);
        gpu_json["state"] = get_gpu_state(runner, gpu).into();
        gpu_json["reason"] = json!(runner.quarantine_reasons.get(&gpu.id));
        gpu_json["holder"] = json!(
            runner
                .jobs_by_gpu
                .get(&gpu.id)
                .map(|key| json!({ "run": key.run.to_string(), "job": key.job }))
        );
        gpu_json
    };
    json!({
        "name": runner.name,
        "labels": runner.labels,
        "slots": runner.slots,
        "busy": runner.running_job_count,
        "connected": runner.is_connected,
        "state": runner.state,
        "reason": runner.reason,
        "cpus": hardware.cpus,
        "memory_bytes": hardware.memory_bytes,
        "rocm": hardware.rocm,
        "job_user": hardware.job_user,
        "isolation": get_isolation_mechanism(&hardware),
        "gpus": Value::from_iter(hardware.gpus.iter().map(gpu_to_json)),
    })
}
