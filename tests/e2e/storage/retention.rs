//! Tests retention. It runs at controller startup and then every few minutes, so the tests trigger
//! it with a restart.

use super::{assert_data_intact, start_populated_cluster};
use crate::support::{Cluster, collect_job_field, wait_until};

fn restart_with_retention(cluster: &mut Cluster, retention: &str) {
    let config = cluster.sandbox.read_file("controller.yml");
    cluster.sandbox.write_file("controller.yml", format!("{config}\nretention: {retention}"));
    cluster.restart_controller();
}

fn count_artifacts(cluster: &Cluster, run_id: &str) -> usize {
    cluster.get_report(run_id)["jobs"][0]["artifacts"].as_array().unwrap().len()
}

#[test]
fn default_retention_keeps_recent_data() {
    let mut cluster = start_populated_cluster("");
    cluster.restart_controller();
    assert_data_intact(&cluster);
}

#[test]
fn expired_logs_artifacts_and_caches_are_deleted_and_timings_are_kept() {
    let mut cluster = start_populated_cluster("");
    let report_before = cluster.get_report("1");
    restart_with_retention(
        &mut cluster,
        "{logs: {age: 1ms}, artifacts: {age: 1ms}, caches: {age: 1ms}}",
    );

    let find_script = "find ../data/blobs/{logs,artifacts,caches} -type f 2> /dev/null || true";
    wait_until("the expired files are deleted", || {
        cluster.sandbox.run_shell(find_script).is_empty()
    });
    cluster.wait_for_log("1", "retention removed this log");
    assert_eq!(count_artifacts(&cluster, "1"), 0);
    let report_after = cluster.get_report("1");
    assert_eq!(report_after["jobs"][0]["steps"], report_before["jobs"][0]["steps"]);
    assert_eq!(
        collect_job_field(&report_after, "finished_at"),
        collect_job_field(&report_before, "finished_at")
    );
}

#[test]
fn size_limit_deletes_oldest_data_first() {
    let mut cluster = start_populated_cluster("");
    let runner = cluster.start_runner("one", "", &[]);
    let report = cluster.submit_and_wait(&[]).assert_success().parse_json();
    drop(runner);
    let artifact_limit_bytes = report["jobs"][0]["artifacts"][0]["bytes"].as_u64().unwrap() + 100;
    let log_limit_bytes = cluster.get_logs("2").len() + 100;
    restart_with_retention(
        &mut cluster,
        &format!(
            "{{logs: {{size: {log_limit_bytes}B}}, artifacts: {{size: {artifact_limit_bytes}B}}}}"
        ),
    );

    cluster.wait_for_log("1", "retention removed this log");
    assert_eq!([count_artifacts(&cluster, "1"), count_artifacts(&cluster, "2")], [0, 1]);
    assert!(cluster.get_logs("2").contains("cache hit: [true]"));
}
