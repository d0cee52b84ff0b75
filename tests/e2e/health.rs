//! Tests the detection of GPU and host faults, and that job errors are not mistaken for them.

use crate::support::{Cluster, Sandbox, collect_job_field, get_jobs, wait_until};

/// Creates a sandbox with a matrix of `cells` GPU jobs that run `script`. In the script, `$GPU` is
/// the directory with the fake NVML attributes of the job's GPU.
fn create_matrix_sandbox(cells: usize, script: &str) -> Sandbox {
    let cells = Vec::from_iter(1..=cells);
    Sandbox::new(&format!(
        "on: push
jobs:
  test:
    runs-on: [self-hosted, gpus=1]
    strategy: {{matrix: {{n: {cells:?}}}, fail-fast: \"${{{{ !vars.ALL }}}}\"}}
    steps:
    - run: |
        GPU=$SANDBOX/nvml/${{CUDA_VISIBLE_DEVICES#GPU-}}; N=${{{{ matrix.n }}}}
        {script}"
    ))
}

#[test]
fn gpu_fault_mid_run_quarantines_only_that_gpu_and_all_jobs_succeed() {
    let script = "if [ $N = 25 ] && mkdir $SANDBOX/once; then echo $CUDA_VISIBLE_DEVICES > $SANDBOX/sick; echo 48 >> $GPU/xids; sleep 600; fi";
    let mut cluster = Cluster::start(create_matrix_sandbox(60, script), "");
    cluster.sandbox.add_fake_gpus(8);
    let _runner = cluster.start_runner("host", "", &[]);

    let report = cluster.submit_and_wait(&[]).assert_success().parse_json();

    let faulty_gpu = cluster.sandbox.read_file("sick").trim().to_owned();
    assert_eq!(collect_job_field(&report, "conclusion"), ["success"; 60]);
    let retried_jobs: Vec<_> = get_jobs(&report).iter().filter(|job| job["attempt"] != 1).collect();
    assert_eq!((retried_jobs.len(), &retried_jobs[0]["name"]), (1, &"test (25)".into()));
    assert_ne!(retried_jobs[0]["gpus"][0], faulty_gpu);
    assert_eq!(
        retried_jobs[0]["retries"][0],
        format!(
            "lost: the runner host had a fault of the GPU {faulty_gpu}: Xid 48: a double-bit memory error"
        )
    );

    cluster.restart_controller();
    wait_until("the runner reconnects", || cluster.describe_runner("host")["connected"] == true);
    assert_eq!(
        cluster.list_unavailable_gpus("host"),
        [format!("{faulty_gpu} quarantined: Xid 48: a double-bit memory error")]
    );
    cluster
        .run_client(&["runners", "unquarantine", "host", "GPU-9"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["no GPU 'GPU-9' in quarantine"]);
    cluster.run_client(&["runners", "unquarantine", "host", &faulty_gpu]).assert_success();
    assert_eq!(cluster.list_unavailable_gpus("host"), [""; 0]);
}

#[test]
fn each_gpu_fault_kind_is_detected_before_job_starts() {
    let cluster =
        Cluster::start(create_matrix_sandbox(1, "echo $CUDA_VISIBLE_DEVICES >> $SANDBOX/used"), "");
    cluster.sandbox.add_fake_gpus(7);
    let rules = "health: {timeout: 2s, probe: 'case $CUDA_VISIBLE_DEVICES in GPU-4) echo slow memory; exit 1;; GPU-5) sleep 600;; esac'}";
    let _runner = cluster.start_runner("host", rules, &[]);
    for (attribute, value) in
        [("0/error", "15"), ("1/hangs", ""), ("2/used_mib", "9000"), ("3/field-230", "1")]
    {
        cluster.sandbox.write_file(&format!("nvml/{attribute}"), value);
    }

    cluster.submit_and_wait(&[]).assert_success();

    assert_eq!(cluster.sandbox.read_file("used"), "GPU-6\n");
    let expected_reasons = [
        "fell off the bus",
        "did not respond within 2s",
        "9.4 GB of its memory",
        "requests a reset",
        "probe failed: slow memory",
        "probe did not exit within 2s",
    ];
    let gpu_status = cluster.list_unavailable_gpus("host");
    assert!(
        gpu_status.len() == 6
            && gpu_status
                .iter()
                .zip(expected_reasons)
                .all(|(gpu_status, reason)| gpu_status.contains(reason)),
        "{gpu_status:#?}"
    );
}

#[test]
fn job_caused_errors_are_not_retried_but_new_memory_errors_are() {
    let script = "case $N in 1) echo 13 31 43 >> $GPU/xids;; 2) echo 'NVRM: Xid (PCI:0000:05:00): 79';; \
                  5) mkdir $SANDBOX/ecc || exit 0; echo 1 > $GPU/ecc;; 6) mkdir $SANDBOX/contained || exit 0; echo 94 >> $GPU/xids;; esac; exit 1";
    let cluster = Cluster::start(create_matrix_sandbox(6, script), "");
    cluster.sandbox.add_fake_gpus(2);
    let _runner = cluster.start_runner("host", "", &["--slots=1"]);

    let report = cluster.submit_and_wait(&["--var=ALL=1"]).assert_exit_code(1).parse_json();

    assert_eq!(
        collect_job_field(&report, "conclusion"),
        ["failure", "failure", "failure", "failure", "success", "success"]
    );
    assert_eq!(
        Vec::from_iter(get_jobs(&report).iter().map(|job| job["attempt"].clone())),
        [1, 1, 1, 1, 2, 2]
    );
    assert_eq!(
        cluster.list_unavailable_gpus("host"),
        ["GPU-0 quarantined: its count of uncorrected ECC or RAS errors increased by 1"]
    );
}

#[test]
fn gpu_fallen_off_bus_drains_its_host() {
    let cluster = Cluster::start(
        create_matrix_sandbox(1, "mkdir $SANDBOX/once || exit 0; echo 79 >> $GPU/xids; exit 1"),
        "",
    );
    cluster.sandbox.add_fake_gpus(2);
    let _runner = cluster.start_runner("host", "", &[]);
    let run_id = cluster.submit_run(&[]);
    wait_until("the job waits", || {
        collect_job_field(&cluster.get_report(&run_id), "reason")[0]
            .contains("host, is drained: it needs a restart")
    });
    cluster.run_client(&["runners", "resume", "host"]).assert_success();
    assert_eq!(cluster.wait_for_run(&run_id)["jobs"][0]["gpus"][0], "GPU-1");
}

#[test]
fn host_is_quarantined_when_its_failed_jobs_pass_elsewhere() {
    let job = "strategy: {fail-fast: false, matrix: {n: [1, 2, 3]}}\nsteps: [run: '[ $RUNNER_NAME = good ]']";
    let cluster = Cluster::start(Sandbox::with_job(job), "");
    let _healthy_runner = cluster.start_runner("good", "", &[]);
    cluster.submit_and_wait(&[]).assert_success();
    cluster.run_client(&["runners", "drain", "good"]).assert_success();
    let _faulty_runner = cluster.start_runner("bad", "", &[]);

    cluster.submit_and_wait(&[]).assert_exit_code(1);

    let runner_status = cluster.describe_runner("bad");
    assert_eq!(runner_status["state"], "quarantined");
    assert!(
        runner_status["reason"]
            .as_str()
            .unwrap()
            .starts_with("3 jobs in a row failed on it and passed elsewhere")
    );
    cluster.run_client(&["runners", "resume", "good"]).assert_success();
    assert_eq!(
        collect_job_field(&cluster.submit_and_wait(&[]).assert_success().parse_json(), "runner"),
        ["good"; 3]
    );
}

#[test]
fn full_disk_pauses_runner_and_clears_cache() {
    let cluster = Cluster::start(Sandbox::with_job("steps: [run: 'true']"), "");
    let (tool, volume) = (
        "data/cache/repositories/a/b/tools/python",
        "data/cache/repositories/a/b/volumes/ccache/hit",
    );
    _ = [tool, volume].map(|file| cluster.sandbox.write_file(file, ""));
    let _runner = cluster.start_runner(
        "one",
        "disk: {min-free: 900TB, clean-up: 'echo ran > $SANDBOX/cleaned'}",
        &[],
    );
    let run_id = cluster.submit_run(&[]);

    assert!(
        collect_job_field(&cluster.get_report(&run_id), "reason")[0]
            .contains("one, is paused: the disk of")
    );
    cluster.sandbox.wait_for_text("cleaned", "ran");
    wait_until("the cached tool is deleted", || !cluster.sandbox.get_path(tool).exists());
    assert!(cluster.sandbox.get_path(volume).exists());
    assert_eq!(cluster.get_report(&run_id)["status"], "queued");
}
