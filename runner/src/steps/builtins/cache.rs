//! Built-in implementations of `actions/cache`, `actions/cache/restore` and `actions/cache/save`.

use anyhow::{Result, ensure};
use gridci_common::compute_sha256;
use gridci_lang::Condition;
use gridci_proto::CacheEntry;
use gridci_report::format::format_size;

use super::transfer::{download_blob, upload_archive};
use super::{Inputs, Outputs};
use crate::client::build_cache_header;
use crate::steps::StepContext;
use crate::steps::files::{ArchiveFormat, Search};
use crate::steps::helper::Task;
use crate::steps::helper_client::{count_files, run_helper};
use crate::steps::hooks::{Hook, HookStep};
use crate::workspace::Workspace;

/// The key and the path patterns of a cache entry.
pub struct CacheSpec {
    key: String,
    paths: String,
}

impl CacheSpec {
    pub(super) fn new(inputs: &Inputs) -> Result<Self> {
        inputs.get_required_text("path")?;
        Ok(Self {
            key: inputs.get_required_text("key")?,
            paths: inputs.get_lines("path").join("\n"),
        })
    }

    /// Returns a hash of `paths`. As on GitHub, an entry matches only the paths that it was saved
    /// with. The workspace root is removed first, because it differs between jobs.
    fn compute_version(&self, workspace: &Workspace) -> String {
        let relative_paths = self.paths.replace(&workspace.resolve_path("").step_path, "");
        compute_sha256(format!("gridci 1\n{relative_paths}").as_bytes())
    }

    fn build_search(&self, workspace: &Workspace) -> Search {
        Search { should_include_non_files: true, ..Search::new(self.paths.clone(), workspace) }
    }
}

pub(super) async fn restore_cache(
    context: &mut StepContext<'_>,
    inputs: &Inputs,
    should_save_in_post_step: bool,
) -> Result<Outputs> {
    let spec = CacheSpec::new(inputs)?;
    let keys = [vec![spec.key.clone()], inputs.get_lines("restore-keys")].concat();
    let mut matched_entry =
        context.client.find_cache(&keys, &spec.compute_version(context.workspace), false).await?;
    if let Some(entry) = matched_entry
        .as_ref()
        .filter(|_| !matches!(inputs.get_bool("lookup-only", false), Ok(true)))
    {
        // A cache is only an optimization, so a failed restore is treated as a cache miss.
        if let Err(error) = unpack_cache(context, entry, &spec).await {
            context
                .console
                .log_warning(format!("cannot restore the cache {}: {error:#}", entry.key));
            matched_entry = None;
        }
    }
    let is_exact_match =
        matched_entry.as_ref().is_some_and(|entry| entry.key.eq_ignore_ascii_case(&spec.key));
    let mut outputs = vec![("cache-primary-key", spec.key.clone())];
    match matched_entry {
        Some(entry) => outputs
            .extend([("cache-hit", is_exact_match.to_string()), ("cache-matched-key", entry.key)]),
        None => {
            let miss_message = format!("Cache not found for input keys: {}", keys.join(", "));
            ensure!(!inputs.get_bool("fail-on-cache-miss", false)?, miss_message);
            context.console.log_line(miss_message);
        }
    }
    if should_save_in_post_step && !is_exact_match {
        let post_step =
            HookStep::new_post(context.step, Condition::success(), Hook::SaveCache(spec));
        context.actions.post_steps.schedule_step(post_step);
    }
    Ok(outputs)
}

async fn unpack_cache(
    context: &mut StepContext<'_>,
    entry: &CacheEntry,
    spec: &CacheSpec,
) -> Result<()> {
    let archive = download_blob(context, entry.into()).await?;
    run_helper(context, &Task::Untar(archive, spec.build_search(context.workspace))).await?;
    context.console.log_line(format!(
        "Cache restored from key: {} ({})",
        entry.key,
        format_size(entry.bytes)
    ));
    Ok(())
}

/// Saves the cache entry `spec`. As on GitHub, a failure is logged as a warning and does not fail
/// the step.
pub(super) async fn save_cache(context: &mut StepContext<'_>, spec: &CacheSpec) -> Result<Outputs> {
    match upload_cache(context, spec).await {
        Ok(Some(size_bytes)) => context.console.log_line(format!(
            "Cache saved with key: {} ({})",
            spec.key,
            format_size(size_bytes)
        )),
        Ok(None) => context.console.log_line(format!("Another job has saved the key {}", spec.key)),
        Err(error) => {
            context.console.log_warning(format!("the cache {} is not saved: {error:#}", spec.key))
        }
    }
    Ok(Vec::new())
}

/// Returns the size of the uploaded entry in bytes, or `None` if the key already exists.
async fn upload_cache(context: &mut StepContext<'_>, spec: &CacheSpec) -> Result<Option<u64>> {
    let (search, version) =
        (spec.build_search(context.workspace), spec.compute_version(context.workspace));
    if context.client.find_cache(std::slice::from_ref(&spec.key), &version, true).await?.is_some() {
        return Ok(None);
    }
    ensure!(count_files(context, &search).await?.count > 0, "none of its paths exists");
    let header = build_cache_header(spec.key.clone(), version, context.console);
    Ok(Some(upload_archive(context, header, search, ArchiveFormat::Cache).await?.bytes))
}
