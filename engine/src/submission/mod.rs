//! Validates a submission and builds the expression contexts of its run. A rejected submission has
//! no side effects.

mod contexts;
mod validation;

use gridci_lang::expr::Scope;
use gridci_lang::workflow::Triggers;
use gridci_lang::{Bundle, Selection, Value, plan};
use gridci_proto::names::insert_ref;
use gridci_proto::{KeyValue, RunId, Submission};
use itertools::Itertools;

use crate::history::History;
use crate::model::{RunSecrets, Spec, TrustPolicy};
use crate::{Engine, model};
use contexts::{build_github_context, build_inputs_context, resolve_git_ref, synthesize_event};
use validation::{parse_event, parse_named_values, validate_ref_and_path};

pub use contexts::get_api_url;
pub(crate) use validation::validate_bundle;
pub use validation::{SubmissionError, validate_named_value, validate_source};

pub const GITHUB_COM: &str = "https://github.com";

/// A validated submission that has no run id yet.
pub struct ValidatedRun {
    pub spec: Spec,
    pub bundle: Bundle,
    pub secrets: RunSecrets,
    pub history: History,
    fallback_title: String,
}

/// The additional settings of a run that a GitHub event triggers.
pub struct GitHubRunOptions {
    pub trust_policy: TrustPolicy,
    pub secrets: RunSecrets,
    pub is_from_fork: bool,
    pub is_stale: bool,
    pub cache_scopes: Vec<String>,
}

impl ValidatedRun {
    pub fn new(
        mut submission: Submission,
        actor: &str,
        github_url: &str,
        github_options: Option<GitHubRunOptions>,
    ) -> Result<Self, SubmissionError> {
        let mut source = submission.source.take().unwrap_or_default();
        validate_source(&source)?;
        source.is_published = github_options.is_some();
        Triggers::check_event_name(&submission.event)?;
        let workflows = to_tuples(&submission.workflows);
        let bundle = model::load_bundle(&workflows, submission.tuning.as_deref());
        validate_bundle(&bundle)?;
        if bundle.files.len() > 1 {
            // Reusable workflow calls multiply the number of cells, so check the limits of the full
            // plan.
            plan::build_plan(&bundle, &submission.event)?;
        }
        let (path, workflow) =
            (bundle.get_root_file().origin.to_string(), &bundle.get_root_file().workflow);

        let mut event = match &submission.event_json {
            Some(text) => parse_event(text)?,
            None => synthesize_event(&submission, &source, actor),
        };
        let git_ref = if github_options.is_some() {
            submission.git_ref.clone()
        } else {
            resolve_git_ref(&submission, &event)
        };
        validate_ref_and_path(&git_ref, &path)?;
        // An annotated tag must still point to its tag object, which `git describe` needs.
        let is_existing_tag = github_options.is_some() && source.refs.contains_key(&git_ref);
        if git_ref.starts_with("refs/heads/")
            || (git_ref.starts_with("refs/tags/") && !is_existing_tag)
        {
            insert_ref(&mut source.refs, git_ref.clone(), source.commit.clone());
        }
        let name = workflow.name.as_deref().unwrap_or(&path);
        let mut github =
            build_github_context(&submission, &source, &git_ref, &event, actor, github_url);
        github.set("workflow", name);
        github.set("workflow_ref", format!("{}/{path}@{git_ref}", source.repository));
        let vars = parse_named_values("variable", &submission.vars)?;
        let secrets = match &github_options {
            Some(github_options) => github_options.secrets.clone(),
            None => RunSecrets::from_secrets(parse_named_values("secret", &submission.secrets)?),
        };
        if github_options
            .as_ref()
            .is_some_and(|github_options| github_options.trust_policy.can_read_secrets)
        {
            github.set("secret_source", "Actions");
        }

        let scope = Scope::default()
            .with_context("github", &github)
            .with_context("vars", secrets.build_vars_context(&vars, None));
        let inputs = build_inputs_context(&submission, &workflow.triggers, &mut event, &scope)?;
        github.set("event", &event);
        let scope = scope.with_context("github", &github).with_context("inputs", &inputs);
        let selection = Selection {
            jobs: submission.only_jobs.clone(),
            matrix: to_tuples(&submission.only_cells),
        };
        selection.validate(workflow, &scope)?;

        let (trust_policy, is_from_fork, is_stale, cache_scopes) = match github_options {
            Some(github_options) => (
                Some(github_options.trust_policy),
                github_options.is_from_fork,
                github_options.is_stale,
                github_options.cache_scopes,
            ),
            None => (
                None,
                is_fork_pull_request(&event),
                false,
                compute_cache_scopes(&submission, &github, actor),
            ),
        };
        Ok(Self {
            secrets,
            history: History::default(),
            fallback_title: submission.commit_message.lines().next().unwrap_or(name).to_owned(),
            spec: Spec {
                workflows,
                tuning: submission.tuning,
                source,
                github,
                inputs,
                vars,
                selection,
                is_from_fork,
                is_stale,
                cache_scopes,
                trust_policy,
            },
            bundle,
        })
    }

    /// Submits the stored run `id` to `engine`.
    pub fn submit(self, id: RunId, engine: &mut Engine) {
        engine.submit_run(id, self.spec, self.bundle, self.secrets, self.history);
    }

    /// Sets `github.run_id` and `github.run_number`, and returns the run's title.
    pub fn assign_identity(&mut self, id: RunId, number: u64) -> String {
        let Spec { github, inputs, vars, .. } = &mut self.spec;
        github.set("run_id", id.to_string());
        github.set("run_number", number.to_string());
        let scope = Scope::default()
            .with_context("github", &*github)
            .with_context("inputs", &*inputs)
            .with_context("vars", self.secrets.build_vars_context(vars, None));
        let title = self
            .bundle
            .get_root_file()
            .workflow
            .run_name
            .evaluate(&scope)
            .unwrap_or_default()
            .to_string();
        if title.trim().is_empty() { self.fallback_title.clone() } else { title }
    }
}

fn to_tuples(pairs: &[KeyValue]) -> Vec<(String, String)> {
    pairs.iter().map(|pair| (pair.key.clone(), pair.value.clone())).collect()
}

/// Returns true if `event` is a pull request whose head and base repositories differ.
fn is_fork_pull_request(event: &Value) -> bool {
    let head_repository = event.get_path("pull_request.head.repo.full_name");
    !head_repository.is_null()
        && !head_repository.loosely_equals(event.get_path("pull_request.base.repo.full_name"))
}

/// Returns the cache scopes of a submitted run. A snapshot can differ from its branch, so it reads
/// the branch's cache but writes only to a scope private to `actor`.
fn compute_cache_scopes(submission: &Submission, github: &Value, actor: &str) -> Vec<String> {
    let branches = [github.get("base_ref").to_string(), submission.default_branch.clone()];
    let branches = branches
        .into_iter()
        .filter(|branch| !branch.is_empty())
        .map(|branch| format!("refs/heads/{branch}"));
    let refs = [github.get("ref").to_string()].into_iter().chain(branches).unique();
    refs.flat_map(|git_ref| [format!("{git_ref} as sent by {actor}"), git_ref]).collect()
}
