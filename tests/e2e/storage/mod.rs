//! Tests that stored data stays intact when it is copied, and is deleted only on request or by
//! retention.

mod backups;
mod deletion;
mod reruns;
mod retention;
mod sources;
mod uploads;

use crate::support::{Cluster, Sandbox, collect_job_field, get_jobs};

const WORKFLOW: &str = "on: push
jobs:
  build:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        id: cache
        with: {path: cached, key: tools}
      - run: |
          echo 'cache hit: [${{ steps.cache.outputs.cache-hit }}]'
          seq 100000 | tee wheel > cached
      - uses: actions/upload-artifact@v4
        with: {name: wheel, path: wheel}
";

/// Returns the files below the data directory that contain `text`.
fn search_data_directory(sandbox: &Sandbox, text: &str) -> String {
    sandbox.run_shell(&format!("grep -rlaF -e '{text}' ../data || true"))
}

/// Starts a cluster that has one finished run of [`WORKFLOW`] and no connected runner.
fn start_populated_cluster(config: &str) -> Cluster {
    let cluster = Cluster::start(Sandbox::new(WORKFLOW), config);
    let _runner = cluster.start_runner("one", "", &[]);
    cluster.submit_and_wait(&[]).assert_success();
    cluster
}

/// Asserts that run 1 has its report, log and artifact, and that a re-run finds its source and its
/// cache entry.
#[track_caller]
fn assert_data_intact(cluster: &Cluster) {
    let report = cluster.get_report("1");
    assert_eq!(collect_job_field(&report, "conclusion"), ["success"]);
    assert!(get_jobs(&report)[0]["steps"].as_array().unwrap().len() >= 4);
    assert!(cluster.get_logs("1").contains("cache hit: []"));
    cluster.run_client(&["artifacts", "1", "--output", "../fetched"]).assert_success();
    cluster.sandbox.run_shell("seq 100000 | cmp - ../fetched/wheel/wheel && rm -r ../fetched");

    // A new runner has no git mirror, so it must fetch the source from the controller.
    let _runner = cluster.start_runner("two", "", &["--data-dir", "../second-host"]);
    cluster.run_client(&["rerun", "1", "--wait"]).assert_success();
    assert!(cluster.get_logs("1").contains("cache hit: [true]"));
}
