//! External dependencies of the tests: npm packages, and servers that stop when they are dropped.

mod postgres;
mod s3;
mod toolkit;

use std::fs::File;
use std::io::Write;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub use postgres::Postgres;
pub use s3::S3;
pub use toolkit::install_toolkit;

/// Returns `is_present`, which tells the test whether to continue. Panics if the dependency `name`
/// is missing under CI.
pub fn has_dependency(name: &str, is_present: bool) -> bool {
    assert!(
        is_present || std::env::var("CI").as_deref() != Ok("true"),
        "{name} is missing; .ci/run installs it"
    );
    if !is_present {
        // Write to stderr directly, because the test harness captures `eprintln!`.
        std::io::stderr()
            .write_all(format!("skipped because {name} is missing\n").as_bytes())
            .unwrap();
    }
    is_present
}

pub fn has_program(name: &str) -> bool {
    has_dependency(name, find_program(name).is_some())
}

fn find_program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap();
    std::env::split_paths(&path).map(|directory| directory.join(name)).find(|file| file.is_file())
}

/// Polls until `condition` is true. The timeout only prevents a broken test from hanging.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < Duration::from_secs(120),
            "timed out waiting until {description}"
        );
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Returns `COUNT` ports that were free at the time of the call.
pub fn find_free_ports<const COUNT: usize>() -> [u16; COUNT] {
    let sockets = [(); COUNT].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    sockets.each_ref().map(|socket| socket.local_addr().unwrap().port())
}

/// Starts a server and waits until `is_ready` returns true.
fn start_server(
    command: &mut Command,
    log_path: &Path,
    mut is_ready: impl FnMut() -> bool,
) -> Child {
    let file = File::create(log_path).unwrap();
    command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
    let mut server = command.spawn().unwrap();
    wait_until("the server is ready", || {
        assert!(
            server.try_wait().unwrap().is_none(),
            "{}",
            std::fs::read_to_string(log_path).unwrap()
        );
        is_ready()
    });
    server
}
