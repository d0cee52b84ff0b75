//! Tests `/metrics`, both directly and through Prometheus.

use std::collections::{BTreeMap, BTreeSet};

use gridci_test_dependencies::find_free_ports;
use serde_json::{Value, json};

use super::{build_get_request, read_documented_names, send_request};
use crate::support::{Cluster, Sandbox, has_program, run_command, wait_until};

const MIXED_WORKFLOW: &str = "on: push
jobs:
  passes: {runs-on: self-hosted, steps: [run: 'true']}
  fails: {runs-on: self-hosted, steps: [run: 'false']}
  holds: {runs-on: [self-hosted, gpus=1], steps: [run: sleep 600]}
  waits: {runs-on: elsewhere, steps: [run: 'true']}
";
const GPU_LIST: &str =
    r#"[{"vendor": "nvidia", "id": "GPU-a"}, {"vendor": "nvidia", "id": "GPU-b"}]"#;

fn scrape_metrics(cluster: &Cluster) -> String {
    let (status, text) =
        send_request(build_get_request(cluster, "/metrics").bearer_auth(&cluster.admin_token));
    assert_eq!(status, 200, "{text}");
    text
}

fn scrape_samples(cluster: &Cluster) -> BTreeMap<String, f64> {
    let text = scrape_metrics(cluster);
    let lines = text.lines().filter(|line| !line.starts_with('#'));
    let pairs = lines.map(|line| line.rsplit_once(' ').unwrap());
    pairs.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect()
}

#[track_caller]
fn assert_samples(cluster: &Cluster, expected: &[(&str, u32)]) {
    let samples = scrape_samples(cluster);
    for &(series, value) in expected {
        assert_eq!(samples.get(&format!("gridci_{series}")), Some(&value.into()), "{series}");
    }
}

#[test]
fn metrics_track_run_and_requests_cannot_add_series() {
    let cluster = Cluster::start(Sandbox::new(MIXED_WORKFLOW), "");
    let gpus = cluster.sandbox.write_file("gpus.json", GPU_LIST);
    let _runner = cluster.start_runner("host", "", &["--slots=4", "--gpus", &gpus]);
    let run_id = cluster.submit_run(&[]);
    let has_ended = |job: usize| cluster.get_report(&run_id)["jobs"][job]["status"] == "completed";
    wait_until("two jobs have ended", || has_ended(0) && has_ended(1));
    assert_samples(
        &cluster,
        &[
            ("engine_up", 1),
            ("runs_under_way", 1),
            (r#"jobs_queued{kind="cpu"}"#, 1),
            (r#"jobs_queued{kind="gpu"}"#, 0),
            (r#"jobs_running{kind="cpu"}"#, 0),
            (r#"jobs_running{kind="gpu"}"#, 1),
            (r#"jobs_ended_total{result="success"}"#, 1),
            (r#"jobs_ended_total{result="failure"}"#, 1),
            ("queue_wait_seconds_count", 3),
            (r#"runners{state="connected"}"#, 1),
            (r#"gpus{state="leased"}"#, 1),
            (r#"gpus{state="free"}"#, 1),
            (r#"grpc_requests_total{rpc="Runs/Submit",code="OK"}"#, 1),
        ],
    );
    wait_until("the queue age metric is positive", || {
        scrape_samples(&cluster)[r#"gridci_queue_oldest_seconds{kind="cpu"}"#] > 0.0
    });

    cluster.run_client(&["runners", "drain", "host"]).assert_success();
    cluster.run_client(&["cancel", &run_id, "--force"]).assert_success();
    cluster.wait_for_run(&run_id);
    for path in ["/runs/chosen", "/chosen", "/gridci.v1.Runs/chosen"] {
        send_request(build_get_request(&cluster, path));
    }
    assert_samples(
        &cluster,
        &[
            ("runs_under_way", 0),
            (r#"runs_ended_total{result="cancelled"}"#, 1),
            (r#"jobs_ended_total{result="cancelled"}"#, 2),
            (r#"jobs_queued{kind="cpu"}"#, 0),
            (r#"jobs_running{kind="gpu"}"#, 0),
            (r#"runners{state="drained"}"#, 1),
            (r#"gpus{state="unavailable"}"#, 2),
            (r#"refusals_total{reason="unauthenticated"}"#, 2),
            (r#"http_requests_total{method="GET",route="/runs/{run}",code="401"}"#, 1),
        ],
    );
    assert!(!scrape_metrics(&cluster).contains("chosen"));
    assert!(scrape_samples(&cluster)["process_resident_memory_bytes"] > 1e6);
}

#[test]
fn documentation_lists_every_metric() {
    let cluster = Cluster::start(Sandbox::new(""), "");
    cluster.run_client(&["runs"]).assert_success();
    scrape_metrics(&cluster);
    let text = scrape_metrics(&cluster);
    let type_declarations =
        text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
    let names = type_declarations.map(|(name, _)| name.to_owned());
    assert_eq!(
        BTreeSet::from_iter(names),
        BTreeSet::from_iter(read_documented_names("operations.md", "Metrics"))
    );
}

#[test]
#[ignore = "needs Prometheus"]
fn prometheus_ingests_every_sample() {
    if !has_program("prometheus") {
        return;
    }
    let cluster = Cluster::start(Sandbox::with_job("steps: [run: 'true']"), "");
    let _runner = cluster.start_runner("host", "", &[]);
    cluster.submit_and_wait(&[]).assert_success();
    let sandbox = &cluster.sandbox;
    scrape_metrics(&cluster);
    let text =
        std::fs::File::open(sandbox.write_file("metrics", scrape_metrics(&cluster))).unwrap();
    run_command(sandbox.build_command("promtool").args(["check", "metrics"]).stdin(text))
        .assert_success();
    let config = json!({ "scrape_configs": [{
        "job_name": "gridci",
        "scrape_interval": "2s",
        "authorization": { "credentials": cluster.create_token(&["--role=metrics"]) },
        "static_configs": [{ "targets": [cluster.url.trim_start_matches("http://")] }],
    }] });
    let [port] = find_free_ports();
    let _prometheus = sandbox.spawn_process(
        "prometheus",
        sandbox.build_command("prometheus").args([
            format!("--config.file={}", sandbox.write_file("prometheus.yml", config.to_string())),
            format!("--storage.tsdb.path={}", sandbox.get_path("series").display()),
            format!("--web.listen-address=127.0.0.1:{port}"),
        ]),
    );
    let run_query = |expression: &str| -> Option<f64> {
        let url = format!("http://127.0.0.1:{port}/api/v1/query?query={expression}");
        let response = super::get_http_client().get(url).send().ok()?.text().ok()?;
        let response: Value = serde_json::from_str(&response).ok()?;
        response["data"]["result"][0]["value"][1].as_str()?.parse().ok()
    };
    wait_until("Prometheus has scraped", || run_query("gridci_engine_up") == Some(1.0));
    assert_eq!(
        run_query("max(scrape_samples_scraped)"),
        Some(scrape_samples(&cluster).len() as f64)
    );
    assert_eq!(run_query("sum(gridci_jobs_ended_total)"), Some(1.0));
}
