//! Generates random workflows. They are written as JSON, a subset of YAML, so that the invariant
//! checks can parse them.

use fastrand::Rng;
use gridci_lang::Value;
use gridci_proto::Source;
use serde_json::json;

use crate::model::Spec;

const CALLED_WORKFLOW: &str = r#"on: workflow_call
jobs:
  first: {runs-on: gpus=1, steps: [run: x]}
  second: {needs: first, runs-on: x, steps: [run: '${{ secrets.KEY }}']}"#;

pub fn generate_spec(rng: &mut Rng) -> Spec {
    let mut workflow = json!({ "on": "push", "jobs": {} });
    let mut tuning = json!({});
    if rng.u8(..3) == 0 {
        workflow["concurrency"] = generate_concurrency(rng, "runs");
    }
    for index in 0..rng.usize(1..=4) {
        let (job, job_tuning) = generate_job(rng, index, &workflow["jobs"]);
        workflow["jobs"][format!("j{index}")] = job;
        tuning[format!("j{index}")] = job_tuning;
    }
    let text = workflow.to_string();
    let called_workflow =
        text.contains("called.yml").then(|| ("called.yml".into(), CALLED_WORKFLOW.into()));
    Spec {
        workflows: [("ci.yml".into(), text)].into_iter().chain(called_workflow).collect(),
        tuning: Some(json!({ "workflows": { "ci.yml": { "jobs": tuning } } }).to_string()),
        source: Source::default(),
        github: Value::Null,
        inputs: Value::Null,
        vars: Value::Null,
        selection: Default::default(),
        is_from_fork: false,
        is_stale: false,
        cache_scopes: Vec::new(),
        trust_policy: None,
    }
}

fn generate_concurrency(rng: &mut Rng, name: &str) -> serde_json::Value {
    match rng.u8(..3) {
        0 => json!({ "group": name, "cancel-in-progress": true }),
        1 => json!({ "group": name, "queue": "max" }),
        _ => json!({ "group": name }),
    }
}

/// Returns a random job and its section of the tuning file.
fn generate_job(
    rng: &mut Rng,
    index: usize,
    earlier_jobs: &serde_json::Value,
) -> (serde_json::Value, serde_json::Value) {
    let (mut job, mut job_tuning) = (json!({}), json!({}));
    if rng.u8(..8) == 0 {
        job = json!({ "uses": "./called.yml", "secrets": "inherit" });
    } else {
        job["runs-on"] = json!(["x", format!("gpus={}", [0, 1, 1, 2, 4][rng.usize(..5)])]);
        job["steps"] = json!([{ "run": if rng.bool() { "${{ secrets.KEY }}" } else { "x" } }]);
        job_tuning = json!({ "retries": rng.u8(..2), "safe-to-retry": rng.u8(..6) == 0 });
    }
    let needs = Vec::from_iter((0..index).filter(|_| rng.bool()).map(|need| format!("j{need}")));
    if rng.u8(..3) > 0 {
        let mut values = json!(Vec::from_iter(1..=rng.u8(2..=3)));
        if let Some(need) = needs.first() {
            match rng.u8(..3) {
                0 => values = format!("${{{{ fromJSON(needs.{need}.outputs.n) }}}}").into(),
                1 if earlier_jobs[need]["strategy"].is_object() => {
                    job_tuning["needs-cell"] = json!({ need: ["n"] });
                }
                _ => {}
            }
        }
        job["strategy"] = json!({
            "matrix": { "n": values },
            "fail-fast": rng.bool(),
            "max-parallel": rng.u8(1..=3),
        });
    }
    if !needs.is_empty() {
        job["needs"] = needs.into();
    }
    if rng.u8(..4) == 0 {
        job["if"] = "always()".into();
    }
    if rng.u8(..5) == 0 {
        job["concurrency"] = generate_concurrency(rng, "jobs");
    }
    (job, job_tuning)
}
