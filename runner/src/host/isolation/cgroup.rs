//! Creates a cgroup for each job that denies access to the GPUs outside its lease.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gridci_proto::Gpu;

use crate::sys::ffi::{BpfInstruction, attach_device_program};

/// Mount points of cgroup v2. The second is used on hosts that also mount cgroup v1.
const MOUNT_POINTS: [&str; 2] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];

/// The runner's cgroup, which is the parent of the jobs' cgroups.
pub struct Cgroups(PathBuf);

/// The directory of one job's cgroup.
pub struct Cgroup(pub PathBuf);

impl Cgroups {
    /// Locates the runner's cgroup and creates a test cgroup in it. The error explains why this
    /// host does not support device cgroups.
    pub fn open(gpus: &[Gpu]) -> Result<Self> {
        ensure!(
            gpus.iter().all(|gpu| !gpu.devices.is_empty()),
            "the device files of some GPUs are unknown"
        );
        let mount = MOUNT_POINTS
            .map(Path::new)
            .into_iter()
            .find(|mount| mount.join("cgroup.controllers").exists());
        let cgroup_list = fs::read_to_string("/proc/self/cgroup")?;
        let runner_cgroup = cgroup_list.lines().find_map(|line| line.strip_prefix("0::/"));
        let (mount, runner_cgroup) =
            mount.zip(runner_cgroup).context("cgroup v2 is not available on this host")?;
        let cgroups = Self(mount.join(runner_cgroup));
        let test_cgroup = cgroups.create(
            &format!("gridci-probe-{}", gridci_common::generate_random_hex::<4>()?),
            gpus,
            &[],
        );
        fs::remove_dir(test_cgroup.context("device cgroups require root privileges")?.0)?;
        Ok(cgroups)
    }

    pub fn get_child(&self, name: &str) -> Cgroup {
        Cgroup(self.0.join(name))
    }

    pub fn create(&self, name: &str, offered_gpus: &[Gpu], leased_gpus: &[Gpu]) -> Result<Cgroup> {
        let list_device_files = |gpus: &[Gpu]| {
            gpus.iter().flat_map(|gpu| &gpu.devices).map(PathBuf::from).collect::<Vec<_>>()
        };
        let all_devices = read_device_numbers(
            [list_device_files(offered_gpus), list_gpu_device_files()].concat(),
        );
        let program = build_deny_program(
            all_devices.difference(&read_device_numbers(list_device_files(leased_gpus))),
        );
        let cgroup = self.get_child(name);
        fs::create_dir(&cgroup.0)
            .with_context(|| format!("cannot create {}", cgroup.0.display()))?;
        let attach_result = File::open(&cgroup.0)
            .and_then(|directory| attach_device_program(directory.as_fd(), &program));
        attach_result
            .inspect_err(|_| drop(fs::remove_dir(&cgroup.0)))
            .context("cannot attach the device filter to the cgroup")?;
        Ok(cgroup)
    }
}

impl Cgroup {
    /// Kills all processes in the cgroup and removes it. Returns true if the cgroup no longer
    /// exists.
    pub async fn remove(&self) -> bool {
        for _ in 0..100 {
            if fs::remove_dir(&self.0).is_ok() || !self.0.exists() {
                return true;
            }
            let _ = fs::write(self.0.join("cgroup.kill"), "1");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        false
    }
}

/// Returns the device files of all GPUs on the host, including those that the runner does not
/// offer.
fn list_gpu_device_files() -> Vec<PathBuf> {
    let list_directory = |directory| {
        fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
    };
    let is_card = |path: &PathBuf| {
        path.to_string_lossy()
            .strip_prefix("/dev/nvidia")
            .is_some_and(|minor| minor.parse::<u32>().is_ok())
    };
    list_directory("/dev")
        .filter(is_card)
        .chain(list_directory("/dev/nvidia-caps"))
        .chain(list_directory("/dev/dri"))
        .collect()
}

/// Returns the major and minor number of each character device in `files`.
fn read_device_numbers(files: Vec<PathBuf>) -> BTreeSet<(u32, u32)> {
    let devices =
        files.iter().flat_map(fs::metadata).filter(|file| file.file_type().is_char_device());
    devices
        .map(|device| (rustix::fs::major(device.rdev()), rustix::fs::minor(device.rdev())))
        .collect()
}

/// Returns an eBPF program that denies access to the character devices in `devices`, and allows all
/// other devices.
fn build_deny_program<'a>(devices: impl Iterator<Item = &'a (u32, u32)>) -> Vec<BpfInstruction> {
    // The program's context contains the device type and the access type in 16 bits each, followed
    // by the major and minor number.
    const CHARACTER_DEVICE: u32 = 2;
    let build_instruction = |code, registers, offset, constant: u32| BpfInstruction {
        code,
        registers,
        offset,
        constant: constant as i32,
    };
    let load_field =
        |code, register: u8, offset| build_instruction(code, 0x10 | register, offset, 0);
    let jump_if_not_equal =
        |register, value, jump_offset| build_instruction(0x55, register, jump_offset, value);
    let build_return = |is_allowed: bool| {
        [build_instruction(0xb7, 0, 0, is_allowed.into()), build_instruction(0x95, 0, 0, 0)]
    };
    let mut program = vec![load_field(0x69, 2, 0), load_field(0x61, 3, 4), load_field(0x61, 4, 8)];
    for &(major, minor) in devices {
        program.extend([
            jump_if_not_equal(2, CHARACTER_DEVICE, 4),
            jump_if_not_equal(3, major, 3),
            jump_if_not_equal(4, minor, 2),
        ]);
        program.extend(build_return(false));
    }
    program.extend(build_return(true));
    program
}
