//! Built-in implementations of common actions, which require neither Node nor a download.

mod artifacts;
mod cache;
mod checkout;
mod clone;
mod transfer;

use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail};
use gridci_lang::Value;
use gridci_lang::workflow::Uses;

use super::{ActiveStep, StepContext, StepResult};
use crate::exec::Executor;
use crate::log::Console;
pub use cache::CacheSpec;

/// The names and values of a built-in action's outputs.
type Outputs = Vec<(&'static str, String)>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum BuiltInKind {
    Checkout,
    Upload,
    Download,
    Cache,
    CacheRestore,
    CacheSave,
}

/// The name, supported major versions and supported inputs of a built-in action.
struct BuiltInSpec {
    kind: BuiltInKind,
    name: &'static str,
    major_versions: RangeInclusive<u32>,
    inputs: &'static str,
}

const CACHE_INPUTS: &str = "path key restore-keys upload-chunk-size enableCrossOsArchive fail-on-cache-miss lookup-only save-always";

const BUILT_IN_SPECS: [BuiltInSpec; 6] = [
    BuiltInSpec {
        kind: BuiltInKind::Checkout,
        name: "actions/checkout",
        major_versions: 2..=7,
        inputs: "repository ref token persist-credentials path clean filter sparse-checkout sparse-checkout-cone-mode \
                 fetch-depth fetch-tags show-progress lfs submodules set-safe-directory github-server-url",
    },
    BuiltInSpec {
        kind: BuiltInKind::Upload,
        name: "actions/upload-artifact",
        major_versions: 3..=7,
        inputs: "name path if-no-files-found retention-days compression-level overwrite include-hidden-files archive",
    },
    BuiltInSpec {
        kind: BuiltInKind::Download,
        name: "actions/download-artifact",
        major_versions: 3..=8,
        inputs: "name artifact-ids path pattern merge-multiple skip-decompress digest-mismatch github-token repository run-id",
    },
    BuiltInSpec {
        kind: BuiltInKind::Cache,
        name: "actions/cache",
        major_versions: 3..=5,
        inputs: CACHE_INPUTS,
    },
    BuiltInSpec {
        kind: BuiltInKind::CacheRestore,
        name: "actions/cache/restore",
        major_versions: 3..=5,
        inputs: CACHE_INPUTS,
    },
    BuiltInSpec {
        kind: BuiltInKind::CacheSave,
        name: "actions/cache/save",
        major_versions: 3..=5,
        inputs: CACHE_INPUTS,
    },
];

/// A built-in action and the major version that it emulates.
#[derive(Clone, Copy)]
pub(super) struct BuiltIn {
    kind: BuiltInKind,
    major_version: u32,
}

/// Returns the built-in action that matches `uses`, and the major version if it is supported.
fn find_built_in(uses: &Uses) -> Option<(&'static BuiltInSpec, Option<u32>)> {
    let Uses::Remote(remote) = uses else { return None };
    let spec = BUILT_IN_SPECS
        .iter()
        .find(|spec| spec.name.eq_ignore_ascii_case(&remote.format_location()))?;
    let major_version = remote
        .git_ref
        .strip_prefix('v')
        .and_then(|version| version.split('.').next()?.parse().ok());
    Some((spec, major_version.filter(|major_version| spec.major_versions.contains(major_version))))
}

/// Returns true if `uses` probably runs as a built-in action. The final decision depends on the
/// step's inputs; see [`BuiltIn::select`].
pub fn is_built_in(uses: &Uses) -> bool {
    find_built_in(uses).is_some_and(|(spec, major_version)| {
        major_version.is_some() || spec.kind == BuiltInKind::Checkout
    })
}

impl BuiltIn {
    /// Returns the built-in implementation of `uses`, or `None` if the upstream action must run.
    pub fn select(uses: &Uses, with: &Value, step: &ActiveStep, console: &Console) -> Option<Self> {
        let (spec, major_version) = find_built_in(uses)?;
        let is_supported_input = |name: &str| {
            spec.inputs.split_whitespace().any(|input| input.eq_ignore_ascii_case(name))
        };
        let unsupported_input = with
            .entries()
            .find(|(name, value)| !is_supported_input(name) && value.is_truthy())
            .map(|(name, _)| format!("the input '{name}'"));
        let differs_from_context = |input, property| {
            with.get(input).is_truthy()
                && !with.get(input).loosely_equals(&step.get_github_property(property).into())
        };
        let is_other_repository_or_run = differs_from_context("repository", "repository")
            || differs_from_context("run-id", "run_id");
        match unsupported_input.or(major_version.is_none().then(|| "this version".into())) {
            None if spec.kind == BuiltInKind::Download && is_other_repository_or_run => {
                return None;
            }
            None => {}
            Some(unsupported_feature)
                if spec.kind == BuiltInKind::Checkout && !is_other_repository_or_run =>
            {
                console.log_warning(format!("the built-in checkout does not support {unsupported_feature}, but runs anyway because this snapshot may not exist on GitHub"));
            }
            Some(unsupported_feature) => {
                console.log_line(format!(
                    "The built-in {} does not support {unsupported_feature}, so the real action runs",
                    spec.name
                ));
                return None;
            }
        }
        Some(Self {
            kind: spec.kind,
            major_version: major_version.unwrap_or(*spec.major_versions.end()),
        })
    }

    pub async fn run(self, context: &mut StepContext<'_>, with: Value) -> Result<StepResult> {
        let (step, inputs) = (context.step, Inputs(with));
        let outputs =
            step.stop_token.run_until_cancelled(self.execute_action(context, &inputs)).await;
        finish_step(outputs, &mut context.runtime.executor).await
    }

    async fn execute_action(
        self,
        context: &mut StepContext<'_>,
        inputs: &Inputs,
    ) -> Result<Outputs> {
        let Self { kind, major_version } = self;
        match kind {
            BuiltInKind::Checkout => checkout::run_checkout(context, inputs, major_version).await,
            BuiltInKind::Upload => artifacts::upload_artifact(context, inputs, major_version).await,
            BuiltInKind::Download => {
                artifacts::download_artifacts(context, inputs, major_version).await
            }
            BuiltInKind::Cache | BuiltInKind::CacheRestore => {
                cache::restore_cache(context, inputs, kind == BuiltInKind::Cache).await
            }
            BuiltInKind::CacheSave => cache::save_cache(context, &CacheSpec::new(inputs)?).await,
        }
    }
}

/// Runs the post step of `actions/cache`.
pub(super) async fn run_cache_save_hook(
    context: &mut StepContext<'_>,
    spec: &CacheSpec,
) -> Result<StepResult> {
    let step = context.step;
    let outputs = step.stop_token.run_until_cancelled(cache::save_cache(context, spec)).await;
    finish_step(outputs, &mut context.runtime.executor).await
}

/// Converts `outputs` to a step result. `None` means that the action was cancelled; its helper may
/// still be running and is killed.
async fn finish_step(
    outputs: Option<Result<Outputs>>,
    executor: &mut Executor,
) -> Result<StepResult> {
    if outputs.is_none() {
        executor.kill_process().await;
    }
    let outputs = outputs.transpose()?.unwrap_or_default();
    let outputs = outputs.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
    Ok(StepResult { outputs, exit_code: Some(0), ..StepResult::default() })
}

/// The `with` values of a step, parsed with the rules of `@actions/core`.
struct Inputs(Value);

impl Inputs {
    fn get_text(&self, name: &str) -> Option<String> {
        Some(self.0.get(name).to_text().trim().to_owned()).filter(|text| !text.is_empty())
    }

    fn get_required_text(&self, name: &str) -> Result<String> {
        self.get_text(name).with_context(|| format!("the input '{name}' is required"))
    }

    fn get_bool(&self, name: &str, default: bool) -> Result<bool> {
        match self.get_text(name).map(|text| text.to_lowercase()).as_deref() {
            None => Ok(default),
            Some(value @ ("true" | "false")) => Ok(value == "true"),
            Some(invalid_value) => {
                bail!("the input '{name}' must be true or false, not '{invalid_value}'")
            }
        }
    }

    fn get_lines(&self, name: &str) -> Vec<String> {
        self.0
            .get(name)
            .to_text()
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty())
            .map(str::to_owned)
            .collect()
    }
}
