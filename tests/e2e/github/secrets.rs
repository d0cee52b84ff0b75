//! Tests stored secrets and variables, environments, and `GITHUB_TOKEN`.

use std::time::Duration;

use super::*;

const DEPLOY_WORKFLOW: &str = r#"on: {push: {branches: [main, feature]}}
jobs:
  build:
    runs-on: self-hosted
    steps:
    - run: echo "${{ secrets.KEY }} ${{ secrets.SHARED }} ${{ vars.PLACE }}" | tee $SANDBOX/build
  deploy:
    runs-on: self-hosted
    environment: PyPI
    steps:
    - run: echo "${{ secrets.KEY }}" > $SANDBOX/deploy
"#;

#[test]
fn most_specific_secret_applies_and_environment_rules_protect_secrets() {
    let rules = "environments: {acme/lib: {pypi: {branches: [main], reviewers: [Maintainer]}}}";
    let fixture = GitHubFixture::with_settings(
        ConnectionMode::Webhook,
        &[(WORKFLOW, DEPLOY_WORKFLOW)],
        rules,
    );
    fixture
        .run_with_stdin(&["secret", "set", "key", "--org", "acme"], "of-the-owner\n")
        .assert_success();
    fixture
        .run_with_stdin(&["secret", "set", "SHARED", "--org", "Acme"], "also-the-owners\r\n")
        .assert_success();
    fixture
        .run_with_stdin(&["secret", "set", "KEY", "--repo", REPO], "of-the-repository")
        .assert_success();
    fixture
        .run_with_stdin(
            &["secret", "set", "KEY", "--repo", REPO, "--env", "pypi"],
            "of-the-environment",
        )
        .assert_success();
    fixture.run_with_stdin(&["variable", "set", "PLACE", "--repo", REPO], "lab").assert_success();
    fixture.run_with_stdin(&["secret", "set", "EMPTY", "--repo", REPO], "").assert_exit_code(2);
    assert_eq!(
        fixture
            .cluster
            .run_client(&["secret", "list", "--json"])
            .assert_output_excludes("of-the")
            .parse_json()
            .as_array()
            .unwrap()
            .len(),
        4
    );
    let user_token = fixture.cluster.create_token(&["--role=user", "--repo", REPO]);
    run_command(&mut fixture.cluster.build_command(&user_token, &["secret", "list"]))
        .assert_exit_code(2)
        .assert_stderr_contains(&["admin"]);

    let feature_commit = fixture.push_commit("feature", &[("a", "")]);
    assert!(
        fixture
            .wait_for_check(&feature_commit, "deploy", "failure")
            .title
            .contains("does not allow refs/heads/feature")
    );
    let main_commit = fixture.push_commit("main", &[("b", "")]);
    let pending_check = fixture.wait_for_check(&main_commit, "deploy", "action_required");
    fixture.wait_for_check(&main_commit, "build", "success");
    run_command(&mut fixture.cluster.build_command(&user_token, &["approve", "2"]))
        .assert_exit_code(2)
        .assert_stderr_contains(&["only Maintainer"]);
    let sandbox = &fixture.cluster.sandbox;
    assert!(!sandbox.get_path("deploy").exists());
    fixture.github.request_check_action(REPO, pending_check.id, "maintainer", "approve");
    fixture.wait_for_check(&main_commit, PUSH_SUMMARY_CHECK, "success");
    assert_eq!(
        [sandbox.read_file("build"), sandbox.read_file("deploy")],
        ["of-the-repository also-the-owners lab\n", "of-the-environment\n"]
    );
    assert_eq!(sandbox.run_shell("grep -rlE 'of-the-|PRIVATE KEY' ../data --exclude-dir=tls --exclude-dir=runners || true"), "");
}

#[test]
fn github_token_is_scoped_renewed_per_step_and_triggers_no_run() {
    let workflow_text = r#"on: {push: {branches: [main, made]}}
permissions: {contents: write}
jobs:
  test:
    runs-on: self-hosted
    steps:
    - uses: actions/checkout@v4
    - run: touch $SANDBOX/waiting; until [ -e $SANDBOX/go ]; do sleep 0.1; done
    - run: git push origin HEAD:refs/heads/made && echo ${{ github.token }}
"#;
    let fixture = GitHubFixture::new(workflow_text);
    // Simulates a one-hour token with half of its lifetime remaining.
    fixture.github.set_token_lifetime(Duration::from_secs(30 * 60));
    let commit = fixture.push_commit("main", &[("a", "")]);
    wait_until("the job waits", || fixture.cluster.sandbox.get_path("waiting").exists());
    fixture.github.advance_clock(Duration::from_secs(31 * 60));
    fixture.cluster.sandbox.write_file("go", "");
    fixture.wait_for_check(&commit, PUSH_SUMMARY_CHECK, "success");
    fixture.wait_for_events();
    assert_eq!(fixture.list_runs().len(), 1);
    let list_job_tokens = || {
        fixture
            .github
            .list_tokens()
            .into_iter()
            .filter(|token| token.repositories.is_some())
            .collect::<Vec<_>>()
    };
    wait_until("the last token is revoked", || list_job_tokens().last().unwrap().is_revoked);
    let last_token = list_job_tokens().pop().unwrap();
    assert_eq!(
        serde_json::json!(last_token.permissions),
        serde_json::json!({ "contents": "write", "metadata": "read" })
    );
    assert!(!fixture.cluster.get_logs("1").contains(&last_token.value));
}

#[test]
fn shadow_mode_has_no_secrets_read_only_token_and_separate_check_names() {
    let workflow_text = format!(
        "permissions: write-all\n{}",
        build_workflow("push", "test -z '${{ secrets.KEY }}'")
    );
    let files = [
        (".gridci/ci.yml", &*workflow_text),
        (".gridci/release.yml", &workflow_text),
        (".github/workflows/other.yml", &workflow_text),
    ];
    let fixture = GitHubFixture::with_settings(
        ConnectionMode::Webhook,
        &files,
        "shadow: true\nworkflows-folder: .gridci/\nworkflows: ['*', '!release.yml']",
    );
    fixture.run_with_stdin(&["secret", "set", "KEY", "--repo", REPO], "hunter2").assert_success();
    let commit = fixture.push_commit("main", &[("a", "")]);
    fixture.wait_for_check(&commit, "gridci shadow / ci.yml (push)", "success");
    fixture.wait_for_check(&commit, "gridci shadow / test", "success");
    assert_eq!(fixture.list_runs().len(), 1);
    let token = fixture
        .github
        .list_tokens()
        .into_iter()
        .find(|token| token.repositories.is_some())
        .unwrap();
    assert!(token.permissions.len() > 2 && token.permissions.values().all(|level| level == "read"));
}

#[test]
fn dependabot_branch_gets_no_secrets_when_pusher_is_unknown() {
    let script = "echo \"[${{ secrets.KEY }}]\" > $SANDBOX/$GITHUB_EVENT_NAME";
    let workflow_text = build_workflow("[push, pull_request]", script);
    let fixture =
        GitHubFixture::with_settings(ConnectionMode::Polling, &[(WORKFLOW, &workflow_text)], "");
    fixture.run_with_stdin(&["secret", "set", "KEY", "--repo", REPO], "hunter2").assert_success();
    fixture.github.set_path_rejection(Some(("/activity", 403)));
    let (bot, sandbox) = ("dependabot[bot]", &fixture.cluster.sandbox);
    let push_as_bot =
        |branch, file| fixture.github.push_commit(REPO, branch, bot, "Bump", &[(file, "")]);

    fixture.wait_for_check(&push_as_bot("dependabot/cargo/x", "a"), PUSH_SUMMARY_CHECK, "success");
    assert_eq!(sandbox.read_file("push"), "[]\n");

    let first_commit = push_as_bot("bump", "b");
    fixture.github.open_pull(REPO, REPO, "bump", bot);
    fixture.wait_for_check(&first_commit, SUMMARY_CHECK, "success");
    let second_commit = push_as_bot("bump", "c");
    fixture.wait_for_check(&second_commit, SUMMARY_CHECK, "success");
    assert_eq!(sandbox.read_file("pull_request"), "[]\n");

    fixture.wait_for_check(
        &fixture.push_commit("main", &[("d", "")]),
        PUSH_SUMMARY_CHECK,
        "success",
    );
    assert_eq!(sandbox.read_file("push"), "[hunter2]\n");
}

#[test]
fn steps_with_valid_token_continue_while_controller_is_down() {
    let wait_script =
        "echo ${{ github.token }} > $SANDBOX/token; until [ -e $SANDBOX/go ]; do sleep 0.1; done";
    let steps = "    - run: 'true'\n    - run: echo yes > $SANDBOX/finished\n";
    let mut fixture = GitHubFixture::new(&(build_workflow("push", wait_script) + steps));
    // With this lifetime, the runner tries to renew the token before each step.
    fixture.github.set_token_lifetime(Duration::from_secs(30 * 60));
    let commit = fixture.push_commit("main", &[("a", "")]);
    fixture.cluster.sandbox.wait_for_text("token", "ghs_");

    fixture.cluster.kill_controller();
    fixture.cluster.sandbox.write_file("go", "");

    fixture.cluster.sandbox.wait_for_text("finished", "yes");
    fixture.cluster.restart_controller();
    fixture.wait_for_check(&commit, PUSH_SUMMARY_CHECK, "success");
}
