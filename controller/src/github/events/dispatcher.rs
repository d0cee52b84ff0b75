//! Starts a workflow on a user's request, as GitHub's `workflow_dispatch` event does.

use std::sync::Arc;

use gridci_common::generate_random_bytes;
use gridci_proto::{DispatchRequest, RunId};
use serde_json::{Value, json};

use super::RunStarter;
use super::run_builder::Outcome;
use super::trigger_event::TriggerEvent;
use crate::github::checks::standalone;
use crate::github::error::{GitHubError, Rejection, Result};
use crate::github::mirror::Mirrors;

#[derive(Clone)]
pub struct Dispatcher {
    pub(in crate::github) mirrors: Mirrors,
    pub(in crate::github) run_starter: Arc<RunStarter>,
}

impl Dispatcher {
    /// Starts the workflow in `request` on behalf of `actor`, whose access to the repository the
    /// caller has verified.
    pub async fn dispatch_workflow(&self, actor: &str, request: DispatchRequest) -> Result<RunId> {
        let DispatchRequest { repository, workflow, git_ref, inputs } = request;
        let mirror = &self.mirrors.open(&repository).await?;
        let inputs = Value::from_iter(inputs.into_iter().map(|input| (input.key, input.value)));
        let event = TriggerEvent {
            name: "workflow_dispatch".into(),
            key: hex::encode(generate_random_bytes::<16>()?),
            payload: json!({
                "workflow": workflow,
                "inputs": inputs,
                "repository": mirror.repository.json,
                "sender": { "login": actor },
            }),
            ..TriggerEvent::default()
        };
        let mut event = match git_ref {
            Some(name) => event.resolve_ref(mirror, &name).await?,
            None => event.resolve_default_branch(mirror).await?,
        };
        event.payload["ref"] = event.git_ref.clone().into();
        let outcomes = self.run_starter.evaluate_workflows(mirror, &event).await?;
        let rejection = match outcomes.first() {
            Some((_, Outcome::Run(_))) => {
                let mut run_ids = self.run_starter.store_outcomes(mirror, &event, outcomes).await?;
                return run_ids.pop().ok_or(GitHubError::NoRunStarted);
            }
            Some((_, Outcome::StandaloneCheck(check))) => {
                Rejection::WorkflowNotStarted(standalone::to_plain_text(check))
            }
            None => Rejection::WorkflowNotDispatchable {
                git_ref: event.git_ref,
                workflow,
                directory: self.run_starter.settings.get_workflows_directory().to_owned(),
            },
        };
        Err(rejection.into())
    }
}
