//! Tests GPU leases of jobs that share a host.

use itertools::Itertools;
use serde_json::json;

use crate::support::{Cluster, Sandbox, collect_job_field, get_jobs, is_running, wait_until};

/// Every process of a job inherits the job's file locks, so a leaked process is also detected as
/// sharing a GPU.
const MIXED_GPU_WORKFLOW: &str = r#"on: push
jobs:
  test:
    runs-on: [self-hosted, "gpus=${{ matrix.gpus }}"]
    strategy: {fail-fast: false, matrix: {n: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9], gpus: [0, 1, 2, 4, 8]}}
    steps:
    - run: |
        set -- ${CUDA_VISIBLE_DEVICES//,/ }
        [ $# = ${{ matrix.gpus }} ] || echo "$# GPUs" >> $SANDBOX/wrong
        for gpu; do exec {fd}>> $SANDBOX/lock-$gpu; flock -n $fd || echo "$gpu is shared" >> $SANDBOX/wrong; done
        echo >> $SANDBOX/started
        setsid sleep 600 > /dev/null 2>&1 &
        [ ${{ matrix.n }} != 3 ] || kill -9 $$
        sleep 0.03"#;

#[test]
fn jobs_never_share_gpu_despite_cancellations_and_kills() {
    let mut cluster = Cluster::start(Sandbox::new(MIXED_GPU_WORKFLOW), "");
    let flags = [&*cluster.sandbox.write_gpu_list(8), "--slots=12"];
    let mut runner = cluster.start_runner("host", "", &flags);
    let run_ids = [(); 4].map(|()| cluster.submit_run(&[]));
    let start_log_path = cluster.sandbox.get_path("started");
    let wait_for_starts = |count| {
        wait_until("jobs start", || {
            std::fs::read(&start_log_path).is_ok_and(|content| content.len() >= count)
        })
    };

    wait_for_starts(40);
    drop(runner);
    runner = cluster.start_runner("host", "", &flags);
    wait_for_starts(70);
    cluster.run_client(&["cancel", &run_ids[2]]).assert_success();
    wait_for_starts(90);
    cluster.restart_controller();
    wait_for_starts(110);
    drop(runner);
    let _runner = cluster.start_runner("host", "", &flags);

    let reports = run_ids.each_ref().map(|run| cluster.wait_for_run(run));
    assert!(!cluster.sandbox.get_path("wrong").exists(), "{}", cluster.sandbox.read_file("wrong"));
    for job in [0, 1, 3].into_iter().flat_map(|run| get_jobs(&reports[run])) {
        assert_eq!(
            job["conclusion"],
            if job["matrix"]["n"] == 3 { "failure" } else { "success" },
            "{job}"
        );
        assert_eq!(job["gpus"].as_array().unwrap().len(), job["matrix"]["gpus"]);
    }
    assert_eq!(reports[2]["conclusion"], "cancelled");
    assert_eq!(cluster.list_unavailable_gpus("host"), [""; 0]);
    cluster.sandbox.run_shell("for lock in ../lock-GPU-{0..7}; do flock -n $lock true; done");
}

#[test]
fn labels_label_mapping_and_tuning_file_request_gpus() {
    let workflow = "on: push
jobs:
  label: {runs-on: [self-hosted, gpus=2, cuda=12.4], outputs: &seen {seen: '${{ steps.s.outputs.seen }}'}, steps: &steps [{id: s, run: 'echo seen=$CUDA_VISIBLE_DEVICES >> $GITHUB_OUTPUT'}]}
  mapped: {runs-on: Linux.G5, outputs: *seen, steps: *steps}
  tuned: {runs-on: ubuntu-latest, outputs: *seen, steps: *steps}
  none: {runs-on: ubuntu-latest, env: {CUDA_VISIBLE_DEVICES: 0}, outputs: *seen, steps: *steps}
  bad: {runs-on: gpus=many, steps: *steps}";
    let cluster = Cluster::start(
        Sandbox::new(workflow),
        "labels: {linux.g5: [gpus=4, gpu-memory=80GB], ubuntu-latest: []}",
    );
    cluster.sandbox.write_file(
        "repo/.github/gridci.yml",
        "workflows: {ci.yml: {jobs: {tuned: {gpu-arch: sm_80+}}}}",
    );
    let _runner = cluster.start_runner("host", "", &[&cluster.sandbox.write_gpu_list(8)]);

    let report = cluster.submit_and_wait(&[]).assert_exit_code(1).parse_json();

    for (job, count) in get_jobs(&report).iter().zip([2, 4, 1, 0]) {
        let gpus =
            job["gpus"].as_array().unwrap().iter().map(|id| id.as_str().unwrap()).collect_vec();
        assert_eq!(
            (gpus.len(), job["outputs"]["seen"].as_str().unwrap()),
            (count, &*gpus.join(","))
        );
    }
    assert_eq!(report["jobs"][4]["reason"], "'gpus=many' needs a whole number up to 512");
}

#[test]
fn unschedulable_job_reports_reason_and_fails_after_queue_timeout() {
    let sandbox = Sandbox::new(
        "on: push\njobs: {test: {runs-on: [self-hosted, cuda=13.0], steps: [run: 'true']}}",
    );
    let mut cluster = Cluster::start(sandbox, "");
    let _builder = cluster.start_runner("builder", "", &[]);
    cluster.sandbox.add_fake_gpus(2);
    let _gpu_runner = cluster.start_runner("hopper", "", &[]);
    let run = cluster.submit_run(&[]);

    let reason = "no connected runner has the labels self-hosted, cuda=13.0; the nearest, hopper, lacks cuda=13.0 (its driver supports up to CUDA 12.8)";
    let queued_reason = format!("{reason}; the job fails after waiting 24h 0m 0s");
    assert_eq!(collect_job_field(&cluster.get_report(&run), "reason"), [&queued_reason]);
    let page_request = reqwest::blocking::Client::new()
        .get(format!("{}/runs/{run}", cluster.url))
        .bearer_auth(&cluster.admin_token);
    assert!(page_request.send().unwrap().text().unwrap().contains(&queued_reason));

    cluster.sandbox.write_file("controller.yml", "queue-timeout: 4s");
    cluster.restart_controller();
    assert_eq!(
        collect_job_field(&cluster.wait_for_run(&run), "reason"),
        [format!("timed out in the queue after 4s: {reason}")]
    );
}

#[test]
fn job_reports_resource_usage() {
    let workflow = r#"on: push
jobs:
  test:
    runs-on: gpus=1
    steps:
    - run: |
        echo 80 > $SANDBOX/nvml/0/busy; echo 30000 > $SANDBOX/nvml/0/used_mib
        for _ in 1 2; do awk 'BEGIN { s = "x"; while (length(s) < 6e7) s = s s; system("sleep 2.5") }' & done; wait
        echo 0 > $SANDBOX/nvml/0/used_mib
  next: {needs: test, runs-on: x, steps: [run: 'true']}"#;
    let cluster = Cluster::start(Sandbox::new(workflow), "");
    cluster.sandbox.add_fake_gpus(1);
    let _runner = cluster.start_runner("host", "", &["--label=x"]);
    let report = cluster.submit_and_wait(&[]).assert_success().parse_json();

    let (usage, next_job_usage) = (&report["jobs"][0]["usage"], &report["jobs"][1]["usage"]);
    assert!(usage["cpu_ms"].as_u64().unwrap() > 0);
    assert!(usage["peak_memory_bytes"].as_u64().unwrap() > 2 * 64_000_000, "{usage}");
    assert!(next_job_usage["peak_memory_bytes"].as_u64().unwrap() < 64_000_000, "{next_job_usage}");
    let samples = usage["gpus"][0]["samples"].as_array().unwrap();
    assert!(
        samples.iter().any(|sample| sample["busy_percent"] == 80 && sample["memory_mib"] == 30_000),
        "{usage}"
    );
    let page_request = reqwest::blocking::Client::new()
        .get(format!("{}/runs/1/jobs/1", cluster.url))
        .bearer_auth(&cluster.admin_token);
    assert!(page_request.send().unwrap().text().unwrap().contains("31.5 GB"));
}

#[test]
fn silent_step_fails_after_no_output_timeout() {
    let job = "steps:
- run: for _ in $(seq 15); do printf .; sleep 0.1; done
- run: sleep 600 & echo $! > $SANDBOX/pid; exec sleep 600
- {if: always(), run: 'true'}";
    let sandbox = Sandbox::with_job(job);
    sandbox.write_file(
        "repo/.github/gridci.yml",
        "workflows: {ci.yml: {jobs: {test: {no-output-timeout: 1s}}}}",
    );
    let job = &sandbox.run_workflow(&[]).assert_exit_code(1).parse_json()["jobs"][0];
    let steps =
        job["steps"].as_array().unwrap().iter().map(|step| &step["conclusion"]).collect_vec();
    assert_eq!(json!(steps), json!(["success", "failure", "success"]));
    assert!(job["reason"].as_str().unwrap().ends_with("it printed nothing for 1s"), "{job}");
    assert!(!is_running(&sandbox.read_file("pid")));
}
