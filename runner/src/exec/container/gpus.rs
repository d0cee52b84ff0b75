//! Builds the engine arguments that give a container exactly the GPUs leased to its job, regardless
//! of the workflow's options.

use std::fs;

use gridci_proto::Gpu;
use itertools::Itertools;

use super::Engine;
use super::policy::RequestedAccess;
use crate::host::gpu::{Visibility, list_device_files, list_device_groups};
use crate::log::Console;

const CDI_DIRECTORIES: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];

/// Hides all GPUs from a container. Where NVIDIA's runtime is the default, a CUDA image would
/// otherwise get every GPU.
pub const NO_GPU_ARGUMENT: &str = "--env=NVIDIA_VISIBLE_DEVICES=void";

/// Returns the `capabilities=` field of `value`, the CSV record that is passed to `--gpus`.
pub fn parse_capabilities(value: &str) -> Option<String> {
    let (prefix, list) = value.split_once("capabilities=")?;
    let list = list.split(if prefix.ends_with('"') { '"' } else { ',' }).next()?;
    list.chars()
        .all(|c| c.is_ascii_alphanumeric() || c == ',')
        .then(|| format!("capabilities={list}"))
}

/// Returns the GPUs of one container, and logs where they differ from `requested_access`. The job
/// container gets the leased GPUs. A service gets them only if its options request GPUs, as does
/// any container of a job that shares the runner's GPUs.
pub fn select_gpus<'a>(
    visibility: &'a Visibility,
    requested_access: &RequestedAccess,
    is_service: bool,
    console: &Console,
) -> &'a [Gpu] {
    let should_expose_gpus =
        requested_access.has_gpu_option || !(is_service || visibility.is_shared);
    let gpus = if should_expose_gpus { &visibility.leased_gpus[..] } else { &[] };
    if requested_access.has_gpu_option && gpus.is_empty() {
        console.log_warning(
            "the container's options request GPUs, but the job has none; gpus=1 in its runs-on or \
             in the tuning file requests one",
        );
    } else if requested_access.has_gpu_option {
        console.log_line("The container's GPU options are restricted to the job's own GPUs");
    }
    if gpus.iter().any(|gpu| !gpu.is_nvidia() && gpu.devices.is_empty()) {
        console.log_warning(
            "the runner's GPU inventory lists no device files, so the container cannot use GPUs",
        );
    }
    gpus
}

/// Returns the engine arguments that expose `leased_gpus`. They follow the workflow's options and
/// override them.
pub fn build_arguments(
    engine: &Engine,
    leased_gpus: &[Gpu],
    capabilities: Option<&str>,
) -> Vec<String> {
    let list_leased_devices = || leased_gpus.iter().flat_map(list_device_files).unique();
    // List the devices even if a runtime hook adds them, because a systemd reload would otherwise
    // revoke access.
    let mut arguments = list_leased_devices().map(|file| format!("--device={file}")).collect_vec();
    arguments.extend(
        list_device_groups(list_leased_devices()).map(|group| format!("--group-add={group}")),
    );
    let nvidia_ids =
        leased_gpus.iter().filter(|gpu| gpu.is_nvidia()).map(|gpu| &gpu.id).collect_vec();
    let ids = nvidia_ids.iter().join(",");
    let env_argument = format!("--env=NVIDIA_VISIBLE_DEVICES={ids}");
    if nvidia_ids.is_empty() {
        arguments.push(NO_GPU_ARGUMENT.into());
    } else if !engine.is_podman() {
        let fields = [format!("device={ids}")].into_iter().chain(capabilities.map(str::to_owned));
        arguments.extend([
            format!("--gpus={}", fields.map(|field| format!("\"{field}\"")).join(",")),
            env_argument,
        ]);
    } else if has_cdi_names(&nvidia_ids) {
        arguments = nvidia_ids
            .iter()
            .map(|id| format!("--device=nvidia.com/gpu={id}"))
            .chain(arguments)
            .chain([NO_GPU_ARGUMENT.into()])
            .collect();
    } else {
        arguments.push(env_argument);
    }
    arguments
}

fn has_cdi_names(ids: &[&String]) -> bool {
    let files = CDI_DIRECTORIES.into_iter().flat_map(fs::read_dir).flatten().flatten();
    let specifications = files.flat_map(|file| fs::read_to_string(file.path())).join("\n");
    ids.iter().all(|id| specifications.contains(*id))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn docker_receives_leased_gpus_in_one_quoted_field() {
        let create_gpu =
            |id: &str| Gpu { vendor: "nvidia".into(), id: id.into(), ..Gpu::default() };
        let (docker, requested_capabilities) = (
            Engine { program: "docker".into() },
            parse_capabilities(r#"all,"capabilities=compute,video""#),
        );
        assert_eq!(
            build_arguments(
                &docker,
                &[create_gpu("GPU-a"), create_gpu("GPU-b")],
                requested_capabilities.as_deref()
            ),
            [
                r#"--gpus="device=GPU-a,GPU-b","capabilities=compute,video""#,
                "--env=NVIDIA_VISIBLE_DEVICES=GPU-a,GPU-b"
            ]
        );
        assert_eq!(build_arguments(&docker, &[], None), [NO_GPU_ARGUMENT]);
        assert_eq!(
            parse_capabilities("capabilities=utility,count=2").unwrap(),
            "capabilities=utility"
        );
    }
}
