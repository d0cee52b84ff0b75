//! Reads GitHub's API description and webhook examples from the npm packages in `tests/toolkit`.

use gridci_test_dependencies::install_toolkit;
use serde_json::Value;

pub fn read_octokit_json(file: &str) -> Value {
    let bytes = std::fs::read(install_toolkit().join("@octokit").join(file))
        .unwrap_or_else(|error| panic!("cannot read @octokit/{file}: {error}"));
    serde_json::from_slice(&bytes).expect("the file contains valid JSON")
}

/// Returns every payload in `@octokit/webhooks-examples`, with the name of its event.
pub fn load_webhook_examples() -> Vec<(String, Value)> {
    let events = read_octokit_json("webhooks-examples/api.github.com/index.json");
    let mut examples = Vec::new();
    for event in events.as_array().expect("a list of events") {
        let name = event["name"].as_str().expect("an event's name");
        let payloads = event["examples"].as_array().expect("an event's examples");
        examples.extend(payloads.iter().map(|payload| (name.to_owned(), payload.clone())));
    }
    examples
}
