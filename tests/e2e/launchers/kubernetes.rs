//! A Kubernetes cluster with the manifests of `packaging/kubernetes` applied. The launcher uses
//! their settings and RBAC permissions.

use std::sync::Arc;

use reqwest::Method;
use serde_json::{Value, json};

use super::Scheduler;
use super::api_server::ApiServer;
use super::kubelet::{FakeKubelet, PODS_PATH, expect_str, get_gpu_limit, read_secret};
use crate::support::{get_project_path, wait_until};

const JOBS_PATH: &str = "apis/batch/v1/namespaces/gridci-runners/jobs";

pub struct Kubernetes {
    _kubelet: FakeKubelet,
    pub api: Arc<ApiServer>,
}

impl Kubernetes {
    pub fn start() -> Option<Self> {
        let api = Arc::new(ApiServer::start()?);
        let manifests = get_project_path("packaging/kubernetes");
        api.run_kubectl(&format!(
            "apply --validate=strict --warnings-as-errors -k {}",
            manifests.display()
        ));
        api.run_kubectl("create token gridci --namespace=gridci > token");
        wait_until("the default service account exists", || {
            api.get_object("api/v1/namespaces/gridci-runners/serviceaccounts/default").is_object()
        });
        Some(Self { _kubelet: FakeKubelet::start(api.clone()), api })
    }

    pub fn read_packaged_settings(&self) -> String {
        let config_maps = self.api.list_objects("api/v1/namespaces/gridci/configmaps");
        config_maps.iter().find_map(|map| map["data"]["settings.yml"].as_str()).unwrap().to_owned()
    }
}

impl Scheduler for Kubernetes {
    fn get_settings(&self) -> String {
        let packaged_settings: Value =
            serde_yaml::from_str(&self.read_packaged_settings()).unwrap();
        let mut launcher_settings = packaged_settings["launchers"][0]["kubernetes"].clone();
        launcher_settings["server"] = json!(self.api.url);
        launcher_settings["token-file"] = json!(self.api.sandbox.get_path("repo/token"));
        launcher_settings["ca-file"] = json!(self.api.sandbox.get_path("repo/apiserver.crt"));
        format!("kubernetes: {launcher_settings}")
    }

    fn set_schedulable(&self, is_schedulable: bool) {
        let patch = json!({ "spec": { "unschedulable": !is_schedulable } });
        self.api.send_request(Method::PATCH, "api/v1/nodes/node", Some(patch));
    }

    fn list_active_jobs(&self) -> Vec<String> {
        let jobs = self.api.list_objects(JOBS_PATH);
        let is_active = |job: &&Value| {
            ["succeeded", "failed"].iter().all(|counter_name| job["status"][counter_name].is_null())
        };
        jobs.iter()
            .filter(is_active)
            .map(|job| expect_str(&job["metadata"]["name"]).into())
            .collect()
    }

    fn list_gpu_requests(&self) -> Vec<u32> {
        let get_job_gpu_limit =
            |job: &Value| get_gpu_limit(&job["spec"]["template"]["spec"]["containers"][0]);
        self.api.list_objects(JOBS_PATH).iter().map(get_job_gpu_limit).collect()
    }

    fn describe_jobs(&self) -> String {
        format!("{}{}", self.api.get_object(JOBS_PATH), self.api.get_object(PODS_PATH))
    }

    fn read_token(&self, name: &str) -> String {
        wait_until("the Secret exists", || read_secret(&self.api, name, "token").is_some());
        read_secret(&self.api, name, "token").unwrap()
    }

    fn add_job(&self, name: &str, template_name: &str) {
        let template_job = self.api.get_object(&format!("{JOBS_PATH}/{template_name}"));
        let launcher_label = &template_job["metadata"]["labels"]["gridci/launcher"];
        let is_same_launcher = name.contains(expect_str(launcher_label));
        let labels = json!({ "gridci/launcher": if is_same_launcher { expect_str(launcher_label) } else { "other" }, "gridci/launch": name });
        let job = json!({
            "metadata": { "name": name, "labels": labels },
            "spec": { "suspend": true, "template": { "spec": template_job["spec"]["template"]["spec"] } },
        });
        self.api.send_request(Method::POST, JOBS_PATH, Some(job));
    }

    fn evict_job(&self, name: &str) {
        self.api.send_request(
            Method::DELETE,
            &format!("{PODS_PATH}?labelSelector=job-name={name}"),
            None,
        );
    }
}
