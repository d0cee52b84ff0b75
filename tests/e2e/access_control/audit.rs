//! Tests the audit log through `gridci audit` and `/api/audit`.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{build_get_request, build_post_request, send_request, sign_in};
use crate::github::{GitHubFixture, REPO};
use crate::support::{WORKFLOW, run_command};

const QUEUED_WORKFLOW: &str =
    "on: workflow_dispatch\njobs: {held: {runs-on: nowhere, steps: [run: 'true']}}";

fn collect_field<'a>(entries: &'a Value, field: &str) -> Vec<&'a str> {
    entries.as_array().unwrap().iter().map(|entry| entry[field].as_str().unwrap()).collect()
}

#[test]
fn audit_log_records_actions_and_actors_but_no_rejections_or_values() {
    let mut fixture = GitHubFixture::new(QUEUED_WORKFLOW);
    let cluster = &fixture.cluster;
    let run_audit = |extra_arguments: &[&str]| {
        cluster.sandbox.run_gridci(&[&["audit", "--json"], extra_arguments].concat())
    };
    let setup_entries = run_audit(&[]).parse_json();
    assert_eq!(
        BTreeSet::from_iter(collect_field(&setup_entries, "action")),
        ["github.connect", "runner.enrol", "token.create"].into()
    );

    let user_token =
        cluster.create_token(&["--role=user", "--name=ann", "--repo", REPO, "--repo=local/repo"]);
    let run_as_user =
        |arguments: &[&str]| run_command(&mut cluster.build_command(&user_token, arguments));
    run_as_user(&["dispatch", "ci.yml", "--repo", REPO]).assert_success();
    let cookie = sign_in(cluster, &user_token);
    assert_eq!(
        send_request(build_post_request(cluster, "/runs/1/cancel", "").header("cookie", cookie)).0,
        303
    );
    run_as_user(&["cancel", "1"]).assert_exit_code(2);
    run_as_user(&["rerun", "1"]).assert_success();
    cluster.sandbox.write_file(&format!("repo/{WORKFLOW}"), QUEUED_WORKFLOW);
    run_as_user(&["submit", WORKFLOW, "--event=workflow_dispatch", "--secret=KEY=hunter2"])
        .assert_success();
    run_as_user(&["runners", "drain", "host"]).assert_exit_code(2);
    cluster.run_client(&["runners", "drain", "host"]).assert_success();
    fixture
        .run_with_stdin(&["secret", "set", "KEY", "--repo", REPO, "--env=pypi"], "hunter2")
        .assert_success();
    cluster.run_client(&["secret", "delete", "KEY", "--repo", REPO, "--env=pypi"]).assert_success();
    assert_eq!(
        send_request(build_get_request(cluster, "/api/audit").bearer_auth(&user_token)).0,
        403
    );
    run_command(
        cluster.sandbox.build_gridci_command(&["token", "revoke", "ann"]).env("SUDO_USER", "bob"),
    )
    .assert_success();

    let after_flag = format!("--after={}", setup_entries[0]["id"]);
    let entries = run_audit(&[&after_flag])
        .assert_output_excludes("hunter2")
        .assert_output_excludes(&user_token)
        .parse_json();
    assert_eq!(
        collect_field(&entries, "action").join(" "),
        "token.create run.dispatch session.start run.cancel run.rerun run.submit runner.drain \
         secret.set secret.delete token.revoke"
    );
    let (actors, subjects) = (collect_field(&entries, "actor"), collect_field(&entries, "subject"));
    assert_eq!((&actors[1..6], actors[9]), (&["ann"; 5][..], "shell:bob"));
    assert_eq!(
        [subjects[0], subjects[7]],
        ["ann: user for acme/lib, local/repo", "KEY of acme/lib for pypi"]
    );

    let (_, response_body) = send_request(
        build_get_request(cluster, "/api/audit?actor=ann&action=run&limit=2")
            .bearer_auth(&cluster.admin_token),
    );
    assert_eq!(
        serde_json::from_str::<Value>(&response_body).unwrap(),
        Value::from([5, 4].map(|row| entries[row].clone()))
    );
    run_audit(&["--limit=10001"]).assert_exit_code(2).assert_stderr_contains(&["at most 10000"]);

    fixture.cluster.kill_controller();
    let table = fixture.cluster.sandbox.run_gridci(&["audit", "--limit=1"]).assert_success().stdout;
    assert!(table.lines().count() == 2 && table.contains("token.revoke"), "{table}");
}
