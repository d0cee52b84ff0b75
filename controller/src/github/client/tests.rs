//! Tests the client against the fake GitHub, and the response models against GitHub's examples.

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, TimeDelta};
use gridci_fake_github::GitHub as FakeGitHub;
use gridci_proto::decode_timestamp;
use octocrab::models::{self, StatusState};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::apps::TokenScope;
use super::check_runs::{CheckRunOutput, CheckRunRequest};
use super::*;

const REPOSITORY: &str = "acme/lib";

struct Fixture {
    github: FakeGitHub,
    client: Client,
    installation_id: u64,
    repository: RepositoryClient,
    sha: String,
}

impl Fixture {
    async fn new() -> Self {
        let github = FakeGitHub::start();
        github.freeze_clock();
        let (sha, app) = (github.create_repository(REPOSITORY, &[]), github.create_app());
        let client = create_anonymous_client(&github).with_app(app.id, &app.pem).unwrap();
        let installation_id = apps::list_installations(&client).await.unwrap()[0].id;
        let repository = RepositoryClient::new(client.clone(), installation_id, REPOSITORY.into());
        Self { github, client, installation_id, repository, sha }
    }

    async fn create_status(&self) -> Result<(), ApiError> {
        let status = CommitStatus {
            context: "ci".into(),
            state: Some(StatusState::Pending),
            description: Some("queued".into()),
            target_url: None,
        };
        self.repository.create_status(&self.sha, status).await
    }

    #[track_caller]
    fn assert_no_violations(&self) {
        assert_eq!(self.github.list_violations(), [""; 0]);
    }
}

fn create_anonymous_client(github: &FakeGitHub) -> Client {
    let now_ms = github.create_clock_fn();
    Client::new(&github.url(), Arc::new(move || decode_timestamp(now_ms()))).unwrap()
}

/// Sends `request` and returns the `code` parameter of the redirect that GitHub responds with.
async fn get_redirect_code(
    request: impl FnOnce(reqwest::Client) -> reqwest::RequestBuilder,
) -> String {
    let builder = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    let response = request(builder.build().unwrap()).send().await.unwrap();
    let location = response.headers()["location"].to_str().unwrap();
    location.split_once("code=").unwrap().1.to_owned()
}

#[tokio::test]
async fn manifest_and_authorization_codes_are_exchanged_for_credentials() {
    let github = FakeGitHub::start();
    github.create_repository(REPOSITORY, &[]);
    github.set_browser_user("maintainer");
    let (client, url) = (create_anonymous_client(&github), github.url());

    let manifest = json!({ "name": "CI", "url": url, "redirect_url": url }).to_string();
    let form = format!("manifest={}", percent_encode(&manifest));
    let code = get_redirect_code(|http_client| {
        http_client.post(format!("{url}/settings/apps/new")).body(form)
    })
    .await;
    let (app, expected) = (apps::convert_manifest(&client, &code).await.unwrap(), github.get_app());
    assert_eq!((app.id, app.pem), (expected.id, expected.pem));

    let (client_id, client_secret) = (&expected.client_id, &expected.client_secret);
    let query = format!("client_id={client_id}&redirect_uri={url}");
    let code = get_redirect_code(|http_client| {
        http_client.get(format!("{url}/login/oauth/authorize?{query}"))
    })
    .await;
    let code = users::AuthorizationCode { client_id, client_secret, code: &code };
    let user_client = client.with_user_token(&users::exchange_code(&client, &code).await.unwrap());
    let second_exchange = users::exchange_code(&client, &code).await;
    assert!(matches!(second_exchange, Err(ApiError::AuthorizationCodeRejected(_))));

    assert_eq!(users::get_login(&user_client).await.unwrap(), "maintainer");
    let repositories = users::list_repositories(&user_client).await.unwrap();
    assert!(repositories[0].fields.permissions.as_ref().unwrap().can_push);
    for (name, is_accessible) in [(REPOSITORY, true), ("acme/missing", false)] {
        let repository = RepositoryClient::new(user_client.clone(), USER_ACCOUNT, name.into());
        let result = repository.check_access().await.map_err(|error| error.is_permanent());
        assert_eq!(result, if is_accessible { Ok(()) } else { Err(true) });
    }
    assert_eq!(github.list_violations(), [""; 0]);
}

#[tokio::test]
async fn scoped_token_is_created_and_revoked() {
    let fixture = Fixture::new().await;
    let Fixture { client, installation_id, .. } = &fixture;
    let repositories =
        apps::list_installation_repositories(client, *installation_id).await.unwrap();
    let permissions = [("issues".to_owned(), "read".to_owned())].into();
    let scope = TokenScope { repository_id: repositories[0].fields.id, permissions };

    let token = apps::create_token(client, *installation_id, Some(scope)).await.unwrap();
    apps::revoke_token(client, &token.value).await.unwrap();

    let issued_token = fixture.github.list_tokens().pop().unwrap();
    assert_eq!(
        (issued_token.is_revoked, issued_token.repositories),
        (true, Some(vec!["lib".into()]))
    );
    assert_eq!(Vec::from_iter(issued_token.permissions.keys()), ["issues", "metadata"]);
    assert!(apps::revoke_token(client, &token.value).await.unwrap_err().is_permanent());
    fixture.assert_no_violations();
}

#[tokio::test]
async fn delivery_log_is_read_across_pages_up_to_the_cutoff() {
    let fixture = Fixture::new().await;
    let emit_event =
        |index| fixture.github.emit_event(REPOSITORY, "issues", "ann", json!({ "index": index }));
    emit_event(0);
    fixture.github.advance_clock(Duration::from_secs(60));
    (1..=150).for_each(emit_event);

    let cutoff = decode_timestamp(fixture.github.now_ms()) - TimeDelta::seconds(30);
    let entries = apps::list_deliveries(&fixture.client, cutoff).await.unwrap();
    assert_eq!(entries.len(), 150);
    assert_eq!(
        apps::get_delivery_payload(&fixture.client, entries[149].id).await.unwrap()["index"],
        1
    );
    assert_eq!(
        apps::list_deliveries(&fixture.client, DateTime::UNIX_EPOCH).await.unwrap().len(),
        151
    );
    fixture.assert_no_violations();
}

#[tokio::test]
async fn pull_requests_are_reloaded_only_after_a_change() {
    let fixture = Fixture::new().await;
    let Fixture { github, repository, .. } = &fixture;
    let head = github.push_commit(REPOSITORY, "a/b", "ann", "Work", &[]);
    let number = github.open_pull(REPOSITORY, REPOSITORY, "a/b", "ann");
    assert_eq!(repository.find_pusher("refs/heads/a/b", &head).await.unwrap()["login"], "ann");
    assert_eq!(
        repository.list_open_pull_requests().await.unwrap()[0].get_open_head(),
        Some(&*head)
    );
    assert!(repository.has_write_access("maintainer").await.unwrap());
    assert!(!repository.has_write_access("ann").await.unwrap());

    let mut cache = PullRequestCache::default();
    repository.refresh_pull_requests(&mut cache).await.unwrap();
    assert!(!cache.pull_requests.pop().unwrap().fields.is_from_fork());
    repository.refresh_pull_requests(&mut cache).await.unwrap();
    assert!(cache.pull_requests.is_empty(), "a 304 response must not change the cache");

    github.merge_pull(REPOSITORY, number, "maintainer");
    repository.refresh_pull_requests(&mut cache).await.unwrap();
    assert_eq!(cache.pull_requests[0].fields.get_open_head(), None);
    assert_eq!(repository.get_pull_request(number).await.unwrap().merged_by["login"], "maintainer");
    fixture.assert_no_violations();
}

#[tokio::test]
async fn check_run_with_lost_response_is_not_retried_and_can_be_found() {
    let fixture = Fixture::new().await;
    let Fixture { github, repository, sha, .. } = &fixture;
    let request = CheckRunRequest {
        name: "a / b",
        head_sha: Some(sha),
        external_id: "1:0:summary".into(),
        status: "queued",
        conclusion: None,
        details_url: None,
        started_at: None,
        completed_at: None,
        output: CheckRunOutput { title: "t".into(), summary: "s".into(), annotations: Vec::new() },
        actions: Vec::new(),
    };
    repository.get_token().await.unwrap();

    github.set_faults(1, 0, 100);
    let result = check_runs::write_check_run(repository, None, &request).await;
    github.set_faults(1, 0, 0);

    assert!(matches!(result, Err(ApiError::Unavailable(_))));
    let [check] = &github.list_checks(REPOSITORY, sha)[..] else {
        panic!("expected one check run")
    };
    for (external_id, expected_id) in [("1:0:summary", Some(check.id)), ("1:1:summary", None)] {
        let check_run = check_runs::find_check_run(repository, sha, "a / b", external_id).await;
        assert_eq!(check_run.unwrap().and_then(|check_run| check_run.id), expected_id);
    }
    fixture.assert_no_violations();
}

#[tokio::test]
async fn no_request_is_sent_until_retry_after_has_elapsed() {
    let fixture = Fixture::new().await;
    fixture.github.enforce_rate_limits();
    for _ in 0..80 {
        fixture.create_status().await.unwrap();
    }

    assert!(matches!(fixture.create_status().await, Err(ApiError::Unavailable(_))));
    fixture.github.advance_clock(Duration::from_secs(59));
    let result = fixture.create_status().await;
    assert!(matches!(result, Err(ApiError::RateLimited(delay)) if delay == TimeDelta::seconds(1)));
    assert_eq!(fixture.github.count_rate_limit_errors(), 1);

    fixture.github.advance_clock(Duration::from_secs(1));
    fixture.create_status().await.unwrap();
    assert_eq!(fixture.repository.list_statuses(&fixture.sha).await.unwrap().len(), 81);
    fixture.assert_no_violations();
}

#[tokio::test]
async fn authentication_failures_are_transient_and_discard_the_cached_token() {
    let fixture = Fixture::new().await;
    apps::revoke_token(&fixture.client, &fixture.repository.get_token().await.unwrap())
        .await
        .unwrap();
    assert!(matches!(fixture.create_status().await, Err(ApiError::Unavailable(_))));

    fixture.github.set_path_rejection(Some(("access_tokens", 404)));
    assert!(matches!(fixture.create_status().await, Err(ApiError::TokenUnavailable(_))));

    fixture.github.set_path_rejection(Some(("statuses", 422)));
    let error = fixture.create_status().await.unwrap_err();
    assert!(error.is_permanent(), "{error}");
    let path = format!("/api/v3/repos/{REPOSITORY}/statuses/{}", fixture.sha);
    let expected = format!("GitHub answered POST {path} with 422 Unprocessable Entity: Rejected");
    assert_eq!(error.to_string(), expected);

    fixture.github.set_path_rejection(None);
    fixture.create_status().await.unwrap();
}

#[test]
fn models_accept_the_examples_of_the_api_description() {
    #[track_caller]
    fn assert_decodes<T: DeserializeOwned>(examples: &Value, name: &str) {
        let result = T::deserialize(&examples[name]["value"]).map(drop);
        assert!(result.is_ok(), "{name}: {result:?}");
    }

    let path = gridci_test_dependencies::install_toolkit()
        .join("@octokit/openapi/generated/api.github.com.json");
    let description: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let examples = &description["components"]["examples"];
    assert_decodes::<apps::App>(examples, "integration-from-manifest");
    assert_decodes::<InstallationToken>(examples, "installation-token");
    assert_decodes::<models::hooks::DeliveryDetail>(examples, "hook-delivery");
    assert_decodes::<CommitStatus>(examples, "status");
    assert_decodes::<Vec<CommitStatus>>(examples, "status-items");
    assert_decodes::<User>(examples, "private-user-response-with-public-profile-information");
    assert_decodes::<Vec<apps::Installation>>(examples, "base-installation-items");
    assert_decodes::<Vec<apps::DeliveryLogEntry>>(examples, "hook-delivery-items");
    assert_decodes::<PullRequest>(examples, "pull-request");
    assert_decodes::<Vec<PullRequest>>(examples, "pull-request-simple-items");
    assert_decodes::<actions::WorkflowRun>(examples, "workflow-run");
    assert_decodes::<actions::WorkflowJob>(examples, "job");
}

#[test]
fn models_accept_nullable_fields_of_nested_objects() {
    let user = json!({ "login": "ann", "gravatar_id": null });
    assert_eq!(serde_json::from_value::<User>(user.clone()).unwrap().login, "ann");

    let repository = json!({ "owner": user, "license": { "key": "other", "spdx_id": null } });
    let token =
        json!({ "token": "t", "expires_at": "2027-01-01T00:00:00Z", "repositories": [repository] });
    assert_eq!(serde_json::from_value::<InstallationToken>(token).unwrap().value, "t");

    let status = json!({ "context": "c", "state": "other", "description": null, "creator": user });
    assert!(serde_json::from_value::<CommitStatus>(status).unwrap().state.is_none());
}
