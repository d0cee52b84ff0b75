//! Builds a submission from the working tree and the arguments of `run` or `submit`.

use std::path::Path;

use anyhow::{Context, Result};
use gridci_git::{Snapshot, SnapshotOptions, WorkTree};
use gridci_lang::Bundle;
use gridci_lang::workflow::StepKind;
use gridci_proto::{KeyValue, Source, Submission};

use crate::args::WorkflowArgs;
use crate::input::{read_secrets, read_text};
use crate::workflows::{Loader, require_valid_bundle};

pub async fn prepare_submission(request: &WorkflowArgs) -> Result<(Submission, Snapshot)> {
    let loader = Loader::open(&request.file)?;
    let secrets = collect_secrets(request)?;
    let event_json = request.event_file.as_deref().map(read_text).transpose()?;
    let tree = match WorkTree::discover(&std::env::current_dir()?).await {
        Ok(tree) => tree,
        Err(error) => WorkTree::discover(
            std::path::absolute(&request.file)?.parent().unwrap_or(Path::new("/")),
        )
        .await
        .map_err(|_| error)?,
    };
    let token = secrets
        .iter()
        .rfind(|(name, _)| name.eq_ignore_ascii_case("GITHUB_TOKEN"))
        .map_or("", |(_, token)| token);
    let loader = loader.with_default_root(&tree.root).with_tuning(request.tuning.as_ref())?;
    let bundle =
        require_valid_bundle(loader.load_with_remotes(&request.server.github_url, token).await)?;
    let options = SnapshotOptions {
        // LFS files can be large, so they are included only if a checkout may need them.
        includes_lfs: list_steps(&bundle).any(|step| has_input(step, "lfs")),
        requires_history: list_steps(&bundle).any(may_read_history),
        excluded_paths: &request.secret_file,
    };
    let snapshot = tree.create_snapshot(options).await?;

    let submission = Submission {
        source: Some(Source {
            repository: snapshot.repository.clone(),
            commit: snapshot.commit.clone(),
            refs: snapshot.refs.clone(),
            submodule_commits: snapshot.submodule_commits.clone(),
            shallow_commits: snapshot.shallow_commits.clone(),
            lfs_commit: snapshot.lfs_commit.clone(),
            is_published: false,
        }),
        git_ref: snapshot.git_ref.clone(),
        default_branch: snapshot.default_branch.clone(),
        commit_message: snapshot.message.clone(),
        workflows: to_workflow_files(&bundle),
        event: request.event.clone(),
        event_json,
        inputs: to_proto_pairs(&request.input),
        secrets: to_proto_pairs(&secrets),
        vars: to_proto_pairs(&request.var),
        only_jobs: request.job.clone(),
        only_cells: to_proto_pairs(&request.matrix),
        tuning: loader.tuning.map(|(_, source)| source),
    };
    Ok((submission, snapshot))
}

pub fn to_workflow_files(bundle: &Bundle) -> Vec<KeyValue> {
    bundle.iter_sources().map(|(key, value)| KeyValue { key, value }).collect()
}

pub fn to_proto_pairs(pairs: &[(String, String)]) -> Vec<KeyValue> {
    pairs.iter().cloned().map(|(key, value)| KeyValue { key, value }).collect()
}

/// Collects the secrets of `--secret-file` and then those of `--secret`, so that the latter take
/// precedence.
fn collect_secrets(request: &WorkflowArgs) -> Result<Vec<(String, String)>> {
    let mut secrets = Vec::new();
    for file in &request.secret_file {
        secrets.extend(read_secrets(file)?);
    }
    for argument in &request.secret {
        secrets.push(match argument.split_once('=') {
            Some((name, value)) => (name.to_owned(), value.to_owned()),
            // The error omits `argument`, because it may be a secret value without a name.
            None => (
                argument.clone(),
                std::env::var(argument).ok().context(
                    "--secret takes NAME=VALUE, or the name of an environment variable that is set",
                )?,
            ),
        });
    }
    Ok(secrets)
}

fn list_steps(bundle: &Bundle) -> impl Iterator<Item = &StepKind> {
    let jobs =
        bundle.files.iter().flat_map(|file| &file.workflow.jobs).filter_map(|job| job.as_steps());
    jobs.flat_map(|job| &job.steps).map(|step| &step.kind)
}

fn has_input(step: &StepKind, name: &str) -> bool {
    matches!(step, StepKind::Uses { with, .. } if with.has_key(name))
}

/// Returns true for a step that may check out or fetch more than the run's commit.
fn may_read_history(step: &StepKind) -> bool {
    let is_fetch = |line: &str| line.contains("git ") && line.contains(" fetch");
    ["fetch-depth", "fetch-tags", "ref"].into_iter().any(|name| has_input(step, name))
        || matches!(step, StepKind::Run { script, .. } if script.to_source_text().lines().any(is_fetch))
}
