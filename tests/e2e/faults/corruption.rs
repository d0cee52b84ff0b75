//! Tests runners whose state files are truncated or missing, or whose disk is full.

use serde_json::json;

use crate::support::images::{BUSYBOX_IMAGE, has_busybox};
use crate::support::{
    Cluster, Process, Sandbox, SmallDisk, has_dependency, is_running, run_command, wait_until,
};

const JOBS_DIRECTORY: &str = "../data/runners/one/jobs";

const WAITING_JOB: &str = "steps:
- run: echo >> $SANDBOX/starts
- run: echo waiting; until [ -e $SANDBOX/go ]; do sleep 0.05; done; seq 5000";

/// Kills the runner during a job (or just after it, if `has_ended`), runs `corruption_script` in
/// the job's directory, and restarts the runner. Returns the number of the attempt that succeeds.
fn run_with_corrupted_state(has_ended: bool, corruption_script: &str) -> u64 {
    let mut cluster = Cluster::start(Sandbox::with_job(WAITING_JOB), "");
    let rules = "containers: {engine: podman}";
    let runner = cluster.start_runner("one", rules, &[]);
    let run_id = cluster.submit_run(&[]);
    cluster.wait_for_log(&run_id, "[test] waiting\n");
    if has_ended {
        cluster.kill_controller();
        cluster.sandbox.write_file("go", "");
        wait_until("the job ends", || {
            !cluster
                .sandbox
                .run_shell(&format!("find {JOBS_DIRECTORY} -name end -size +0"))
                .is_empty()
        });
    }
    drop(runner);
    cluster
        .sandbox
        .run_shell(&format!("cd {JOBS_DIRECTORY}/*; {corruption_script}; touch $SANDBOX/go"));
    cluster.restart_controller();
    let _runner = cluster.start_runner("one", rules, &[]);

    let job = &cluster.wait_for_run(&run_id)["jobs"][0];
    assert_eq!(job["conclusion"], "success", "after `{corruption_script}`: {job}");
    assert!(
        cluster.get_logs(&run_id).contains("[test] 4999\n[test] 5000\n"),
        "after `{corruption_script}`"
    );
    assert_eq!(job["attempt"], cluster.sandbox.read_file("starts").len());
    job["attempt"].as_u64().unwrap()
}

#[test]
fn finished_job_of_killed_runner_is_accepted_only_if_files_are_intact() {
    assert_eq!(run_with_corrupted_state(true, "true"), 1);
    for file in ["log", "reports", "end"] {
        assert_eq!(run_with_corrupted_state(true, &format!("truncate -s -3 {file}")), 2, "{file}");
    }
}

#[test]
fn job_is_retried_after_power_loss_corrupts_its_directory() {
    for corruption_script in [": > reports", "rm *", "touch ../stray; rm -r $PWD"] {
        assert_eq!(run_with_corrupted_state(false, corruption_script), 2, "{corruption_script}");
    }
}

/// Kills `runner` and its supervisor processes, which would otherwise clean up its jobs.
fn kill_with_supervisors(sandbox: &Sandbox, runner: Process) {
    let pid = runner.0.id();
    sandbox.run_shell(&format!("kill -STOP {pid}; kill -9 $(cat /proc/{pid}/task/*/children)"));
}

#[test]
fn stale_container_is_removed_before_runner_connects_without_job_state() {
    if !has_busybox() {
        return;
    }
    let job = format!(
        "container: {BUSYBOX_IMAGE}\nsteps: [run: 'echo id ${{{{ job.container.id }}}}; sleep 600']"
    );
    let cluster = Cluster::start(Sandbox::with_job(&job), "");
    let sandbox = &cluster.sandbox;
    let engine =
        sandbox.write_file("podman", "#!/bin/sh\n[ ! -e $SANDBOX/down ] && exec podman \"$@\"");
    sandbox.run_shell("chmod +x ../podman");
    let rules = format!("containers: {{engine: {engine}}}");
    for corruption_script in ["rm -r *", "touch $SANDBOX/down"] {
        let runner = cluster.start_runner("one", &rules, &[]);
        let run_id = cluster.submit_run(&[]);
        cluster.wait_for_log(&run_id, "[test] id ");
        let logs = cluster.get_logs(&run_id);
        let container_id = logs.lines().find_map(|line| line.strip_prefix("[test] id ")).unwrap();
        let has_container = || {
            run_command(sandbox.build_command("podman").args(["container", "exists", container_id]))
                .exit_code
                == 0
        };
        kill_with_supervisors(sandbox, runner);
        cluster.run_client(&["cancel", &run_id, "--force"]).assert_success();
        sandbox.run_shell(&format!("cd {JOBS_DIRECTORY}/{run_id}-*; {corruption_script}"));
        assert!(has_container());

        let mut restart_command =
            sandbox.build_gridci_command(&["runner", "--name=one", "--config=../one.yml"]);
        let _restarted_runner = sandbox.spawn_process("again", &mut restart_command);
        if sandbox.get_path("down").exists() {
            sandbox.wait_for_text("again.err", "taking no jobs until the containers of job");
            assert!(has_container() && !sandbox.read_file("again.err").contains("connected to"));
            sandbox.run_shell("rm ../down");
        }
        sandbox.wait_for_text("again.err", "connected to");
        assert!(!has_container(), "after `{corruption_script}`");
        assert_eq!(cluster.wait_for_run(&run_id)["conclusion"], "cancelled");
    }
}

#[test]
fn stale_cgroup_is_emptied_before_runner_connects_without_job_state() {
    let job = "steps: [run: '[ -e $SANDBOX/pid ] || { echo $$ > $SANDBOX/pid; exec sleep 600; }']";
    let cluster = Cluster::start(Sandbox::with_job(job), "");
    let Some(gpus) = cluster.sandbox.create_gpu_devices("nvidia", 1) else { return };
    let start_runner = || cluster.start_runner("one", "containers: {engine: podman}", &[&gpus]);
    let runner = start_runner();
    if !has_dependency(
        "cgroups of version 2",
        cluster.describe_runner("one")["isolation"] == "cgroup",
    ) {
        return;
    }
    let run_id = cluster.submit_run(&[]);
    cluster.sandbox.wait_for_text("pid", "\n");
    kill_with_supervisors(&cluster.sandbox, runner);
    cluster.sandbox.run_shell(&format!("rm {JOBS_DIRECTORY}/*/*"));
    assert!(is_running(&cluster.sandbox.read_file("pid")));

    let _runner = start_runner();
    assert!(!is_running(&cluster.sandbox.read_file("pid")));
    assert_eq!(cluster.wait_for_run(&run_id)["conclusion"], "success");
}

#[test]
fn log_that_fills_runner_disk_fails_only_its_job() {
    let job = "steps: [run: 'seq ${{ vars.LINES }}']";
    let cluster = Cluster::start(Sandbox::with_job(job), "");
    let sandbox = &cluster.sandbox;
    let Some(_disk) = SmallDisk::mount(sandbox.get_path("data/runners/one/jobs"), 1) else {
        return;
    };
    let _runner = cluster.start_runner("one", "", &[]);

    let job = &cluster.submit_and_wait(&["--var=LINES=400000"]).assert_exit_code(1).parse_json()["jobs"]
        [0];
    let reason = job["reason"].as_str().unwrap();
    assert!(reason.contains("the runner cannot write the job's log: No space left"), "{job}");
    let log = cluster.run_client(&["logs", "1", "test"]).assert_success().stdout;
    let numbers = Vec::from_iter(log.lines().filter_map(|line| line.parse::<usize>().ok()));
    assert!(numbers.len() > 1000 && numbers.iter().copied().eq(1..=numbers.len()));
    cluster.submit_and_wait(&["--var=LINES=1000"]).assert_success();

    // If the disk has no space to start a job, the job is retried on another runner.
    wait_until("the job directories are removed", || {
        sandbox.run_shell(&format!("ls {JOBS_DIRECTORY}")).is_empty()
    });
    sandbox.run_shell(&format!("cat /dev/zero > {JOBS_DIRECTORY}/ballast || true"));
    let _other_runner = cluster.start_runner("other", "", &["--label=less-likely"]);
    let job = &cluster.submit_and_wait(&["--var=LINES=1"]).assert_success().parse_json()["jobs"][0];
    assert_eq!(json!([job["runner"], job["attempt"]]), json!(["other", 2]));
    assert!(job["retries"][0].as_str().unwrap().contains("one cannot write to"), "{job}");
}
