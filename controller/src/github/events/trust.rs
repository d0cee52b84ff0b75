//! Derives a run's trust policy and cache scopes from its event and actor.

use std::collections::BTreeMap;
use std::sync::Arc;

use gridci_engine::model::{EnvironmentProtection, TrustPolicy};
use itertools::Itertools;

use super::GHOST_LOGIN;
use super::kind::EventKind;
use super::trigger_event::TriggerEvent;
use crate::auth::matches_any_pattern;
use crate::github::settings::Settings;

const DEPENDABOT_LOGIN: &str = "dependabot[bot]";

/// Events whose runs may write to their ref's cache scope. Each one requires write access, or runs
/// on a pull request's ref.
const CACHE_WRITE_EVENTS: [EventKind; 11] = [
    EventKind::Push,
    EventKind::PullRequest,
    EventKind::MergeGroup,
    EventKind::Schedule,
    EventKind::WorkflowDispatch,
    EventKind::RepositoryDispatch,
    EventKind::Release,
    EventKind::Create,
    EventKind::Delete,
    EventKind::Deployment,
    EventKind::DeploymentStatus,
];

/// The operator's rules for what the runs that GitHub triggers may access.
#[derive(Clone)]
pub struct TrustRules {
    pub(in crate::github) settings: Arc<Settings>,
    /// True if the credentials can issue job tokens, which requires an App.
    pub(in crate::github) has_token: bool,
}

impl TrustRules {
    /// Returns the environment protection rules that apply to a new run of `repository` on
    /// `git_ref`, keyed by the environment's name in lower case.
    pub fn get_protections(
        &self,
        repository: &str,
        git_ref: &str,
    ) -> BTreeMap<String, EnvironmentProtection> {
        // The rules for a specific repository sort after those for `owner/*`, and override them.
        let environments = self
            .settings
            .environments
            .iter()
            .filter(|(pattern, _)| matches_any_pattern(repository, std::slice::from_ref(pattern)))
            .flat_map(|(_, environments)| environments);
        let protections = environments.map(|(name, rules)| {
            let protection = EnvironmentProtection {
                is_ref_allowed: rules.is_ref_allowed(git_ref),
                reviewers: rules.reviewers.clone(),
            };
            (name.to_lowercase(), protection)
        });
        protections.collect()
    }

    /// Removes secrets and write access from `policy` in shadow mode, including for runs created
    /// before the mode was enabled.
    pub fn restrict_policy(&self, policy: TrustPolicy) -> TrustPolicy {
        let is_production = !self.settings.is_shadow_mode;
        TrustPolicy {
            can_read_secrets: policy.can_read_secrets && is_production,
            can_write: policy.can_write && is_production,
            ..policy
        }
    }

    pub(super) fn build_policy(&self, repository: &str, event: &TriggerEvent) -> TrustPolicy {
        // For a fork, these two events run the base repository's workflow, and only if
        // `fork-events` enables them.
        let is_base_code = !event.is_from_fork
            || matches!(event.kind(), EventKind::PullRequestTarget | EventKind::WorkflowRun);
        let is_trusted = is_base_code && !is_possibly_dependabot(event);
        self.restrict_policy(TrustPolicy {
            can_read_secrets: is_trusted,
            can_read_variables: is_base_code,
            has_token: self.has_token,
            can_write: is_trusted,
            environments: self.get_protections(repository, &event.git_ref),
        })
    }
}

fn has_unknown_actor(event: &TriggerEvent) -> bool {
    matches!(event.get_actor(), "" | GHOST_LOGIN)
}

/// Returns the sender. If the sender is unknown, returns the pull request's author, or else
/// [`GHOST_LOGIN`].
fn infer_actor(event: &TriggerEvent) -> &str {
    if has_unknown_actor(event) {
        event.get_payload_string("/pull_request/user/login").unwrap_or(GHOST_LOGIN)
    } else {
        event.get_actor()
    }
}

/// Returns true if Dependabot may have caused `event`. Polling cannot always identify the pusher,
/// in which case the branch name is used.
fn is_possibly_dependabot(event: &TriggerEvent) -> bool {
    let branches = [
        event.git_ref.strip_prefix("refs/heads/"),
        event.get_payload_string("/pull_request/head/ref"),
        event.get_payload_string("/workflow_run/head_branch"),
    ];
    // Dependabot's configuration supports these three branch name separators.
    let is_dependabot_branch = |branch: &str| {
        branch.strip_prefix("dependabot").is_some_and(|suffix| suffix.starts_with(['/', '-', '_']))
    };
    infer_actor(event) == DEPENDABOT_LOGIN
        || (has_unknown_actor(event) && branches.into_iter().flatten().any(is_dependabot_branch))
}

/// Returns the cache scopes that the run of `event` can read. The run writes to the first one.
pub fn compute_cache_scopes(event: &TriggerEvent, default_branch: &str) -> Vec<String> {
    let TriggerEvent { git_ref, name, .. } = event;
    let can_write = CACHE_WRITE_EVENTS.contains(&event.kind())
        && (!event.is_from_fork || git_ref.starts_with("refs/pull/"));
    let isolated_scope =
        (!can_write).then(|| format!("{git_ref} for {name} by {}", infer_actor(event)));
    let base_scope = event
        .branch
        .iter()
        .filter(|_| event.kind() != EventKind::WorkflowRun)
        .map(|branch| format!("refs/heads/{branch}"));
    isolated_scope
        .into_iter()
        .chain([git_ref.clone()])
        .chain(base_scope)
        .chain([default_branch.to_owned()])
        .unique()
        .collect()
}
