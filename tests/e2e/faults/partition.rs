//! Tests that inject a single fault at a fixed point in one job.

use std::time::Instant;

use rustix::process::Signal;
use serde_json::json;

use super::deployment::{Deployment, Storage};
use crate::support::{WORKFLOW, is_running, wait_until};

/// A workflow whose job blocks until the file `go-RUN-RUNNER` exists.
const WAITING_WORKFLOW: &str = "on: push
jobs:
  test:
    runs-on: self-hosted
    steps:
    - run: |
        echo $$ > $SANDBOX/pid-$RUNNER_NAME; echo $RUNNER_NAME >> $SANDBOX/starts; seq 1000
        until [ -e $SANDBOX/go-$GITHUB_RUN_ID-$RUNNER_NAME ]; do sleep 0.05; done
        seq 1001 2000; echo $RUNNER_NAME | tee name > $SANDBOX/went-on
    - {uses: actions/upload-artifact@v4, with: {name: name, path: name}}
    - {run: 'echo $RUNNER_NAME >> $SANDBOX/published', env: {KEY: '${{ secrets.KEY }}'}}";

/// Submits `WAITING_WORKFLOW`, waits until its job blocks, and returns the run ID.
fn start_waiting_run(deployment: &Deployment) -> String {
    deployment.sandbox.write_file(&format!("repo/{WORKFLOW}"), WAITING_WORKFLOW);
    let run_id = deployment
        .run_client(&["submit", WORKFLOW, "--secret=KEY=publish-token"])
        .assert_success()
        .stdout;
    let run_id = run_id.trim_end().to_owned();
    wait_until("the job waits", || {
        deployment.run_client(&["logs", &run_id]).stdout.contains("] 1000\n")
    });
    run_id
}

fn assert_log_complete(deployment: &Deployment, run_id: &str) {
    let numbers: String = (1..=2000).map(|number| format!("\n{number}")).collect();
    let log = deployment.run_client(&["logs", run_id, "test"]).assert_success().stdout;
    assert!(log.contains(&numbers) && log.matches("\n1000\n").count() == 1, "{log}");
}

#[test]
fn runner_with_expired_lease_neither_uploads_nor_publishes() {
    let Some(mut deployment) = Deployment::start(Storage::Local, 2, "lease-timeout: 1s") else {
        return;
    };
    deployment.nodes[2].process = None;
    let run_id = start_waiting_run(&deployment);

    deployment.nodes[1].host.disconnect();
    // Restarting the controller avoids waiting for the keepalive timeout.
    deployment.nodes[0].process = None;
    [0, 2].into_iter().for_each(|node| deployment.start_node(node));
    deployment.sandbox.wait_for_text("starts", "runner-1");
    deployment.sandbox.write_file(&format!("go-{run_id}-runner-0"), "");
    deployment.sandbox.wait_for_text("went-on", "runner-0");
    deployment.nodes[1].host.reconnect();
    wait_until("the job with the expired lease is aborted", || {
        deployment.read_log(1).contains("job ended")
    });
    deployment.sandbox.run_shell(&format!("rm ../went-on; touch ../go-{run_id}-runner-1"));

    let job = &deployment.wait_for_run(&run_id)["jobs"][0];
    assert_eq!(json!([job["conclusion"], job["attempt"]]), json!(["success", 2]));
    assert_eq!(deployment.sandbox.read_file("published"), "runner-1\n");
    deployment.run_client(&["artifacts", &run_id, "--output=../got"]).assert_success();
    assert_eq!(deployment.sandbox.read_file("got/name/name"), "runner-1\n");
    assert_log_complete(&deployment, &run_id);
    let first_attempt_log = deployment.run_client(&["logs", &run_id, "1"]).assert_success().stdout;
    assert!(first_attempt_log.ends_with("\n1000\n"), "{first_attempt_log}");
    assert!(!is_running(&deployment.sandbox.read_file("pid-runner-0")));
}

#[test]
#[ignore = "waits for keepalive timeouts"]
fn job_continues_through_partition_that_closes_connections() {
    let Some(deployment) = Deployment::start(Storage::Local, 1, "") else { return };
    let run_id = start_waiting_run(&deployment);

    deployment.nodes[1].host.disconnect();
    deployment.sandbox.write_file(&format!("go-{run_id}-runner-0"), "");
    deployment.sandbox.wait_for_text("went-on", "runner-0");
    wait_until("the controller and the runner detect the disconnect", || {
        deployment.read_log(0).contains("disconnected")
            && deployment.read_log(1).contains("trying again")
    });
    deployment.nodes[1].host.reconnect();

    assert_eq!(deployment.wait_for_run(&run_id)["conclusion"], "success");
    assert_eq!(
        [deployment.sandbox.read_file("starts"), deployment.sandbox.read_file("published")],
        ["runner-0\n"; 2]
    );
    assert_log_complete(&deployment, &run_id);
}

#[test]
#[ignore = "waits for keepalive timeouts"]
fn job_continues_when_leader_is_killed_frozen_or_partitioned() {
    let Some(mut deployment) = Deployment::start(Storage::Shared, 1, "") else { return };
    // Each fault is followed by another, so the controller that failed must become the leader
    // again.
    let faults = ["killed", "frozen", "partitioned", "killed"];
    for fault in faults {
        wait_until("one controller is the leader and the other is on standby", || {
            deployment.is_leader(0) != deployment.is_leader(1)
                && deployment.read_log(usize::from(deployment.is_leader(0))).contains("standing by")
        });
        let (run_id, leader) =
            (start_waiting_run(&deployment), usize::from(deployment.is_leader(1)));
        let (session_count, start) =
            (deployment.read_log(2).matches("connected to").count(), Instant::now());
        let signal = |deployment: &Deployment, signal| {
            deployment.nodes[leader].process.as_ref().unwrap().send_signal(signal)
        };
        match fault {
            "killed" => deployment.nodes[leader].process = None,
            "frozen" => signal(&deployment, Signal::STOP),
            _ => deployment.nodes[leader].host.disconnect(),
        }
        deployment.sandbox.write_file(&format!("go-{run_id}-runner-0"), "");

        wait_until("the standby becomes the leader", || deployment.is_leader(1 - leader));
        let failover_duration = start.elapsed();
        wait_until("the runner reconnects", || {
            deployment.read_log(2).matches("connected to").count() > session_count
        });
        let reconnect_duration = start.elapsed();
        assert_eq!(deployment.wait_for_run(&run_id)["conclusion"], "success");
        println!(
            "leader {fault}: takeover after {failover_duration:.1?}, runner reconnected after {reconnect_duration:.1?}, result after {:.1?}",
            start.elapsed()
        );

        match fault {
            "killed" => deployment.start_node(leader),
            "frozen" => signal(&deployment, Signal::CONT),
            _ => deployment.nodes[leader].host.reconnect(),
        }
        assert_log_complete(&deployment, &run_id);
    }
    let expected_lines = "runner-0\n".repeat(faults.len());
    assert_eq!(
        [deployment.sandbox.read_file("starts"), deployment.sandbox.read_file("published")],
        [&*expected_lines; 2]
    );
}
