//! Checks whether a host is ready to be a runner.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use chrono::TimeDelta;
use gridci_git::Git;
use gridci_proto::fleet_client::FleetClient;
use gridci_proto::{Empty, decode_timestamp};
use gridci_report::format::{format_duration, format_size};
use gridci_transport::{Address, Bearer, describe_status};
use itertools::Itertools;

use crate::exec::container::Engine;
use crate::host::config::Config;
use crate::host::disk::check_free_space;
use crate::host::gpu::{GpuMonitor, HealthChecker, Inventory};
use crate::host::isolation::{Cgroups, find_job_user};
use crate::steps::actions::query_node_version;
use crate::sys::{JobUser, find_programs};

/// A smaller difference between the clocks of the host and the controller is not reported.
const MAX_CLOCK_SKEW: TimeDelta = TimeDelta::seconds(2);
const CHECK_TIMEOUT: Duration = Duration::from_secs(15);
const MIN_GIT_VERSION: (u32, u32) = (2, 31);

/// The status of one check.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CheckStatus {
    Ok,
    /// Some jobs cannot run, or jobs are less isolated from each other.
    Warning,
    Failure,
}

/// The result of one check.
pub struct Check {
    pub name: &'static str,
    pub status: CheckStatus,
    pub detail: String,
}

type CheckOutcome = (CheckStatus, String);

fn convert_to_outcome(result: Result<String>, error_status: CheckStatus) -> CheckOutcome {
    result.map_or_else(
        |error| (error_status, format!("{error:#}")),
        |detail| (CheckStatus::Ok, detail),
    )
}

async fn run_with_timeout(check: impl Future<Output = Result<String>>) -> Result<String> {
    tokio::time::timeout(CHECK_TIMEOUT, check)
        .await
        .unwrap_or_else(|_| anyhow::bail!("no response within {}s", CHECK_TIMEOUT.as_secs()))
}

/// Runs all checks. `controller` is the controller's address and a token, or the error that
/// explains why the host has none.
pub async fn diagnose_host(
    config: &Config,
    inventory: Result<Inventory>,
    data_directory: &Path,
    controller: Result<(Address, String)>,
) -> Vec<Check> {
    let inventory = inventory.unwrap_or_else(|error| Inventory {
        problems: vec![format!("{error:#}")],
        ..Inventory::default()
    });
    let (gpu_outcome, git_result, container_result, node_result, controller_result) = tokio::join!(
        check_gpus(config, &inventory),
        check_git(),
        run_with_timeout(check_containers(config, &inventory)),
        run_with_timeout(check_node(config)),
        run_with_timeout(check_controller(controller))
    );
    let checks = [
        ("gpus", gpu_outcome),
        ("isolation", check_isolation(&inventory)),
        ("user", check_job_user(config, &inventory)),
        ("git", convert_to_outcome(git_result, CheckStatus::Failure)),
        (
            "containers",
            convert_to_outcome(
                container_result,
                if config.containers.engine.is_some() {
                    CheckStatus::Failure
                } else {
                    CheckStatus::Warning
                },
            ),
        ),
        ("node", convert_to_outcome(node_result, CheckStatus::Warning)),
        ("disk", convert_to_outcome(check_disk(config, data_directory), CheckStatus::Failure)),
        ("controller", convert_to_outcome(controller_result, CheckStatus::Failure)),
    ];
    checks.map(|(name, (status, detail))| Check { name, status, detail }).into()
}

async fn check_gpus(config: &Config, inventory: &Inventory) -> CheckOutcome {
    // Skip the idle memory check, because jobs may be running.
    let health_checker = Arc::new(HealthChecker::new(config, inventory, false));
    let faults = GpuMonitor::new(health_checker, &inventory.gpus).check_health().await.faults;
    let faults = faults.iter().map(|fault| format!("{}: {}", fault.gpu, fault.reason));
    let problems = inventory.problems.iter().cloned().chain(faults).join("; ");
    let cuda_suffix = inventory
        .gpus
        .iter()
        .find_map(|gpu| Some(format!(", with a driver for CUDA {}", gpu.cuda.as_ref()?)));
    match inventory.gpus.len() {
        _ if !problems.is_empty() => (CheckStatus::Failure, problems),
        0 => (CheckStatus::Ok, "none, so this host accepts only jobs without a GPU".into()),
        count => (CheckStatus::Ok, format!("{count} healthy{}", cuda_suffix.unwrap_or_default())),
    }
}

fn check_isolation(inventory: &Inventory) -> CheckOutcome {
    match &inventory.gpus[..] {
        [] => (CheckStatus::Ok, "there is no GPU to isolate".into()),
        gpus => match Cgroups::open(gpus) {
            Ok(_) => (CheckStatus::Ok, "a cgroup restricts each job to its assigned GPUs".into()),
            Err(error) => (
                CheckStatus::Warning,
                format!(
                    "outside containers, only environment variables restrict a job to its GPUs: {error:#}"
                ),
            ),
        },
    }
}

fn check_job_user(config: &Config, inventory: &Inventory) -> CheckOutcome {
    let is_in_docker_group = |user: &JobUser| {
        nix::unistd::Group::from_name("docker")
            .ok()
            .flatten()
            .is_some_and(|group| user.groups.contains(&group.gid.as_raw()))
    };
    match find_job_user(config, &inventory.gpus) {
        Err(error) => (CheckStatus::Failure, format!("{error:#}")),
        Ok(None) => (
            CheckStatus::Warning,
            "jobs run as the same user as the runner, and can read its credential".into(),
        ),
        Ok(Some(user)) if is_in_docker_group(&user) => (
            CheckStatus::Warning,
            format!(
                "jobs run as {}, whose membership in the group docker is equivalent to root access",
                user.name
            ),
        ),
        Ok(Some(user)) => (CheckStatus::Ok, format!("jobs run as {}", user.name)),
    }
}

async fn check_git() -> Result<String> {
    let version = Git::new("/").run(&["version"]).await?;
    let version_numbers = version
        .split([' ', '.'])
        .filter_map(|component| component.parse::<u32>().ok())
        .next_tuple();
    ensure!(
        version_numbers >= Some(MIN_GIT_VERSION),
        "{version} is older than {}.{}",
        MIN_GIT_VERSION.0,
        MIN_GIT_VERSION.1
    );
    Ok(version)
}

async fn check_containers(config: &Config, inventory: &Inventory) -> Result<String> {
    let engine = Engine::detect(&config.containers).await?;
    let has_toolkit = ["nvidia-ctk", "nvidia-container-cli"]
        .iter()
        .any(|name| find_programs(name).next().is_some());
    ensure!(
        has_toolkit || !inventory.gpus.iter().any(gridci_proto::Gpu::is_nvidia),
        "without NVIDIA's container toolkit, a container cannot use the GPUs"
    );
    engine.run(&["--version"]).await
}

async fn check_node(config: &Config) -> Result<String> {
    let programs = config.node.programs.values().cloned().chain(find_programs("node"));
    let mut latest_node = None;
    for program in programs {
        latest_node = latest_node.max(query_node_version(&program).await);
    }
    match (latest_node, &config.node.mirror) {
        (Some((major, program)), _) => Ok(format!("Node {major} in {}", program.display())),
        (None, Some(mirror)) => {
            anyhow::bail!("none is installed, so JavaScript actions need a download from {mirror}")
        }
        (None, None) => anyhow::bail!(
            "none is installed and downloads are disabled, so JavaScript actions will fail"
        ),
    }
}

fn check_disk(config: &Config, data_directory: &Path) -> Result<String> {
    let directory =
        data_directory.ancestors().find(|directory| directory.exists()).unwrap_or(data_directory);
    tempfile::tempfile_in(directory)
        .map_err(|error| anyhow::anyhow!("cannot write to {}: {error}", directory.display()))?;
    let disk = rustix::fs::statvfs(directory)?;
    let description = format!(
        "{} free for {}",
        format_size(disk.f_bavail * disk.f_frsize),
        data_directory.display()
    );
    check_free_space(&config.disk, directory)
        .map_or(Ok(description), |reason| Err(anyhow::Error::msg(reason)))
}

async fn check_controller(controller: Result<(Address, String)>) -> Result<String> {
    let (address, token) = controller?;
    let response = FleetClient::new(Bearer::new(&token)?.wrap_channel(address.create_channel()))
        .ping(Empty {})
        .await;
    let controller_time = response
        .map_err(|status| anyhow::anyhow!("{address}: {}", describe_status(&status)))?
        .into_inner()
        .controller_time_ms;
    let clock_skew = Some((decode_timestamp(controller_time) - gridci_common::now()).abs())
        .filter(|&clock_skew| clock_skew > MAX_CLOCK_SKEW)
        .map(|clock_skew| format!("; the clocks are {} apart", format_duration(clock_skew)));
    Ok(format!("{address} accepts this host{}", clock_skew.unwrap_or_default()))
}
