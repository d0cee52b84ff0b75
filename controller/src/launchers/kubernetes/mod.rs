//! Launches runners as Kubernetes Jobs, each with a Secret that contains its token.

mod api;
mod job;

use std::collections::HashMap;
use std::path::PathBuf;

use http::Method;
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use self::api::ApiClient;
use super::backend::{ClusterJobState, ClusterJobStatus, ClusterJobStatuses, LaunchSpec};
use super::error::{BackendError, InvalidSetting};

/// The API group path and the collection name of each kind of object.
const JOBS: (&str, &str) = ("apis/batch/v1", "jobs");
const PODS: (&str, &str) = ("api/v1", "pods");
const SECRETS: (&str, &str) = ("api/v1", "secrets");

/// Labels on each Job and pod: the launcher id and the launch name.
const LAUNCHER_LABEL: &str = "gridci/launcher";
const LAUNCH_LABEL: &str = "gridci/launch";

/// Container waiting reasons that occur during a normal start, e.g. while the image is pulled.
const NORMAL_WAITING_REASONS: [&str; 2] = ["ContainerCreating", "PodInitializing"];

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    namespace: String,
    image: String,
    gpu_resource: Option<String>,
    #[serde(default)]
    pod: PodTemplate,
    /// `server`, `token_file` and `ca_file` default to the in-cluster configuration of the
    /// controller's pod.
    server: Option<String>,
    token_file: Option<PathBuf>,
    ca_file: Option<PathBuf>,
}

/// A pod template whose first container is the runner. The API server validates the contents.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct PodTemplate {
    metadata: Map<String, Value>,
    spec: Map<String, Value>,
}

pub struct Kubernetes {
    settings: Settings,
    launcher_id: String,
    api: ApiClient,
}

impl Kubernetes {
    pub fn open(settings: &Settings, launcher_id: &str) -> Result<Self, InvalidSetting> {
        let namespace = &settings.namespace;
        let is_valid_char = |character: char| character.is_ascii_alphanumeric() || character == '-';
        if namespace.is_empty() || !namespace.chars().all(is_valid_char) {
            return Err(InvalidSetting::Namespace(namespace.clone()));
        }
        Ok(Self {
            api: ApiClient::open(settings)?,
            settings: settings.clone(),
            launcher_id: launcher_id.into(),
        })
    }

    async fn list_owned_objects(&self, kind: (&str, &str)) -> Result<Vec<Value>, BackendError> {
        let query = format!("?labelSelector={LAUNCHER_LABEL}%3D{}", self.launcher_id);
        let mut list = self.api.send_request(Method::GET, kind, &query, None).await?;
        let items = list.get_mut("items").map(Value::take).unwrap_or_default();
        serde_json::from_value(items).map_err(BackendError::InvalidList)
    }

    pub async fn start_job(&self, spec: &LaunchSpec) -> Result<(), BackendError> {
        let job = job::build_manifest(&self.settings, &self.launcher_id, spec);
        let job =
            self.api.send_request(Method::POST, JOBS, "?fieldValidation=Strict", Some(job)).await?;
        // Creates the Secret after the Job, so that it always has an owner and is garbage-collected
        // with the Job.
        let owner = json!({
            "apiVersion": "batch/v1", "kind": "Job", "name": spec.name, "uid": job["metadata"]["uid"],
        });
        let secret = json!({
            "metadata": { "name": spec.name, "ownerReferences": [owner] },
            "immutable": true,
            "stringData": { "token": spec.token },
        });
        let create_result = self.api.send_request(Method::POST, SECRETS, "", Some(secret)).await;
        if create_result.is_err() {
            let _ = self.remove_job(&spec.name).await;
        }
        create_result.map(drop)
    }

    pub async fn list_jobs(&self) -> Result<ClusterJobStatuses, BackendError> {
        let (jobs, pods) =
            tokio::try_join!(self.list_owned_objects(JOBS), self.list_owned_objects(PODS))?;
        let get_launch_name =
            |object: &Value| get_str(&object["metadata"]["labels"][LAUNCH_LABEL]).to_owned();
        let pods: HashMap<_, _> = pods.iter().map(|pod| (get_launch_name(pod), pod)).collect();
        let build_entry = |job| {
            (get_launch_name(job), parse_job_status(job, pods.get(&get_launch_name(job)).copied()))
        };
        Ok(jobs.iter().map(build_entry).collect())
    }

    pub async fn remove_job(&self, name: &str) -> Result<(), BackendError> {
        let path = format!("/{name}?propagationPolicy=Background");
        self.api.send_request(Method::DELETE, JOBS, &path, None).await.map(drop)
    }
}

fn get_str(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn find_condition<'a>(object: &'a Value, kind: &str, status: &str) -> Option<&'a Value> {
    let mut conditions = object["status"]["conditions"].as_array()?.iter();
    conditions.find(|condition| condition["type"] == kind && condition["status"] == status)
}

fn parse_job_status(job: &Value, pod: Option<&Value>) -> ClusterJobStatus {
    let build_status = |state, summary: &str, cause: &Value| {
        let cause_fields = ["reason", "message"].map(|key| get_str(&cause[key]).trim());
        let detail =
            [summary].iter().chain(&cause_fields).filter(|field| !field.is_empty()).join(": ");
        ClusterJobStatus { state, detail }
    };
    let status = pod.map_or(&Value::Null, |pod| &pod["status"]);
    // Container statuses are sorted by name, so the runner's is not necessarily first.
    let mut containers = status["containerStatuses"].as_array().into_iter().flatten();
    let name = &job["spec"]["template"]["spec"]["containers"][0]["name"];
    let container = containers
        .find(|container_status| container_status["name"] == *name)
        .map_or(&Value::Null, |container_status| &container_status["state"]);
    let (waiting_state, terminated_state) = (&container["waiting"], &container["terminated"]);
    if let Some(failure) = find_condition(job, "Failed", "True") {
        let cause =
            [terminated_state, status].into_iter().find(|cause| cause["reason"].is_string());
        build_status(ClusterJobState::Ended, "has failed", cause.unwrap_or(failure))
    } else if find_condition(job, "Complete", "True").is_some() {
        build_status(ClusterJobState::Ended, "has ended", &Value::Null)
    } else if let Some(unscheduled_condition) =
        pod.and_then(|pod| find_condition(pod, "PodScheduled", "False"))
    {
        build_status(ClusterJobState::Queued, "has no node yet", unscheduled_condition)
    } else if pod.is_none() {
        build_status(ClusterJobState::Queued, "has no pod yet", &Value::Null)
    } else if status["phase"] != "Pending" {
        build_status(ClusterJobState::Starting, "has started", &Value::Null)
    } else if waiting_state.is_null()
        || NORMAL_WAITING_REASONS.contains(&get_str(&waiting_state["reason"]))
    {
        build_status(ClusterJobState::Queued, "is pending", waiting_state)
    } else {
        build_status(ClusterJobState::Starting, "cannot start", waiting_state)
    }
}
