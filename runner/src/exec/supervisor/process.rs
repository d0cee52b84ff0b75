//! The code that runs in the supervisor process.

use std::fs;
use std::io::{self, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gridci_common::lock_mutex;
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, getpid, kill_process, kill_process_group, waitid,
};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use super::meter::{SAMPLING_INTERVAL, UsageMeter, read_resident_bytes};
use super::{Launch, LaunchOutcome, Reply, Request};

/// Field indexes in `/proc/PID/stat`, when the text after the process name is split at spaces.
const PARENT_FIELD: usize = 2;
pub(super) const SESSION_FIELD: usize = 4;

/// The state that the supervisor's threads share.
#[derive(Default)]
struct SharedState {
    latest_launch: Mutex<Option<(u64, Pid)>>,
    launch_condvar: Condvar,
    meter: Mutex<UsageMeter>,
}

/// The entry point of the supervisor process. Returns after the runner has closed its socket.
pub fn run_supervisor() -> Result<()> {
    // Detach from the terminal, so that Ctrl-C signals only the runner and no step can prompt for
    // input.
    rustix::process::setsid()?;
    rustix::process::set_child_subreaper(Some(getpid()))?;
    // Install handlers instead of ignoring these signals, because steps would inherit `SIG_IGN`.
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    let state = Arc::<SharedState>::default();
    let reaper_state = state.clone();
    std::thread::spawn(move || run_reaper_loop(&reaper_state));
    let sampler_state = state.clone();
    std::thread::spawn(move || run_sampler_loop(&sampler_state));

    let mut socket = fs::File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (mut cleanup_command, mut locks) = (None, Vec::new());
    while let Ok((request, descriptors)) = receive_request(&mut socket) {
        match request {
            Request::Launch(launch_id, launch) => {
                let mut latest_launch = lock_mutex(&state.latest_launch);
                match spawn_process(&launch, descriptors) {
                    Ok(pid) => *latest_launch = Some((launch_id, pid)),
                    Err(error) => {
                        let message = format!("{error:#}");
                        report_outcome(launch_id, LaunchOutcome::SpawnFailed { message })
                    }
                }
                state.launch_condvar.notify_all();
            }
            Request::Signal(signal) => {
                if let Some(((_, pid), signal)) =
                    lock_mutex(&state.latest_launch).zip(Signal::from_named_raw(signal))
                {
                    let _ = kill_process_group(pid, signal);
                }
            }
            Request::SetCleanupCommand(launch) => cleanup_command = Some(launch),
            Request::HoldLock => locks.extend(descriptors),
            Request::KillDescendants => {
                cleanup_command = None;
                kill_descendants();
                locks.clear();
                // Wait for the reaper thread, which records the last child's usage under this lock.
                let _reaper_guard = lock_mutex(&state.latest_launch);
                send_reply(&Reply::DescendantsKilled(
                    std::mem::take(&mut *lock_mutex(&state.meter)).to_usage(),
                ));
            }
        }
    }
    kill_descendants();
    // Run the cleanup command while the GPU locks are held, because a container may still use the
    // GPUs.
    let _reaper_guard = lock_mutex(&state.latest_launch);
    cleanup_command.map_or(Ok(()), |cleanup_command| {
        Ok(cleanup_command.build_command()?.stdout(Stdio::null()).status().map(drop)?)
    })
}

fn receive_request(socket: &mut fs::File) -> Result<(Request, Vec<OwnedFd>)> {
    let mut length = [0; 8];
    let mut control_buffer = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut control_buffer);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::WAITALL;
    let receive_result = rustix::io::retry_on_intr(|| {
        recvmsg(&*socket, &mut [IoSliceMut::new(&mut length)], &mut control, flags)
    })?;
    ensure!(receive_result.bytes == length.len(), "the runner has closed the socket");
    let mut descriptors = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    let mut body = vec![0; u64::from_ne_bytes(length) as usize];
    socket.read_exact(&mut body)?;
    Ok((serde_json::from_slice(&body)?, descriptors))
}

fn send_reply(reply: &Reply) {
    if let Ok(line) = serde_json::to_string(reply) {
        let _ = writeln!(io::stdout(), "{line}");
    }
}

fn report_outcome(launch_id: u64, outcome: LaunchOutcome) {
    send_reply(&Reply::LaunchEnded { launch_id, outcome, is_idle: !has_children() });
}

fn spawn_process(launch: &Launch, descriptors: Vec<OwnedFd>) -> Result<Pid> {
    let [stdout, stderr] = <[OwnedFd; 2]>::try_from(descriptors)
        .ok()
        .context("the launch request has no stdout and stderr descriptors")?;
    let child = launch.build_command()?.process_group(0).stdout(stdout).stderr(stderr).spawn();
    Ok(Pid::from_child(&child.with_context(|| launch.format_spawn_error())?))
}

fn has_children() -> bool {
    let wait_options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(waitid(WaitId::All, wait_options), Err(Errno::CHILD))
}

fn run_reaper_loop(state: &SharedState) {
    loop {
        // Wait without reaping. Reaping requires the lock, so that it cannot consume the child of a
        // failed `spawn`.
        let _ = waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        let mut latest_launch = lock_mutex(&state.latest_launch);
        match crate::sys::ffi::reap_child(false) {
            Ok(Some(child_exit)) => {
                lock_mutex(&state.meter).record_exit(&child_exit);
                if let Some((launch_id, _)) =
                    latest_launch.take_if(|(_, step_pid)| *step_pid == child_exit.pid)
                {
                    let exit_code = child_exit.exit_code;
                    report_outcome(launch_id, LaunchOutcome::Exited { exit_code });
                }
            }
            Err(error) if Errno::from_io_error(&error) == Some(Errno::CHILD) => {
                drop(state.launch_condvar.wait(latest_launch))
            }
            _ => {}
        }
    }
}

/// Samples memory usage periodically. Blocks while there are no child processes.
fn run_sampler_loop(state: &SharedState) {
    loop {
        drop(
            state.launch_condvar.wait_while(lock_mutex(&state.latest_launch), |_| !has_children()),
        );
        std::thread::sleep(SAMPLING_INTERVAL);
        // Lock before sampling, so that one job's sample is never attributed to the next job.
        let mut meter = lock_mutex(&state.meter);
        meter.record_memory(read_resident_bytes());
    }
}

/// Kills children until none remain. Their children are reparented to this process and are killed
/// in the next iteration.
fn kill_descendants() {
    let mut delay = Duration::from_micros(200);
    while has_children() {
        kill_matching_processes(PARENT_FIELD, getpid());
        std::thread::sleep(delay);
        delay = (delay * 2).min(Duration::from_millis(200));
    }
}

/// Kills each process whose `/proc/PID/stat` has `value` at `field_index`, and its process group.
pub(super) fn kill_matching_processes(field_index: usize, value: Pid) {
    let value = value.as_raw_nonzero().to_string();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Some(pid) =
            entry.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?))
        else {
            continue;
        };
        let stat = fs::read(entry.path().join("stat")).unwrap_or_default();
        // The format is `pid (name) state ppid pgrp session ...`, and `name` may contain any byte.
        let stat_fields = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
        if stat_fields.split(|&byte| byte == b' ').nth(field_index) == Some(value.as_bytes()) {
            let _ = kill_process_group(pid, Signal::KILL);
            let _ = kill_process(pid, Signal::KILL);
        }
    }
}
