//! The immutable definition of a run.

use std::collections::BTreeMap;

use gridci_lang::{Bundle, Lookup, Selection, Tuning, Value};
use gridci_proto::Source;
use serde::{Deserialize, Serialize};

/// The immutable definition of a run, excluding its secrets.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    /// `(origin, source)` of the top-level workflow, followed by the workflows that it calls.
    pub workflows: Vec<(String, String)>,
    pub tuning: Option<String>,
    pub source: Source,
    pub github: Value,
    pub inputs: Value,
    pub vars: Value,
    pub selection: Selection,
    #[serde(rename = "from_fork")]
    pub is_from_fork: bool,
    /// True if a newer event for the same branch has already started runs, which this run must not
    /// cancel.
    #[serde(default, rename = "is_late")]
    pub is_stale: bool,
    /// Cache scopes in lookup order. The run writes only to the first.
    pub cache_scopes: Vec<String>,
    /// `None` for a run that was submitted by a client rather than triggered by GitHub.
    #[serde(default, rename = "hosting")]
    pub trust_policy: Option<TrustPolicy>,
}

impl Spec {
    /// Returns true if a client submitted the run from a working tree, and false if a GitHub event
    /// triggered it.
    pub fn is_submitted(&self) -> bool {
        self.trust_policy.is_none()
    }
}

/// The access rights of a run that was triggered by GitHub.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TrustPolicy {
    #[serde(rename = "gets_secrets")]
    pub can_read_secrets: bool,
    #[serde(rename = "gets_variables")]
    pub can_read_variables: bool,
    #[serde(rename = "gets_token")]
    pub has_token: bool,
    /// If false, the run's tokens are read-only regardless of `permissions`.
    #[serde(rename = "may_write")]
    pub can_write: bool,
    /// The protected environments, by lowercase name.
    pub environments: BTreeMap<String, EnvironmentProtection>,
}

/// The protection rules of a deployment environment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct EnvironmentProtection {
    #[serde(rename = "admits_ref")]
    pub is_ref_allowed: bool,
    /// If not empty, one of these users must approve each job.
    pub reviewers: Vec<String>,
}

/// Parses `workflows` and `tuning`, which have the form of the fields of [`Spec`].
pub fn load_bundle(workflows: &[(String, String)], tuning: Option<&str>) -> Bundle {
    let (path, source) = workflows.first().map_or(("", ""), |(path, source)| (path, source));
    let mut bundle = Bundle::load(path, source, &mut |origin| match workflows
        .iter()
        .find(|(name, _)| *name == origin.to_string())
    {
        Some((_, source)) => Lookup::Found(source.clone()),
        None => Lookup::Failed("it was not sent with the run".into()),
    });
    tuning.inspect(|source| bundle.apply_tuning(Tuning::PATH, source));
    bundle
}
