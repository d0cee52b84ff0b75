//! Tests launchers against a real Slurm and a real Kubernetes control plane.

mod api_server;
mod failures;
mod kubelet;
mod kubernetes;
mod scenarios;
mod settings;
mod slurm;

use crate::support::{Cluster, Sandbox, collect_job_field, wait_until};

/// The operations that tests use to control and inspect Slurm or Kubernetes.
trait Scheduler {
    /// Returns the launcher's `slurm` or `kubernetes` key as one line of YAML.
    fn get_settings(&self) -> String;
    /// Enables or disables scheduling. While it is disabled, cluster jobs stay queued.
    fn set_schedulable(&self, is_schedulable: bool);
    /// Returns the names of the cluster jobs that have not ended.
    fn list_active_jobs(&self) -> Vec<String>;
    /// Returns the requested GPU count of each cluster job that the scheduler still lists.
    fn list_gpu_requests(&self) -> Vec<u32>;
    /// Returns all job details that the scheduler exposes to other users.
    fn describe_jobs(&self) -> String;
    fn read_token(&self, name: &str) -> String;
    /// Adds a cluster job `name` that never starts, based on the job `template_name`.
    fn add_job(&self, name: &str, template_name: &str);
    /// Terminates the cluster job `name`, as a preemption does.
    fn evict_job(&self, name: &str);
}

/// Starts a controller with the launcher `grid`, whose configuration includes `keys`.
fn start_controller(sandbox: Sandbox, keys: &str) -> Cluster {
    let mut cluster = Cluster::start_with_flags(sandbox, "", &["--tls"]);
    configure_launcher(&mut cluster, keys);
    cluster
}

fn configure_launcher(cluster: &mut Cluster, keys: &str) {
    let base_keys = format!("name: grid, url: '{}', runner-flags: [--label=extra]", cluster.url);
    cluster.sandbox.write_file("controller.yml", format!("launchers: [{{ {base_keys}, {keys} }}]"));
    cluster.restart_controller();
}

/// Waits until the reason of the first job of `run_id` contains all of `texts`, and returns that
/// reason.
#[track_caller]
fn wait_for_reason(cluster: &Cluster, run_id: &str, texts: &[&str]) -> String {
    let mut reason = String::new();
    wait_until(&format!("a job waits because of {texts:?}"), || {
        let latest_reason = collect_job_field(&cluster.get_report(run_id), "reason")[0].to_owned();
        if latest_reason != reason {
            eprintln!("{latest_reason}");
            reason = latest_reason;
        }
        std::thread::sleep(std::time::Duration::from_millis(200));
        texts.iter().all(|text| reason.contains(text))
    });
    reason
}
