//! A fake kubelet that runs each pod's command as a local process and reports its status. It
//! ignores images, mounts and resource limits, and assigns GPUs through `CUDA_VISIBLE_DEVICES`.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use itertools::Itertools;
use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::api_server::ApiServer;
use crate::support::Process;

pub const PODS_PATH: &str = "api/v1/namespaces/gridci-runners/pods";
pub const SECRETS_PATH: &str = "api/v1/namespaces/gridci-runners/secrets";
const GPU_COUNT: usize = 4;

/// Handle of the fake kubelet's thread. Dropping it stops the thread and kills its pods.
pub struct FakeKubelet(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

struct Node {
    api: Arc<ApiServer>,
    /// Running containers, by pod name.
    containers: HashMap<String, Container>,
}

struct Container {
    process: Process,
    gpus: Vec<usize>,
    is_stopping: bool,
}

pub fn expect_str(value: &Value) -> &str {
    value.as_str().unwrap()
}

pub fn get_gpu_limit(container: &Value) -> u32 {
    container["resources"]["limits"]["nvidia.com/gpu"]
        .as_str()
        .map_or(0, |count| count.parse().unwrap())
}

/// Returns the decoded value of `key` in the Secret `name`, or `None` if the Secret does not exist.
pub fn read_secret(api: &ApiServer, name: &str, key: &str) -> Option<String> {
    let secret = api.get_object(&format!("{SECRETS_PATH}/{name}"));
    Some(api.sandbox.run_shell(&format!("base64 -d <<< {}", secret["data"][key].as_str()?)))
}

impl FakeKubelet {
    pub fn start(api: Arc<ApiServer>) -> Self {
        api.sandbox.add_fake_gpus(GPU_COUNT);
        let capacity =
            json!({ "cpu": "64", "memory": "256Gi", "pods": "100", "nvidia.com/gpu": GPU_COUNT });
        let node = json!({ "metadata": { "name": "node" }, "status": { "capacity": capacity } });
        api.send_request(Method::POST, "api/v1/nodes", Some(node));
        let (stop_sender, stop_receiver) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            let mut node = Node { api, containers: HashMap::new() };
            while stop_receiver.recv_timeout(Duration::from_millis(200))
                == Err(RecvTimeoutError::Timeout)
            {
                for pod in
                    node.api.list_objects(&format!("{PODS_PATH}?fieldSelector=spec.nodeName=node"))
                {
                    node.reconcile_pod(&pod);
                }
            }
        });
        Self(Some((stop_sender, thread)))
    }
}

impl Drop for FakeKubelet {
    fn drop(&mut self) {
        let (stop_sender, thread) = self.0.take().unwrap();
        drop(stop_sender);
        assert!(thread.join().is_ok() || std::thread::panicking());
    }
}

impl Node {
    fn reconcile_pod(&mut self, pod: &Value) {
        let name = expect_str(&pod["metadata"]["name"]);
        let is_deleted = pod["metadata"]["deletionTimestamp"].is_string();
        match self.containers.get_mut(name) {
            Some(container) => match container.process.0.try_wait().unwrap() {
                Some(status) => self.finish_pod(pod, name, status.code().unwrap_or(137)),
                None if is_deleted && !container.is_stopping => {
                    container.is_stopping = true;
                    container.process.send_signal(Signal::TERM);
                }
                None => {}
            },
            None if is_deleted => {
                self.api.send_request(
                    Method::DELETE,
                    &format!("{PODS_PATH}/{name}?gracePeriodSeconds=0"),
                    None,
                );
            }
            None if pod["status"]["phase"] == "Pending" => self.start_pod(pod, name),
            None => {}
        }
    }

    fn start_pod(&mut self, pod: &Value, name: &str) {
        let (container, sandbox) = (&pod["spec"]["containers"][0], &self.api.sandbox);
        assert_eq!(container["command"], json!(["gridci"]));
        let mut command = sandbox.build_gridci_command(
            &container["args"].as_array().unwrap().iter().map(expect_str).collect_vec(),
        );
        for variable in container["env"].as_array().unwrap() {
            let source = &variable["valueFrom"]["secretKeyRef"];
            let literal_value = variable["value"].as_str().map(str::to_owned);
            let value = literal_value.or_else(|| {
                read_secret(&self.api, expect_str(&source["name"]), expect_str(&source["key"]))
            });
            let Some(value) = value else { return };
            command.env(expect_str(&variable["name"]), value);
        }
        let is_free = |gpu: &usize| {
            self.containers.values().all(|other_container| !other_container.gpus.contains(gpu))
        };
        let gpus =
            (0..GPU_COUNT).filter(is_free).take(get_gpu_limit(container) as usize).collect_vec();
        command.env("CUDA_VISIBLE_DEVICES", gpus.iter().join(","));
        let process =
            sandbox.spawn_process(name, command.env("GRIDCI_DATA_DIR", sandbox.get_path(name)));
        self.containers.insert(name.into(), Container { process, gpus, is_stopping: false });
        self.report_status(pod, "Running", json!({ "running": {} }));
    }

    fn finish_pod(&mut self, pod: &Value, name: &str, exit_code: i32) {
        self.containers.remove(name);
        let (phase, reason) =
            if exit_code == 0 { ("Succeeded", "Completed") } else { ("Failed", "Error") };
        let message = self.api.sandbox.read_file(&format!("{name}.err"));
        let terminated_state =
            json!({ "exitCode": exit_code, "reason": reason, "message": message });
        self.report_status(pod, phase, json!({ "terminated": terminated_state }));
    }

    fn report_status(&self, pod: &Value, phase: &str, state: Value) {
        let container = json!({ "name": pod["spec"]["containers"][0]["name"], "state": state });
        let status = json!({ "status": { "phase": phase, "containerStatuses": [container] } });
        let path = format!("{PODS_PATH}/{}/status", expect_str(&pod["metadata"]["name"]));
        self.api.send_request(Method::PATCH, &path, Some(status));
    }
}
