/// The messages that are also stored or printed as JSON, and therefore derive the serde traits.
const JSON_MESSAGES: [&str; 13] = [
    "Cause",
    "Failure",
    "Findings",
    "Gpu",
    "GpuSample",
    "GpuUsage",
    "Phase",
    "Progress",
    "Source",
    "Test",
    "Tests",
    "Usage",
    "Warning",
];

/// Fields whose name in stored and printed JSON differs from their name in `gridci.proto`.
const JSON_FIELD_NAMES: [(&str, &str); 6] = [
    ("Findings.warning_count", "warnings"),
    ("Gpu.parent_id", "card"),
    ("Progress.completed_count", "done"),
    ("Source.shallow_commits", "shallow"),
    ("Tests.flaky_tests", "flips"),
    ("Tests.slowest_tests", "slowest"),
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=gridci.proto");
    let descriptors = protox::compile(["gridci.proto"], ["."])?;
    let mut rpc_paths = Vec::new();
    for file in &descriptors.file {
        for service in &file.service {
            let prefix = format!("/{}.{}", file.package(), service.name());
            rpc_paths
                .extend(service.method.iter().map(|method| format!("{prefix}/{}", method.name())));
        }
    }
    std::fs::write(std::env::var("OUT_DIR")? + "/calls.rs", format!("&{rpc_paths:?}"))?;
    let serde_attributes = "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]";
    let mut builder = tonic_prost_build::configure();
    for message in JSON_MESSAGES {
        builder = builder.type_attribute(message, serde_attributes);
    }
    for (field, json_name) in JSON_FIELD_NAMES {
        builder = builder.field_attribute(field, format!("#[serde(rename = {json_name:?})]"));
    }
    builder
        .bytes(".")
        .btree_map(".")
        .type_attribute("JobKey", "#[derive(PartialOrd, Ord)]")
        .boxed("FromRunner.message.hello")
        .boxed("FromRunner.message.report")
        .boxed("ToRunner.message.assignment")
        .boxed("Update.update.job")
        .skip_debug(["Assignment", "Submission", "Credential", "GitHubToken", "Secret"])
        .compile_fds(descriptors)?;
    Ok(())
}
