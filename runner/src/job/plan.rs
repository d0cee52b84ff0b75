//! The immutable description of a job: its definition in the workflow, and its assignment.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use gridci_lang::expr::ContextAccess;
use gridci_lang::workflow::{Remote, Step, StepKind, Steps, is_debug_flag};
use gridci_lang::{Template, Value, Workflow};
use gridci_proto::{Assignment, TokenOffer};

use super::LeaseInfo;
use crate::steps::JobInfo;
use crate::steps::builtins::is_built_in;

const TOKEN_SECRET: &str = "GITHUB_TOKEN";

/// The properties of a job that are fixed before it starts.
pub(super) struct JobPlan<'a> {
    pub job_id: &'a str,
    pub workflow: &'a Workflow,
    pub definition: &'a Steps,
    pub info: JobInfo,
    pub secrets: JobSecrets,
    /// The contexts that the controller has evaluated.
    pub contexts_json: String,
    /// The bearer token for the job's calls to the controller.
    pub lease_token: String,
    /// Glob patterns for the job's JUnit reports, one per line.
    pub junit_patterns: String,
    /// The tuning file's override of the runner's `no-output-timeout`.
    pub no_output_timeout: Option<Duration>,
    pub is_from_fork: bool,
    pub has_exclusive_host: bool,
}

impl<'a> JobPlan<'a> {
    pub fn new(workflow: &'a Workflow, assignment: Assignment, lease: &LeaseInfo) -> Result<Self> {
        let index = assignment.job_index as usize;
        let job = workflow
            .jobs
            .get(index)
            .with_context(|| format!("the workflow has no job with index {index}"))?;
        let definition = job.as_steps().context("the job has no steps")?;
        let mut secrets = JobSecrets {
            values: assignment.secrets,
            additional_masks: assignment.masks,
            token_offer: assignment.github_token,
            is_exposed_to_all_steps: false,
        };
        let job_level_templates =
            [&workflow.env, &definition.env, &definition.container, &definition.services];
        secrets.is_exposed_to_all_steps =
            job_level_templates.into_iter().any(|template| secrets.is_read_by(template));
        let no_output_timeout = Duration::from_millis(assignment.no_output_timeout_ms);
        Ok(Self {
            job_id: &job.id,
            workflow,
            definition,
            info: JobInfo {
                key: lease.key,
                source: assignment.source.unwrap_or_default(),
                workflow_origin: Remote::parse(&assignment.workflow_origin),
                requires_id_token: assignment.requires_id_token,
                private_directory: lease.private_directory.clone(),
                shared_directory: lease.shared_directory.clone(),
            },
            secrets,
            contexts_json: assignment.contexts_json,
            lease_token: assignment.token,
            junit_patterns: assignment.junit_patterns,
            no_output_timeout: Some(no_output_timeout).filter(|timeout| !timeout.is_zero()),
            is_from_fork: assignment.is_from_fork,
            has_exclusive_host: assignment.has_exclusive_host,
        })
    }

    /// Returns true if an expression of the job can read the token that `offer` represents.
    pub fn references_token(&self, offer: &TokenOffer) -> bool {
        let find_accesses = |context| {
            let accesses = self.definition.find_accesses(context).into_iter();
            accesses.chain(self.workflow.env.find_accesses(context))
        };
        let can_read_token = |context, is_token: &dyn Fn(&str) -> bool| {
            find_accesses(context).any(|access| match access {
                ContextAccess::Property(name) => is_token(name),
                _ => true,
            })
        };
        let contains_token = |name: &str| {
            self.secrets.values.iter().any(|(secret_name, value)| {
                secret_name.eq_ignore_ascii_case(name) && value.contains(&offer.placeholder)
            })
        };
        can_read_token("secrets", &contains_token)
            || can_read_token("github", &|name| name.eq_ignore_ascii_case("token"))
    }
}

/// The secrets of one job.
///
/// A secret is *guarded* if it could grant write access to an external service. A step that can
/// read one starts only after the controller has committed its start.
pub(super) struct JobSecrets {
    values: BTreeMap<String, String>,
    additional_masks: Vec<String>,
    /// Set if the job can request a `GITHUB_TOKEN`, which a placeholder represents in `values`.
    pub token_offer: Option<TokenOffer>,
    /// True if the job-level `env` or a container reads a guarded secret.
    pub is_exposed_to_all_steps: bool,
}

impl JobSecrets {
    /// Returns the values to mask in the log.
    pub fn iter_masks(&self) -> impl Iterator<Item = &str> {
        let secrets = self.values.iter().filter(|(name, _)| !is_debug_flag(name));
        secrets.map(|(_, value)| value).chain(&self.additional_masks).map(String::as_str)
    }

    /// Returns the `GITHUB_TOKEN` of the assignment, which may be the offer's placeholder.
    pub fn get_assigned_token(&self) -> &str {
        self.values.get(TOKEN_SECRET).map_or("", String::as_str)
    }

    /// Builds the `secrets` context. `token`, if set, replaces the offer's placeholder.
    pub fn build_context(&self, token: Option<&str>) -> Value {
        let replacement = self.token_offer.as_ref().zip(token);
        Value::object(self.values.iter().map(|(name, value)| match replacement {
            Some((offer, token)) => (name, value.replace(&offer.placeholder, token)),
            None => (name, value.clone()),
        }))
    }

    pub fn has_guarded_secret(&self) -> bool {
        self.iter_guarded_names().next().is_some()
    }

    /// Returns true if `step` can read a guarded secret.
    pub fn is_exposed_to(&self, step: &Step) -> bool {
        let receives_token = || {
            self.iter_guarded_names().any(|name| name == TOKEN_SECRET)
                && matches!(&step.kind, StepKind::Uses { action, .. } if !is_built_in(action))
        };
        self.is_exposed_to_all_steps
            || receives_token()
            || step.iter_templates().any(|template| self.is_read_by(template))
    }

    fn iter_guarded_names(&self) -> impl Iterator<Item = &String> {
        let read_only_offer = self.token_offer.as_ref().filter(|offer| !offer.can_write);
        self.values
            .iter()
            .filter(move |(_, value)| {
                read_only_offer.is_none_or(|offer| offer.placeholder != **value)
            })
            .filter(|(name, _)| !is_debug_flag(name))
            .map(|(name, _)| name)
    }

    /// Returns true if `template` reads a guarded secret.
    fn is_read_by(&self, template: &Template) -> bool {
        let is_guarded = |name: &str| {
            self.iter_guarded_names().any(|secret_name| secret_name.eq_ignore_ascii_case(name))
        };
        let reads_property = |context, is_secret: &dyn Fn(&str) -> bool| {
            template.find_accesses(context).into_iter().any(|access| {
                matches!(access, ContextAccess::EntireContext)
                    || matches!(access, ContextAccess::Property(name) if is_secret(name))
            })
        };
        self.has_guarded_secret()
            && (reads_property("secrets", &is_guarded)
                || (is_guarded(TOKEN_SECRET)
                    && reads_property("github", &|name| name.eq_ignore_ascii_case("token"))))
    }
}
