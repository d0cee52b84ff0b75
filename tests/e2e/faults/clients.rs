//! Tests commands that follow a run while the controller is unavailable.

use rustix::process::Signal;
use serde_json::Value;

use crate::support::{Cluster, Sandbox, WORKFLOW};

#[test]
fn waiting_clients_resume_after_controller_stop_and_crash_without_duplicates() {
    let workflow = "on: push
jobs:
  first: {runs-on: self-hosted, steps: [run: seq 1]}
  second:
    needs: first
    runs-on: self-hosted
    steps:
    - run: for n in 2 3; do seq $n $n; until [ -e $SANDBOX/after-$n ]; do sleep 0.05; done; done";
    let mut cluster = Cluster::start(Sandbox::new(workflow), "");
    let _runner = cluster.start_runner("one", "", &[]);
    let spawn_client = |arguments: &[&str]| {
        cluster.sandbox.spawn_process(
            arguments[0],
            &mut cluster.build_command(&cluster.admin_token, arguments),
        )
    };
    let submit_process = spawn_client(&["submit", WORKFLOW, "--wait", "--json"]);
    cluster.sandbox.wait_for_text("submit.err", "[second] 2\n");
    let mut waiting_clients = [
        submit_process,
        spawn_client(&["show", "1", "--wait", "--json"]),
        spawn_client(&["logs", "1", "--follow"]),
    ];
    cluster.sandbox.wait_for_text("logs.out", "[second] 2\n");
    cluster.sandbox.wait_for_text("show.err", "Waiting for run 1 to end");

    cluster.stop_controller(Signal::TERM);
    for name in ["submit.err", "show.err", "logs.err"] {
        cluster.sandbox.wait_for_text(name, "unreachable; retrying");
    }
    cluster.sandbox.write_file("after-2", "");
    cluster.restart_controller();
    cluster.sandbox.wait_for_text("logs.out", "[second] 3\n");
    cluster.kill_controller();
    cluster.sandbox.write_file("after-3", "");
    cluster.restart_controller();

    assert_eq!(waiting_clients.each_mut().map(|waiter| waiter.wait_for_exit()), [Some(0); 3]);
    for name in ["submit.out", "show.out"] {
        let report: Value = serde_json::from_str(&cluster.sandbox.read_file(name)).unwrap();
        assert_eq!(report, cluster.get_report("1"));
    }
    assert_eq!(cluster.sandbox.read_file("logs.out"), cluster.get_logs("1"));
    let progress = cluster.sandbox.read_file("submit.err");
    for line in ["[first] 1\n", "[first] success", "[second] 3\n", "[second] success"] {
        assert_eq!(progress.matches(line).count(), 1, "{line:?} in:\n{progress}");
    }
}
