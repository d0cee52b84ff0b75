//! Tests events that follow a commit's first event: deployments, base changes, reopenings and
//! re-runs.

use gridci_fake_github::DeliveryOrder;
use serde_json::json;

use super::*;

/// Emits a `pull_request` event with `payload` for pull request 1, which remains open on the fake
/// GitHub.
fn emit_pull_request_event(fixture: &GitHubFixture, head: &str, base: &str, mut payload: Value) {
    let repo = json!({ "full_name": REPO });
    payload["pull_request"] = json!({
        "number": 1,
        "head": { "ref": "feature", "sha": head, "repo": repo },
        "base": { "ref": base, "repo": repo },
    });
    fixture.github.emit_event(REPO, "pull_request", "maintainer", payload);
}

#[test]
fn deployment_runs_only_commits_reachable_from_its_ref() {
    let fixture = GitHubFixture::new(&build_workflow("[deployment, deployment_status]", "'true'"));
    let ancestor_commit = fixture.push_commit("main", &[("a", "")]);
    fixture.push_commit("main", &[("b", "")]);
    let feature_commit = fixture.push_commit("feature", &[("c", "")]);
    let fork = fixture.github.fork_repository(REPO, "stranger");
    let fork_commit = fixture.github.push_commit(&fork, "patch", "stranger", "Mine", &[("d", "")]);
    fixture.github.open_pull(REPO, &fork, "patch", "stranger");
    let emit_deployment = |event, git_ref: &str, sha: &str| {
        let deployment = json!({ "id": 7, "ref": git_ref, "sha": sha });
        let payload = json!({ "action": "created", "deployment": deployment });
        fixture.github.emit_event(REPO, event, "previews[bot]", payload);
    };
    for event in ["deployment", "deployment_status"] {
        for git_ref in ["main", "patch", "refs/pull/1/head", &fork_commit] {
            emit_deployment(event, git_ref, &fork_commit);
        }
        emit_deployment(event, "main", &feature_commit);
    }
    emit_deployment("deployment", "main", &ancestor_commit);
    emit_deployment("deployment_status", &feature_commit, &feature_commit);
    fixture.wait_for_events();
    assert_eq!(
        Value::from_iter(fixture.list_runs().iter().map(|run| json!([run["ref"], run["sha"]]))),
        json!([["refs/heads/main", ancestor_commit], ["refs/deployments/7", feature_commit]])
    );
    assert!(fixture.cluster.sandbox.read_file("controller.err").contains("own history"));
}

#[test]
fn rerun_uses_current_environment_rules() {
    let workflow_text = r#"on: {push: {branches: [feature]}}
jobs:
  first:
    runs-on: self-hosted
    steps:
    - run: while [ -e $SANDBOX/hold ]; do sleep 0.1; done
  deploy:
    needs: first
    runs-on: self-hosted
    environment: pypi
    steps:
    - run: 'true'
"#;
    let mut fixture = GitHubFixture::new(workflow_text);
    let commit = fixture.push_commit("feature", &[("a", "")]);
    fixture.wait_for_check(&commit, PUSH_SUMMARY_CHECK, "success");
    let rules = "github: {environments: {acme/lib: {pypi: {branches: [main]}}}}";
    fixture.cluster.sandbox.write_file("controller.yml", rules);
    fixture.cluster.restart_controller();
    let blocking_file = fixture.cluster.sandbox.write_file("hold", "");
    fixture.cluster.run_client(&["rerun", "1"]).assert_success();
    // The new rules must still apply after a restart.
    fixture.cluster.restart_controller();
    std::fs::remove_file(blocking_file).unwrap();
    let run = fixture.cluster.wait_for_run("1");
    assert!(run.to_string().contains("does not allow refs/heads/feature"), "{run}");
}

#[test]
fn base_change_is_reevaluated_and_starts_each_workflow_once() {
    let files = [
        (WORKFLOW, &*build_workflow("{pull_request: {paths: [code]}}", "'true'")),
        (
            ".github/workflows/both.yml",
            &build_workflow(
                "{pull_request: {types: [edited, synchronize]}}",
                "test ${{ github.event.action }} = edited",
            ),
        ),
    ];
    let fixture = GitHubFixture::with_settings(ConnectionMode::Webhook, &files, "");
    fixture.push_commit("stable", &[("a", "")]);
    fixture.push_commit("main", &[("code", "")]);
    let head = fixture.open_pull_request("feature", &[("notes", "")]);
    fixture.wait_for_check(&head, SUMMARY_CHECK, "skipped");

    let changes = json!({ "base": { "ref": { "from": "main" } } });
    emit_pull_request_event(
        &fixture,
        &head,
        "stable",
        json!({ "action": "edited", "changes": changes }),
    );
    fixture.wait_for_check(&head, SUMMARY_CHECK, "success");
    fixture.wait_for_check(&head, "gridci / both.yml", "success");
    fixture.wait_for_events();
    assert_eq!(fixture.list_runs().len(), 2);

    let changes = json!({ "title": { "from": "A change" } });
    emit_pull_request_event(
        &fixture,
        &head,
        "stable",
        json!({ "action": "edited", "changes": changes }),
    );
    fixture.wait_for_events();
    assert_eq!(
        fixture.list_runs().len(),
        3,
        "a title change must trigger only the `edited` workflow"
    );
}

#[test]
fn reopening_starts_one_run_even_if_close_event_arrives_later() {
    let fixture = GitHubFixture::new(&build_workflow("pull_request", "'true'"));
    let head = fixture.open_pull_request("feature", &[("a", "")]);
    fixture.wait_for_check(&head, SUMMARY_CHECK, "success");
    for (expected_run_count, actions) in [(2, ["closed", "reopened"]), (3, ["reopened", "closed"])]
    {
        fixture.github.pause_deliveries();
        for action in actions {
            emit_pull_request_event(&fixture, &head, "main", json!({ "action": action }));
        }
        fixture.github.resume_deliveries(DeliveryOrder::Reversed, 2);
        fixture.wait_for_events();
        assert_eq!(fixture.list_runs().len(), expected_run_count);
    }
}
