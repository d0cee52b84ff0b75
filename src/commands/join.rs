//! The `join` command, which enrols a host and installs its runner as a systemd service.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use crate::args::{HostArgs, JoinArgs};
use crate::output::print_stderr;

const SERVICE_DATA_DIRECTORY: &str = "/var/lib/gridci-runner";
const SERVICE_CONFIG_PATH: &str = "/etc/gridci/runner.yml";
const UNIT_NAME: &str = "gridci-runner.service";
const UNIT_TEMPLATE: &str = include_str!("../../packaging/gridci-runner.service");
const SYSUSERS_CONFIG: &str = include_str!("../../packaging/gridci-runner.conf");

pub async fn join_controller(JoinArgs { prefix, mut host }: JoinArgs) -> Result<ExitCode> {
    let can_install =
        rustix::process::geteuid().is_root() && Path::new("/run/systemd/system").exists();
    ensure!(
        can_install || prefix.is_some(),
        "installing the service requires root privileges and systemd; without them, `gridci runner` joins and runs with the same flags"
    );
    host.data.data_dir.get_or_insert(SERVICE_DATA_DIRECTORY.into());
    host.apply_service_defaults();
    let command = build_command_line(&host)?;
    host.open_daemon(false)?.join_controller().await?;

    let unit_lines = UNIT_TEMPLATE.lines().map(|line| {
        if line.starts_with("ExecStart=") {
            format!("ExecStart={command}")
        } else {
            line.to_owned()
        }
    });
    let files = [
        (format!("etc/systemd/system/{UNIT_NAME}"), unit_lines.map(|line| line + "\n").collect()),
        ("etc/sysusers.d/gridci-runner.conf".into(), SYSUSERS_CONFIG.to_owned()),
    ];
    for (name, text) in files {
        let path = prefix.as_deref().unwrap_or(Path::new("/")).join(name);
        let write_result =
            path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, text));
        write_result.with_context(|| format!("cannot write {}", path.display()))?;
        print_stderr(format!("Wrote {}", path.display()));
    }
    if prefix.is_none() {
        run_command("systemd-sysusers", &["gridci-runner.conf"])?;
        run_command("systemctl", &["daemon-reload"])?;
        run_command("systemctl", &["enable", UNIT_NAME])?;
        // Do not block: an existing runner drains before it restarts, which can take hours.
        run_command("systemctl", &["restart", "--no-block", UNIT_NAME])?;
        print_stderr(format!("`journalctl -fu {UNIT_NAME}` shows the runner's log."));
    }
    print_stderr(format!("{} has joined.", host.resolve_name()));
    Ok(ExitCode::SUCCESS)
}

impl HostArgs {
    /// Defaults `--data-dir` and `--config` to the service's paths, if those exist.
    pub fn apply_service_defaults(&mut self) {
        let to_existing_path = |path| Some(PathBuf::from(path)).filter(|path| path.exists());
        self.data.data_dir = self.data.data_dir.take().or(to_existing_path(SERVICE_DATA_DIRECTORY));
        self.capacity.config =
            self.capacity.config.take().or(to_existing_path(SERVICE_CONFIG_PATH));
    }
}

/// Returns the service's `ExecStart` command line. It omits the token, because the host has a
/// stored credential.
fn build_command_line(host: &HostArgs) -> Result<String> {
    let capacity = &host.capacity;
    let mut arguments = vec![
        std::env::current_exe()?.display().to_string(),
        "runner".into(),
        format!("--name={}", host.resolve_name()),
    ];
    for (flag, path) in [
        ("data-dir", &host.data.data_dir),
        ("config", &capacity.config),
        ("gpus", &capacity.gpus),
        ("ca", &host.connection.ca),
    ] {
        arguments.extend(
            path.as_ref()
                .map(std::path::absolute)
                .transpose()?
                .map(|path| format!("--{flag}={}", path.display())),
        );
    }
    arguments.extend(host.trusted_only.then(|| "--trusted-only".into()));
    arguments.extend(capacity.slots.map(|slots| format!("--slots={slots}")));
    arguments.extend(capacity.label.iter().map(|label| format!("--label={label}")));
    ensure!(
        !arguments.iter().any(|argument| argument.contains(char::is_control)),
        "a label or a path contains a control character"
    );
    // Quote and escape according to systemd's command-line syntax.
    let quote_argument = |argument: &String| {
        format!(
            "\"{}\"",
            argument
                .replace('\\', "\\\\")
                .replace('"', "\\\"")
                .replace('%', "%%")
                .replace('$', "$$")
        )
    };
    Ok(arguments.iter().map(quote_argument).join(" "))
}

fn run_command(program: &str, arguments: &[&str]) -> Result<()> {
    let status = Command::new(program)
        .args(arguments)
        .status()
        .with_context(|| format!("cannot start {program}"))?;
    ensure!(status.success(), "`{program} {}` failed", arguments.join(" "));
    Ok(())
}
