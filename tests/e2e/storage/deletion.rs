//! Tests `gridci delete`, `gridci cache`, and cache entries that are corrupt or have a secret in
//! their key.

use serde_json::Value;

use super::{search_data_directory, start_populated_cluster};
use crate::support::{Browser, Cluster, Sandbox, collect_job_field, has_program, run_command};

/// The job computes this value at run time, so the workflow text does not contain it.
const PASSWORD: &str = "hunter42";
const LEAKING_JOB: &str = r#"steps:
- id: login
  run: |
    password=hunter$((40 + 2))
    echo "password=$password" >> $GITHUB_OUTPUT
    echo "$password" | tee $GITHUB_STEP_SUMMARY; echo "::warning::$password"
    seq 300000
- run: echo ${{ steps.login.outputs.password }} > notes
- {uses: actions/upload-artifact@v4, with: {name: notes, path: notes}}
- run: 'echo "a.c:1:1: error: hunter$((40 + 2))"; echo "::error::hunter$((40 + 2))"; exit 1'"#;

fn list_audit_actions(sandbox: &Sandbox, prefix: &str) -> Vec<Value> {
    let entries =
        sandbox.run_gridci(&["audit", "--json", "--action", prefix]).assert_success().parse_json();
    entries.as_array().unwrap().iter().map(|entry| entry["action"].clone()).collect()
}

#[test]
fn deleting_logs_removes_all_derived_text_and_keeps_results() {
    let cluster = Cluster::start(Sandbox::with_job(LEAKING_JOB), "");
    let run_id = cluster.submit_run(&[]);
    cluster
        .run_client(&["delete", &run_id, "--logs"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["has not ended"]);
    let runner = cluster.start_runner("host", "", &[]);
    let report_before = cluster.wait_for_run(&run_id);
    assert!(report_before.to_string().contains(PASSWORD));
    runner.send_signal(rustix::process::Signal::TERM);
    { runner }.wait_for_exit();
    let foreign_token = cluster.create_token(&["--role=user", "--repo=other/repo"]);
    run_command(&mut cluster.build_command(&foreign_token, &["delete", &run_id]))
        .assert_exit_code(2)
        .assert_stderr_contains(&["no run 1"]);

    cluster.run_client(&["delete", &run_id, "--logs"]).assert_success();

    let report_after = cluster.get_report(&run_id);
    assert!(!report_after.to_string().contains(PASSWORD), "{report_after}");
    assert_eq!(
        collect_job_field(&report_after, "finished_at"),
        collect_job_field(&report_before, "finished_at")
    );
    assert_eq!(report_after["jobs"][0]["steps"][2], report_before["jobs"][0]["steps"][2]);
    assert!(cluster.get_logs(&run_id).contains("this log was deleted"));
    // The password can remain only in the artifact, whose zip file may store it uncompressed.
    assert!(
        search_data_directory(&cluster.sandbox, PASSWORD)
            .lines()
            .all(|path| path.contains("/artifacts/"))
    );
    assert_eq!(list_audit_actions(&cluster.sandbox, "run.delete-logs"), ["run.delete-logs"]);

    let _runner = cluster.start_runner("host", "", &[]);
    cluster.run_client(&["rerun", &run_id, "--wait"]).assert_exit_code(1);
    assert!(cluster.get_logs(&run_id).contains(PASSWORD));
}

#[test]
fn deleting_local_run_needs_no_controller_and_never_reuses_its_id() {
    let sandbox = Sandbox::with_job(LEAKING_JOB);
    sandbox.run_workflow(&[]).assert_exit_code(1);
    sandbox.run_shell("rm -r ../data/artifacts");

    sandbox.run_gridci(&["delete", "1"]).assert_success();

    assert_eq!(search_data_directory(&sandbox, PASSWORD), "");
    assert_eq!(sandbox.run_shell("find ../data/blobs -type f"), "");
    sandbox
        .run_gridci(&["report", "1"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["has no run 1"]);
    sandbox.run_gridci(&["delete", "1"]).assert_exit_code(2).assert_stderr_contains(&["no run 1"]);
    assert_eq!(sandbox.run_workflow(&[]).parse_json()["id"], "2");
}

#[test]
fn cache_entries_are_listed_and_deleted_by_key_or_all_at_once() {
    let cluster = start_populated_cluster("");
    let _runner = cluster.start_runner("host", "", &[]);
    let list_caches = || {
        cluster
            .run_client(&["cache", "list", "--repo=local/repo", "--json"])
            .assert_success()
            .parse_json()
    };
    assert_eq!(list_caches()[0]["key"], "tools");
    cluster
        .run_client(&["cache", "delete", "tool"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["no cache entry with this key"]);

    for selection in ["tools", "--all"] {
        cluster
            .run_client(&["cache", "delete", selection])
            .assert_success()
            .assert_stderr_contains(&["Deleted 1 cache entry"]);
        assert_eq!(list_caches(), Value::Array(Vec::new()));
        assert_eq!(cluster.sandbox.run_shell("ls ../data/blobs/caches"), "");
        cluster
            .submit_and_wait(&[])
            .assert_success()
            .assert_stderr_contains(&["cache hit: []", "Cache saved"]);
    }
    assert_eq!(list_audit_actions(&cluster.sandbox, "cache"), ["cache.delete"; 2]);
}

#[test]
fn cache_entry_with_missing_or_corrupt_blob_is_saved_again() {
    let cluster = start_populated_cluster("");
    let _runner = cluster.start_runner("host", "", &[]);
    for corruption_script in ["rm $blob", ": > $blob", "printf corrupt | dd of=$blob conv=notrunc"]
    {
        cluster
            .sandbox
            .run_shell(&format!("blob=$(ls ../data/blobs/caches/*); {corruption_script}"));
        cluster
            .submit_and_wait(&[])
            .assert_success()
            .assert_stderr_contains(&["cache hit: []", "Cache saved"]);
        cluster
            .submit_and_wait(&[])
            .assert_success()
            .assert_stderr_contains(&["cache hit: [true]"]);
    }
}

#[test]
fn secret_in_cache_key_is_not_stored_and_still_matches() {
    let sandbox = Sandbox::with_job(
        "steps:
- run: touch data
- {uses: actions/cache/save@v4, with: {path: data, key: 'deps-${{ secrets.KEY }}-1'}}
- id: restore
  uses: actions/cache/restore@v4
  with: {path: data, key: other, restore-keys: 'deps-${{ secrets.KEY }}'}
- run: test '${{ steps.restore.outputs.cache-matched-key }}' = 'deps-${{ secrets.KEY }}-1'",
    );
    sandbox.run_workflow(&[&format!("--secret=KEY={PASSWORD}")]).assert_success();
    assert_eq!(search_data_directory(&sandbox, PASSWORD), "");
    assert_eq!(
        sandbox.run_gridci(&["cache", "list", "--json"]).parse_json()[0]["key"],
        "deps-***-1"
    );
}

#[test]
fn page_buttons_delete_cache_entry_log_and_run() {
    if !has_program("chromedriver") {
        return;
    }
    let cluster = start_populated_cluster("");
    let browser = Browser::start(&cluster.sandbox);
    browser.open_url(&format!("{}/workflows/local/repo/{}", cluster.url, crate::support::WORKFLOW));
    browser.enter_text("#token", &cluster.admin_token);
    browser.click("a#caches");
    browser.wait_for_text("table#caches", "tools");
    browser.click("button[value=tools]");
    browser.wait_for_text("main", "0 entries");

    let click_delete_button = |button: &str, action: &str| {
        browser.open_url(&format!("{}/runs/1", cluster.url));
        browser.click("#deletion summary");
        browser.click(button);
        crate::support::wait_until(action, || {
            list_audit_actions(&cluster.sandbox, action) == [action]
        });
    };
    click_delete_button("#delete-logs", "run.delete-logs");
    browser.open_url(&format!("{}/runs/1/jobs/1", cluster.url));
    browser.wait_for_text("#log-place", "was deleted");
    click_delete_button("#delete", "run.delete");
    browser.wait_for_text("main", "There are no runs");
}
