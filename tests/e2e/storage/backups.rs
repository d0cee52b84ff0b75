//! Tests backups, storage moves and upgrades.

use gridci_test_dependencies::S3;

use super::{WORKFLOW, assert_data_intact, start_populated_cluster};
use crate::support::{
    Cluster, Sandbox, SharedStorage, collect_job_field, get_project_path, run_command,
};

#[test]
fn live_backup_restores_all_data_and_never_repeats_job_or_run_id() {
    let mut cluster = start_populated_cluster("");
    let queued_run = cluster.submit_run(&[]);
    cluster.run_client(&["backup", "../backup"]).assert_success();
    cluster
        .run_client(&["backup", "../backup"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["is not empty"]);
    cluster
        .run_client(&["restore", "../backup"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["already contains a deployment"]);
    let later_run_id: u64 = cluster.submit_run(&[]).parse().unwrap();
    cluster.kill_controller();
    cluster.sandbox.run_shell("rm -r ../data");

    cluster
        .run_client(&["restore", "../repo"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["is not a gridci backup"]);
    cluster.run_client(&["restore", "../backup"]).assert_success();
    cluster.restart_controller();

    assert_data_intact(&cluster);
    assert!(
        collect_job_field(&cluster.get_report(&queued_run), "reason")[0]
            .contains("when the backup was made")
    );
    assert!(cluster.submit_run(&[]).parse::<u64>().unwrap() > later_run_id);
}

#[test]
fn deployment_moves_to_postgresql_and_s3_and_can_be_backed_up() {
    let Some(mut storage) = SharedStorage::start() else { return };
    let mut cluster = start_populated_cluster("");
    storage.add_credentials(&mut cluster.sandbox);
    let url = storage.postgres.format_url();
    cluster
        .run_client(&["move", "--database", &url])
        .assert_exit_code(2)
        .assert_stderr_contains(&["stop the controller first"]);
    cluster.kill_controller();
    storage.migrate_sandbox(&mut cluster.sandbox);
    cluster.sandbox.run_shell("rm -r ../data/{gridci.db*,blobs,tls}");
    cluster.restart_controller();
    cluster.run_client(&["backup", "../backup"]).assert_success();

    storage.postgres.restart();
    gridci_test_dependencies::wait_until("the controller accepts requests again", || {
        cluster.run_client(&["runs"]).exit_code == 0
    });
    assert_data_intact(&cluster);
    cluster
        .sandbox
        .run_workflow(&[])
        .assert_exit_code(2)
        .assert_stderr_contains(&["belongs to a deployment on PostgreSQL or S3"]);

    // A second controller must have the same key and the same bucket.
    let start_second_controller = |variables: &[(&str, &str)]| {
        let mut serve_command = cluster.sandbox.build_gridci_command(&[
            "serve",
            "--listen=127.0.0.1:0",
            "--data-dir=../b",
        ]);
        run_command(serve_command.env("GRIDCI_DATABASE_URL", &url).envs(variables.iter().copied()))
            .assert_exit_code(2)
    };
    start_second_controller(&[("GRIDCI_BLOBS_URL", S3::URL)])
        .assert_stderr_contains(&["another key"]);
    start_second_controller(&[(
        "GRIDCI_KEY_FILE",
        &cluster.sandbox.get_path("data/secret.key").to_string_lossy(),
    )])
    .assert_stderr_contains(&["need the same bucket"]);

    cluster.kill_controller();
    cluster.sandbox.run_shell("rm -r ../data ../second-host");
    cluster.run_client(&["restore", "../backup"]).assert_success();
    cluster.restart_controller();
    assert_data_intact(&cluster);
}

/// Each fixture is an immutable data directory that [`write_data_directory_fixture`] created with
/// one release.
#[test]
fn data_directory_of_each_release_opens_intact() {
    let fixtures = Vec::from_iter(get_project_path("tests/fixtures").read_dir().unwrap());
    assert!(!fixtures.is_empty());
    for fixture in fixtures {
        let sandbox = Sandbox::new(WORKFLOW);
        sandbox.run_shell(&format!("tar -C .. -xf '{}'", fixture.unwrap().path().display()));
        let mut cluster = Cluster::start(
            sandbox,
            "retention: {logs: {age: 99y}, artifacts: {age: 99y}, caches: {age: 99y}}\nqueue-timeout: 99y",
        );
        cluster.admin_token = cluster.sandbox.read_file("token");

        assert!(
            cluster.run_client(&["secret", "list"]).assert_success().stdout.contains("PYPI_TOKEN")
        );
        assert_eq!(cluster.get_report("2")["status"], "queued");
        assert_data_intact(&cluster);
        let _runner = cluster.start_runner("three", "", &[]);
        assert_eq!(cluster.wait_for_run("2")["conclusion"], "success");
    }
}

#[test]
#[ignore = "writes the fixture of a new format to the file that FIXTURE names"]
fn write_data_directory_fixture() {
    let Ok(archive) = std::env::var("FIXTURE") else { return };
    let mut cluster = start_populated_cluster("");
    cluster.submit_run(&[]);
    let mut set_secret_command = cluster
        .build_command(&cluster.admin_token, &["secret", "set", "PYPI_TOKEN", "--repo=local/repo"]);
    run_command(
        set_secret_command
            .stdin(std::fs::File::open(cluster.sandbox.write_file("value", "example")).unwrap()),
    )
    .assert_success();
    cluster.stop_controller(rustix::process::Signal::TERM);
    cluster.sandbox.write_file("token", &cluster.admin_token);
    cluster.sandbox.run_shell(&format!("cd ..; tar --owner=0 --group=0 -caf '{archive}' token data/{{gridci.db*,secret.key,tls,blobs}}"));
}
