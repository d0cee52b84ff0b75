//! The fields that the handlers read from event payloads. octocrab's webhook models require many
//! fields that the payloads of polled events do not have.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::github::client::{PullRequest, User, deserialize_or_default};
use crate::github::error::Rejection;

pub fn parse_payload<T: DeserializeOwned>(payload: &Value) -> Result<T, Rejection> {
    T::deserialize(payload).map_err(Rejection::InvalidPayload)
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Closed,
    Destroyed,
    Edited,
    Opened,
    Reopened,
    /// A user has requested an action of a check run.
    #[serde(rename = "requested_action")]
    CheckActionRequested,
    Rerequested,
    Synchronize,
    #[default]
    #[serde(other)]
    Other,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PushPayload {
    #[serde(rename = "ref")]
    pub git_ref: String,
    #[serde(rename = "before", deserialize_with = "deserialize_or_default")]
    pub before_sha: String,
    #[serde(rename = "after")]
    pub after_sha: String,
}

/// The payload of a `create` or `workflow_dispatch` event.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RefPayload {
    #[serde(rename = "ref")]
    pub name: String,
}

#[derive(Deserialize)]
pub struct PullRequestPayload {
    #[serde(default, deserialize_with = "deserialize_or_default")]
    pub action: Action,
    pub pull_request: PullRequest,
    /// The previous values of the fields that an `edited` action has changed.
    #[serde(default)]
    pub changes: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct MergeGroupPayload {
    #[serde(deserialize_with = "deserialize_or_default")]
    pub action: Action,
    pub merge_group: MergeGroup,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct MergeGroup {
    #[serde(deserialize_with = "deserialize_or_default")]
    pub head_ref: String,
    pub head_sha: String,
    #[serde(deserialize_with = "deserialize_or_default")]
    pub base_ref: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ReleasePayload {
    pub release: Release,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Release {
    #[serde(rename = "draft", deserialize_with = "deserialize_or_default")]
    pub is_draft: bool,
    #[serde(deserialize_with = "deserialize_or_default")]
    pub tag_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct DeploymentPayload {
    pub deployment: Deployment,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Deployment {
    #[serde(deserialize_with = "deserialize_or_default")]
    pub id: u64,
    #[serde(rename = "ref")]
    pub ref_name: String,
    pub sha: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WorkflowRunPayload {
    pub workflow_run: WorkflowRun,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WorkflowRun {
    pub head_branch: String,
    pub head_repository: HeadRepository,
    /// The number of `workflow_run` events in the chain that started the run.
    pub depth: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct HeadRepository {
    #[serde(rename = "fork")]
    pub is_fork: bool,
}

/// The payload of a `check_run` or `check_suite` event.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CheckPayload {
    #[serde(deserialize_with = "deserialize_or_default")]
    pub action: Action,
    #[serde(deserialize_with = "deserialize_or_default")]
    pub sender: User,
    #[serde(deserialize_with = "deserialize_or_default")]
    pub requested_action: Option<RequestedAction>,
    #[serde(rename = "check_run", alias = "check_suite")]
    pub check: Check,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RequestedAction {
    pub identifier: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Check {
    #[serde(deserialize_with = "deserialize_or_default")]
    pub head_sha: String,
    #[serde(deserialize_with = "deserialize_or_default")]
    pub external_id: Option<String>,
    pub app: Option<CheckApp>,
}

#[derive(Deserialize)]
pub struct CheckApp {
    pub id: u64,
}

#[cfg(test)]
mod tests {
    use gridci_fake_github::load_webhook_examples;
    use serde_json::json;

    use super::super::kind::EventKind;
    use super::*;

    #[test]
    fn null_fields_are_parsed_as_defaults() {
        let payload = json!({ "release": { "draft": true, "tag_name": null } });
        assert!(parse_payload::<ReleasePayload>(&payload).unwrap().release.is_draft);

        let payload = json!({ "sender": null, "check_run": { "app": { "id": 1 } } });
        let CheckPayload { sender, check, .. } = parse_payload(&payload).unwrap();
        assert_eq!((&*sender.login, check.app.unwrap().id), ("", 1));
    }

    #[test]
    fn example_payloads_from_github_are_parsed() {
        let mut parsed_count = 0;
        for (name, payload) in &load_webhook_examples() {
            let result = match EventKind::from_name(name) {
                EventKind::Push => parse_payload::<PushPayload>(payload).map(drop),
                EventKind::Create | EventKind::WorkflowDispatch => {
                    parse_payload::<RefPayload>(payload).map(drop)
                }
                EventKind::PullRequest
                | EventKind::PullRequestReview
                | EventKind::PullRequestReviewComment => {
                    parse_payload::<PullRequestPayload>(payload).map(drop)
                }
                EventKind::MergeGroup => parse_payload::<MergeGroupPayload>(payload).map(drop),
                EventKind::Release => parse_payload::<ReleasePayload>(payload).map(drop),
                EventKind::Deployment | EventKind::DeploymentStatus => {
                    parse_payload::<DeploymentPayload>(payload).map(drop)
                }
                EventKind::CheckRun | EventKind::CheckSuite => {
                    parse_payload::<CheckPayload>(payload)
                        .map(|payload| assert!(payload.check.app.is_some(), "{name}"))
                }
                _ => continue,
            };
            assert!(result.is_ok(), "{name}: {result:?}");
            parsed_count += 1;
        }
        assert!(parsed_count > 50, "only {parsed_count} payloads were parsed");
    }
}
