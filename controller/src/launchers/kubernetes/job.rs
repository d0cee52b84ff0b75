//! Builds the Job manifest for one runner by merging the defaults, the operator's template and the
//! required fields, in that order.

use serde_json::{Value, json};

use super::{LAUNCH_LABEL, LAUNCHER_LABEL, Settings};
use crate::launchers::backend::LaunchSpec;

/// Added to the pod's deadline, which includes the time to pull the image.
const IMAGE_PULL_SECONDS: u64 = 30 * 60;
/// Retention time of a finished Job, so that `kubectl logs` can still be used.
const FINISHED_TTL_SECONDS: u64 = 10 * 60;

pub fn build_manifest(settings: &Settings, launcher_id: &str, spec: &LaunchSpec) -> Value {
    let labels = json!({ LAUNCHER_LABEL: launcher_id, LAUNCH_LABEL: spec.name });
    let template = json!({ "metadata": settings.pod.metadata, "spec": settings.pod.spec });
    let mut template_containers =
        template["spec"]["containers"].as_array().into_iter().flatten().cloned();
    let runner = build_container(settings, spec, template_containers.next().unwrap_or(json!({})));
    let containers = Value::from_iter([runner].into_iter().chain(template_containers));
    let defaults = json!({ "spec": {
        "activeDeadlineSeconds": spec.time_limit.as_secs().saturating_add(IMAGE_PULL_SECONDS).min(i32::MAX as u64),
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
    }});
    let required_fields = json!({
        "metadata": { "labels": labels },
        "spec": { "restartPolicy": "Never", "containers": containers },
    });
    json!({
        "metadata": { "name": spec.name, "labels": labels },
        "spec": {
            "backoffLimit": 0,
            "ttlSecondsAfterFinished": FINISHED_TTL_SECONDS,
            "template": merge_json(merge_json(defaults, template), required_fields),
        },
    })
}

fn build_container(settings: &Settings, spec: &LaunchSpec, template: Value) -> Value {
    let vendor_resource = format!("{}.com/gpu", spec.vendor.unwrap_or("nvidia"));
    let amounts = [
        (settings.gpu_resource.as_deref().unwrap_or(&vendor_resource), spec.gpu_count.into(), ""),
        ("cpu", spec.cpu_count.into(), ""),
        ("memory", spec.memory_mib, "Mi"),
    ];
    let requested_amounts = amounts.into_iter().filter(|(_, amount, _)| *amount > 0);
    let amounts = Value::from_iter(
        requested_amounts.map(|(name, amount, unit)| (name, format!("{amount}{unit}"))),
    );

    let mut env = template["env"].as_array().cloned().unwrap_or_default();
    let mut set_variable = |variable: Value, is_default: bool| {
        if !(is_default
            && env.iter().any(|existing_variable| existing_variable["name"] == variable["name"]))
        {
            env.retain(|existing_variable| existing_variable["name"] != variable["name"]);
            env.push(variable);
        }
    };
    let token = json!({ "secretKeyRef": { "name": spec.name, "key": "token" } });
    set_variable(json!({ "name": "GRIDCI_TOKEN", "valueFrom": token }), false);
    set_variable(json!({ "name": "GRIDCI_DATA_DIR", "value": "/tmp/gridci" }), true);
    // Otherwise a CUDA image exposes all GPUs of the node to a pod that requests none.
    if spec.gpu_count == 0 {
        set_variable(json!({ "name": "NVIDIA_VISIBLE_DEVICES", "value": "void" }), false);
    }

    let defaults = json!({
        "name": "runner",
        "command": ["gridci"],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    });
    let required_fields = json!({
        "image": settings.image,
        "args": spec.arguments,
        "env": env,
        "resources": { "limits": amounts, "requests": amounts },
    });
    merge_json(merge_json(defaults, template), required_fields)
}

/// Merges objects recursively by key. Any other value in `overrides` replaces the value in `base`.
fn merge_json(base: Value, overrides: Value) -> Value {
    match (base, overrides) {
        (Value::Object(mut base), Value::Object(overrides)) => {
            for (key, value) in overrides {
                let entry = base.entry(key).or_insert(Value::Null);
                *entry = merge_json(entry.take(), value);
            }
            base.into()
        }
        (_, overrides) => overrides,
    }
}
