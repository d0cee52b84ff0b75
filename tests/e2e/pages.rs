//! Tests the web pages and the JSON API over HTTP.

use reqwest::StatusCode;
use reqwest::blocking::{Client, RequestBuilder};
use serde_json::Value;

use crate::support::{Cluster, Sandbox, WORKFLOW, get_project_path};

const PAGE_PATHS: [&str; 14] = [
    "/",
    "/runs/1",
    "/runs/1/jobs/1",
    "/runs/1/jobs/1/log",
    "/runs/1/artifacts/1",
    "/compare?before=1&after=1",
    "/workflows/local/repo/.github/workflows/ci.yml",
    "/badges/local/repo/.github/workflows/ci.yml",
    "/api/runs",
    "/api/runs/1",
    "/api/runs/1/timing",
    "/api/runs/1/jobs/1/lines",
    "/api/compare?before=1&after=1",
    "/api/workflows/local/repo/.github/workflows/ci.yml?format=csv",
];
const JOB: &str = "name: =1+<b>\nsteps:\n- run: echo '<script>' | tee a\n- {uses: actions/upload-artifact@v4, with: {name: a b, path: a}}";

/// A cluster and an HTTP client that does not follow redirects.
struct WebFixture(Cluster, Client);

impl WebFixture {
    fn new(sandbox: Sandbox, config: &str) -> Self {
        Self(
            Cluster::start(sandbox, config),
            Client::builder()
                .no_proxy()
                .redirect(reqwest::redirect::Policy::none())
                .build()
                .unwrap(),
        )
    }

    fn build_get_request(&self, path: &str) -> RequestBuilder {
        self.1.get(format!("{}{path}", self.0.url))
    }

    fn build_post_request(&self, path: &str, form: &str) -> RequestBuilder {
        self.1
            .post(format!("{}{path}", self.0.url))
            .header("content-type", "application/x-www-form-urlencoded")
            .body(form.to_owned())
    }

    fn get_text(&self, path: &str) -> String {
        self.build_get_request(path)
            .bearer_auth(&self.0.admin_token)
            .send()
            .unwrap()
            .error_for_status()
            .unwrap()
            .text()
            .unwrap()
    }

    fn get_json(&self, path: &str) -> Value {
        serde_json::from_str(&self.get_text(path)).unwrap()
    }
}

fn get_status(request: RequestBuilder) -> StatusCode {
    request.send().unwrap().status()
}

#[test]
fn unauthenticated_foreign_and_cross_site_requests_are_rejected() {
    let fixture = WebFixture::new(Sandbox::with_job(JOB), "");
    let cluster = &fixture.0;
    let _runner = cluster.start_runner("host", "", &[]);
    cluster.submit_and_wait(&[]).assert_success();
    let foreign_token = cluster.create_token(&["--role=user", "--repo=other/repo"]);

    let sign_in = |fetch_site: &str| {
        fixture
            .build_post_request(
                "/sign-in",
                &format!("token={}&next=//elsewhere.invalid", cluster.admin_token),
            )
            .header("sec-fetch-site", fetch_site)
            .send()
            .unwrap()
    };
    assert_eq!(sign_in("cross-site").status(), StatusCode::FORBIDDEN);
    let sign_in_response = sign_in("same-origin");
    assert_eq!(sign_in_response.headers()["location"], "/");
    let cookie =
        sign_in_response.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap();
    assert!(!cookie.contains(&cluster.admin_token));
    let is_rejected_without_authorization = |build_request: &dyn Fn() -> RequestBuilder| {
        let cross_site_variants = [
            ("sec-fetch-site", "cross-site"),
            ("sec-fetch-site", "same-site"),
            ("origin", "http://elsewhere.invalid"),
            ("origin", "null"),
        ];
        let cross_site_variants = cross_site_variants
            .map(|(name, value)| build_request().header("cookie", cookie).header(name, value));
        [
            build_request(),
            build_request().bearer_auth("wrong"),
            build_request().bearer_auth(&cluster.runner_token),
        ]
        .into_iter()
        .chain(cross_site_variants)
        .all(|unauthorized_request| get_status(unauthorized_request) == StatusCode::UNAUTHORIZED)
    };

    assert_eq!(get_status(fixture.build_get_request("/healthz")), StatusCode::OK);
    for path in PAGE_PATHS.into_iter().chain(["/fleet", "/api/fleet"]) {
        assert_eq!(
            get_status(fixture.build_get_request(path).header("cookie", cookie)),
            StatusCode::OK,
            "{path}"
        );
        assert!(is_rejected_without_authorization(&|| fixture.build_get_request(path)), "{path}");
        let foreign_response =
            fixture.build_get_request(path).bearer_auth(&foreign_token).send().unwrap();
        assert!(
            foreign_response.status().is_client_error()
                || !foreign_response.text().unwrap().contains("local/repo"),
            "{path}"
        );
    }
    for (path, form) in [
        ("/runs/1/rerun", ""),
        ("/runs/1/cancel", ""),
        ("/fleet/orders", "runner=host&order=drain"),
        ("/dispatch", "repository=local/repo"),
    ] {
        assert!(
            is_rejected_without_authorization(&|| fixture
                .build_post_request(path, form)
                .header("sec-fetch-dest", "document")),
            "{path}"
        );
        assert!(
            matches!(
                get_status(fixture.build_post_request(path, form).bearer_auth(&foreign_token))
                    .as_u16(),
                403 | 404
            ),
            "{path}"
        );
    }
    assert_eq!(
        get_status(fixture.build_get_request("/previews/1-1-99999999999999.00/a")),
        StatusCode::UNAUTHORIZED
    );
    assert!(
        cluster.get_report("1")["attempt"] == 1
            && fixture.get_json("/api/fleet")["hosts"][0]["state"] == "connected"
    );
    assert!(
        fixture.get_text("/runs/1").contains("=1+&#60;b&#62;")
            && fixture.get_text("/api/runs/1?format=csv").contains("\n\"'=1+<b>\",")
    );
}

#[test]
fn public_repository_is_readable_and_prices_are_applied() {
    let fixture = WebFixture::new(
        Sandbox::with_job(JOB),
        "public: [local/repo]\nprices: {currency: EUR, jobs: {Self-Hosted: 3600000}}",
    );
    fixture.0.sandbox.run_workflow(&[]).assert_success();
    fixture.0.sandbox.run_shell("git remote add origin https://example.invalid/secret/repo");
    fixture.0.sandbox.run_workflow(&[]).assert_success();
    for path in PAGE_PATHS {
        let response = fixture.build_get_request(path).send().unwrap();
        assert!(
            response.status() == StatusCode::OK
                && !response.text().unwrap().contains("secret/repo"),
            "{path}"
        );
    }
    for request in [
        fixture.build_get_request("/runs/2"),
        fixture.build_get_request("/runs/3"),
        fixture.build_get_request("/fleet"),
        fixture.build_get_request("/compare?before=1&after=2"),
        fixture.build_post_request("/runs/1/rerun", ""),
    ] {
        assert!(get_status(request).is_client_error());
    }
    let timing = fixture.get_json("/api/runs/1/timing");
    assert_eq!(timing["cost"].as_f64().unwrap().round(), timing["machine_ms"].as_f64().unwrap());
    assert!(fixture.get_text(&format!("{}?submitted=true", PAGE_PATHS[7])).contains(">passing<"));
}

#[test]
fn imported_times_show_regression_and_simulation_shows_critical_path() {
    let matrix = "runs-on: x, strategy: {matrix: {n: [1, 2]}}";
    let fixture = WebFixture::new(
        Sandbox::new(&format!(
            "on: push\njobs: {{build: {{{matrix}}}, test: {{needs: build, {matrix}}}}}"
        )),
        "",
    );
    let sandbox = &fixture.0.sandbox;
    for seconds in [100, 102, 190, 101, 200, 205, 199] {
        sandbox.write_file(
            "times.csv",
            format!("job,seconds\nbuild (1),10\nbuild (2),50\ntest (1),{seconds}\ntest (2),20"),
        );
        sandbox.run_gridci(&["import", WORKFLOW, "--times=../times.csv"]).assert_success();
    }
    let trend = fixture.get_json("/api/workflows/local/repo/.github/workflows/ci.yml");
    let regression_run_ids = trend["runs"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|run| !run["regression"].is_null())
        .map(|run| run["id"].as_u64().unwrap());
    assert_eq!(
        Vec::from_iter(regression_run_ids),
        [5],
        "a single slow run must not count as a regression"
    );
    assert_eq!(fixture.get_json("/api/compare?before=4&after=5")[0]["name"], "test (1)");
    sandbox.write_file("exported.csv", fixture.get_text("/api/runs/7?format=csv"));
    sandbox
        .run_gridci(&["simulate", WORKFLOW, "--times=../exported.csv", "--fleet=x=2", "--save"])
        .assert_success()
        .assert_stderr_contains(&["Saved as run 8"]);
    let timing = fixture.get_json("/api/runs/8/timing");
    assert!(
        timing["wall_ms"] == 249_000
            && timing["timeline"]["critical_path"] == serde_json::json!([2, 3]),
        "{timing}"
    );
}

#[test]
#[ignore = "needs ../shared"]
fn fbgemm_times_report_shows_total_slow_axis_value_and_outlier() {
    let [workflow, times] = ["fbgemm_gpu_ci_cuda.yml", "fbgemm-run-times.csv"]
        .map(|name| get_project_path(&format!("../shared/seeds/{name}")).display().to_string());
    let sandbox = Sandbox::new("");
    assert_eq!(
        sandbox.run_gridci(&["import", &workflow, "--times", &times]).assert_success().stdout,
        "1\n"
    );
    let page = sandbox.run_gridci(&["report", "1"]).assert_success().stdout;
    assert_eq!((page.matches("<tr id=\"job-").count(), page.matches("Outlier: ").count()), (60, 1));
    for text in [
        "22h 10m 7s",
        "build_artifact takes longer with <strong>cuda-version 12.1.1<",
        "3.8, 12.4.1, 12.1.1, clang)</a>, where",
    ] {
        assert!(page.contains(text), "{text}");
    }
    assert!(!page.contains("Timeline"));
}
