//! Tests pull requests from forks.

use super::*;

const APPROVAL_CHECK: &str = "gridci / approval";
const PROBE_WORKFLOW: &str = r#"on: pull_request
permissions: write-all
jobs:
  test:
    runs-on: self-hosted
    steps:
    - uses: actions/checkout@v4
    - run: test -z "$SECRET" && git push origin HEAD:refs/heads/taken 2>&1 | grep -q 403
      env: {SECRET: '${{ secrets.KEY }}'}
"#;

fn open_fork_pull_request(fixture: &GitHubFixture, files: &[(&str, &str)]) -> (String, String) {
    let fork = fixture.github.fork_repository(REPO, "stranger");
    let head = fixture.github.push_commit(&fork, "patch", "stranger", "Mine", files);
    fixture.github.open_pull(REPO, &fork, "patch", "stranger");
    (fork, head)
}

#[test]
fn fork_runs_only_approved_commit_without_secrets() {
    let target_workflow = build_workflow("pull_request_target", "'true'");
    let mut fixture = GitHubFixture::with_settings(
        ConnectionMode::Webhook,
        &[(WORKFLOW, PROBE_WORKFLOW), (".github/workflows/target.yml", &target_workflow)],
        "",
    );
    fixture.run_with_stdin(&["secret", "set", "KEY", "--repo", REPO], "hunter2").assert_success();
    fixture.runner = Some(fixture.cluster.start_runner("reserved", "", &["--trusted-only"]));
    // If the controller read this tuning file from the fork, the job would never start.
    let tuning = "workflows: {ci.yml: {jobs: {test: {gpus: 8}}}}";
    let (fork, first_commit) = open_fork_pull_request(&fixture, &[(".github/gridci.yml", tuning)]);
    let approval_check = fixture.wait_for_check(&first_commit, APPROVAL_CHECK, "action_required");
    fixture.github.request_check_action(REPO, approval_check.id, "stranger", "approve");
    fixture.wait_for_events();
    assert!(fixture.list_runs().is_empty());

    fixture.github.request_check_action(REPO, approval_check.id, "maintainer", "approve");
    fixture.wait_for_check(&first_commit, APPROVAL_CHECK, "success");
    fixture.wait_for_check(&first_commit, "test", "queued");
    assert!(
        fixture.cluster.get_report("1")["jobs"][0]["reason"]
            .as_str()
            .unwrap()
            .contains("a fork's job"),
        "{}",
        fixture.cluster.get_report("1")
    );
    let _unrestricted_runner = fixture.cluster.start_runner("open", "", &[]);
    fixture.wait_for_check(&first_commit, SUMMARY_CHECK, "success");

    let second_commit =
        fixture.github.push_commit(&fork, "patch", "stranger", "More", &[("b", "")]);
    fixture.wait_for_check(&second_commit, APPROVAL_CHECK, "action_required");
    fixture.github.request_check_action(REPO, approval_check.id, "maintainer", "approve");
    fixture.wait_for_events();
    assert_eq!(
        fixture.list_runs().len(),
        1,
        "neither the new commit nor pull_request_target has run"
    );
    fixture
        .cluster
        .run_client(&["approve", "--repo", REPO, &second_commit[..7]])
        .assert_exit_code(2)
        .assert_stderr_contains(&["all 40 digits"]);
    fixture.cluster.run_client(&["approve", "--repo", REPO, &second_commit]).assert_success();
    fixture.wait_for_check(&second_commit, SUMMARY_CHECK, "success");
}

#[test]
fn fork_events_setting_allows_events_with_secrets() {
    let (target_workflow, follow_up_workflow) = (
        build_workflow("pull_request_target", "test ! -e theirs -a -n '${{ secrets.KEY }}'"),
        build_workflow("{workflow_run: {workflows: [CI]}}", "'true'"),
    );
    let pull_request_workflow =
        format!("name: CI\n{}", build_workflow("pull_request", "test -e theirs"));
    let files = [
        (WORKFLOW, &*pull_request_workflow),
        (".github/workflows/target.yml", &target_workflow),
        (".github/workflows/after.yml", &follow_up_workflow),
    ];
    let fixture = GitHubFixture::with_settings(
        ConnectionMode::Polling,
        &files,
        "fork-events: [pull_request_target]",
    );
    fixture.run_with_stdin(&["secret", "set", "KEY", "--org", "acme"], "hunter2").assert_success();
    let (_, head) = open_fork_pull_request(&fixture, &[("theirs", "")]);
    fixture.wait_for_check(&head, APPROVAL_CHECK, "action_required");
    fixture.cluster.run_client(&["approve", "--repo", REPO, &head]).assert_success();
    fixture.wait_for_check(&head, "gridci / target.yml (pull_request_target)", "success");
    fixture.wait_for_check(&head, SUMMARY_CHECK, "success");
    fixture.wait_for_events();
    assert_eq!(fixture.list_runs().len(), 2, "workflow_run is not allowed");
}
