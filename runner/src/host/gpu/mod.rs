//! Discovers a host's GPUs, assigns them to jobs, and monitors their health.

mod amd;
mod health;
mod inherited;
mod inventory;
mod locks;
mod monitor;
mod nvidia;
mod pool;
mod usage_series;
mod visibility;
mod watcher;

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use gridci_proto::Gpu;
use itertools::Itertools;

pub(super) use amd::list_rocm_versions;
pub use inventory::{Inventory, InventoryError};
pub use locks::GpuLocks;
pub use monitor::{GpuMonitor, HealthChecker, HealthReport};
pub use pool::{GpuAllocation, GpuIsolation, GpuPool, GpuPoolOptions};
pub use visibility::Visibility;
pub use watcher::run_watcher;

/// The reason why a job's GPUs cannot be allocated. The message completes the sentence "the runner
/// ...".
#[derive(Debug, thiserror::Error)]
pub enum GpuError {
    #[error("no longer has the GPU {id}")]
    NotFound { id: String },
    #[error("cannot lock the GPU {id}: {cause}")]
    Lock { id: String, cause: std::io::Error },
}

/// Returns the device files of `gpu`, and those that all GPUs of its vendor share.
pub fn list_device_files(gpu: &Gpu) -> impl Iterator<Item = &str> {
    let shared_files: &[_] = match gpu.is_nvidia() {
        true => {
            &["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"]
        }
        false => &["/dev/kfd"],
    };
    let existing_files = shared_files
        .iter()
        .copied()
        .filter(|file| !gpu.devices.is_empty() && Path::new(file).exists());
    gpu.devices.iter().map(String::as_str).chain(existing_files)
}

/// Returns the IDs of the groups, such as `render`, that a user needs to open `files`.
pub fn list_device_groups<'a>(files: impl Iterator<Item = &'a str>) -> impl Iterator<Item = u32> {
    files.flat_map(std::fs::metadata).map(|file| file.gid()).filter(|&gid| gid != 0).unique()
}

/// Creates `/dev/nvidia-uvm` if it is missing, because a job with `no_new_privs` cannot run the
/// driver's setuid helper to create it.
pub fn prepare_driver(inventory: &Inventory) {
    let has_nvidia_gpu = inventory.is_discovered && inventory.gpus.iter().any(Gpu::is_nvidia);
    if has_nvidia_gpu && !Path::new("/dev/nvidia-uvm").exists() {
        let _ = std::process::Command::new("nvidia-modprobe")
            .args(["--unified-memory", "--create-nvidia-device-file=0"])
            .output();
    }
}
