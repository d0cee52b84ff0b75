//! Builds the validated run for one workflow and one trigger event.

use std::sync::{Arc, OnceLock};

use gridci_engine::submission::{GitHubRunOptions, ValidatedRun};
use gridci_lang::{Bundle, Lookup, Tuning};
use gridci_proto::{KeyValue, Submission};
use gridci_report::format::shorten_ref;

use super::kind::EventKind;
use super::reusable_workflows::ReusableWorkflowReader;
use super::trigger_event::TriggerEvent;
use super::trust::{TrustRules, compute_cache_scopes};
use crate::github::checks::standalone;
use crate::github::clock::Clock;
use crate::github::error::{GitHubError, Result};
use crate::github::mirror::Mirror;
use crate::github::repositories::Repositories;
use crate::storage::Storage;
use crate::storage::db::github::triggers::StandaloneCheck;
use crate::storage::db::{history, secrets};

/// The result of an event for one workflow.
pub enum Outcome {
    Run(Box<ValidatedRun>),
    /// The workflow does not start, and the check reports why.
    StandaloneCheck(StandaloneCheck),
}

impl From<StandaloneCheck> for Outcome {
    fn from(check: StandaloneCheck) -> Self {
        Self::StandaloneCheck(check)
    }
}

pub struct RunBuilder {
    pub server_url: String,
    pub repositories: Repositories,
    pub trust_rules: TrustRules,
    pub storage: Arc<Storage>,
    pub clock: Clock,
}

impl RunBuilder {
    /// Builds the run of the workflow at `path`, whose text is `source`.
    pub(super) async fn build_run(
        &self,
        mirror: &Mirror,
        event: &TriggerEvent,
        path: &str,
        source: &str,
    ) -> Result<Outcome> {
        let mut bundle = self.load_bundle(mirror, event, path, source).await?;
        let tuning = select_tuning(mirror, event, &bundle).await?;
        if let Some(source) = tuning.as_ref().filter(|_| bundle.is_valid()) {
            bundle.apply_tuning(Tuning::PATH, source);
        }
        if !bundle.is_valid() {
            return Ok(standalone::build_invalid_workflow_check(&bundle.diagnostics).into());
        }
        let default_branch = mirror.get_default_branch().map_or("", |(name, _)| name);
        let mut payload = event.payload.clone();
        // gridci generates this event from a run, which stores only the repository's name.
        if event.kind() == EventKind::WorkflowRun {
            payload["repository"] = mirror.repository.json.clone();
        }
        let source = mirror.fetch_source(&event.commit).await?;
        self.storage.git_stores.upload_source_packs(&source).await?;
        let submission = Submission {
            source: Some(source),
            git_ref: event.git_ref.clone(),
            default_branch: shorten_ref(default_branch).to_owned(),
            commit_message: match event.get_payload_string("/pull_request/title") {
                Some(title) => title.to_owned(),
                None => mirror.read_commit_message(&event.commit).await?,
            },
            workflows: bundle.iter_sources().map(|(key, value)| KeyValue { key, value }).collect(),
            event: event.name.clone(),
            event_json: Some(payload.to_string()),
            tuning,
            ..Submission::default()
        };
        let cache_scopes = compute_cache_scopes(event, default_branch);
        self.validate_run(&mirror.repository.key, event, submission, cache_scopes).await
    }

    /// Loads the workflow and the reusable workflows that it calls. After `event.retry_deadline`, a
    /// transient error becomes a diagnostic of the bundle like any other.
    async fn load_bundle(
        &self,
        mirror: &Mirror,
        event: &TriggerEvent,
        path: &str,
        source: &str,
    ) -> Result<Bundle> {
        let Self { server_url, repositories, .. } = self;
        let reader = &ReusableWorkflowReader { server_url, repositories, mirror, event };
        let transient_error = &OnceLock::new();
        let fetch_workflow = |origin| async move {
            reader.read_workflow(origin).await.inspect_err(|error| {
                if error.is_transient() {
                    transient_error.get_or_init(|| error.to_string());
                }
            })
        };
        let bundle =
            Bundle::load_with_fetch(path, source, |_| Lookup::Skipped, fetch_workflow).await;
        match transient_error.get().cloned() {
            Some(reason) if (self.clock)() < event.retry_deadline => {
                Err(GitHubError::ReusableWorkflowUnavailable { path: path.to_owned(), reason })
            }
            _ => Ok(bundle),
        }
    }

    /// Adds the trust policy, the secrets and the job history to `submission`.
    async fn validate_run(
        &self,
        repository: &str,
        event: &TriggerEvent,
        submission: Submission,
        cache_scopes: Vec<String>,
    ) -> Result<Outcome> {
        let trust_policy = self.trust_rules.build_policy(repository, event);
        let [repository, actor, server_url] =
            [repository, event.get_actor(), &self.server_url].map(str::to_owned);
        let (is_from_fork, is_stale) = (event.is_from_fork, event.is_stale);
        let outcome = self.storage.run_blocking(move |storage| {
            let secrets = storage.database.read(|db| {
                secrets::load_run_secrets(db, &storage.keys, &repository, &trust_policy)
            })?;
            let options =
                GitHubRunOptions { trust_policy, secrets, is_from_fork, is_stale, cache_scopes };
            Ok(match ValidatedRun::new(submission, &actor, &server_url, Some(options)) {
                Ok(run) => Outcome::Run(
                    storage.database.read(|db| history::attach_history(db, run))?.into(),
                ),
                Err(error) => standalone::build_start_failure_check(&error.to_string()).into(),
            })
        });
        Ok(outcome.await?)
    }
}

/// Returns the text of the tuning file that applies to `event`. A pull request uses that of its
/// base branch, unless that is invalid for the changed workflow.
async fn select_tuning(
    mirror: &Mirror,
    event: &TriggerEvent,
    bundle: &Bundle,
) -> Result<Option<String>> {
    let Some(base_commit) = &event.tuning_commit else {
        return mirror.read_tuning(&event.commit).await;
    };
    match mirror.read_tuning(base_commit).await? {
        // Without this fallback, a pull request that renames a job could never pass.
        Some(tuning) if !bundle.is_tuning_valid(&tuning) => match event.is_from_fork {
            true => Ok(None),
            false => mirror.read_tuning(&event.commit).await,
        },
        tuning => Ok(tuning),
    }
}
