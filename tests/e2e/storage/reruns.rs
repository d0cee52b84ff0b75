//! Tests that a re-run of a job starts with the same artifacts as its first attempt.

use crate::support::{Cluster, Sandbox};

const OVERWRITING_WORKFLOW: &str = "on: push
jobs:
  build:
    runs-on: self-hosted
    steps:
    - run: echo built > wheel
    - {uses: actions/upload-artifact@v4, with: {name: wheel, path: wheel}}
  sign:
    needs: build
    runs-on: self-hosted
    steps:
    - {uses: actions/download-artifact@v4, with: {name: wheel}}
    - run: echo signed-$GITHUB_RUN_ATTEMPT >> wheel
    - {uses: actions/upload-artifact@v4, with: {name: wheel, path: wheel, overwrite: true}}
    - {uses: actions/upload-artifact@v4, with: {name: wheel, path: wheel, overwrite: true}}
    - run: test $GITHUB_RUN_ATTEMPT = 2
";

#[test]
fn rerun_restores_artifact_overwritten_by_failed_attempt() {
    let cluster = Cluster::start(Sandbox::new(OVERWRITING_WORKFLOW), "");
    let _runner = cluster.start_runner("host", "", &[]);
    let download_artifact = || {
        let listing = cluster
            .run_client(&["artifacts", "1", "--json", "--output=../out"])
            .assert_success()
            .parse_json();
        assert_eq!(listing.as_array().unwrap().len(), 1);
        cluster.sandbox.read_file("out/wheel/wheel")
    };
    cluster.submit_and_wait(&[]).assert_exit_code(1);
    assert_eq!(download_artifact(), "built\nsigned-1\n");

    cluster.run_client(&["rerun", "1", "--failed", "--wait"]).assert_success();

    assert_eq!(download_artifact(), "built\nsigned-2\n");
}
