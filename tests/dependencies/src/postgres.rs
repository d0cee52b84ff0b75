use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use nix::unistd::{Uid, User};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::{find_free_ports, find_program, has_dependency, start_server};

/// A private PostgreSQL server that stops when it is dropped.
pub struct Postgres {
    server: Child,
    bin_directory: PathBuf,
    host: String,
    port: u16,
    temp_directory: TempDir,
}

impl Postgres {
    /// Starts a server on loopback. Returns `None` if PostgreSQL is not installed.
    pub fn start() -> Option<Self> {
        Self::start_on_host("127.0.0.1")
    }

    /// Starts a server on `host`, which must be a local address, such as that of a test's network
    /// bridge.
    pub fn start_on_host(host: &str) -> Option<Self> {
        let debian_paths = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let debian_paths = debian_paths.map(|version| version.path().join("bin/initdb"));
        let initdb = find_program("initdb").or(debian_paths.filter(|file| file.is_file()).max());
        let bin_directory = has_dependency("PostgreSQL", initdb.is_some()).then_some(initdb)??;
        let (bin_directory, directory) =
            (bin_directory.parent()?.to_owned(), tempfile::tempdir().unwrap());
        let mut initdb = build_command(&bin_directory.join("initdb"), directory.path());
        // Use a locale whose collation differs from byte order, as most production servers do.
        initdb.args(["--no-sync", "--auth=trust", "--username=gridci", "--encoding=UTF8"]);
        let output = initdb.args(["--locale-provider=icu", "--icu-locale=en"]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        fs::write(directory.path().join("data/pg_hba.conf"), "host all all all trust\n").unwrap();
        let [port] = find_free_ports();
        let server = start_postgres(&bin_directory, directory.path(), host, port);
        Some(Self { server, bin_directory, host: host.to_owned(), port, temp_directory: directory })
    }

    pub fn format_url(&self) -> String {
        format!("postgres://gridci@{}:{}/postgres?sslmode=disable", self.host, self.port)
    }

    /// Stops the server immediately, which simulates a crash.
    pub fn stop(&mut self) {
        if self.server.try_wait().unwrap().is_none() {
            kill_process(Pid::from_child(&self.server), Signal::QUIT).unwrap();
            self.server.wait().unwrap();
        }
    }

    pub fn restart(&mut self) {
        self.stop();
        self.server =
            start_postgres(&self.bin_directory, self.temp_directory.path(), &self.host, self.port);
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop();
    }
}

fn start_postgres(bin_directory: &Path, directory: &Path, host: &str, port: u16) -> Child {
    let (mut postgres, log_path) =
        (build_command(&bin_directory.join("postgres"), directory), directory.join("log"));
    postgres.args(["-h", host, "-p", &port.to_string(), "-k", "", "--lc-messages=C"]);
    start_server(&mut postgres, &log_path, || {
        fs::read_to_string(&log_path).unwrap().contains("ready to accept")
    })
}

/// Builds a command for `program`. Under root it runs as `nobody`, because PostgreSQL does not run
/// as root.
fn build_command(program: &Path, directory: &Path) -> Command {
    let mut command = Command::new(program);
    command.current_dir(directory).env("PGDATA", directory.join("data")).env("LC_ALL", "C");
    if Uid::effective().is_root() {
        let unprivileged_user = User::from_name("nobody").unwrap().unwrap();
        std::os::unix::fs::chown(directory, Some(unprivileged_user.uid.as_raw()), None).unwrap();
        command.uid(unprivileged_user.uid.as_raw()).gid(unprivileged_user.gid.as_raw());
    }
    command
}
