//! Tests that submitted runs and fork runs do not affect the trusted runs that GitHub triggers.

use super::*;

/// Returns a workflow whose job blocks if the checkout contains the file `wait`, and fails if it
/// contains `fail`.
fn create_workflow() -> String {
    let script = "'echo started; while [ -e wait -a ! -e $SANDBOX/go ]; do sleep 0.05; done; [ ! -e fail ] || { echo \"a.c:1:1: error: hunter$((40 + 2))\"; exit 1; }'";
    "concurrency: {group: main, cancel-in-progress: true}\n".to_owned()
        + &build_workflow("[push, pull_request]", script)
}

fn get_text(fixture: &GitHubFixture, path: &str) -> String {
    let request = get_http_client().get(format!("{}{path}", fixture.cluster.url));
    request.bearer_auth(&fixture.cluster.admin_token).send().unwrap().text().unwrap()
}

#[test]
fn submitted_runs_do_not_affect_concurrency_badges_trends_or_history() {
    let fixture = GitHubFixture::new(&create_workflow());
    let (cluster, sandbox) = (&fixture.cluster, &fixture.cluster.sandbox);
    sandbox.write_file(&format!("repo/{WORKFLOW}"), create_workflow());
    sandbox.run_shell("git remote add origin https://github.invalid/acme/lib");
    let badge_path = format!("/badges/{REPO}/{WORKFLOW}");
    let get_trend = |query| -> Value {
        serde_json::from_str(&get_text(
            &fixture,
            &format!("/api/workflows/{REPO}/{WORKFLOW}{query}"),
        ))
        .unwrap()
    };
    cluster.submit_and_wait(&[]).assert_success();
    assert!(get_text(&fixture, &badge_path).contains("no result"));

    let commit = fixture.push_commit("main", &[("wait", "")]);
    wait_until("the push starts a run", || fixture.list_runs().len() == 2);
    cluster.wait_for_log("2", "] started");
    assert_eq!(cluster.get_report("2")["jobs"][0]["estimate_ms"], Value::Null);
    sandbox.write_file("repo/fail", "");
    cluster.submit_and_wait(&[]).assert_exit_code(1);
    let partial_report = cluster.submit_and_wait(&["--job=test"]).assert_exit_code(1).parse_json();
    sandbox.write_file("go", "");

    fixture.wait_for_check(&commit, PUSH_SUMMARY_CHECK, "success");
    assert_eq!(
        (&partial_report["submitted"], &partial_report["partial"]),
        (&true.into(), &true.into())
    );
    assert!(get_text(&fixture, &badge_path).contains("passing"));
    assert!(get_text(&fixture, &format!("{badge_path}?submitted=true")).contains("failing"));
    assert_eq!(get_trend("")["failure_rate"], 0.0);
    assert_eq!(get_trend("?submitted=true")["failure_rate"], 0.5);

    sandbox.run_shell("git checkout -qb feature");
    let report = cluster.submit_and_wait(&[]).assert_exit_code(1).parse_json();
    assert_eq!(
        report["failures"][0]["base_run"],
        Value::Null,
        "only submitted runs have failed on main"
    );
}

#[test]
fn fork_does_not_cancel_trusted_run_in_same_group() {
    let fixture = GitHubFixture::new(&create_workflow());
    let fork = fixture.github.fork_repository(REPO, "stranger");
    let head = fixture.github.push_commit(&fork, "change", "stranger", "A change", &[("a", "")]);
    let commit = fixture.push_commit("release", &[("wait", "")]);
    fixture.wait_for_check(&commit, PUSH_SUMMARY_CHECK, "in_progress");

    fixture.github.open_pull(REPO, &fork, "change", "stranger");
    fixture.wait_for_check(&head, "gridci / approval", "action_required");
    fixture.cluster.run_client(&["approve", &head, "--repo", REPO]).assert_success();
    fixture.wait_for_check(&head, SUMMARY_CHECK, "success");

    fixture.cluster.sandbox.write_file("go", "");
    assert_eq!(fixture.cluster.wait_for_run("1")["conclusion"], "success");
}

#[test]
fn deleting_run_removes_its_cause_from_checks() {
    let fixture = GitHubFixture::new(&create_workflow());
    let commit = fixture.push_commit("main", &[("fail", "")]);
    let has_cause = |name| {
        let check = fixture.wait_for_check(&commit, name, "failure");
        check.title.contains("hunter42") || check.summary.contains("hunter42")
    };
    assert!(has_cause(PUSH_SUMMARY_CHECK) && has_cause("test"));

    fixture.cluster.run_client(&["delete", "1"]).assert_success();

    assert!(fixture.list_runs().is_empty());
    wait_until("the cause is removed from the checks", || {
        !has_cause(PUSH_SUMMARY_CHECK) && !has_cause("test")
    });
    wait_until("the run's rows are purged", || {
        fixture.cluster.sandbox.run_gridci(&["report", "1"]).exit_code == 2
    });
}
