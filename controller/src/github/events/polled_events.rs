//! Builds the payloads that GitHub would have sent for the changes that polling detects.

use serde_json::{Value, json};

use super::{CLOSED_STATE, GHOST_LOGIN, NULL_SHA, get_pull_request_state};
use crate::github::client::{ApiError, PullRequest, WithJson};
use crate::github::error::Result;
use crate::github::mirror::Mirror;

const MERGE_QUEUE_PREFIX: &str = "refs/heads/gh-readonly-queue/";

pub struct PolledEvent {
    pub name: &'static str,
    /// The payload without its `repository` field.
    pub payload: Value,
}

/// Builds the event for a pull request whose recorded state is `old_value`.
pub async fn build_pull_request_event(
    mirror: &Mirror,
    pull_request: &WithJson<PullRequest>,
    old_value: &str,
) -> Result<PolledEvent> {
    let WithJson { fields, json } = pull_request;
    let (repository, head) = (&mirror.repository, &fields.head);
    let is_merged = fields.merged_at.is_some();
    let mut payload = match (old_value, get_pull_request_state(fields)) {
        (_, CLOSED_STATE) => {
            // The pull request list omits `merged_by`.
            let merged_by = match is_merged {
                true => repository
                    .client
                    .get_pull_request(fields.number)
                    .await
                    .map(|details| details.merged_by),
                false => Ok(Value::Null),
            };
            build_pull_request_payload("closed", pull_request, get_user_or_ghost(merged_by)?)
        }
        (NULL_SHA, _) => build_pull_request_payload("opened", pull_request, json["user"].clone()),
        (CLOSED_STATE, _) => {
            build_pull_request_payload("reopened", pull_request, build_ghost_user())
        }
        _ => {
            let sender = if head.get_repository_name() == Some(&repository.fields.full_name) {
                get_pusher(mirror, &format!("refs/heads/{}", head.name), &head.sha).await?
            } else {
                // The pusher to a fork is not available here, and is almost always the author.
                json["user"].clone()
            };
            let mut payload = build_pull_request_payload("synchronize", pull_request, sender);
            (payload["before"], payload["after"]) = (old_value.into(), head.sha.clone().into());
            payload
        }
    };
    payload["pull_request"]["merged"] = is_merged.into();
    Ok(PolledEvent { name: "pull_request", payload })
}

fn build_pull_request_payload(
    action: &str,
    pull_request: &WithJson<PullRequest>,
    sender: Value,
) -> Value {
    json!({
        "action": action,
        "number": pull_request.fields.number,
        "pull_request": pull_request.json,
        "sender": sender,
    })
}

/// Builds the events for an update of `git_ref`. Returns none for a tag of a blob or a tree.
pub async fn build_ref_events(
    mirror: &Mirror,
    git_ref: &str,
    old_value: &str,
    new_value: &str,
) -> Result<Vec<PolledEvent>> {
    let is_deleted = new_value == NULL_SHA;
    let mut push = json!({
        "ref": git_ref,
        "before": old_value,
        "after": new_value,
        "created": old_value == NULL_SHA,
        "deleted": is_deleted,
        "commits": [],
    });
    if !is_deleted {
        let commit = match mirror.fetch_commit(new_value).await {
            Err(_) if mirror.is_non_commit_object(new_value).await => return Ok(Vec::new()),
            result => result?,
        };
        let message = mirror.read_commit_message(&commit).await?;
        push["head_commit"] = json!({ "id": commit, "message": message.trim_end() });
        push["sender"] = get_pusher(mirror, git_ref, new_value).await?;
    }
    let mut events = Vec::new();
    if let Some((base_branch, _)) =
        git_ref.strip_prefix(MERGE_QUEUE_PREFIX).and_then(|suffix| suffix.rsplit_once('/'))
    {
        let (action, sha) =
            if is_deleted { ("destroyed", old_value) } else { ("checks_requested", new_value) };
        let base_ref = format!("refs/heads/{base_branch}");
        let payload = json!({
            "action": action,
            "merge_group": { "head_ref": git_ref, "head_sha": sha, "base_ref": base_ref },
            "sender": push["sender"],
        });
        events.push(PolledEvent { name: "merge_group", payload });
    }
    events.push(PolledEvent { name: "push", payload: push });
    Ok(events)
}

/// Returns the user who pushed `id` to `git_ref`, or the ghost user if GitHub does not report one,
/// as for tags and on older servers.
async fn get_pusher(mirror: &Mirror, git_ref: &str, id: &str) -> Result<Value, ApiError> {
    get_user_or_ghost(mirror.repository.client.find_pusher(git_ref, id).await)
}

/// Replaces a missing user or a permanent error with the ghost user.
fn get_user_or_ghost(user: Result<Value, ApiError>) -> Result<Value, ApiError> {
    match user {
        Ok(user) if user["login"].is_string() => Ok(user),
        Err(error) if !error.is_permanent() => Err(error),
        _ => Ok(build_ghost_user()),
    }
}

fn build_ghost_user() -> Value {
    json!({ "login": GHOST_LOGIN })
}
