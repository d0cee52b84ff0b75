//! The resources of the runner's host: its config, disk, caches, GPUs and job isolation.

pub mod artifact_cache;
pub mod config;
mod directories;
pub mod disk;
pub mod gpu;
mod hook;
mod inherited_env;
pub mod isolation;
pub mod mirrors;
pub mod single_flight;
pub mod volumes;

use gridci_proto::{Gpu, Hardware};

use crate::sys::JobUser;
pub use directories::Directories;
use gpu::GpuPool;
pub use inherited_env::collect_inherited_env;

/// Returns the description of this host that the runner sends to the controller.
pub fn describe_hardware(gpu_pool: &GpuPool, job_user: Option<&JobUser>) -> Hardware {
    let system_info = rustix::system::sysinfo();
    let has_amd_gpu = !gpu_pool.gpus().iter().all(Gpu::is_nvidia);
    Hardware {
        cpus: std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32),
        memory_bytes: system_info.totalram * u64::from(system_info.mem_unit),
        rocm: if has_amd_gpu { gpu::list_rocm_versions() } else { Vec::new() },
        has_device_cgroups: gpu_pool.has_device_cgroups(),
        job_user: job_user.map(|user| user.name.clone()),
        gpus: gpu_pool.gpus().to_vec(),
    }
}
