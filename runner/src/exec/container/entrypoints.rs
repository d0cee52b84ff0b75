//! Helper commands that gridci runs inside a container, so that an image needs no shell or other
//! tools.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result};
use gridci_common::lock_mutex;
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, wait};

use crate::exec::Invocation;
use crate::exec::supervisor::meter::{SAMPLING_INTERVAL, UsageMeter, read_resident_bytes};
use crate::sys::ffi::reap_child;
use crate::sys::get_process_env;

/// Runs as the container's PID 1: keeps the container alive and reaps orphaned processes.
pub fn run_init() -> ! {
    loop {
        if wait(WaitOptions::empty()).is_err() {
            std::thread::sleep(Duration::from_secs(1));
        }
    }
}

/// Runs the [`Invocation`] in `file` as a child process. Overwrites `file` with the child's process
/// ID, for [`send_signal`], and with its resource usage once it exits.
pub fn run_step(file: &Path) -> Result<()> {
    let invocation: Invocation = serde_json::from_slice(&fs::read(file)?)?;
    let launch = invocation.into_launch(get_process_env().collect(), Default::default());
    let child = launch
        .build_command()?
        .process_group(0)
        .spawn()
        .with_context(|| launch.format_spawn_error())?;
    fs::write(file, child.id().to_string())?;
    let meter = Arc::new(Mutex::new(UsageMeter::default()));
    let sampler_meter = meter.clone();
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(SAMPLING_INTERVAL);
            lock_mutex(&sampler_meter).record_memory(read_resident_bytes());
        }
    });
    let child_exit = reap_child(true)?.context("cannot wait for the step's process")?;
    lock_mutex(&meter).record_exit(&child_exit);
    let _ = fs::write(file, serde_json::to_vec(&lock_mutex(&meter).to_usage())?);
    std::process::exit(child_exit.exit_code)
}

/// Replaces this process with the [`Invocation`] in `file`.
pub fn exec_invocation(file: &Path) -> Result<()> {
    let invocation: Invocation = serde_json::from_slice(&fs::read(file)?)?;
    let launch = invocation.into_launch(get_process_env().collect(), Default::default());
    Err(launch.build_command()?.exec()).with_context(|| launch.format_spawn_error())
}

/// Sends `signal` to the process group whose ID [`run_step`] wrote to `file`.
pub fn send_signal(file: &Path, signal: i32) -> Result<()> {
    let (pid, signal) = Pid::from_raw(fs::read_to_string(file)?.parse()?)
        .zip(Signal::from_named_raw(signal))
        .context("the process ID or the signal number is invalid")?;
    Ok(kill_process_group(pid, signal)?)
}

/// Listens on a loopback port of the container, prints the port number, and forwards each
/// connection to the runner's `socket`.
pub fn run_relay(socket: &Path) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    println!("{}", listener.local_addr()?.port());
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0);
    });
    for client in listener.incoming().flatten() {
        let socket = socket.to_owned();
        std::thread::spawn(move || forward_connection(&client, &UnixStream::connect(socket)?));
    }
    Ok(())
}

fn forward_connection(mut client: &TcpStream, mut server: &UnixStream) -> io::Result<()> {
    client.set_nodelay(true)?;
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let _ = io::copy(&mut client, &mut server);
            server.shutdown(Shutdown::Write)
        });
        let _ = io::copy(&mut server, &mut client);
        client.shutdown(Shutdown::Both)
    })
}
