//! Tests duplicated, delayed and lost webhook deliveries, and GitHub API failures.

use gridci_fake_github::{DeliveryOrder, load_webhook_examples, sign_payload};
use itertools::Itertools;

use super::*;

fn post_webhook(
    fixture: &GitHubFixture,
    secret: &str,
    event: &str,
    guid: &str,
    body: String,
) -> u16 {
    let request = get_http_client()
        .post(format!("{}/github/webhook", fixture.cluster.url))
        .header("x-github-event", event)
        .header("x-github-delivery", guid);
    request
        .header("x-hub-signature-256", sign_payload(secret, body.as_bytes()))
        .body(body)
        .send()
        .unwrap()
        .status()
        .as_u16()
}

#[test]
fn invalid_signature_and_unlisted_repository_start_no_run() {
    let workflow_text = build_workflow("repository_dispatch", "'true'");
    let fixture = GitHubFixture::new(&workflow_text);
    fixture.github.create_repository("acme/other", &[(WORKFLOW, &workflow_text)]);
    let build_payload = |repository| {
        serde_json::json!({ "action": "go", "repository": { "full_name": repository }, "sender": { "login": "x" } }).to_string()
    };
    let secret = fixture.github.get_app().webhook_secret;
    assert_eq!(
        post_webhook(&fixture, "guess", "repository_dispatch", "1", build_payload(REPO)),
        401
    );
    assert_eq!(
        post_webhook(&fixture, &secret, "repository_dispatch", "2", build_payload("acme/other")),
        202
    );
    assert_eq!(
        post_webhook(&fixture, &secret, "repository_dispatch", "3", "payload=1".into()),
        400
    );
    fixture.wait_for_events();
    assert!(fixture.list_runs().is_empty());
    assert_eq!(
        post_webhook(&fixture, &secret, "repository_dispatch", "1", build_payload(REPO)),
        202
    );
    wait_until("the correctly signed delivery starts a run", || fixture.list_runs().len() == 1);
}

#[test]
fn octokit_example_payloads_are_accepted() {
    let fixture = GitHubFixture::with_settings(
        ConnectionMode::Webhook,
        &[(WORKFLOW, &build_workflow("[issue_comment, label]", "'true'"))],
        "",
    );
    let (secret, examples) = (fixture.github.get_app().webhook_secret, load_webhook_examples());
    let mut expected_run_count = 0;
    for (index, (event, mut payload)) in examples.into_iter().enumerate() {
        if payload["repository"].is_object() {
            payload["repository"]["full_name"] = REPO.into();
            expected_run_count += usize::from(["issue_comment", "label"].contains(&&*event));
        }
        assert_eq!(
            post_webhook(&fixture, &secret, &event, &index.to_string(), payload.to_string()),
            202,
            "{event}"
        );
    }
    fixture.wait_for_events();
    assert!(expected_run_count > 10 && fixture.list_runs().len() == expected_run_count);
    assert!(!fixture.cluster.sandbox.read_file("controller.err").contains("panicked"));
}

#[test]
fn duplicated_reordered_and_lost_events_start_each_run_once() {
    let fixture = GitHubFixture::new(&build_workflow(
        "{push: {branches: [main]}, pull_request: null, issues: null}",
        "'true'",
    ));
    fixture.github.pause_deliveries();
    let mut pushed_commits =
        ["1", "2", "3"].map(|text| fixture.push_commit("main", &[("file", text)])).to_vec();
    let outdated_commit = fixture.open_pull_request("feature", &[("a", "")]);
    let head = fixture.push_commit("feature", &[("b", "")]);
    fixture.github.resume_deliveries(DeliveryOrder::Reversed, 3);
    fixture.github.wait_for_deliveries();
    fixture.github.drop_deliveries(true);
    pushed_commits.push(fixture.push_commit("main", &[("file", "4")]));
    fixture.github.emit_event(
        REPO,
        "issues",
        "maintainer",
        serde_json::json!({ "action": "opened" }),
    );
    fixture.github.wait_for_deliveries();
    fixture.github.drop_deliveries(false);

    pushed_commits
        .iter()
        .for_each(|commit| drop(fixture.wait_for_check(commit, PUSH_SUMMARY_CHECK, "success")));
    fixture.wait_for_check(&head, SUMMARY_CHECK, "success");
    fixture.wait_for_check(&pushed_commits[3], "gridci / ci.yml (issues)", "success");
    fixture.wait_for_events();
    assert_eq!(
        fixture.list_runs().len(),
        6 + fixture.github.find_latest_check(REPO, &outdated_commit, SUMMARY_CHECK).iter().count()
    );
}

#[test]
fn checks_complete_once_despite_errors_lost_responses_outage_and_restart() {
    let workflow_text = r#"on: pull_request
jobs:
  test:
    runs-on: self-hosted
    strategy: {fail-fast: false, matrix: {code: [0, 1, 2]}}
    steps:
    - run: until [ -e $SANDBOX/go ]; do sleep 0.1; done
    - &noisy {run: 'for i in $(seq 10); do for l in notice warning; do echo "::$l file=a.c,line=$i::$GITHUB_ACTION"; done; done'}
    - *noisy
    - *noisy
    - run: exit ${{ matrix.code }}"#;
    let mut fixture = GitHubFixture::new(workflow_text);
    let head = fixture.open_pull_request("feature", &[("a", "")]);
    fixture.wait_for_check(&head, SUMMARY_CHECK, "in_progress");
    fixture.github.set_outage(true);
    fixture.cluster.sandbox.write_file("go", "");
    assert_eq!(
        fixture.cluster.wait_for_run("1")["conclusion"],
        "failure",
        "a GitHub outage must not block jobs"
    );
    fixture.cluster.restart_controller();
    fixture.github.set_faults(7, 10, 30);
    fixture.github.set_outage(false);
    fixture.wait_for_check(&head, SUMMARY_CHECK, "failure");
    fixture.cluster.restart_controller();

    for (name, conclusion) in
        [("test (0)", "success"), ("test (1)", "failure"), ("test (2)", "failure")]
    {
        wait_until("all annotations are published", || {
            fixture.wait_for_check(&head, name, conclusion).annotations.len() >= 60
        });
    }
    fixture.github.set_faults(0, 0, 0);
    fixture.wait_for_events();
    let checks = fixture.github.list_checks(REPO, &head);
    assert_eq!(
        checks.iter().map(|check| check.annotations.len()).sorted().collect_vec(),
        [0, 60, 60, 60]
    );
    assert!(checks.iter().all(|check| check.annotations.iter().all_unique()));
}

#[test]
fn unavailable_delivery_does_not_block_later_deliveries() {
    let fixture = GitHubFixture::new(&build_workflow("issues", "'true'"));
    let emit_issue_event = || {
        fixture.github.emit_event(
            REPO,
            "issues",
            "maintainer",
            serde_json::json!({ "action": "opened" }),
        )
    };
    fixture.github.drop_deliveries(true);
    fixture.github.set_path_rejection(Some(("/deliveries/", 500)));
    emit_issue_event();
    fixture.cluster.sandbox.wait_for_text("controller.err", "will be retried");
    let (_, path) = fixture
        .github
        .list_requests()
        .into_iter()
        .find(|(_, path)| path.contains("/deliveries/"))
        .unwrap();
    fixture.github.set_path_rejection(Some((&path, 500)));
    emit_issue_event();
    wait_until("the second delivery starts a run", || fixture.list_runs().len() == 1);
    fixture.github.set_path_rejection(None);
    wait_until("the first delivery starts a run", || fixture.list_runs().len() == 2);
}

#[test]
fn statuses_and_events_are_retried_after_bad_credentials_and_handle_emoji() {
    let workflow_text = build_workflow("pull_request", "echo '::error::🔥'; false")
        .replace("  test:\n", "  test:\n    name: 🚀 test\n");
    let fixture = GitHubFixture::with_settings(
        ConnectionMode::PersonalToken,
        &[(WORKFLOW, &workflow_text)],
        "",
    );
    fixture.github.set_path_rejection(Some(("/pulls/1", 401)));
    let head = fixture.open_pull_request("feature", &[("a", "")]);
    fixture.cluster.sandbox.wait_for_text("controller.err", "event of acme/lib will be retried");
    fixture.github.set_path_rejection(Some(("/statuses", 401)));
    wait_until("the run has failed", || {
        fixture.list_runs().iter().any(|run| run["conclusion"] == "failure")
    });
    fixture.cluster.sandbox.wait_for_text("controller.err", "ci.yml' of acme/lib will be retried");
    fixture.github.set_path_rejection(None);
    for context in [SUMMARY_CHECK, "test"] {
        wait_until(&format!("{context} has failed"), || {
            let statuses = fixture.github.list_statuses(REPO, &head);
            statuses.iter().any(|status| status.context == context && status.state == "failure")
        });
    }
}

#[test]
fn summary_check_is_retried_after_token_request_is_rejected() {
    let workflow_text = "on: push\njobs: {test: {runs-on: self-hosted, steps: [run: 'true']}}";
    let mut fixture = GitHubFixture::new(workflow_text);
    fixture.runner = None;
    let commit = fixture.push_commit("main", &[("a", "")]);
    fixture.wait_for_check(&commit, PUSH_SUMMARY_CHECK, "queued");
    fixture.github.set_path_rejection(Some(("/access_tokens", 403)));
    fixture.github.advance_clock(std::time::Duration::from_secs(2 * 60 * 60));
    fixture.cluster.run_client(&["cancel", "1"]).assert_success();
    fixture
        .cluster
        .sandbox
        .wait_for_text("controller.err", "will be retried: GitHub answered POST /api/v3/app/");
    fixture.github.set_path_rejection(None);
    fixture.wait_for_check(&commit, PUSH_SUMMARY_CHECK, "cancelled");
}

#[test]
fn reusable_workflow_fetch_is_retried_unless_workflow_is_missing() {
    let build_caller_workflow = |file: &str| {
        format!("on: push\njobs: {{call: {{uses: 'acme/shared/.github/workflows/{file}'}}}}")
    };
    let fixture = GitHubFixture::new(&build_caller_workflow("ci.yml@main"));
    fixture.github.create_repository("acme/shared", &[(WORKFLOW, "")]);
    fixture.github.set_path_rejection(Some(("/acme/shared", 503)));
    let commit = fixture.push_commit("main", &[("a", "")]);
    wait_until("the fetch has failed three times", || {
        fixture.cluster.sandbox.read_file("controller.err").matches("calls: git ls-remote").count()
            >= 3
    });
    assert!(fixture.github.list_checks(REPO, &commit).is_empty());
    fixture.github.set_path_rejection(None);
    // The fake GitHub rejects unauthenticated access to every repository.
    fixture.wait_for_check(&commit, PUSH_SUMMARY_CHECK, "failure");

    for file in ["none.yml@main", "ci.yml@none", &format!("ci.yml@{}", "1".repeat(40))] {
        let workflow_text = build_caller_workflow(file).replace("acme/shared", REPO);
        fixture.wait_for_check(
            &fixture.push_commit("main", &[(WORKFLOW, &workflow_text)]),
            PUSH_SUMMARY_CHECK,
            "failure",
        );
    }
}
