//! Scenarios that run against both Slurm and Kubernetes.

use std::fs;

use itertools::Itertools;
use serde_json::json;

use super::kubernetes::Kubernetes;
use super::slurm::Slurm;
use super::{Scheduler, configure_launcher, start_controller, wait_for_reason};
use crate::support::{Cluster, Sandbox, collect_job_field, get_jobs, run_command, wait_until};

macro_rules! define_scheduler_tests {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            #[test]
            #[ignore = "starts Slurm"]
            fn slurm() {
                super::Slurm::start().inspect(|slurm| super::$scenario(slurm));
            }

            #[test]
            #[ignore = "starts Kubernetes"]
            fn kubernetes() {
                super::Kubernetes::start().inspect(|kubernetes| super::$scenario(kubernetes));
            }
        }
    )*};
}

define_scheduler_tests!(
    matrix_gets_requested_gpus_and_releases_all_resources,
    runner_limit_is_enforced_and_cancellation_frees_capacity,
    launch_token_is_hidden_and_single_use,
    restart_keeps_required_jobs_and_deletes_orphans,
    evicted_job_is_retried_immediately,
);

/// Starts a controller whose launcher runs at most `max_runners` runners. Each of the workflow's
/// `cells` prints `running` and blocks until the file `go` exists.
fn start_with_blocking_jobs(scheduler: &dyn Scheduler, cells: &str, max_runners: usize) -> Cluster {
    let sandbox = Sandbox::with_job(&format!(
        "strategy: {{ matrix: {{ cell: {cells} }} }}
steps:
  - run: env; echo running; until [ -e '${{{{ vars.GO }}}}' ]; do sleep 0.1; done"
    ));
    start_controller(sandbox, &format!("max: {max_runners}, {}", scheduler.get_settings()))
}

fn submit_blocking_run(cluster: &Cluster) -> String {
    cluster.submit_run(&[&format!("--var=GO={}", cluster.sandbox.get_path("go").display())])
}

#[track_caller]
fn wait_for_active_jobs(scheduler: &dyn Scheduler, count: usize) -> Vec<String> {
    wait_until(&format!("the cluster has {count} jobs"), || {
        scheduler.list_active_jobs().len() == count
    });
    scheduler.list_active_jobs()
}

#[track_caller]
fn wait_for_cleanup(scheduler: &dyn Scheduler, cluster: &Cluster) {
    wait_for_active_jobs(scheduler, 0);
    wait_until("all runners are removed", || {
        cluster.run_client(&["runners", "--json"]).parse_json() == json!([])
    });
    wait_until("all launch tokens are removed", || {
        !cluster.sandbox.run_gridci(&["token", "list"]).assert_success().stdout.contains("launch:")
    });
}

fn matrix_gets_requested_gpus_and_releases_all_resources(scheduler: &dyn Scheduler) {
    let sandbox = Sandbox::new(
        r#"
on: push
jobs:
  build:
    runs-on: [self-hosted, big]
    steps:
      - uses: actions/checkout@v4
      - run: cp .github/workflows/ci.yml wheel; test -z "$CUDA_VISIBLE_DEVICES"
      - { uses: actions/upload-artifact@v4, with: { name: wheel, path: wheel } }
  test:
    needs: build
    strategy: { matrix: { gpus: [1, 2], python: [a, b, c] } }
    runs-on: [self-hosted, "gpus=${{ matrix.gpus }}", gpu-arch=sm_90, cpus=1, memory=1GiB]
    steps:
      - { uses: actions/download-artifact@v4, with: { name: wheel } }
      - run: |
          grep -q jobs wheel
          cd '${{ vars.TAKEN }}'
          set -- ${CUDA_VISIBLE_DEVICES//,/ }
          test $# = ${{ matrix.gpus }}
          mkdir "$@"; sleep 1; rmdir "$@"
"#,
    );
    let lock_directory_flag = format!("--var=TAKEN={}", sandbox.get_path("").display());
    let keys = format!("max: 4, labels: [big, gpus=4], {}", scheduler.get_settings());
    let cluster = start_controller(sandbox, &keys);

    let report = cluster.wait_for_run(&cluster.submit_run(&[&lock_directory_flag]));

    assert_eq!(collect_job_field(&report, "conclusion"), ["success"; 7], "{report:#}");
    assert!(collect_job_field(&report, "runner").iter().all_unique());
    assert_eq!(
        scheduler.list_gpu_requests().into_iter().sorted().collect_vec(),
        [0, 1, 1, 1, 2, 2, 2]
    );
    wait_for_cleanup(scheduler, &cluster);
}

fn runner_limit_is_enforced_and_cancellation_frees_capacity(scheduler: &dyn Scheduler) {
    scheduler.set_schedulable(false);
    let cluster = start_with_blocking_jobs(scheduler, "[1, 2, 3, 4, 5]", 2);
    let run_id = submit_blocking_run(&cluster);
    wait_for_reason(&cluster, &run_id, &["waiting for the launcher grid, whose runner "]);
    wait_for_active_jobs(scheduler, 2);
    cluster.run_client(&["cancel", &run_id]).assert_success();
    wait_for_cleanup(scheduler, &cluster);

    let initial_job_count = scheduler.list_gpu_requests().len();
    scheduler.set_schedulable(true);
    let run_id = submit_blocking_run(&cluster);
    wait_until("two jobs run and the other three report the launcher limit", || {
        let is_capped = |reason: &&str| reason.contains("grid, which is at its limit of 2");
        collect_job_field(&cluster.get_report(&run_id), "reason")
            .into_iter()
            .filter(is_capped)
            .count()
            == 3
    });
    assert_eq!(scheduler.list_gpu_requests().len(), initial_job_count + 2);

    cluster.run_client(&["cancel", &run_id]).assert_success();
    assert_eq!(collect_job_field(&cluster.wait_for_run(&run_id), "conclusion"), ["cancelled"; 5]);
    wait_for_cleanup(scheduler, &cluster);
}

fn launch_token_is_hidden_and_single_use(scheduler: &dyn Scheduler) {
    scheduler.set_schedulable(false);
    let cluster = start_with_blocking_jobs(scheduler, "[1]", 1);
    let run_id = submit_blocking_run(&cluster);
    let name = wait_for_active_jobs(scheduler, 1).remove(0);
    let token = scheduler.read_token(&name);
    let secret = &token.strip_prefix("gridci_runner_").unwrap()[..32];

    // If a runner could use the launch token directly as its credential, the token would never be
    // consumed.
    let credential = json!({ "url": cluster.url, "token": token, "joined_with": "" });
    cluster.sandbox.write_file("data/runners/direct/credential", credential.to_string());
    cluster
        .sandbox
        .run_gridci(&["runner", "--name=direct"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["must be exchanged for a credential"]);

    scheduler.set_schedulable(true);
    cluster.wait_for_log(&run_id, "] running");

    let processes = fs::read_dir("/proc").unwrap().flatten();
    let lines =
        processes.filter_map(|process| fs::read_to_string(process.path().join("cmdline")).ok());
    let lines = lines.filter(|line| line.contains(&name)).join("\n");
    let description = scheduler.describe_jobs();
    assert!(lines.contains("--label=extra") && description.contains(&name));
    for text in
        [lines, description, cluster.get_logs(&run_id), cluster.sandbox.read_file("controller.err")]
    {
        assert!(!text.contains(secret), "{text}");
    }
    run_command(&mut cluster.build_command(&token, &["runner", "--name=second"]))
        .assert_exit_code(2)
        .assert_stderr_contains(&["rejected this runner"]);

    cluster.sandbox.write_file("go", "");
    assert_eq!(collect_job_field(&cluster.wait_for_run(&run_id), "runner"), [name]);
    wait_for_cleanup(scheduler, &cluster);
}

fn restart_keeps_required_jobs_and_deletes_orphans(scheduler: &dyn Scheduler) {
    let mut cluster = start_with_blocking_jobs(scheduler, "[1]", 3);
    let running_run = submit_blocking_run(&cluster);
    cluster.wait_for_log(&running_run, "] running");
    scheduler.set_schedulable(false);
    let queued_run = submit_blocking_run(&cluster);
    wait_for_reason(&cluster, &queued_run, &["whose runner"]);
    let required_jobs = wait_for_active_jobs(scheduler, 2);

    cluster.kill_controller();
    let orphan = format!("{}-orphan", required_jobs[0].rsplit_once('-').unwrap().0);
    let foreign_job = "gridci-grid-othersite-job".to_owned();
    [&orphan, &foreign_job].into_iter().for_each(|name| scheduler.add_job(name, &required_jobs[0]));
    wait_for_active_jobs(scheduler, 4);
    configure_launcher(&mut cluster, &format!("max: 3, {}", scheduler.get_settings()));
    wait_until("the orphaned job is deleted", || !scheduler.list_active_jobs().contains(&orphan));

    scheduler.set_schedulable(true);
    cluster.sandbox.write_file("go", "");
    for run_id in [running_run, queued_run] {
        let report = cluster.wait_for_run(&run_id);
        let job = &get_jobs(&report)[0];
        assert!(job["conclusion"] == "success" && job["attempt"] == 1, "{job}");
        assert!(required_jobs.iter().any(|name| job["runner"] == **name), "{job}");
    }
    assert_eq!(wait_for_active_jobs(scheduler, 1), [foreign_job]);
}

/// The lease timeout exceeds this test's timeout, so the retry cannot be caused by lease expiry.
fn evicted_job_is_retried_immediately(scheduler: &dyn Scheduler) {
    let cluster = start_with_blocking_jobs(scheduler, "[1]", 1);
    let run_id = submit_blocking_run(&cluster);
    cluster.wait_for_log(&run_id, "] running");
    scheduler.evict_job(&scheduler.list_active_jobs()[0]);
    wait_until("the second attempt is created", || {
        get_jobs(&cluster.get_report(&run_id))[0]["attempt"] == 2
    });

    wait_until("the second attempt starts", || {
        get_jobs(&cluster.get_report(&run_id))[0]["steps"][0].is_object()
    });
    let name = format!("--name={}", collect_job_field(&cluster.get_report(&run_id), "runner")[0]);
    let runner = run_command(cluster.sandbox.build_command("pgrep").args(["-of", "--", &name]))
        .assert_success();
    cluster.sandbox.run_shell(&format!("kill -9 {}", runner.stdout));
    wait_until("the third attempt is created", || {
        get_jobs(&cluster.get_report(&run_id))[0]["attempt"] == 3
    });
    assert!(!scheduler.describe_jobs().contains("gridci_runner_"));

    cluster.sandbox.write_file("go", "");
    assert_eq!(collect_job_field(&cluster.wait_for_run(&run_id), "conclusion"), ["success"]);
    wait_for_cleanup(scheduler, &cluster);
}
