//! Calls every route in the controller's route table and every RPC in `gridci.proto` with every
//! kind of unauthorized caller. The test fails if it cannot build a request for a route or an RPC.

use gridci_common::compute_sha256;
use gridci_controller::{Access, ROUTES, Route};
use gridci_proto::upload::Part;
use gridci_proto::*;
use itertools::Itertools;
use prost::Message;
use reqwest::blocking::RequestBuilder;
use tonic::Code;

use super::rpc::{RpcClient, build_hello};
use super::{build_request, read_documented_names, send_request, sign_in};
use crate::github::{self, GitHubFixture, REPO};
use crate::support::{Cluster, Sandbox, WORKFLOW, wait_until};

/// The name of the protected run's workflow, artifact and cache entry. It also appears in the run's
/// log.
const CONFIDENTIAL_MARKER: &str = "confidential";
const PROTECTED_WORKFLOW: &str = "name: confidential
on: workflow_dispatch
jobs:
  build:
    runs-on: self-hosted
    steps:
    - run: echo confidential | tee index.html
    - {uses: actions/upload-artifact@v4, with: {name: confidential, path: index.html}}
  held: {needs: build, runs-on: played, strategy: {matrix: {n: [1, 2]}}, steps: [run: 'true']}
";
const OTHER_WORKFLOW: &str =
    "on: workflow_dispatch\njobs: {other: {runs-on: played, steps: [run: 'true']}}";

/// Endpoints that take no resource ID. A user of another repository, or another job, may call them
/// but accesses only its own data.
const CALLER_SCOPED_ENDPOINTS: [&str; 12] = [
    "/",
    "/api/runs",
    "Runs/List",
    "Jobs/AppendLog",
    "Jobs/FetchSource",
    "Jobs/UploadArtifact",
    "Jobs/ResumeUpload",
    "Jobs/ListArtifacts",
    "Jobs/DeleteArtifact",
    "Jobs/SaveCache",
    "Jobs/FindCache",
    "Jobs/RenewGitHubToken",
];

#[derive(Clone, Copy, PartialEq)]
enum CallerKind {
    Unauthenticated,
    Client,
    Runner,
    Job,
    Metrics,
}

#[derive(Default)]
struct Credentials {
    token: Option<String>,
    cookie: Option<String>,
}

fn create_token_credentials(token: &str) -> Credentials {
    Credentials { token: Some(token.to_owned()), cookie: None }
}

fn create_cookie_credentials(cookie: String) -> Credentials {
    Credentials { token: None, cookie: Some(cookie) }
}

fn get_required_caller_kind(name: &str) -> CallerKind {
    match name.split('/').next() {
        Some("Fleet") => CallerKind::Runner,
        Some("Jobs") => CallerKind::Job,
        _ if name == "/metrics" => CallerKind::Metrics,
        _ => CallerKind::Client,
    }
}

fn build_http_requests(
    cluster: &Cluster,
    route: &Route,
    credentials: &Credentials,
) -> Vec<RequestBuilder> {
    let values = route.path.split('/').map(|segment| match segment {
        "{run}" | "{job}" | "{id}" => vec!["1"],
        "{owner}" => vec!["acme"],
        "{name}" => vec!["lib"],
        "{workflow}" => vec!["ci.yml"],
        "{*path}" => vec![WORKFLOW],
        "{action}" => vec!["approve", "rerun", "rerun-failed", "cancel", "delete-logs", "delete"],
        "{pass}" => vec!["1-1-99999999999999.00"],
        "caches" if route.method == reqwest::Method::DELETE => vec!["caches?all=true"],
        "compare" => vec!["compare?before=1&after=1"],
        _ if segment.starts_with('{') => {
            panic!("no test value is defined for the path parameter {segment}")
        }
        _ => vec![segment],
    });
    let fields = format!(
        "all=true&runner=host&order=drain&repository={REPO}&workflow=ci.yml&token={}",
        credentials.token.as_deref().unwrap_or_default()
    );
    let build_for_segments = |segments: Vec<&str>| {
        let request = build_request(cluster, route.method.clone(), &segments.join("/"));
        let request = match route.path {
            _ if route.method.is_safe() => request,
            path if path.starts_with("/api/") => request.body("{}"),
            _ => request
                .header("content-type", "application/x-www-form-urlencoded")
                .body(fields.clone()),
        };
        let request = credentials.token.iter().fold(request, RequestBuilder::bearer_auth);
        credentials.cookie.iter().fold(request, |request, cookie| request.header("cookie", cookie))
    };
    values.multi_cartesian_product().map(build_for_segments).collect()
}

fn encode_upload(header: Part) -> Vec<Vec<u8>> {
    let parts = [header, Part::Data("data".into()), Part::Sha256(compute_sha256(b"data"))];
    parts.map(|part| Upload { part: Some(part) }.encode_to_vec()).into()
}

fn encode_cache_upload(key: &str) -> Vec<Vec<u8>> {
    encode_upload(Part::Cache(CacheHeader { key: key.into(), ..Default::default() }))
}

/// Returns valid requests for the RPC `name` that target run 1. Each request is a list of encoded
/// messages.
fn build_rpc_requests(name: &str, commit: &str) -> Vec<Vec<Vec<u8>>> {
    fn encode_request(message: impl Message) -> Vec<Vec<u8>> {
        vec![message.encode_to_vec()]
    }
    let source = Source { repository: REPO.into(), commit: commit.into(), ..Source::default() };
    vec![match name {
        "Fleet/Ping"
        | "Jobs/FetchSource"
        | "Jobs/ListArtifacts"
        | "Jobs/RenewGitHubToken"
        | "Runs/ListRunners"
        | "Runs/ListSecrets" => encode_request(Empty {}),
        "Fleet/Enrol" => {
            encode_request(Enrolment { runner_id: "new".into(), ..Enrolment::default() })
        }
        "Fleet/Attend" => encode_request(build_hello("new")),
        "Jobs/AppendLog" => {
            encode_request(LogChunk { data: "a line\n".into(), ..LogChunk::default() })
        }
        "Jobs/UploadArtifact" => encode_upload(Part::Artifact(ArtifactHeader {
            upload_id: "0".repeat(32),
            name: "new".into(),
            ..Default::default()
        })),
        "Jobs/ResumeUpload" => encode_cache_upload(CONFIDENTIAL_MARKER)[..1].into(),
        "Jobs/DownloadArtifact" | "Jobs/DownloadCache" | "Jobs/VerifyCache" => {
            encode_request(BlobId { id: 1 })
        }
        "Jobs/DeleteArtifact" => encode_request(ArtifactName { name: CONFIDENTIAL_MARKER.into() }),
        "Jobs/SaveCache" => encode_cache_upload("new"),
        "Jobs/FindCache" => encode_request(CacheQuery {
            keys: vec![CONFIDENTIAL_MARKER.into()],
            ..CacheQuery::default()
        }),
        "Runs/KnownCommits" => encode_request(source),
        "Runs/UploadSource" => encode_upload(Part::Source(source)),
        "Runs/Submit" => {
            encode_request(Submission { source: Some(source), ..Submission::default() })
        }
        "Runs/Show" => encode_request(RunRef { id: 1 }),
        "Runs/List" => encode_request(ListRequest { limit: 100, before_id: None }),
        "Runs/Watch" => {
            encode_request(WatchRequest { run: 1, logs: true, ..WatchRequest::default() })
        }
        "Runs/Cancel" => encode_request(CancelRequest { run: 1, force: false }),
        "Runs/Rerun" => encode_request(RerunRequest { run: 1, ..RerunRequest::default() }),
        "Runs/Approve" => {
            let commit = Commit { repository: REPO.into(), sha: commit.into() };
            let subjects = [approval::Subject::Run(1), approval::Subject::Commit(commit)];
            return subjects
                .map(|subject| encode_request(Approval { subject: Some(subject) }))
                .into();
        }
        "Runs/Dispatch" => encode_request(DispatchRequest {
            repository: REPO.into(),
            workflow: "ci.yml".into(),
            ..DispatchRequest::default()
        }),
        "Runs/DownloadArtifact" => encode_request(RunArtifact { run: 1, id: 1 }),
        "Runs/Delete" => encode_request(DeleteRequest { run: 1, logs_only: true }),
        "Runs/ListCaches" => encode_request(ListCachesRequest { repository: REPO.into() }),
        "Runs/DeleteCaches" => encode_request(DeleteCachesRequest {
            repository: REPO.into(),
            selection: Some(delete_caches_request::Selection::All(Empty {})),
        }),
        "Runs/ManageRunner" => {
            encode_request(ManageRunnerRequest { runner: "host".into(), ..Default::default() })
        }
        "Runs/SetSecret" => encode_request(Secret {
            scope: REPO.into(),
            name: "KEY".into(),
            value: Some("value".into()),
            ..Secret::default()
        }),
        _ => panic!("no test request is defined for the RPC {name}"),
    }]
}

struct EndpointResponse {
    /// The path of a route, or the name of an RPC such as `Runs/Show`.
    name: &'static str,
    is_rejection: bool,
    text: String,
}

/// Sends requests to the controller's routes and RPCs with given credentials.
struct EndpointProber<'a> {
    cluster: &'a Cluster,
    rpc_client: &'a RpcClient,
    commit: String,
}

impl EndpointProber<'_> {
    fn call_routes(
        &self,
        credentials: &Credentials,
        is_selected: impl Fn(&Route) -> bool,
    ) -> Vec<EndpointResponse> {
        let call_endpoint = |route: &'static Route| {
            build_http_requests(self.cluster, route, credentials).into_iter().map(send_request).map(
                |(status, text)| EndpointResponse {
                    name: route.path,
                    is_rejection: matches!(status, 401 | 403 | 404),
                    text: format!("{status} {text}"),
                },
            )
        };
        ROUTES.iter().filter(|route| is_selected(route)).flat_map(call_endpoint).collect()
    }

    fn call_rpcs(
        &self,
        credentials: &Credentials,
        is_selected: impl Fn(&str) -> bool,
    ) -> Vec<EndpointResponse> {
        let call_endpoint = |(path, name): (&'static str, &'static str)| {
            build_rpc_requests(name, &self.commit).into_iter().map(move |messages| {
                let response =
                    self.rpc_client.call_rpc(path, credentials.token.as_deref(), messages);
                let code = response.as_ref().map_or_else(tonic::Status::code, |_| Code::Ok);
                let text = response.unwrap_or_else(|status| status.message().into());
                EndpointResponse {
                    name,
                    is_rejection: matches!(
                        code,
                        Code::Unauthenticated | Code::PermissionDenied | Code::NotFound
                    ),
                    text: format!("{code:?} {}", String::from_utf8_lossy(&text)),
                }
            })
        };
        let named_rpcs = RPC_PATHS.iter().map(|path| (*path, path.rsplit('.').next().unwrap()));
        named_rpcs.filter(|(_, name)| is_selected(name)).flat_map(call_endpoint).collect()
    }

    /// Returns the state that an unauthorized caller could have changed: the audit log, the run,
    /// its logs and the runners.
    fn capture_state(&self) -> [String; 4] {
        let audit = self.cluster.sandbox.run_gridci(&["audit", "--json"]).assert_success().stdout;
        let mut run = self.cluster.get_report("1");
        run["expected_at"].take();
        for job in run["jobs"].as_array_mut().unwrap() {
            job["run_ms"].take();
        }
        let runners = self.cluster.run_client(&["runners", "--json"]).assert_success().stdout;
        [audit, run.to_string(), self.cluster.get_logs("1"), runners]
    }
}

#[test]
fn open_routes_match_documentation() {
    let open_routes = ROUTES.iter().filter(|route| route.access.allows_anonymous());
    let open_routes = open_routes.map(|route| format!("{} {}", route.method, route.path));
    assert_eq!(open_routes.collect_vec(), read_documented_names("security.md", "Open routes"));
}

#[test]
fn public_repository_does_not_open_token_only_routes() {
    let cluster = Cluster::start(Sandbox::new(""), "public: [acme/lib]");
    for route in ROUTES.iter().filter(|route| route.access == Access::Token) {
        for request in build_http_requests(&cluster, route, &Credentials::default()) {
            assert_eq!(send_request(request).0, 401, "{}", route.path);
        }
    }
}

#[test]
fn every_route_and_rpc_rejects_unauthorized_callers() {
    let files = [(WORKFLOW, PROTECTED_WORKFLOW), (".github/workflows/other.yml", OTHER_WORKFLOW)];
    let fixture = GitHubFixture::with_settings(github::ConnectionMode::Webhook, &files, "");
    let cluster = &fixture.cluster;
    let rpc_client = RpcClient::connect(cluster);
    let prober = EndpointProber {
        cluster,
        rpc_client: &rpc_client,
        commit: fixture.push_commit("feature", &[("a", "")]),
    };

    let mut runner = rpc_client.open_session(&cluster.runner_token, "played");
    cluster.run_client(&["dispatch", "ci.yml", "--repo", REPO, "--ref=feature"]).assert_success();
    let (authorized_job, ended_job) = (runner.receive_assignment(), runner.receive_assignment());
    assert!(runner.end_job(ended_job.key));
    rpc_client
        .call_rpc(
            "/gridci.v1.Jobs/SaveCache",
            Some(&authorized_job.token),
            encode_cache_upload(CONFIDENTIAL_MARKER),
        )
        .unwrap();
    cluster.run_client(&["dispatch", "other.yml", "--repo", REPO]).assert_success();
    let other_job = runner.receive_assignment();
    cluster.sandbox.write_file(&format!("repo/{WORKFLOW}"), OTHER_WORKFLOW);
    cluster.submit_run(&["--event=workflow_dispatch"]);
    let foreign_job = runner.receive_assignment();

    let mut unrelated_runner = rpc_client.open_session(&cluster.runner_token, "bystander");
    let create_expired_credentials =
        |role| create_token_credentials(&cluster.create_token(&[role, "--expires=1ms"]));
    let foreign_token =
        cluster.create_token(&["--role=user", "--repo=local/repo", "--repo=acme/lib2"]);
    let metrics_token = cluster.create_token(&["--role=metrics"]);
    // The token and its session are both used successfully just before the token is revoked.
    let revoked_token = cluster.create_token(&["--role=admin", "--name=revoked"]);
    let revoked_session = sign_in(cluster, &revoked_token);
    rpc_client.call_rpc("/gridci.v1.Runs/ListRunners", Some(&revoked_token), vec![vec![]]).unwrap();
    cluster.sandbox.run_gridci(&["token", "revoke", "revoked"]).assert_success();
    let (_, signature) = other_job.token.split_once('.').unwrap();
    let forged_token = format!("{}.{signature}", authorized_job.key.unwrap());
    let callers = [
        ("no token", CallerKind::Unauthenticated, Credentials::default()),
        (
            "an unknown token",
            CallerKind::Unauthenticated,
            create_token_credentials("gridci_admin_00"),
        ),
        (
            "an expired admin's token",
            CallerKind::Unauthenticated,
            create_expired_credentials("--role=admin"),
        ),
        (
            "an expired runner token",
            CallerKind::Unauthenticated,
            create_expired_credentials("--role=runner"),
        ),
        (
            "an expired metrics token",
            CallerKind::Unauthenticated,
            create_expired_credentials("--role=metrics"),
        ),
        ("a revoked token", CallerKind::Unauthenticated, create_token_credentials(&revoked_token)),
        (
            "a revoked token's session",
            CallerKind::Unauthenticated,
            create_cookie_credentials(revoked_session),
        ),
        (
            "an ended job's token",
            CallerKind::Unauthenticated,
            create_token_credentials(&ended_job.token),
        ),
        (
            "a job's token with another's signature",
            CallerKind::Unauthenticated,
            create_token_credentials(&forged_token),
        ),
        ("another job's token", CallerKind::Job, create_token_credentials(&other_job.token)),
        (
            "another repository's job's token",
            CallerKind::Job,
            create_token_credentials(&foreign_job.token),
        ),
        (
            "another repository's token",
            CallerKind::Client,
            create_token_credentials(&foreign_token),
        ),
        (
            "another repository's session",
            CallerKind::Client,
            create_cookie_credentials(sign_in(cluster, &foreign_token)),
        ),
        ("a runner token", CallerKind::Runner, create_token_credentials(&cluster.runner_token)),
        ("a metrics token", CallerKind::Metrics, create_token_credentials(&metrics_token)),
    ];
    wait_until("the build has ended", || {
        cluster.get_report("1")["jobs"][0]["status"] == "completed"
    });

    let state_before = prober.capture_state();
    assert!(
        !unrelated_runner.end_job(authorized_job.key),
        "a report on another runner's job must be rejected"
    );
    let mut violations = Vec::new();
    for (caller_description, kind, credentials) in &callers {
        // Any runner token may join, any metrics token may scrape, and any client token may sign
        // in.
        let is_allowed = |name: &str| match kind {
            CallerKind::Runner | CallerKind::Metrics => get_required_caller_kind(name) == *kind,
            _ => *kind == CallerKind::Client && name == "/sign-in",
        };
        let routes = prober.call_routes(credentials, |route| {
            route.access != Access::Public && !is_allowed(route.path)
        });
        for response in
            routes.into_iter().chain(prober.call_rpcs(credentials, |name| !is_allowed(name)))
        {
            let is_caller_scoped = get_required_caller_kind(response.name) == *kind
                && CALLER_SCOPED_ENDPOINTS.contains(&response.name);
            if !(response.is_rejection || is_caller_scoped)
                || response.text.contains(CONFIDENTIAL_MARKER)
            {
                violations.push(format!(
                    "{} with {caller_description}: {:.200}",
                    response.name, response.text
                ));
            }
        }
    }
    assert_eq!(prober.capture_state(), state_before);

    // The same requests succeed with an authorized token, which shows that the credentials caused
    // the rejections.
    let is_cache_deletion =
        |route: &Route| route.path.contains("/caches") && !route.method.is_safe();
    let admin_credentials = create_token_credentials(&cluster.admin_token);
    let mut responses = prober.call_routes(&admin_credentials, |route| {
        !route.access.allows_anonymous() && !is_cache_deletion(route)
    });
    responses.extend(
        prober.call_routes(&create_token_credentials(&metrics_token), |route| {
            route.path == "/metrics"
        }),
    );
    let is_artifact_deletion = |name: &str| name == "Jobs/DeleteArtifact";
    for (kind, authorized_token) in [
        (CallerKind::Runner, &cluster.runner_token),
        (CallerKind::Job, &authorized_job.token),
        (CallerKind::Client, &cluster.admin_token),
    ] {
        responses.extend(prober.call_rpcs(&create_token_credentials(authorized_token), |name| {
            get_required_caller_kind(name) == kind && !is_artifact_deletion(name)
        }));
    }
    responses.extend(prober.call_routes(&admin_credentials, is_cache_deletion));
    responses.extend(
        prober.call_rpcs(&create_token_credentials(&authorized_job.token), is_artifact_deletion),
    );
    for response in responses {
        let list_endpoints =
            ["/", "/api/runs", "Runs/List", "Jobs/ListArtifacts", "Jobs/FindCache"];
        if response.is_rejection
            || (list_endpoints.contains(&response.name)
                && !response.text.contains(CONFIDENTIAL_MARKER))
        {
            violations.push(format!(
                "{} with an authorized token: {:.200}",
                response.name, response.text
            ));
        }
    }
    assert!(violations.is_empty(), "{}", violations.join("\n"));
}
