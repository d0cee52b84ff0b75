//! Tests that a runner's name and token always refer to the same host.

use rustix::process::Signal;

use crate::support::{Cluster, Process, Sandbox, collect_job_field, wait_until};

/// Starts a runner named `gpu` that uses `host` as its data directory name and its label.
fn start_host(cluster: &Cluster, host: &str) -> Process {
    let (data_directory, label) = (format!("--data-dir=../{host}"), format!("--label={host}"));
    let mut command = cluster
        .build_command(&cluster.runner_token, &["runner", "--name=gpu", &data_directory, &label]);
    let process = cluster.sandbox.spawn_process(host, &mut command);
    cluster.sandbox.wait_for_text(&format!("{host}.err"), "connected to");
    process
}

fn has_label(cluster: &Cluster, runner: &str, label: &str) -> bool {
    cluster.describe_runner(runner)["labels"].to_string().contains(label)
}

#[test]
fn hosts_with_duplicate_name_keep_assigned_names_across_restart() {
    let mut cluster = Cluster::start(Sandbox::new(""), "");
    let (mut first_runner, _second_runner) =
        (start_host(&cluster, "first"), start_host(&cluster, "second"));
    assert!(cluster.sandbox.read_file("second.err").contains(" as gpu-2,"));
    first_runner.send_signal(Signal::STOP);
    cluster.restart_controller();
    wait_until("the second host reconnects", || {
        cluster.run_client(&["runners"]).stdout.contains("second")
    });
    assert!(has_label(&cluster, "gpu-2", "second"));

    cluster.run_client(&["runners", "revoke", "gpu"]).assert_success();
    first_runner.send_signal(Signal::CONT);

    assert_eq!(first_runner.wait_for_exit(), Some(2));
    let _third_runner = start_host(&cluster, "third");
    assert!(has_label(&cluster, "gpu", "third") && has_label(&cluster, "gpu-2", "second"));
}

#[test]
fn reinstalled_host_reuses_its_name_after_lease_timeout() {
    let cluster = Cluster::start(Sandbox::new(""), "lease-timeout: 1ms");
    drop(start_host(&cluster, "first"));
    wait_until("the runner is no longer listed", || cluster.describe_runner("gpu").is_null());
    let _second_runner = start_host(&cluster, "second");
    assert!(has_label(&cluster, "gpu", "second"));
}

#[test]
fn token_revocation_retries_jobs_of_connected_and_disconnected_runners() {
    for is_connected in [true, false] {
        let job = "steps: [run: 'echo started; [ $RUNNER_NAME = second ] || sleep 600']";
        let mut cluster = Cluster::start(Sandbox::with_job(job), "lease-timeout: 1h");
        let pool_token = cluster.create_token(&["--role=runner", "--name=pool"]);
        let other_token = std::mem::replace(&mut cluster.runner_token, pool_token);
        let first_runner = cluster.start_runner("first", "", &[]);
        let run_id = cluster.submit_run(&[]);
        cluster.wait_for_log(&run_id, "] started");
        let _first_runner = is_connected.then_some(first_runner);
        cluster.runner_token = other_token;
        let _second_runner = cluster.start_runner("second", "", &[]);

        cluster.sandbox.run_gridci(&["token", "revoke", "pool"]).assert_success();

        let report = cluster.wait_for_run(&run_id);
        assert_eq!(
            (collect_job_field(&report, "runner"), collect_job_field(&report, "conclusion")),
            (vec!["second"], vec!["success"])
        );
    }
}

#[test]
fn token_create_warns_only_if_no_controller_uses_data_directory() {
    let cluster = Cluster::start(Sandbox::new(""), "");
    let create_token = |extra_arguments: &[&str]| {
        cluster
            .sandbox
            .run_gridci(&[&["token", "create", "--role=admin"], extra_arguments].concat())
            .assert_success()
    };
    create_token(&[]).assert_output_excludes("warning");
    create_token(&["--data-dir=../unused"])
        .assert_stderr_contains(&["no controller is running on the data directory", "unused"]);
}
