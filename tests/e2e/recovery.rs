//! Tests recovery after a controller or a runner is killed.

use rustix::process::Signal;

use crate::support::{Cluster, Sandbox, collect_job_field, is_running, wait_until};

#[test]
fn job_continues_through_controller_crash_without_data_loss() {
    let workflow = "on: push
jobs:
  build:
    runs-on: self-hosted
    steps:
    - run: |
        echo once >> $SANDBOX/starts; echo before
        until [ -e $SANDBOX/down ]; do sleep 0.05; done
        seq 200000; head -c 3000000 /dev/urandom | tee data.bin > $SANDBOX/expected.bin
    - run: touch $SANDBOX/went-on
    - {uses: actions/upload-artifact@v4, with: {name: data, path: data.bin}}
  test:
    needs: build
    runs-on: self-hosted
    steps: [{run: 'echo length ${#KEY}', env: {KEY: '${{ secrets.KEY }}'}}]";
    let mut cluster = Cluster::start(Sandbox::new(workflow), "");
    let _runner = cluster.start_runner("one", "", &[]);
    let run_id = cluster.submit_run(&["--secret", "KEY=twelve-chars"]);
    let mut follower = cluster.sandbox.spawn_process(
        "follow",
        &mut cluster.build_command(&cluster.admin_token, &["logs", &run_id, "--follow"]),
    );
    cluster.sandbox.wait_for_text("follow.out", "[build] before");

    cluster.kill_controller();
    cluster.sandbox.write_file("down", "");
    cluster.sandbox.wait_for_text("went-on", "");
    cluster.restart_controller();

    let report = cluster.wait_for_run(&run_id);
    assert_eq!(collect_job_field(&report, "conclusion"), ["success"; 2]);
    assert_eq!(cluster.sandbox.read_file("starts"), "once\n");
    let logs = cluster.get_logs(&run_id);
    assert!(
        logs.contains(
            &(1..=200_000).map(|number| format!("[build] {number}\n")).collect::<String>()
        )
    );
    assert!(logs.contains("[test] length 12"));
    assert_eq!(follower.wait_for_exit(), Some(0));
    assert!(
        cluster.sandbox.read_file("follow.out") == logs,
        "the follower missed or repeated lines"
    );

    cluster.restart_controller();
    assert_eq!(cluster.get_report(&run_id), report);
    assert!(cluster.get_logs(&run_id) == logs);
    cluster.run_client(&["artifacts", &run_id, "--output=../got"]).assert_success();
    cluster.sandbox.run_shell("cmp ../got/data/data.bin ../expected.bin");
}

const FIRST_ATTEMPT_HANGS_JOB: &str = "steps:
- run: |
    [ ! -e $SANDBOX/pid ] || exit 0
    setsid env -i sleep 600 > /dev/null 2>&1 &
    echo $! > $SANDBOX/pid; echo hanging; sleep 600
  env: {KEY: '${{ secrets.KEY }}'}";

#[test]
fn killed_runner_terminates_job_processes_and_job_is_retried_elsewhere() {
    let cluster =
        Cluster::start(Sandbox::with_job(FIRST_ATTEMPT_HANGS_JOB), "lease-timeout: 200ms");
    let first_runner = cluster.start_runner("first", "", &[]);
    let run_id = cluster.submit_run(&[]);
    cluster.wait_for_log(&run_id, "[test] hanging");
    let _second_runner = cluster.start_runner("second", "", &[]);

    drop(first_runner);

    let job = &cluster.wait_for_run(&run_id)["jobs"][0];
    assert_eq!(
        (&job["conclusion"], &job["attempt"], &job["runner"]),
        (&"success".into(), &2.into(), &"second".into())
    );
    wait_until("the detached process has exited", || {
        !is_running(&cluster.sandbox.read_file("pid"))
    });
    assert!(
        cluster
            .run_client(&["logs", &run_id, "1"])
            .assert_success()
            .stdout
            .ends_with("\nhanging\n"),
        "the log of the first attempt must remain readable"
    );
}

#[test]
fn lost_job_with_secret_is_not_retried() {
    let cluster = Cluster::start(Sandbox::with_job(FIRST_ATTEMPT_HANGS_JOB), "");
    let runner = cluster.start_runner("one", "", &[]);
    let run_id = cluster.submit_run(&["--secret", "KEY=publish-token"]);
    cluster.wait_for_log(&run_id, "[test] hanging");

    drop(runner);
    let _restarted_runner = cluster.start_runner("one", "", &[]);

    let job = &cluster.wait_for_run(&run_id)["jobs"][0];
    assert_eq!(
        (&job["conclusion"], &job["lost"], &job["attempt"]),
        (&"failure".into(), &true.into(), &1.into())
    );
    assert!(job["reason"].as_str().unwrap().contains("was restarted; not retried"), "{job}");
}

#[test]
fn interrupted_runner_requeues_job_immediately() {
    let cluster = Cluster::start(Sandbox::with_job(FIRST_ATTEMPT_HANGS_JOB), "");
    let mut first_runner = cluster.start_runner("first", "", &[]);
    let run_id = cluster.submit_run(&[]);
    cluster.wait_for_log(&run_id, "[test] hanging");

    first_runner.send_signal(Signal::INT);

    assert_eq!(first_runner.wait_for_exit(), Some(0));
    assert!(!is_running(&cluster.sandbox.read_file("pid")));
    let _second_runner = cluster.start_runner("second", "", &[]);
    assert_eq!(cluster.wait_for_run(&run_id)["conclusion"], "success");
}

#[test]
fn disconnected_runner_starts_no_step_with_secret() {
    let job = "steps:
- run: echo waiting; until [ -e $SANDBOX/down ]; do sleep 0.05; done
- run: touch $SANDBOX/plain
- {name: Publish, run: touch $SANDBOX/published, env: {KEY: '${{ secrets.KEY }}'}}";
    let mut cluster = Cluster::start(Sandbox::with_job(job), "");
    let _runner = cluster.start_runner("one", "", &[]);
    let run_id = cluster.submit_run(&["--secret", "KEY=publish-token"]);
    cluster.wait_for_log(&run_id, "[test] waiting");

    cluster.kill_controller();
    cluster.sandbox.write_file("down", "");
    wait_until("the runner reaches the step", || {
        !cluster
            .sandbox
            .run_shell("grep -h Publish ../data/runners/one/jobs/*/log || true")
            .is_empty()
    });
    std::thread::sleep(std::time::Duration::from_millis(300));
    assert!(
        cluster.sandbox.get_path("plain").exists()
            && !cluster.sandbox.get_path("published").exists()
    );

    cluster.restart_controller();
    assert_eq!(cluster.wait_for_run(&run_id)["conclusion"], "success");
    assert!(cluster.sandbox.get_path("published").exists());
}

#[test]
fn corrupt_artifact_is_rejected() {
    let job =
        "steps:\n- run: echo wheel > a\n- {uses: actions/upload-artifact@v4, with: {path: a}}";
    let cluster = Cluster::start(Sandbox::with_job(job), "");
    let _runner = cluster.start_runner("one", "", &[]);
    cluster.submit_and_wait(&[]).assert_success();
    cluster.sandbox.run_shell("for blob in ../data/blobs/artifacts/1/*; do echo x >> $blob; done");
    cluster
        .run_client(&["artifacts", "1", "--output=../got"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["damaged", "SHA-256"]);
    assert_eq!(cluster.sandbox.run_shell("ls -A ../got"), "");
}
