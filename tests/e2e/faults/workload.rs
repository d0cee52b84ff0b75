//! A workload whose jobs save a reference copy of their logs and artifacts, and the verification
//! against those copies.

use std::collections::HashMap;
use std::fs;

use itertools::Itertools;
use serde_json::Value;

use super::deployment::Deployment;
use crate::support::{Sandbox, WORKFLOW, get_jobs};

pub const JOBS_PER_RUN: usize = 25;

/// Each attempt creates a directory in `attempts` and reports its path in the `copy` output.
const WORKFLOW_TEXT: &str = r#"on: push
jobs:
  build:
    runs-on: gpus=1
    strategy: {fail-fast: false, matrix: {n: [0, 1, 2, 3], m: [0, 1, 2, 3, 4]}}
    outputs: &outputs {copy: '${{ steps.work.outputs.copy }}'}
    steps:
    - &work
      id: work
      run: |
        copy=$(mktemp -d $SANDBOX/attempts/$GITHUB_RUN_ID-$GITHUB_JOB-${{ strategy.job-index }}-XXXXXX)
        chmod 755 $copy; echo copy=$copy >> $GITHUB_OUTPUT
        for gpu in $CUDA_VISIBLE_DEVICES; do exec 9>> $SANDBOX/lock-$RUNNER_NAME-$gpu; flock -n 9 || touch $SANDBOX/shared-a-gpu; done
        for _ in 1 2; do head -c $RANDOM /dev/urandom | base64; sleep 0.2; done | tee $copy/log
        head -c $((RANDOM % 20 ? RANDOM : 2500000)) /dev/urandom | tee data > $copy/data
    - &upload
      uses: actions/upload-artifact@v4
      with: {name: '${{ github.job }}-${{ strategy.job-index }}', path: data}
  publish:
    runs-on: self-hosted
    strategy: {fail-fast: false, matrix: {n: [0, 1, 2, 3, 4]}}
    outputs: *outputs
    steps:
    - *work
    - *upload
    - run: echo $GITHUB_RUN_ID-${{ matrix.n }} >> $SANDBOX/published; sleep 0.2
      env: {KEY: '${{ secrets.KEY }}'}"#;

/// The secret contains `-`, so it cannot occur in the random Base64 that the jobs print.
pub const SUBMIT_ARGUMENTS: [&str; 3] = ["submit", WORKFLOW, "--secret=KEY=publish-token"];

pub fn prepare_repository(sandbox: &Sandbox) {
    sandbox.write_file(&format!("repo/{WORKFLOW}"), WORKFLOW_TEXT);
    sandbox.run_shell(
        "git commit -qam work; mkdir -m 777 ../attempts; install -m 666 /dev/null ../published",
    );
}

pub fn count_started_attempts(sandbox: &Sandbox) -> usize {
    fs::read_dir(sandbox.get_path("attempts")).unwrap().count()
}

#[derive(Debug, Default)]
pub struct OutcomeCounts {
    pub verified_count: usize,
    pub retried_count: usize,
    /// Lost jobs that were correctly not retried, because they had a secret or reached the attempt
    /// limit.
    pub lost_count: usize,
}

/// Waits for the runs in `run_ids`, and compares their logs and artifacts with the jobs' reference
/// copies.
pub fn verify_runs(deployment: &Deployment, run_ids: &[String]) -> OutcomeCounts {
    let (mut outcomes, mut runner_logs_by_job) = (OutcomeCounts::default(), HashMap::new());
    for run_id in run_ids {
        let report = deployment.wait_for_run(run_id);
        assert_eq!(get_jobs(&report).len(), JOBS_PER_RUN);
        let logs = deployment.run_client(&["logs", run_id]).assert_success().stdout;
        deployment
            .run_client(&["artifacts", run_id, &format!("--output=../got/{run_id}")])
            .assert_success();
        for job in get_jobs(&report) {
            outcomes.retried_count += usize::from(job["attempt"] != 1);
            if job["conclusion"] == "success" {
                let runner_log = verify_job_output(deployment, run_id, job, &logs);
                let first_runner_log = runner_logs_by_job
                    .entry(job["id"].to_string())
                    .or_insert_with(|| runner_log.clone());
                assert_eq!(
                    runner_log, *first_runner_log,
                    "the runner-generated log lines differ in {job}"
                );
                outcomes.verified_count += 1;
            } else {
                let has_reason = job["id"] == "publish" || job["attempt"].as_u64() >= Some(3);
                assert!(job["lost"] == true && has_reason, "run {run_id}: {job}");
                outcomes.lost_count += 1;
            }
        }
    }
    let published_lines = deployment.sandbox.read_file("published");
    assert_eq!(published_lines.lines().duplicates().collect_vec(), [""; 0], "published twice");
    assert!(!deployment.sandbox.get_path("shared-a-gpu").exists());
    outcomes
}

/// Asserts that the artifact and the log of `job` match its reference copy. Returns the remaining
/// log lines, with job-specific tokens replaced by `#`.
fn verify_job_output(deployment: &Deployment, run_id: &str, job: &Value, logs: &str) -> String {
    let copy_directory = job["outputs"]["copy"].as_str().unwrap();
    let [artifact] = &job["artifacts"].as_array().unwrap()[..] else {
        panic!("run {run_id}: {job}")
    };
    let artifact_path = deployment
        .sandbox
        .get_path(&format!("got/{run_id}/{}/data", artifact["name"].as_str().unwrap()));
    let is_identical =
        fs::read(artifact_path).unwrap() == fs::read(format!("{copy_directory}/data")).unwrap();
    assert!(is_identical, "the artifact differs in run {run_id}: {job}");

    let prefix = format!("[{}] ", job["name"].as_str().unwrap());
    let log: String =
        logs.split_inclusive('\n').filter_map(|line| line.strip_prefix(&prefix)).collect();
    let Some((log_prefix, log_suffix)) =
        log.split_once(&fs::read_to_string(format!("{copy_directory}/log")).unwrap())
    else {
        panic!("the log differs in run {run_id}: {job}\n{log}")
    };
    // A job may log that it waits for a GPU held by a job that is still being killed.
    let lines = log_prefix
        .lines()
        .chain(log_suffix.lines())
        .filter(|line| !line.starts_with("Waiting for"));
    let normalize_token = |token| match token {
        "B," | "kB," | "MB," => "#",
        _ if token.contains(|c: char| c.is_ascii_digit()) => "#",
        _ => token,
    };
    lines.map(|line| line.split(' ').map(normalize_token).join(" ")).join("\n")
}

/// Returns true if no job started twice, including the jobs of unacknowledged runs.
pub fn has_no_duplicate_starts(sandbox: &Sandbox) -> bool {
    let names =
        fs::read_dir(sandbox.get_path("attempts")).unwrap().map(|entry| entry.unwrap().file_name());
    names.map(|name| name.to_str().unwrap().rsplit_once('-').unwrap().0.to_owned()).all_unique()
}
