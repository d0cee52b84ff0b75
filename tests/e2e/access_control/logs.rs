//! Tests the log output of `serve` and `runner` on stderr.

use gridci_test_dependencies::find_free_ports;
use serde_json::Value;

use super::{build_get_request, send_request};
use crate::support::{Cluster, Process, Sandbox, WORKFLOW, run_command, wait_until};

const JOB: &str = r#"name: "two\nlines \e[2J"
steps:
- run: echo ${{ secrets.KEY }}; false"#;

fn parse_events(log: &str) -> Vec<Value> {
    let complete_lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    complete_lines.map(|line| serde_json::from_str(line).expect(line)).collect()
}

#[track_caller]
fn wait_for_event(cluster: &Cluster, file: &str, message: &str) -> Value {
    let find_event = || {
        parse_events(&cluster.sandbox.read_file(file))
            .into_iter()
            .find(|event| event["message"] == message)
    };
    wait_until(&format!("{file} has {message:?}"), || find_event().is_some());
    find_event().unwrap()
}

#[test]
fn json_logs_identify_run_and_job_and_contain_no_secrets() {
    const FLAGS: &[&str] = &["--log-format=json", "--log-level=debug"];
    let cluster = Cluster::start_with_flags(Sandbox::with_job(JOB), "", FLAGS);
    let _runner = cluster.start_runner("host", "", FLAGS);
    cluster.submit_and_wait(&["--secret=KEY=hunter2"]).assert_exit_code(1);
    send_request(build_get_request(&cluster, "/runs/1?token=hunter2").bearer_auth("hunter2"));

    let failure_event = wait_for_event(&cluster, "controller.err", "job failed");
    assert!(
        failure_event["run"] == 1 && failure_event["job"] == 1 && failure_event["runner"] == "host",
        "{failure_event}"
    );
    assert!(
        failure_event["level"] == "INFO" && failure_event["timestamp"].is_string(),
        "{failure_event}"
    );
    assert_eq!(wait_for_event(&cluster, "controller.err", "run ended")["result"], "failure");
    assert_eq!(
        wait_for_event(&cluster, "controller.err", "request refused")["address"],
        "127.0.0.1"
    );
    assert_eq!(wait_for_event(&cluster, "host.err", "job ended")["run"], 1);
    let combined_logs =
        cluster.sandbox.read_file("controller.err") + &cluster.sandbox.read_file("host.err");
    for secret in ["hunter2", &cluster.admin_token, &cluster.runner_token] {
        assert!(!combined_logs.contains(secret), "{combined_logs}");
    }

    let mut serve_command =
        cluster.sandbox.build_gridci_command(&["serve", "--config=missing.yml"]);
    let error_output =
        run_command(serve_command.env("GRIDCI_LOG_FORMAT", "json")).assert_exit_code(2);
    assert_eq!(parse_events(&error_output.stderr)[0]["level"], "ERROR");
}

#[test]
fn job_name_cannot_inject_text_log_lines() {
    let cluster = Cluster::start(Sandbox::with_job(JOB), "");
    let _runner = cluster.start_runner("host", "", &[]);
    cluster.submit_and_wait(&[]).assert_exit_code(1);
    cluster.sandbox.wait_for_text("controller.err", "run ended run=1 result=\"failure\"");
    let log = cluster.sandbox.read_file("controller.err") + &cluster.sandbox.read_file("host.err");
    assert!(log.contains("job failed") && !log.contains("DEBUG"), "{log}");
    assert!(!log.contains('\x1b') && !log.contains("\nlines"), "{log}");
}

#[test]
fn unwritable_log_does_not_stop_controller() {
    let sandbox = Sandbox::with_job("steps: [run: 'true']");
    let token = sandbox.run_gridci(&["token", "create", "--role=admin"]).assert_success().stdout;
    let [port] = find_free_ports();
    let mut serve_command =
        sandbox.build_gridci_command(&["serve", &format!("--listen=127.0.0.1:{port}")]);
    let full_device = std::fs::File::options().write(true).open("/dev/full").unwrap();
    let _controller = Process(serve_command.stderr(full_device).spawn().unwrap());
    let url = format!("--url=http://127.0.0.1:{port}");
    let run_client = |arguments: &[&str]| {
        sandbox.run_gridci(&[arguments, &[&url, "--token", token.trim()]].concat())
    };
    wait_until("the controller accepts requests", || run_client(&["runs"]).exit_code == 0);
    run_client(&["submit", WORKFLOW]).assert_success();
    run_client(&["cancel", "1"]).assert_success();
}
