//! Tests that jobs cannot access unleased GPUs or the runner's private files.

use crate::support::images::{BUSYBOX_IMAGE, has_busybox};
use crate::support::{Cluster, Sandbox, collect_job_field, get_jobs, has_dependency};

/// Outputs the numbers of the GPU devices that the job can open. The script tries to create missing
/// device files, so that hiding a file does not pass as isolation.
const DEVICE_PROBE_SCRIPT: &str = r#"for n in 0 1 2 3; do
          file=$DEV/gpu$n; [ -e $file ] || { file=/dev/own$n; mknod $file c 60 $n 2> /dev/null || continue; }
          if cat $file 2>&1 | grep -q 'No such device'; then printf $n; fi
        done | sed 's/^/opened=/' >> $GITHUB_OUTPUT"#;

/// Runs jobs that request 0, 1 and 2 GPUs in `container`. Returns the `(opened, leased)` GPU
/// numbers of each job.
fn probe_device_access(cluster: &Cluster, container: &str) -> Vec<(String, String)> {
    let device_directory = cluster.sandbox.get_path("dev");
    let workflow = format!(
        "on: push
jobs:
  test:
    runs-on: \"gpus=${{{{ matrix.gpus }}}}\"
    strategy: {{matrix: {{gpus: [0, 1, 2]}}}}
    container: {container}
    outputs: {{opened: '${{{{ steps.try.outputs.opened }}}}'}}
    steps:
    - id: try
      env: {{DEV: {}}}
      run: |
        {DEVICE_PROBE_SCRIPT}",
        device_directory.display()
    );
    cluster.sandbox.write_file("repo/.github/workflows/ci.yml", workflow);
    let report = cluster.submit_and_wait(&[]).assert_success().parse_json();
    let extract_digits = |value: &serde_json::Value| {
        value.to_string().chars().filter(char::is_ascii_digit).collect()
    };
    get_jobs(&report)
        .iter()
        .map(|job| (extract_digits(&job["outputs"]["opened"]), extract_digits(&job["gpus"])))
        .collect()
}

fn assert_only_leased_gpus_opened(probe_results: &[(String, String)], expected_counts: [usize; 3]) {
    assert!(
        probe_results.iter().all(|(opened_gpus, leased_gpus)| opened_gpus == leased_gpus),
        "{probe_results:?}"
    );
    assert_eq!(
        Vec::from_iter(probe_results.iter().map(|(opened_gpus, _)| opened_gpus.len())),
        expected_counts
    );
}

#[test]
fn cgroup_denies_host_job_access_to_unleased_gpus() {
    let cluster = Cluster::start(Sandbox::new(""), "");
    let Some(gpus) = cluster.sandbox.create_gpu_devices("nvidia", 4) else { return };
    let _runner = cluster.start_runner("host", "", &[&gpus]);
    if has_dependency(
        "cgroups of version 2",
        cluster.describe_runner("host")["isolation"] == "cgroup",
    ) {
        assert_only_leased_gpus_opened(&probe_device_access(&cluster, "''"), [0, 1, 2]);
    }
}

#[test]
fn container_cannot_open_unleased_device() {
    let cluster = Cluster::start(Sandbox::new(""), "");
    let Some(gpus) = cluster.sandbox.create_gpu_devices("amd", 4).filter(|_| has_busybox()) else {
        return;
    };
    let _runner = cluster.start_runner(
        "host",
        "containers: {engine: podman, allow-options: [--cap-add=MKNOD]}",
        &[&gpus],
    );
    let container = |options| {
        format!(
            "{{image: {BUSYBOX_IMAGE}, options: '--gpus all --device /dev/kfd --device=/dev/dri {options}'}}"
        )
    };

    assert_only_leased_gpus_opened(
        &probe_device_access(&cluster, &container("--cap-add MKNOD")),
        [0, 1, 2],
    );
    assert!(cluster.get_logs("1").contains("options request GPUs, but the job has none"));
}

#[test]
fn job_with_access_to_all_devices_leases_all_gpus() {
    let job = format!(
        "container: {{image: {BUSYBOX_IMAGE}, options: \"--device-cgroup-rule 'c 60:* rwm'\"}}\nsteps: [run: 'true']"
    );
    let cluster = Cluster::start(Sandbox::with_job(&job), "");
    let Some(gpus) = cluster.sandbox.create_gpu_devices("amd", 4).filter(|_| has_busybox()) else {
        return;
    };
    let _runner = cluster.start_runner(
        "host",
        "containers: {engine: podman, allow-options: [--device-cgroup-rule]}",
        &[&gpus],
    );
    let job = &cluster.submit_and_wait(&[]).assert_success().parse_json()["jobs"][0];
    assert_eq!(job["gpus"].as_array().unwrap().len(), 4, "{job}");
}

#[test]
fn root_runner_runs_jobs_as_user_without_access_to_credential() {
    if !has_dependency("root", rustix::process::geteuid().is_root()) {
        return;
    }
    let job = r#"steps:
- uses: actions/checkout@v4
- run: |
    [ $(id -u) != 0 ] && [ $(id -un) = $USER ]
    git fetch -q --tags origin && git status --short && touch built $RUNNER_TOOL_CACHE/tool ~/own $TMPDIR/own
    grep -q 'NoNewPrivs:.1' /proc/self/status
    cd $SANDBOX/data
    for private in runners/one/credential runners/one/jobs secret.key gridci.db tls /proc/$PPID/environ; do
      [ -e $private ] || { echo missing $private; exit 1; }; [ ! -r $private ] || { echo readable $private; exit 1; }
    done
- {run: 'true', working-directory: '${{ vars.PRIVATE }}', continue-on-error: true}
- {run: 'echo ::add-matcher::$SANDBOX/data/runners/one/credential', continue-on-error: true}"#;
    let cluster = Cluster::start(Sandbox::with_job(job), "");
    let _runner = cluster.start_runner("one", "", &[]);
    let private_path_flag =
        format!("--var=PRIVATE={}", cluster.sandbox.get_path("data/runners/one/jobs").display());
    let report = cluster
        .submit_and_wait(&[&private_path_flag])
        .assert_success()
        .assert_stderr_contains(&["Permission denied", "outside the workspace"])
        .parse_json();
    assert_eq!(collect_job_field(&report, "conclusion"), ["success"]);
    assert!(cluster.describe_runner("one")["job_user"].is_string());
}
