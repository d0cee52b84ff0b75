//! Tests that the fake rejects invalid requests, and that its git server and webhooks work with
//! real clients.

use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aws_lc_rs::signature::RSA_PKCS1_SHA256;
use axum::body::Bytes;
use axum::http::HeaderMap;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use crate::http::{get_array, get_form_field, get_string};
use crate::{DeliveryOrder, GitHub, app, load_webhook_examples, sign_payload};

const REPO: &str = "acme/lib";
const NULL: Value = Value::Null;

struct Fixture {
    github: GitHub,
    client: reqwest::Client,
    sha: String,
}

struct Response {
    status: u16,
    headers: HeaderMap,
    body: Value,
}

impl Fixture {
    fn new() -> Self {
        let github = GitHub::start();
        github.freeze_clock();
        let sha = github.create_repository(REPO, &[("README.md", "one\n")]);
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).user_agent("test");
        let client = client.redirect(reqwest::redirect::Policy::none()).build().unwrap();
        Self { github, client, sha }
    }

    async fn with_token() -> (Self, String) {
        let fixture = Self::new();
        fixture.github.create_app();
        let token = fixture.create_token(NULL).await;
        (fixture, token)
    }

    fn create_jwt(&self) -> String {
        let now = crate::clock::get_system_time_ms() / 1000;
        let claims = json!({ "iss": self.github.get_app().id, "iat": now - 60, "exp": now + 540 });
        let parts = [json!({ "alg": "RS256" }), claims];
        let signing_input =
            parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let (rng, mut signature) = (aws_lc_rs::rand::SystemRandom::new(), [0; 256]);
        app::KEY_PAIR
            .sign(&RSA_PKCS1_SHA256, &rng, signing_input.as_bytes(), &mut signature)
            .unwrap();
        format!("{signing_input}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
    }

    async fn create_token(&self, body: Value) -> String {
        let id =
            &self.call_api(&self.create_jwt(), "GET /app/installations", NULL).await.body[0]["id"];
        let route = format!("POST /app/installations/{id}/access_tokens");
        get_string(&self.call_api(&self.create_jwt(), &route, body).await.body["token"]).to_owned()
    }

    /// Builds a request for `route` (`METHOD path`), in which `~` expands to the repository's API
    /// path.
    fn build_request(&self, route: &str) -> reqwest::RequestBuilder {
        let (method, path) = route.split_once(' ').unwrap();
        let url = format!("{}/api/v3{}", self.github.url(), path.replace('~', "/repos/acme/lib"));
        let request = self.client.request(method.parse().unwrap(), url);
        request.header("x-github-api-version", "2022-11-28")
    }

    async fn call_api(&self, token: &str, route: &str, body: Value) -> Response {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        send_request(self.build_request(route).bearer_auth(token).body(body)).await
    }
}

async fn send_request(request: reqwest::RequestBuilder) -> Response {
    let reply = request.send().await.unwrap();
    let (status, headers) = (reply.status().as_u16(), reply.headers().clone());
    let body = serde_json::from_slice(&reply.bytes().await.unwrap()).unwrap_or_default();
    Response { status, headers, body }
}

#[tokio::test]
async fn invalid_requests_are_rejected_and_recorded() {
    let (fixture, token) = Fixture::with_token().await;
    let sha = &fixture.sha;
    let completed_check = json!({ "name": "ci", "head_sha": sha, "conclusion": "success" });
    let id = &fixture.call_api(&token, "POST ~/check-runs", completed_check).await.body["id"];
    let (patch_route, status_route) =
        (format!("PATCH ~/check-runs/{id}"), format!("POST ~/statuses/{sha}"));
    let null_description = json!({ "state": "pending", "description": null });
    assert_eq!(fixture.call_api(&token, &status_route, null_description).await.status, 201);
    assert_eq!(fixture.github.list_violations(), [""; 0]);

    let oversized_output = json!({ "output": { "title": "t", "summary": "é".repeat(40_000) } });
    for (route, body, reason) in [
        ("GET ~/nonsense", NULL, "no such route"),
        ("GET ~/pulls?colour=red", NULL, "not declared"),
        ("GET ~/pulls?state=merged", NULL, "`state` is invalid"),
        ("GET ~/pulls", json!({}), "no body"),
        ("POST ~/check-runs", json!({ "name": "ci" }), "head_sha"),
        (&patch_route, json!({ "details_url": null }), "details_url"),
        (&patch_route, json!({ "status": "queued" }), "reopened"),
        (&patch_route, oversized_output, "bytes"),
        (&status_route, json!({ "state": "error", "description": "x".repeat(141) }), "140"),
    ] {
        assert!(matches!(fixture.call_api(&token, route, body).await.status, 400 | 422), "{route}");
        let violation = fixture.github.list_violations().pop().unwrap();
        assert!(violation.contains(reason), "{violation}");
    }
}

#[tokio::test]
async fn list_endpoints_return_success() {
    let (fixture, token) = Fixture::with_token().await;
    let (user, jwt) = (fixture.github.create_personal_token("ann"), fixture.create_jwt());
    fixture.github.push_commit(REPO, "a/b", "ann", "Work", &[]);
    for (token, route) in [
        (&jwt, "GET /app"),
        (&user, "GET /user"),
        (&user, "GET /user/repos?per_page=100"),
        (&token, "GET /installation/repositories"),
        (&token, "GET ~/activity?ref=a/b"),
        (&token, "GET ~/collaborators/ann/permission"),
        (&token, "GET ~/commits/heads/a/b/check-runs?filter=all&app_id=1&check_name=7"),
        (&token, "GET ~/commits/main/statuses"),
    ] {
        assert_eq!(fixture.call_api(token, route, NULL).await.status, 200, "{route}");
    }
    assert!(load_webhook_examples().iter().any(|(event, _)| event == "push"));
}

#[tokio::test]
async fn tokens_are_scoped_revocable_and_expire() {
    let (fixture, token) = Fixture::with_token().await;
    fixture.github.create_repository("acme/other", &[]);
    let scoped_token = json!({ "repositories": ["lib"], "permissions": { "issues": "write" } });
    let scoped_token = fixture.create_token(scoped_token).await;
    assert_eq!(fixture.create_token(json!({ "permissions": { "actions": "read" } })).await, "");
    let comment = json!({ "body": "Hello" });
    assert_eq!(
        fixture.call_api(&scoped_token, "POST ~/issues/1/comments", comment).await.status,
        201
    );
    assert_eq!(fixture.call_api(&scoped_token, "GET ~/pulls", NULL).await.status, 403);
    assert_eq!(fixture.call_api(&scoped_token, "GET /repos/acme/other", NULL).await.status, 404);
    assert_eq!(
        fixture.call_api(&scoped_token, "DELETE /installation/token", NULL).await.status,
        204
    );
    assert_eq!(fixture.call_api(&scoped_token, "GET ~", NULL).await.status, 401);
    fixture.github.advance_clock(Duration::from_secs(3600));
    assert_eq!(fixture.call_api(&token, "GET ~", NULL).await.status, 401);
}

#[tokio::test]
async fn rate_limit_rejects_writes_until_window_expires() {
    let (fixture, token) = Fixture::with_token().await;
    fixture.github.enforce_rate_limits();
    let check = json!({ "name": "ci", "head_sha": fixture.sha });
    let id = &fixture.call_api(&token, "POST ~/check-runs", check).await.body["id"];
    let route = format!("PATCH ~/check-runs/{id}");
    let update_check = || fixture.call_api(&token, &route, json!({ "status": "in_progress" }));
    for _ in 1..80 {
        assert_eq!(update_check().await.status, 200);
    }
    let rejected_response = update_check().await;
    assert_eq!((rejected_response.status, fixture.github.count_rate_limit_errors()), (429, 1));
    assert_eq!(rejected_response.headers["retry-after"], "60");
    fixture.github.advance_clock(Duration::from_secs(60));
    assert_eq!(update_check().await.status, 200);

    let etag = &fixture.call_api(&token, "GET ~/pulls", NULL).await.headers["etag"];
    let conditional_request =
        fixture.build_request("GET ~/pulls").bearer_auth(&token).header("if-none-match", etag);
    let conditional_request = send_request(conditional_request).await;
    assert_eq!(conditional_request.status, 304);
    assert_eq!(conditional_request.headers["x-ratelimit-used"], "82");
}

#[tokio::test]
async fn lost_reply_applies_request_but_injected_error_does_not() {
    let (fixture, token) = Fixture::with_token().await;
    for (error_percent, lost_reply_percent, expected_count) in [(100, 0, 0), (0, 100, 1)] {
        fixture.github.set_faults(1, error_percent, lost_reply_percent);
        let check = json!({ "name": "ci", "head_sha": fixture.sha });
        assert!(fixture.call_api(&token, "POST ~/check-runs", check).await.status >= 500);
        assert_eq!(fixture.github.list_checks(REPO, &fixture.sha).len(), expected_count);
    }
}

#[tokio::test]
async fn git_serves_fork_test_merge_and_accepts_push() {
    let (fixture, token) = Fixture::with_token().await;
    let github = &fixture.github;
    let fork = github.fork_repository(REPO, "ann");
    let head = github.push_commit(&fork, "fix", "ann", "Fix", &[("src/new.rs", "mine")]);
    let number = github.open_pull(REPO, &fork, "fix", "ann");
    let get_pull = async || fixture.call_api(&token, "GET ~/pulls/1", NULL).await.body;
    assert_eq!(get_pull().await["mergeable"], NULL);
    let merge = get_pull().await["merge_commit_sha"].take();
    let files = fixture.call_api(&token, "GET ~/pulls/1/files", NULL).await.body;
    assert_eq!(files, json!([{ "filename": "src/new.rs", "status": "added" }]));

    let clone_directory = tempfile::tempdir().unwrap();
    let git = |arguments: &[&str]| {
        let mut git = Command::new("git");
        git.env_clear().env("PATH", std::env::var("PATH").unwrap()).current_dir(&clone_directory);
        git.envs([("GIT_CONFIG_NOSYSTEM", "1"), ("GIT_TERMINAL_PROMPT", "0")]);
        let output = git.args(arguments).output().unwrap();
        output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
    };
    let format_remote_url =
        |token| format!("{}/{REPO}", github.url().replace("//", &format!("//x:{token}@")));
    let read_token = fixture.create_token(json!({ "permissions": { "contents": "read" } })).await;
    assert_eq!(git(&["clone", &format_remote_url("wrong"), "."]), None);
    git(&["clone", &format_remote_url(&read_token), "."]).unwrap();
    git(&["fetch", "origin", get_string(&merge)]).unwrap();
    assert_eq!(git(&["rev-parse", "FETCH_HEAD^2"]).unwrap().trim(), head);
    assert_eq!(git(&["push", "origin", "FETCH_HEAD:refs/heads/bot"]), None);
    git(&["push", &format_remote_url(&token), "FETCH_HEAD:refs/heads/bot"]).unwrap();
    let push = github.lock_state().webhooks.deliveries.last().unwrap().payload.clone();
    assert_eq!(push["sender"]["login"], "gridci[bot]");
    assert_eq!(get_array(&push["commits"]).len(), 2);
    assert_eq!(push["head_commit"]["added"], json!(["src/new.rs"]));

    github.enqueue_pull(REPO, number);
    github.dequeue_pull(REPO, number);
    github.push_commit(REPO, "main", "maintainer", "Clash", &[("src/new.rs", "other")]);
    assert_eq!(get_pull().await["mergeable"], NULL);
    assert_eq!(get_pull().await["mergeable"], false);
    github.push_commit(&fork, "fix", "ann", "Agree", &[("src/new.rs", "other")]);
    let merge_sha = github.merge_pull(REPO, number, "maintainer");
    assert_eq!(get_pull().await["merge_commit_sha"], merge_sha);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn manifest_app_receives_signed_events() {
    let received_requests = Arc::new(Mutex::new(Vec::new()));
    let handler_requests = received_requests.clone();
    let handle_webhook = async move |headers: HeaderMap, body: Bytes| {
        handler_requests.lock().unwrap().push((headers, body));
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(handle_webhook)).into_future());

    let fixture = Fixture::new();
    let github = &fixture.github;
    let manifest = json!({
        "name": "Lab CI",
        "url": url,
        "redirect_url": url,
        "hook_attributes": { "url": url },
        "default_permissions": { "contents": "read" },
        "default_events": ["push"],
    });
    let mut form = form_urlencoded::Serializer::new(String::new());
    let form = form.append_pair("manifest", &manifest.to_string()).finish();
    let form_url = format!("{}/settings/apps/new?state=s", github.url());
    let redirect = send_request(fixture.client.post(form_url).body(form)).await;
    let (_, query) = redirect.headers["location"].to_str().unwrap().split_once('?').unwrap();
    let code = get_form_field(query.as_bytes(), "code").unwrap();
    let convert_manifest =
        || send_request(fixture.build_request(&format!("POST /app-manifests/{code}/conversions")));
    assert_eq!(convert_manifest().await.body["slug"], "lab-ci");
    assert_eq!(convert_manifest().await.status, 404);

    github.pause_deliveries();
    github.push_commit(REPO, "work", "ann", "Work", &[]);
    github.open_pull(REPO, REPO, "work", "ann");
    github.push_tag(REPO, "v1", "ann");
    github.resume_deliveries(DeliveryOrder::Reversed, 2);
    github.drop_deliveries(true);
    github.delete_branch(REPO, "work", "ann");
    github.wait_for_deliveries();
    let verify_and_get_ref = |(headers, body): &(HeaderMap, Bytes)| {
        assert_eq!(
            headers["x-hub-signature-256"],
            sign_payload(&github.get_app().webhook_secret, body)
        );
        serde_json::from_slice::<Value>(body).unwrap()["ref"].take()
    };
    let references: Vec<_> =
        received_requests.lock().unwrap().iter().map(verify_and_get_ref).collect();
    assert_eq!(references, ["refs/tags/v1", "refs/heads/work"].repeat(2));

    let jwt = fixture.create_jwt();
    let first_page = fixture.call_api(&jwt, "GET /app/hook/deliveries?per_page=1", NULL).await;
    let lost_delivery_route = format!("GET /app/hook/deliveries/{}", first_page.body[0]["id"]);
    assert_eq!(
        fixture.call_api(&jwt, &lost_delivery_route, NULL).await.body["request"]["payload"]["deleted"],
        true
    );
    let link = first_page.headers["link"].to_str().unwrap();
    let (_, next_path) = link.split_once('>').unwrap().0.split_once("/api/v3").unwrap();
    let second_page = fixture.call_api(&jwt, &format!("GET {next_path}"), NULL).await;
    assert_eq!([&first_page.body[0]["status_code"], &second_page.body[0]["status_code"]], [0, 200]);
}
