//! Tests that signals stop `run`, `submit` and `backup` cleanly, even if their output is blocked.

use std::process::Stdio;

use rustix::process::Signal;

use crate::support::{Cluster, Process, Sandbox, WORKFLOW, is_running, wait_until};

const VERBOSE_JOB: &str = "steps: [run: 'seq 300000; echo $$ > $SANDBOX/pid; sleep 600']";

/// Spawns `command` with stderr connected to an unread pipe, and waits until the job's output has
/// filled the pipe.
fn spawn_with_blocked_stderr(sandbox: &Sandbox, command: &mut std::process::Command) -> Process {
    let process = Process(command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap());
    sandbox.wait_for_text("pid", "\n");
    let stderr = process.0.stderr.as_ref().unwrap();
    wait_until("the pipe is full", || rustix::io::ioctl_fionread(stderr).unwrap() > 60_000);
    process
}

#[test]
fn run_cancels_its_job_and_exits_while_stderr_is_blocked() {
    for signal in [Signal::INT, Signal::TERM] {
        let sandbox = Sandbox::with_job(VERBOSE_JOB);
        let mut process = spawn_with_blocked_stderr(
            &sandbox,
            &mut sandbox.build_gridci_command(&["run", WORKFLOW]),
        );
        process.send_signal(signal);
        assert_eq!(process.wait_for_exit(), Some(1));
        assert!(!is_running(&sandbox.read_file("pid")));
    }
}

#[test]
fn submit_exits_on_sigint_while_stderr_is_blocked() {
    let cluster = Cluster::start(Sandbox::with_job(VERBOSE_JOB), "");
    let _runner = cluster.start_runner("host", "", &[]);
    let mut submit_command =
        cluster.build_command(&cluster.admin_token, &["submit", WORKFLOW, "--wait"]);
    let mut process = spawn_with_blocked_stderr(&cluster.sandbox, &mut submit_command);
    process.send_signal(Signal::INT);
    assert_eq!(process.wait_for_exit(), Some(1));
}

#[test]
fn sighup_removes_secrets_and_temporary_files_unless_ignored() {
    for (wrapper, expected_exit_code) in [("env", 1), ("nohup", 0)] {
        let sandbox = Sandbox::with_job(
            "steps: [run: 'echo ${{ secrets.KEY }} > $SANDBOX/started; until [ -e $SANDBOX/go ]; do sleep 0.05; done']",
        );
        sandbox.run_shell("mkdir ../tmp");
        let mut command = sandbox.build_command(wrapper);
        command.args([env!("CARGO_BIN_EXE_gridci"), "run", WORKFLOW, "--secret=KEY=canary"]);
        let mut process =
            sandbox.spawn_process("run", command.env("TMPDIR", sandbox.get_path("tmp")));
        sandbox.wait_for_text("started", "canary");

        process.send_signal(Signal::HUP);
        if wrapper == "nohup" {
            sandbox.write_file("go", "");
        }

        assert_eq!(process.wait_for_exit(), Some(expected_exit_code));
        assert_eq!(sandbox.run_shell("grep -rla canary ../data || true; ls -A ../tmp").trim(), "");
    }
}

#[test]
fn interrupted_backup_leaves_no_key_and_is_removed() {
    let sandbox = Sandbox::with_job(
        "steps: [run: touch a, {uses: actions/upload-artifact@v4, with: {path: a}}]",
    );
    sandbox.run_workflow(&[]).assert_success();
    // Reading the artifact blocks, so the backup cannot finish.
    sandbox.run_shell(
        "blob=$(ls ../data/blobs/artifacts/1/*); rm $blob; mkfifo $blob; mkdir ../backups",
    );
    let interrupt_backup = |signal| {
        let mut backup = sandbox.spawn_process(
            "backup",
            &mut sandbox.build_gridci_command(&["backup", "../backups/new"]),
        );
        wait_until("the backup copies blobs", || {
            !sandbox
                .run_shell("find ../backups -name '*.log' -newer ../backup.err || true")
                .is_empty()
        });
        backup.send_signal(signal);
        backup.wait_for_exit()
    };

    assert_eq!(interrupt_backup(Signal::TERM), Some(143));
    assert_eq!(sandbox.run_shell("ls -A ../backups"), "");

    assert_eq!(interrupt_backup(Signal::KILL), None);
    assert_eq!(sandbox.run_shell("find ../backups -name '*key*'"), "");
    sandbox.run_shell("rm ../data/blobs/artifacts/1/*");
    sandbox.run_gridci(&["backup", "../backups/new"]).assert_success();
    assert_eq!(sandbox.run_shell("ls -A ../backups"), "new");
}
