//! Tests that git object storage grows only by the changed content, and that retention deletes
//! unused objects.

use crate::support::{Cluster, Sandbox, SharedStorage, WORKFLOW, run_command, wait_until};

const CHECKOUT_JOB: &str = "steps: [uses: actions/checkout@v4, run: wc -c < large]";
const LARGE_FILE_KIB: u64 = 2048;
const WRITE_LARGE_FILE_SCRIPT: &str = "head -c 2M /dev/urandom > large";

/// Returns the size of the packs below `directory`, in multiples of the large file's size.
fn count_copies(sandbox: &Sandbox, directory: &str) -> u64 {
    let script = format!("find ../{directory} -name '*.pack' -exec cat {{}} + | wc -c");
    sandbox.run_shell(&script).parse::<u64>().unwrap() / 1024 / LARGE_FILE_KIB
}

fn submit_shallow_clone(cluster: &Cluster, depth: u32) {
    cluster.sandbox.run_shell(&format!(
        "echo $RANDOM >> version; git add -A; git commit -qm next
        rm -rf ../clone; git clone -q --depth={depth} file://$PWD ../clone/repo"
    ));
    let mut submit_command =
        cluster.build_command(&cluster.admin_token, &["submit", WORKFLOW, "--wait"]);
    run_command(submit_command.current_dir(cluster.sandbox.get_path("clone/repo")))
        .assert_success();
}

#[test]
fn shallow_clones_and_repeated_snapshots_store_unchanged_file_once() {
    let cluster = Cluster::start(Sandbox::with_job(CHECKOUT_JOB), "");
    let (sandbox, _runner) = (&cluster.sandbox, cluster.start_runner("host", "", &[]));
    let get_copies = || ["data/blobs", "data/runners"].map(|path| count_copies(sandbox, path));
    sandbox.run_shell(WRITE_LARGE_FILE_SCRIPT);
    [1, 1, 2, 1].into_iter().for_each(|depth| submit_shallow_clone(&cluster, depth));
    assert_eq!(get_copies(), [1, 1]);

    cluster.submit_and_wait(&[]).assert_success();
    let [controller_copies, runner_copies] = get_copies();
    sandbox.run_shell(WRITE_LARGE_FILE_SCRIPT);
    for _ in 0..3 {
        sandbox.run_shell("echo edit >> version");
        cluster.submit_and_wait(&[]).assert_success();
    }
    assert_eq!(get_copies(), [controller_copies + 1, runner_copies + 1]);
}

/// Submits three runs with different versions of the large file, deletes run 2, and waits for
/// garbage collection.
fn delete_run_and_collect_garbage(cluster: &mut Cluster) {
    let runner = cluster.start_runner("host", "", &[]);
    for is_shallow in [true, false, false] {
        cluster.sandbox.run_shell(WRITE_LARGE_FILE_SCRIPT);
        match is_shallow {
            true => submit_shallow_clone(cluster, 1),
            false => drop(cluster.submit_and_wait(&[]).assert_success()),
        }
    }
    drop(runner);
    cluster.run_client(&["delete", "2"]).assert_success();
    cluster.restart_controller();
    cluster.sandbox.wait_for_text("controller.err", "removed the unused git objects of local/repo");
}

fn assert_sources_available(cluster: &Cluster) {
    let _runner = cluster.start_runner("new", "", &["--data-dir=../new-host"]);
    for run_id in ["1", "3"] {
        cluster
            .run_client(&["rerun", run_id, "--wait"])
            .assert_success()
            .assert_stderr_contains(&["] 2097152"]);
    }
}

#[test]
fn retention_removes_only_objects_of_deleted_and_expired_runs() {
    let mut cluster = Cluster::start(Sandbox::with_job(CHECKOUT_JOB), "");
    delete_run_and_collect_garbage(&mut cluster);
    assert_eq!(count_copies(&cluster.sandbox, "data/blobs"), 2);
    assert_sources_available(&cluster);

    cluster.sandbox.run_shell("echo 'retention: {logs: {age: 1ms}}' >> ../controller.yml");
    cluster.restart_controller();
    cluster.sandbox.wait_for_text("controller.err", "removed the unused git objects");
    assert_eq!(count_copies(&cluster.sandbox, "data/blobs"), 0);
    cluster
        .run_client(&["rerun", "1"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["retention has removed its code"]);

    let _runner = cluster.start_runner("host", "disk: {mirror-age: 1ms}", &[]);
    wait_until("the mirror is removed", || count_copies(&cluster.sandbox, "data/runners") == 0);
    cluster.submit_and_wait(&[]).assert_success();
}

#[test]
fn garbage_collection_replaces_packs_in_bucket() {
    let Some(storage) = SharedStorage::start() else { return };
    let mut cluster = Cluster::start(Sandbox::with_job(CHECKOUT_JOB), "");
    cluster.kill_controller();
    storage.migrate_sandbox(&mut cluster.sandbox);
    cluster.restart_controller();
    delete_run_and_collect_garbage(&mut cluster);

    cluster.run_client(&["backup", "../backup"]).assert_success();
    assert_eq!(count_copies(&cluster.sandbox, "backup"), 2);
    cluster.sandbox.run_shell("rm -r ../data/spool/git");
    assert_sources_available(&cluster);
}

#[test]
fn format_8_shallow_store_is_migrated_on_first_use() {
    let cluster = Cluster::start(Sandbox::with_job(CHECKOUT_JOB), "");
    cluster.sandbox.run_shell(WRITE_LARGE_FILE_SCRIPT);
    let runner = cluster.start_runner("host", "", &[]);
    submit_shallow_clone(&cluster, 1);
    drop(runner);
    cluster.sandbox.run_shell(
        r#"name=$(printf 'local/repo\n%s' $(git rev-parse HEAD) | sha256sum | head -c 32)
        cd ../data/blobs/git; mv * $name; mv $name/boundaries/*/shallow $name; rm -r $name/boundaries"#,
    );

    let _runner = cluster.start_runner("new", "", &["--data-dir=../new-host"]);
    cluster.run_client(&["rerun", "1", "--wait"]).assert_success();
    assert_eq!(count_copies(&cluster.sandbox, "data/blobs"), 1);
}
