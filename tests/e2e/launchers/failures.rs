//! Tests failed launches: the job reports the reason, the launcher backs off, and it recovers when
//! the settings are corrected.

use super::kubelet::SECRETS_PATH;
use super::kubernetes::Kubernetes;
use super::slurm::Slurm;
use super::{Scheduler, configure_launcher, start_controller, wait_for_reason};
use crate::support::{Sandbox, collect_job_field, wait_until};

fn create_gpu_job_sandbox(labels: &str) -> Sandbox {
    Sandbox::new(&format!(
        "on: push\njobs:\n  test:\n    runs-on: [{labels}]\n    timeout-minutes: 30\n    steps: [run: 'true']"
    ))
}

fn build_launcher_keys(scheduler: &str) -> String {
    format!("max: 4, labels: [gpus=4], {scheduler}")
}

/// This test does not need Slurm, because the failure under test is that Slurm's commands cannot be
/// run.
#[test]
fn unreachable_cluster_is_reported_in_queued_job_reason() {
    let cluster = start_controller(
        create_gpu_job_sandbox("gpus=1"),
        &build_launcher_keys("slurm: { prefix: [/no/such/sudo] }"),
    );
    let run_id = cluster.submit_run(&[]);
    wait_for_reason(&cluster, &run_id, &["the launcher grid is failing: cannot run /no/such/sudo"]);

    let _host = cluster.start_runner("host", "", &[&cluster.sandbox.write_gpu_list(1)]);
    assert_eq!(collect_job_field(&cluster.wait_for_run(&run_id), "runner"), ["host"]);
}

#[test]
fn job_exceeding_launcher_capacity_reports_reason() {
    let cluster = start_controller(
        create_gpu_job_sandbox("gpus=5"),
        &build_launcher_keys("slurm: { prefix: [/no/such/sudo] }"),
    );
    wait_for_reason(
        &cluster,
        &cluster.submit_run(&[]),
        &["gpus=5; no launcher serves these labels"],
    );
}

#[test]
#[ignore = "starts Slurm"]
fn slurm_rejections_and_runner_failures_are_reported_with_backoff() {
    let Some(slurm) = Slurm::start() else { return };
    let mut cluster = start_controller(
        create_gpu_job_sandbox("gpus=1"),
        &build_launcher_keys(&slurm.build_settings("options: [--partition=typo]")),
    );
    let run_id = cluster.submit_run(&[]);
    wait_for_reason(&cluster, &run_id, &["has failed, and pauses for 10s", "invalid partition"]);

    configure_launcher(
        &mut cluster,
        &build_launcher_keys(&slurm.build_settings("options: [--time=48:00:00]")),
    );
    wait_for_reason(&cluster, &run_id, &["whose runner is pending", "(PartitionTimeLimit)"]);
    slurm.evict_job(&slurm.list_active_jobs()[0]);

    let output_flag = format!("--output={}", cluster.sandbox.get_path("slurm.log").display());
    let invalid_settings = format!("program: /no/gridci, options: [{output_flag}]");
    configure_launcher(
        &mut cluster,
        &build_launcher_keys(&slurm.build_settings(&invalid_settings)),
    );
    wait_for_reason(
        &cluster,
        &run_id,
        &["its runner never connected, and is failed as Slurm's job"],
    );
    cluster.sandbox.wait_for_text("slurm.log", "/no/gridci: No such file");

    configure_launcher(&mut cluster, &build_launcher_keys(&slurm.build_settings("")));
    assert_eq!(collect_job_field(&cluster.wait_for_run(&run_id), "conclusion"), ["success"]);
}

#[test]
#[ignore = "starts Kubernetes"]
fn kubernetes_rejections_and_runner_failures_are_reported_with_backoff() {
    let Some(kubernetes) = Kubernetes::start() else { return };
    let build_modified_keys = |old_text: &str, new_text: &str| {
        build_launcher_keys(&kubernetes.get_settings().replace(old_text, new_text))
    };
    let mut cluster = start_controller(
        create_gpu_job_sandbox("gpus=1"),
        &build_modified_keys("resources", "resourcez"),
    );
    let run_id = cluster.submit_run(&[]);
    wait_for_reason(
        &cluster,
        &run_id,
        &["has failed, and pauses for 10s", "unknown field", "resourcez"],
    );

    configure_launcher(&mut cluster, &build_modified_keys("gridci-runners", "gridci"));
    wait_for_reason(&cluster, &run_id, &["the launcher grid is failing", "403 Forbidden"]);

    let invalid_variable = r#""env":[{"name":"GRIDCI_LOG_LEVEL","value":"loud"}],"resources""#;
    configure_launcher(&mut cluster, &build_modified_keys(r#""resources""#, invalid_variable));
    wait_for_reason(&cluster, &run_id, &["its runner never connected", "invalid value 'loud'"]);

    configure_launcher(&mut cluster, &build_launcher_keys(&kubernetes.get_settings()));
    assert_eq!(collect_job_field(&cluster.wait_for_run(&run_id), "conclusion"), ["success"]);
}

#[test]
#[ignore = "starts Slurm"]
fn launched_runner_with_mismatched_gpus_is_stopped() {
    let Some(slurm) = Slurm::start() else { return };
    let cluster = start_controller(
        create_gpu_job_sandbox("gpu-arch=sm_100"),
        &build_launcher_keys(&slurm.get_settings()),
    );
    let run_id = cluster.submit_run(&[]);
    wait_for_reason(&cluster, &run_id, &["its runner lacks gpu-arch=sm_100 (its GPUs are sm_90)"]);
    cluster.run_client(&["cancel", &run_id]).assert_success();
    wait_until("Slurm has no job", || slurm.list_active_jobs().is_empty());
}

#[test]
#[ignore = "starts Kubernetes"]
fn manifests_admit_controller_pod_and_cancelled_jobs_delete_their_secrets() {
    let Some(kubernetes) = Kubernetes::start() else { return };
    let api = &kubernetes.api;
    wait_until("the controller's pod is admitted", || {
        api.get_object("api/v1/namespaces/gridci/pods/gridci-0").is_object()
    });
    let cluster = start_controller(
        create_gpu_job_sandbox("gpus=8"),
        &format!("max: 1, labels: [gpus=8], {}", kubernetes.get_settings()),
    );
    let run_id = cluster.submit_run(&[]);
    wait_for_reason(&cluster, &run_id, &["has no node yet", "Insufficient nvidia.com/gpu"]);
    assert_eq!(api.list_objects(SECRETS_PATH).len(), 1);

    cluster.run_client(&["cancel", &run_id]).assert_success();
    wait_until("the runner's Secret and pod are deleted", || {
        api.list_objects(SECRETS_PATH).is_empty()
            && !kubernetes.describe_jobs().contains("gridci-grid-")
    });
}
