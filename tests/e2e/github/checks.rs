//! Tests the check runs of a pull request and their actions.

use super::*;
use crate::support::collect_job_field;

const MATRIX_WORKFLOW: &str = r#"on: pull_request
concurrency: {group: '${{ github.ref }}', cancel-in-progress: true}
jobs:
  test:
    runs-on: self-hosted
    strategy: {fail-fast: false, matrix: {python: ['3.12', '3.13'], cuda: ['12|4']}}
    steps:
    - uses: actions/checkout@v4
    - run: git log -1 --format=%P && . ./test.sh
      env: {PYTHON: '${{ matrix.python }}'}
"#;
const FIRST_CELL: &str = "test (3.12, 12|4)";
const SECOND_CELL: &str = "test (3.13, 12|4)";
const FAIL_OR_BLOCK_SCRIPT: &str = r#"
[ $PYTHON = 3.13 ] && until [ -e $SANDBOX/go ]; do sleep 0.1; done
[ -e $SANDBOX/mended ] || [ $PYTHON = 3.13 ] || { echo "::error file=lib.c,line=3::no such kernel"; exit 1; }"#;

#[test]
fn pull_request_checks_fail_and_then_succeed_after_fix() {
    let mut fixture = GitHubFixture::new(MATRIX_WORKFLOW);
    fixture.runner = None;
    let broken_commit = fixture.open_pull_request("feature", &[("test.sh", FAIL_OR_BLOCK_SCRIPT)]);
    fixture.wait_for_check(&broken_commit, SUMMARY_CHECK, "queued");
    fixture.wait_for_check(&broken_commit, FIRST_CELL, "queued");
    fixture.runner = Some(fixture.cluster.start_runner("other", "", &["--slots=4"]));
    fixture.wait_for_check(&broken_commit, SUMMARY_CHECK, "in_progress");
    fixture.wait_for_check(&broken_commit, SECOND_CELL, "in_progress");
    let failed_check = fixture.wait_for_check(&broken_commit, FIRST_CELL, "failure");
    let [annotation] = &failed_check.annotations[..] else { panic!("{failed_check:?}") };
    assert_eq!(
        (&annotation["path"], &annotation["start_line"], &annotation["message"]),
        (&"lib.c".into(), &3.into(), &"no such kernel".into())
    );

    let fixed_commit = fixture.push_commit("feature", &[("test.sh", "true")]);
    fixture.wait_for_check(&broken_commit, SUMMARY_CHECK, "cancelled");
    fixture.wait_for_check(&broken_commit, SECOND_CELL, "cancelled");
    let successful_check = fixture.wait_for_check(&fixed_commit, SUMMARY_CHECK, "success");
    assert!(
        successful_check.title.starts_with("2 passed in ")
            && successful_check.details_url.ends_with("/runs/2"),
        "{successful_check:?}"
    );
    assert!(
        successful_check.summary.contains("| 3.13 | ✅ [")
            && successful_check.summary.contains("of machine time"),
        "{}",
        successful_check.summary
    );
    let run = fixture.cluster.get_report("2");
    assert!(
        run["ref"] == "refs/pull/1/merge" && run["sha"] != *fixed_commit,
        "the run must test the merge commit"
    );
    wait_until("every job's token is revoked", || {
        fixture
            .github
            .list_tokens()
            .iter()
            .all(|token| token.is_revoked || token.repositories.is_none())
    });
}

#[test]
fn cell_rerun_during_active_run_keeps_first_attempt() {
    let fixture = GitHubFixture::new(MATRIX_WORKFLOW);
    let head = fixture.open_pull_request("feature", &[("test.sh", FAIL_OR_BLOCK_SCRIPT)]);
    let failed_check = fixture.wait_for_check(&head, FIRST_CELL, "failure");
    fixture.github.request_check_action(REPO, failed_check.id, "passer-by", "job");
    fixture.cluster.sandbox.wait_for_text("controller.err", "passer-by has no write access");
    fixture.cluster.sandbox.write_file("mended", "");
    fixture.github.request_check_action(REPO, failed_check.id, "maintainer", "job");
    assert_ne!(fixture.wait_for_check(&head, FIRST_CELL, "success").id, failed_check.id);
    assert_eq!(
        collect_job_field(&fixture.cluster.get_report("1"), "status"),
        ["completed", "running"]
    );
    fixture.cluster.sandbox.write_file("go", "");
    let summary = fixture.wait_for_check(&head, SUMMARY_CHECK, "success");
    let first_attempt = &fixture.cluster.get_report("1")["earlier_attempts"][0];
    assert!(
        fixture
            .cluster
            .run_client(&["logs", "1", &first_attempt["number"].to_string()])
            .stdout
            .contains("no such kernel")
    );

    std::fs::remove_file(fixture.cluster.sandbox.get_path("mended")).unwrap();
    fixture.github.rerequest_suite(REPO, &head, "maintainer");
    assert_ne!(fixture.wait_for_check(&head, SUMMARY_CHECK, "failure").id, summary.id);
    fixture.cluster.sandbox.write_file("mended", "");
    let report = fixture
        .cluster
        .run_client(&["rerun", "1", "--failed", "--wait", "--json"])
        .assert_success()
        .parse_json();
    assert_eq!([0, 1].map(|cell| report["jobs"][cell]["attempt"].as_u64().unwrap()), [4, 3]);
    fixture.wait_for_check(&head, SUMMARY_CHECK, "success");
    fixture
        .cluster
        .run_client(&["rerun", "1", "--failed"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["no job of run 1 has failed"]);
}

#[test]
fn summary_check_is_reported_when_no_run_starts() {
    let fixture =
        GitHubFixture::new(&build_workflow("{pull_request: {paths: ['src/**']}}", "'true'"));
    let invalid_commit = fixture.open_pull_request(
        "invalid",
        &[
            ("src/a", ""),
            (WORKFLOW, "on: pull_request\njobs:\n  test:\n    runs-on: x\n    stepz: []\n"),
        ],
    );
    let annotation =
        &fixture.wait_for_check(&invalid_commit, SUMMARY_CHECK, "failure").annotations[0];
    assert!(annotation["path"] == WORKFLOW && annotation["start_line"] == 5, "{annotation}");

    fixture.wait_for_check(
        &fixture.open_pull_request("docs", &[("README", "")]),
        SUMMARY_CHECK,
        "skipped",
    );

    let skipped_commit =
        fixture.github.push_commit(REPO, "lazy", "maintainer", "Tidy [Skip CI]", &[("src/a", "")]);
    fixture.github.open_pull(REPO, REPO, "lazy", "maintainer");
    assert!(
        fixture
            .wait_for_check(&skipped_commit, SUMMARY_CHECK, "action_required")
            .title
            .contains("skip")
    );

    let conflicting_commit = fixture.push_commit("clash", &[("src/b", "ours")]);
    fixture.push_commit("main", &[("src/b", "theirs")]);
    fixture.github.open_pull(REPO, REPO, "clash", "maintainer");
    assert!(
        fixture
            .wait_for_check(&conflicting_commit, SUMMARY_CHECK, "action_required")
            .title
            .contains("conflicts")
    );
    assert!(fixture.list_runs().is_empty());
}

#[test]
fn personal_token_polls_and_sets_commit_statuses() {
    let fixture = GitHubFixture::with_settings(
        ConnectionMode::PersonalToken,
        &[(WORKFLOW, &build_workflow("[push, pull_request]", "test -e good"))],
        "",
    );
    let wait_for_status = |commit: &str, context: &str, state: &str| {
        let get_latest_status = || {
            fixture
                .github
                .list_statuses(REPO, commit)
                .into_iter()
                .rfind(|status| status.context == context)
        };
        wait_until(&format!("{context} is {state}"), || {
            get_latest_status().is_some_and(|status| status.state == state)
        });
    };
    let failing_commit = fixture.open_pull_request("feature", &[("bad", "")]);
    wait_for_status(&failing_commit, SUMMARY_CHECK, "failure");
    wait_for_status(&failing_commit, PUSH_SUMMARY_CHECK, "failure");
    let passing_commit = fixture.push_commit("feature", &[("good", "")]);
    wait_for_status(&passing_commit, SUMMARY_CHECK, "success");
    wait_for_status(&passing_commit, PUSH_SUMMARY_CHECK, "success");
    wait_for_status(&passing_commit, "test", "success");
    assert_eq!(fixture.list_runs().len(), 4);
}
