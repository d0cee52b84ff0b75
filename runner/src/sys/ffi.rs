//! Wrappers for the system and NVML calls that have no safe binding. Contains all of the runner's
//! `unsafe` code.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use rustix::process::{Gid, Pid, Uid};
use rustix::thread;

use super::JobUser;

/// The exit status and resource usage of a reaped child.
pub struct ChildExit {
    pub pid: Pid,
    /// The exit code, or 128 plus the signal number if a signal killed the process.
    pub exit_code: i32,
    /// CPU time of the process and of the descendants that it waited for.
    pub cpu_time: Duration,
    /// Peak resident memory of the largest of those processes.
    pub peak_memory_bytes: u64,
}

/// Reaps one child. Returns `None` if `should_block` is false and no child has exited.
pub fn reap_child(should_block: bool) -> io::Result<Option<ChildExit>> {
    let mut status = 0;
    // SAFETY: `rusage` contains only integers, so zero is a valid value, and both pointers refer to
    // local variables.
    let (pid, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (
            libc::wait4(-1, &mut status, if should_block { 0 } else { libc::WNOHANG }, &mut usage),
            usage,
        )
    };
    if pid < 0 {
        return Err(io::Error::last_os_error());
    }
    let status = ExitStatus::from_raw(status);
    let to_duration =
        |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    Ok(Pid::from_raw(pid).map(|pid| ChildExit {
        pid,
        exit_code: status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1),
        cpu_time: to_duration(usage.ru_utime) + to_duration(usage.ru_stime),
        peak_memory_bytes: usage.ru_maxrss as u64 * 1024,
    }))
}

/// Configures `command` to join a cgroup by writing to `cgroup`, its `cgroup.procs` file, and to
/// switch to `user`. The process changes to `directory` last, because root could enter a directory
/// that `user` must not access.
pub fn confine_command(
    command: &mut Command,
    cgroup: Option<File>,
    user: Option<JobUser>,
    directory: CString,
) {
    let groups: Vec<_> =
        user.iter().flat_map(|user| &user.groups).map(|&gid| Gid::from_raw(gid)).collect();
    let pre_exec_hook = move || {
        if let Some(mut procs_file) = cgroup.as_ref() {
            procs_file.write_all(b"0")?;
        }
        if let Some(user) = &user {
            let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
            thread::set_thread_groups(&groups)?;
            thread::set_thread_res_gid(gid, gid, gid)?;
            thread::set_thread_res_uid(uid, uid, uid)?;
            if !user.can_sudo {
                thread::set_no_new_privs(true)?;
            }
        }
        Ok(rustix::process::chdir(directory.as_c_str())?)
    };
    // SAFETY: the closure only makes system calls. It does not allocate or acquire locks.
    unsafe { command.pre_exec(pre_exec_hook) };
}

/// One instruction of an eBPF program.
#[repr(C)]
pub struct BpfInstruction {
    pub code: u8,
    /// The source register in the upper four bits, and the destination register in the lower four.
    pub registers: u8,
    pub offset: i16,
    pub constant: i32,
}

/// Attaches `program` to `cgroup`. The program then decides which devices the cgroup's processes
/// may open.
pub fn attach_device_program(cgroup: BorrowedFd, program: &[BpfInstruction]) -> io::Result<()> {
    const PROG_LOAD: i32 = 5;
    const PROG_ATTACH: i32 = 8;
    const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
    const ATTACH_TYPE_CGROUP_DEVICE: u32 = 6;
    /// `BPF_F_ALLOW_MULTI`: the programs of ancestor cgroups also continue to apply.
    const ALLOW_MULTI: u32 = 2;

    /// The first fields of `union bpf_attr`. The kernel treats the remaining fields as zero.
    #[repr(C)]
    struct LoadAttributes(u32, u32, u64, u64);

    /// Calls `bpf(2)`. The caller must ensure that every pointer in `attributes` is valid.
    unsafe fn bpf<T>(command: i32, attributes: &T) -> io::Result<i32> {
        // SAFETY: the kernel reads at most `size_of::<T>()` bytes of `attributes`.
        let result = unsafe {
            libc::syscall(libc::SYS_bpf, command, std::ptr::from_ref(attributes), size_of::<T>())
        };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
    }

    let licence = c"Apache-2.0".as_ptr();
    let load_attributes = LoadAttributes(
        PROG_TYPE_CGROUP_DEVICE,
        program.len() as u32,
        program.as_ptr() as u64,
        licence as u64,
    );
    // SAFETY: both pointers outlive the call, and the returned descriptor has no other owner.
    let program_fd = unsafe { OwnedFd::from_raw_fd(bpf(PROG_LOAD, &load_attributes)?) };
    let attach_attributes = [
        cgroup.as_raw_fd() as u32,
        program_fd.as_raw_fd() as u32,
        ATTACH_TYPE_CGROUP_DEVICE,
        ALLOW_MULTI,
    ];
    // SAFETY: `attach_attributes` contains no pointers.
    unsafe { bpf(PROG_ATTACH, &attach_attributes) }.map(drop)
}

/// Returns the GPU instance ID and the compute instance ID of a MIG `device`.
pub fn get_mig_instance_ids(device: &nvml_wrapper::Device) -> Option<(u32, u32)> {
    let library = device.nvml().lib();
    let get_gpu_instance_id = library.nvmlDeviceGetGpuInstanceId.as_ref().ok()?;
    let get_compute_instance_id = library.nvmlDeviceGetComputeInstanceId.as_ref().ok()?;
    let mut instance_ids = (0, 0);
    // SAFETY: the handle is valid for the lifetime of `device`, and each call writes one `u32`.
    let results = unsafe {
        [
            get_gpu_instance_id(device.handle(), &mut instance_ids.0),
            get_compute_instance_id(device.handle(), &mut instance_ids.1),
        ]
    };
    (results == [0, 0]).then_some(instance_ids)
}
