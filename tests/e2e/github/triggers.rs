//! Tests trigger events other than pull request updates.

use super::*;

#[test]
fn tag_merge_and_merge_queue_events_run_on_their_commits() {
    let triggers = "{push: {tags: ['v*']}, pull_request: {types: [closed]}, merge_group: null}";
    let fixture = GitHubFixture::new(&build_workflow(
        triggers,
        "test $(git rev-parse HEAD) = $GITHUB_SHA; while [ -e hold ]; do sleep 0.1; done",
    ));
    fixture.wait_for_check(
        &fixture.github.push_tag(REPO, "v1", "maintainer"),
        PUSH_SUMMARY_CHECK,
        "success",
    );

    let head = fixture.open_pull_request("feature", &[("a", "")]);
    fixture.wait_for_check(&fixture.github.enqueue_pull(REPO, 1), SUMMARY_CHECK, "success");
    let merge_commit = fixture.github.merge_pull(REPO, 1, "maintainer");
    fixture.wait_for_check(&head, SUMMARY_CHECK, "success");
    assert!(
        fixture.list_runs()[2]["ref"] == "refs/heads/main"
            && fixture.list_runs()[2]["sha"] == *merge_commit
    );

    fixture.open_pull_request("slow", &[("hold", "")]);
    let queue_commit = fixture.github.enqueue_pull(REPO, 2);
    fixture.wait_for_check(&queue_commit, SUMMARY_CHECK, "in_progress");
    fixture.github.dequeue_pull(REPO, 2);
    fixture.wait_for_check(&queue_commit, SUMMARY_CHECK, "cancelled");
}

#[test]
fn dispatch_accepts_inputs_and_workflow_run_chain_is_bounded() {
    let dispatch_workflow = format!(
        "name: CI\n{}",
        build_workflow(
            "{workflow_dispatch: {inputs: {gpus: {type: number, required: true}}}}",
            "test ${{ inputs.gpus }} = 2"
        )
    );
    let chained_workflow = format!(
        "name: Chain\n{}",
        build_workflow(
            "{workflow_run: {workflows: [CI, Chain], types: [completed]}}",
            "test ${{ github.event.workflow_run.conclusion }}/${{ github.event.repository.default_branch }} = success/main"
        )
    );
    let fixture = GitHubFixture::with_settings(
        ConnectionMode::Polling,
        &[(WORKFLOW, &dispatch_workflow), (".github/workflows/chain.yml", &chained_workflow)],
        "",
    );
    let run_dispatch = |extra_arguments: &[&str]| {
        fixture.cluster.run_client(&[&["dispatch", "--repo", REPO], extra_arguments].concat())
    };
    run_dispatch(&["ci.yml"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["the input 'gpus' is required"]);
    run_dispatch(&["chain.yml"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["has no workflow 'chain.yml'"]);
    run_dispatch(&["ci.yml", "--ref=nowhere"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["no branch or tag 'nowhere'"]);
    run_dispatch(&["ci.yml", "--input=gpus=2", "--wait"]).assert_success();
    wait_until("three chained runs have succeeded", || {
        fixture.list_runs().iter().filter(|run| run["conclusion"] == "success").count() == 4
    });
    fixture.wait_for_events();
    assert_eq!(fixture.list_runs().len(), 4);

    let post_dispatch = |token: &str| {
        let request = get_http_client()
            .post(format!("{}/api/repos/{REPO}/workflows/ci.yml/dispatches", fixture.cluster.url));
        request.bearer_auth(token).body(r#"{"ref": "main", "inputs": {"gpus": 2}}"#).send().unwrap()
    };
    assert_eq!(post_dispatch("wrong").status(), 401);
    assert_eq!(
        post_dispatch(&fixture.cluster.create_token(&["--role=user", "--repo=acme/other"]))
            .status(),
        403
    );
    assert_eq!(post_dispatch(&fixture.cluster.admin_token).text().unwrap(), r#"{"id":"5"}"#);
}

#[test]
#[ignore = "waits for the next full minute"]
fn schedule_starts_workflow() {
    let fixture = GitHubFixture::new(&build_workflow(
        "{schedule: [{cron: '* * * * *'}]}",
        "test '${{ github.event.schedule }}' = '* * * * *'",
    ));
    wait_until("the scheduled run has succeeded", || {
        fixture
            .list_runs()
            .first()
            .is_some_and(|run| run["conclusion"] == "success" && run["event"] == "schedule")
    });
}

#[test]
fn polling_skips_blob_tag_and_attributes_bot_pull_request_to_merger() {
    let workflow_text =
        build_workflow("{pull_request: {types: [closed]}}", "test $GITHUB_ACTOR = maintainer");
    let fixture =
        GitHubFixture::with_settings(ConnectionMode::Polling, &[(WORKFLOW, &workflow_text)], "");
    fixture.github.tag_file(REPO, "key", WORKFLOW);
    let head = fixture.push_commit("release", &[("a", "")]);
    fixture.github.open_pull(
        REPO,
        REPO,
        "release",
        &format!("{}[bot]", fixture.github.get_app().slug),
    );
    wait_until("the pull request is polled", || {
        fixture.github.list_requests().iter().any(|(_, path)| path.ends_with("/pulls/1"))
    });
    fixture.github.merge_pull(REPO, 1, "maintainer");
    fixture.wait_for_check(&head, SUMMARY_CHECK, "success");
    assert!(!fixture.cluster.sandbox.read_file("controller.err").contains("cannot poll"));
}
