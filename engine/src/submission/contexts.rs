//! Builds the event payload and the `github` and `inputs` contexts of a run.

use gridci_lang::expr::Scope;
use gridci_lang::workflow::Triggers;
use gridci_lang::{Object, Value};
use gridci_proto::{KeyValue, Source, Submission};
use gridci_report::format::shorten_ref;
use serde_json::json;

use super::SubmissionError;

/// Builds the fields of GitHub's event payload that can be derived from a working tree.
pub fn synthesize_event(submission: &Submission, source: &Source, actor: &str) -> Value {
    let (owner, name) = source.repository.split_once('/').unwrap_or_default();
    let default_branch = &submission.default_branch;
    let repository = json!({
        "full_name": source.repository, "name": name, "owner": { "login": owner },
        "default_branch": default_branch, "fork": false,
    });
    let mut event = match submission.event.as_str() {
        "push" => json!({
            "ref": submission.git_ref, "after": source.commit, "deleted": false,
            "head_commit": { "id": source.commit, "message": submission.commit_message },
        }),
        "pull_request" | "pull_request_target" => {
            let base = source.refs.get(&format!("refs/heads/{default_branch}"));
            json!({ "action": "opened", "pull_request": {
                "title": submission.commit_message.lines().next(), "draft": false, "labels": [], "user": { "login": actor },
                "head": { "ref": shorten_ref(&submission.git_ref), "sha": source.commit, "repo": repository },
                "base": { "ref": default_branch, "sha": base, "repo": repository },
            }})
        }
        "workflow_dispatch" => json!({ "ref": submission.git_ref }),
        _ => json!({}),
    };
    (event["repository"], event["sender"]) = (repository, json!({ "login": actor }));
    serde_json::from_value(event).unwrap_or_default()
}

/// Returns the ref that GitHub would use for `event`, or else the working tree's ref.
pub fn resolve_git_ref(submission: &Submission, event: &Value) -> String {
    let number = [event.get_path("pull_request.number"), event.get("number")]
        .into_iter()
        .find(|number| !number.is_null());
    match (submission.event.as_str(), number) {
        ("pull_request" | "pull_request_review" | "pull_request_review_comment", Some(number)) => {
            format!("refs/pull/{number}/merge")
        }
        ("push" | "workflow_dispatch", _) if event.get("ref").to_text().starts_with("refs/") => {
            event.get("ref").to_string()
        }
        ("release", _) if event.get_path("release.tag_name").is_truthy() => {
            format!("refs/tags/{}", event.get_path("release.tag_name"))
        }
        ("merge_group", _) if event.get_path("merge_group.head_ref").is_truthy() => {
            event.get_path("merge_group.head_ref").to_string()
        }
        _ => submission.git_ref.clone(),
    }
}

pub fn build_github_context(
    submission: &Submission,
    source: &Source,
    git_ref: &str,
    event: &Value,
    actor: &str,
    server_url: &str,
) -> Value {
    let server_url = server_url.trim_end_matches('/');
    let api_url = get_api_url(server_url);
    let graphql_url = format!("{}/graphql", api_url.trim_end_matches("/v3"));
    let is_pull_request =
        matches!(submission.event.as_str(), "pull_request" | "pull_request_target");
    let pull_request = if is_pull_request { event.get("pull_request") } else { &Value::Null };
    let mut context = Value::object([
        ("actor", actor),
        ("actor_id", &event.get_path("sender.id").to_text()),
        ("triggering_actor", actor),
        ("event_name", &submission.event),
        ("ref", git_ref),
        ("ref_name", shorten_ref(git_ref)),
        ("ref_type", if git_ref.starts_with("refs/tags/") { "tag" } else { "branch" }),
        ("head_ref", &pull_request.get_path("head.ref").to_text()),
        ("base_ref", &pull_request.get_path("base.ref").to_text()),
        ("sha", &source.commit),
        ("workflow_sha", &source.commit),
        ("repository", &source.repository),
        ("repository_id", &event.get_path("repository.id").to_text()),
        ("repository_owner", source.repository.split('/').next().unwrap_or_default()),
        ("repository_owner_id", &event.get_path("repository.owner.id").to_text()),
        (
            "repositoryUrl",
            &format!(
                "git://{}/{}.git",
                server_url.rsplit("://").next().unwrap_or(server_url),
                source.repository
            ),
        ),
        ("run_attempt", "1"),
        ("retention_days", "90"),
        ("secret_source", if submission.secrets.is_empty() { "None" } else { "Actions" }),
        ("server_url", server_url),
        ("api_url", &api_url),
        ("graphql_url", &graphql_url),
    ]);
    context.set("ref_protected", false);
    context.set("event", event);
    context
}

/// Builds the typed `inputs` context, and sets the same values as strings in `event`, as GitHub
/// does.
pub fn build_inputs_context(
    submission: &Submission,
    triggers: &Triggers,
    event: &mut Value,
    scope: &Scope,
) -> Result<Value, SubmissionError> {
    let Some(declared_inputs) = triggers.get_inputs(&submission.event) else {
        return if submission.inputs.is_empty() {
            Ok(Object::default().into())
        } else {
            Err(SubmissionError::UnexpectedInputs { event: submission.event.clone() })
        };
    };
    let mut provided_inputs: Object = event.get("inputs").entries().collect();
    submission.inputs.iter().for_each(|KeyValue { key, value }| provided_inputs.set(key, value));
    let inputs = declared_inputs.parse(&provided_inputs, scope)?;
    let to_string_entry = |(name, value): (&str, &Value)| match (value, provided_inputs.get(name)) {
        (Value::Number(_), Some(text)) => (name.to_owned(), text.to_string()),
        _ => (name.to_owned(), value.to_string()),
    };
    event.set("inputs", Value::object(inputs.entries().map(to_string_entry)));
    Ok(inputs)
}

/// Returns the URL of the REST API of the GitHub server at `server`.
pub fn get_api_url(server: &str) -> String {
    match server.strip_prefix("https://") {
        Some(host) if host == "github.com" || host.ends_with(".ghe.com") => {
            format!("https://api.{host}")
        }
        _ => format!("{server}/api/v3"),
    }
}
