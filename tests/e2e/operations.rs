//! Tests host enrolment, shutdown and maintenance.

use rustix::process::Signal;

use crate::support::{Cluster, Sandbox, collect_job_field, has_program, run_command, wait_until};

const WAITING_JOB: &str = "strategy: {matrix: {n: [1, 2]}}\nsteps: [run: 'echo begun; until [ -e $SANDBOX/go ]; do sleep 0.05; done']";

#[test]
fn token_pins_controller_certificate() {
    let cluster =
        Cluster::start_with_flags(Sandbox::with_job("steps: [run: echo over tls]"), "", &["--tls"]);
    assert!(cluster.url.starts_with("https://"));
    let _runner = cluster.start_runner("one", "", &[]);
    cluster.submit_and_wait(&[]).assert_success().assert_stderr_contains(&["[test] over tls"]);

    let other_cluster = Cluster::start_with_flags(Sandbox::new(""), "", &["--tls"]);
    cluster
        .run_client(&["runs", "--url", &other_cluster.url])
        .assert_exit_code(2)
        .assert_stderr_contains(&["neither the one that the token pins"]);
}

#[test]
fn host_credential_stays_valid_after_token_expiry_until_revoked() {
    let mut cluster = Cluster::start(Sandbox::with_job("steps: [run: 'true']"), "");
    cluster.runner_token = cluster.create_token(&["--role=runner", "--expires=3s"]);
    let (_other_runner, first_runner) =
        (cluster.start_runner("other", "", &[]), cluster.start_runner("one", "", &[]));
    wait_until("the token expires", || {
        run_command(&mut cluster.build_command(&cluster.runner_token, &["runs"]))
            .stderr
            .contains("expired")
    });
    run_command(&mut cluster.build_command(&cluster.runner_token, &["runner", "--name=late"]))
        .assert_exit_code(2)
        .assert_stderr_contains(&["expired"]);
    drop(first_runner);

    let mut restarted_runner = cluster.sandbox.spawn_process(
        "again",
        &mut cluster.sandbox.build_gridci_command(&["runner", "--name=one"]),
    );
    cluster.sandbox.wait_for_text("again.err", "connected to");
    cluster.run_client(&["runners", "revoke", "one"]).assert_success();

    assert_eq!(restarted_runner.wait_for_exit(), Some(2));
    run_command(&mut cluster.build_command(&cluster.runner_token, &["runner", "--name=one"]))
        .assert_exit_code(2)
        .assert_stderr_contains(&["revoked"]);
    assert_eq!(
        collect_job_field(&cluster.submit_and_wait(&[]).assert_success().parse_json(), "runner"),
        ["other"]
    );
    cluster.runner_token = cluster.create_token(&["--role=runner", "--name=second"]);
    drop(cluster.start_runner("one", "", &[]));
    cluster.sandbox.run_gridci(&["token", "revoke", "second"]).assert_success();
    cluster
        .sandbox
        .run_gridci(&["runner", "--name=one"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["revoked"]);
}

#[test]
fn sigterm_finishes_running_job_and_accepts_no_new_jobs() {
    let cluster = Cluster::start(Sandbox::with_job(WAITING_JOB), "");
    let mut runner = cluster.start_runner("one", "", &["--slots=1"]);
    let run_id = cluster.submit_run(&[]);
    cluster.wait_for_log(&run_id, "] begun");

    runner.send_signal(Signal::TERM);
    wait_until("the runner state is `leaving`", || {
        cluster.describe_runner("one")["state"] == "leaving"
    });
    cluster.sandbox.write_file("go", "");

    assert_eq!(runner.wait_for_exit(), Some(0));
    let report = cluster.get_report(&run_id);
    assert_eq!(
        (collect_job_field(&report, "conclusion"), collect_job_field(&report, "status")[1]),
        (vec!["success", ""], "queued")
    );
}

#[test]
fn ephemeral_runner_runs_one_job_and_stores_no_credential() {
    let cluster = Cluster::start(
        Sandbox::with_job("strategy: {matrix: {n: [1, 2]}}\nsteps: [run: 'true']"),
        "",
    );
    let run_id = cluster.submit_run(&[]);
    run_command(&mut cluster.build_command(
        &cluster.runner_token,
        &["runner", "--name=once", "--ephemeral", "--slots=4"],
    ))
    .assert_success();
    let report = cluster.get_report(&run_id);
    assert_eq!(
        (collect_job_field(&report, "status"), &report["jobs"][1]["attempt"]),
        (vec!["completed", "queued"], &1.into())
    );
    assert!(!cluster.sandbox.get_path("data/runners/once/credential").exists());
}

#[test]
fn drain_requires_admin_and_persists_across_restarts() {
    let mut cluster = Cluster::start(Sandbox::with_job("steps: [run: 'true']"), "");
    let runner = cluster.start_runner("one", "", &[]);
    let user_token = cluster.create_token(&["--role=user", "--repo=local/*"]);
    run_command(&mut cluster.build_command(&user_token, &["runners", "drain", "one"]))
        .assert_exit_code(2)
        .assert_stderr_contains(&["requires an admin token"]);
    cluster
        .run_client(&["runners", "drain", "two"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["no runner 'two'"]);
    cluster.run_client(&["runners", "drain", "one"]).assert_success();
    drop(runner);
    cluster.restart_controller();
    let _runner = cluster.start_runner("one", "", &[]);

    let run_id = cluster.submit_run(&[]);
    assert!(
        collect_job_field(&cluster.get_report(&run_id), "reason")[0]
            .contains("the nearest, one, is drained: by admin-")
    );
    cluster.run_client(&["runners", "resume", "one"]).assert_success();
    assert_eq!(cluster.wait_for_run(&run_id)["conclusion"], "success");
}

#[test]
fn join_writes_valid_systemd_unit_without_token() {
    let cluster = Cluster::start(Sandbox::new(""), "");
    let join_arguments = ["join", "--prefix=../root", "--name=gpu 1", "--label=zone=a"];
    run_command(&mut cluster.build_command(&cluster.runner_token, &join_arguments))
        .assert_success()
        .assert_stderr_contains(&["gpu 1 has joined"]);

    let unit = cluster.sandbox.read_file("root/etc/systemd/system/gridci-runner.service");
    assert!(!unit.contains(&cluster.runner_token));
    let command = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap();
    let _service = cluster.sandbox.spawn_process(
        "service",
        cluster.sandbox.build_command("sh").args(["-c", &format!("exec {command}")]),
    );
    wait_until("the runner connects", || {
        cluster.describe_runner("gpu 1")["labels"].to_string().contains("zone=a")
    });
    if has_program("systemd-analyze") {
        assert_eq!(cluster.sandbox.run_shell("systemd-analyze verify ../root/etc/systemd/system/gridci-runner.service 2>&1 | grep gridci || true"), "");
        cluster.sandbox.run_shell(
            "systemd-sysusers --dry-run --root ../root 2>&1 | grep \"user 'gridci-job'\"",
        );
    }
}

#[test]
fn doctor_reports_failed_checks() {
    let cluster = Cluster::start(Sandbox::new(""), "");
    cluster.sandbox.add_fake_gpus(2);
    let run_doctor = |token: &str, expected_exit_code| {
        let checks = run_command(&mut cluster.build_command(token, &["doctor", "--json"]))
            .assert_exit_code(expected_exit_code)
            .parse_json();
        let failed_checks =
            checks.as_array().unwrap().iter().filter(|check| check["result"] == "failure");
        failed_checks
            .map(|check| format!("{}: {}", check["check"], check["detail"]))
            .collect::<Vec<_>>()
            .join("\n")
    };
    assert_eq!(run_doctor(&cluster.runner_token, 0), "");

    cluster.sandbox.write_file("nvml/1/field-145", "1");
    let failures = run_doctor("gridci_runner_wrong", 1);
    assert!(
        failures.contains("GPU-1: a bad row") && failures.contains("does not know the token"),
        "{failures}"
    );
}
