//! Tests that shutdowns, cancellations, debug secrets and clock changes do not alter a job's result
//! or duration.

use rustix::process::Signal;

use crate::support::{Cluster, Sandbox, WORKFLOW, collect_job_field, has_program, wait_until};

/// Returns a runner config with a GPU health probe that blocks after the job's step until the file
/// `resume` exists.
fn create_blocking_probe(sandbox: &Sandbox) -> String {
    let root = sandbox.get_path("");
    format!(
        "health: {{timeout: 2m, probe: 'cd {}; [ -e finished ] || exit 0; echo yes > probing; until [ -e resume ]; do sleep 0.05; done'}}",
        root.display()
    )
}

#[test]
fn runner_shutdown_or_cancellation_during_cleanup_keeps_job_successful() {
    for is_shutdown in [true, false] {
        let workflow =
            "on: push\njobs: {test: {runs-on: gpus=1, steps: [run: touch $SANDBOX/finished]}}";
        let cluster = Cluster::start(Sandbox::new(workflow), "");
        let sandbox = &cluster.sandbox;
        let runner = cluster.start_runner(
            "host",
            &create_blocking_probe(sandbox),
            &[&sandbox.write_gpu_list(1)],
        );
        let run_id = cluster.submit_run(&[]);
        sandbox.wait_for_text("probing", "yes");

        if is_shutdown {
            runner.send_signal(Signal::INT);
        } else {
            cluster.run_client(&["cancel", &run_id]).assert_success();
            // The runner handles messages in order, so it has received the cancellation when this
            // second run ends.
            sandbox.write_file(&format!("repo/{WORKFLOW}"), workflow.replace("gpus=1", "linux"));
            cluster.submit_and_wait(&[]).assert_success();
        }
        wait_until("the runner has received the signal", || {
            !is_shutdown || cluster.describe_runner("host")["state"] == "leaving"
        });
        sandbox.write_file("resume", "");

        wait_until("the first attempt ends", || {
            cluster.get_report(&run_id)["jobs"][0]["status"] != "running"
        });
        assert_eq!(collect_job_field(&cluster.get_report(&run_id), "conclusion"), ["success"]);
    }
}

#[test]
fn named_pipe_as_problem_matcher_fails_step_without_blocking() {
    for directory in ["$SANDBOX", "$PWD"] {
        let step = format!("mkfifo {directory}/pipe; echo ::add-matcher::{directory}/pipe");
        let sandbox = Sandbox::with_job(&format!("steps: [run: '{step}']"));
        let mut process =
            sandbox.spawn_process("run", &mut sandbox.build_gridci_command(&["run", WORKFLOW]));
        assert_eq!(process.wait_for_exit(), Some(1));
        assert!(sandbox.read_file("run.err").contains("pipe is not a regular file"));
    }
}

#[test]
fn debug_secrets_are_not_masked_and_reach_called_workflows() {
    let job = "runs-on: linux, outputs: {flag: '${{ steps.set.outputs.flag }}'}, env: {DEBUG: '${{ secrets.ACTIONS_RUNNER_DEBUG }}'}, steps: [{id: set, run: 'echo flag=true >> $GITHUB_OUTPUT; echo ::debug::is true'}]";
    let sandbox = Sandbox::new(&format!(
        "on: push\njobs: {{direct: {{{job}}}, caller: {{uses: ./.github/workflows/called.yml}}}}"
    ));
    let called_job = job.replace("secrets.ACTIONS_RUNNER_DEBUG", "0");
    sandbox.write_file(
        "repo/.github/workflows/called.yml",
        format!("on: workflow_call\njobs: {{inner: {{{called_job}}}}}"),
    );

    let output = sandbox
        .run_workflow(&["--secret=ACTIONS_STEP_DEBUG=true", "--secret=ACTIONS_RUNNER_DEBUG=true"]);

    let report = output.parse_json();
    assert_eq!([0, 1].map(|index| &report["jobs"][index]["outputs"]["flag"]), ["true"; 2]);
    output
        .assert_stderr_contains(&["[direct] ##[debug]is true"])
        .assert_stderr_contains(&["[caller / inner] ##[debug]is true"]);
}

#[test]
fn fractional_timeouts_are_reported_by_check_and_in_job_log() {
    let sandbox = Sandbox::with_job(
        "timeout-minutes: 0.5\nsteps: [{run: 'true', timeout-minutes: '${{ 1.5 }}'}]",
    );
    let diagnostics =
        sandbox.run_gridci(&["check", WORKFLOW, "--json"]).assert_success().parse_json();
    assert_eq!(
        (&diagnostics[0]["severity"], &diagnostics[0]["line"]),
        (&"warning".into(), &5.into())
    );
    sandbox.run_workflow(&[]).assert_success().assert_stderr_contains(&[
        "[test] ##[warning]timeout-minutes: 0.5 means the default of 360",
        "[test] ##[warning]timeout-minutes: 1.5 means 1",
    ]);
}

/// Adds an hour to the wall clock once the file `$SANDBOX/stepped` exists.
const CLOCK_STEP_LIBRARY: &str = r#"
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *result) {
    int status = syscall(SYS_clock_gettime, clock, result);
    if (clock == CLOCK_REALTIME && access(MARKER, F_OK) == 0) result->tv_sec += 3600;
    return status;
}"#;

#[test]
fn wall_clock_step_does_not_change_job_and_step_durations() {
    if !has_program("cc") {
        return;
    }
    let mut sandbox = Sandbox::with_job("steps: [run: touch $SANDBOX/stepped]");
    sandbox.write_file("clock.c", CLOCK_STEP_LIBRARY);
    sandbox
        .run_shell(r#"cc -shared -fPIC -DMARKER="\"$SANDBOX/stepped\"" -o ../clock.so ../clock.c"#);
    sandbox.variables.push(("LD_PRELOAD", sandbox.get_path("clock.so").display().to_string()));

    let report = sandbox.run_workflow(&[]).assert_success().parse_json();

    let get_duration_ms = |item: &serde_json::Value| {
        let parse_field = |key| gridci_report::format::parse_timestamp(item[key].as_str().unwrap());
        (parse_field("finished_at").unwrap() - parse_field("started_at").unwrap())
            .num_milliseconds()
    };
    assert!(get_duration_ms(&report["jobs"][0]) < 3_600_000, "{report}");
    assert!(get_duration_ms(&report["jobs"][0]["steps"][0]) < 3_600_000, "{report}");
    let run_end = gridci_report::format::parse_timestamp(report["finished_at"].as_str().unwrap());
    assert!(run_end.unwrap() > gridci_common::now(), "the clock has not been stepped");
}
