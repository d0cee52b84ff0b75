//! Built-in `actions/checkout`: parses the inputs, clones into a private directory, and moves the
//! clone into the workspace.
//!
//! The runner never runs git in a directory that a step could have modified, because a git hook or
//! config entry there would let the step escape its container.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use gridci_git::{Refs, Remote};
use gridci_proto::names::{is_object_id, is_ref_name};

use super::clone::{CloneOptions, Cloner, Origin, SubmoduleMode};
use super::{Inputs, Outputs};
use crate::steps::StepContext;
use crate::steps::files::CheckoutMove;
use crate::steps::helper::Task;
use crate::steps::helper_client::run_helper;

pub(super) async fn run_checkout(
    context: &mut StepContext<'_>,
    inputs: &Inputs,
    major_version: u32,
) -> Result<Outputs> {
    let StepContext { step, job, shared_resources, console, workspace, .. } = *context;
    let path = inputs.get_text("path").unwrap_or_default();
    let relative_path = workspace
        .to_repository_path(Path::new(&path))
        .with_context(|| format!("the path '{path}' is not in the workspace"))?;
    let repository =
        inputs.get_text("repository").unwrap_or_else(|| step.get_github_property("repository"));
    let server = inputs
        .get_text("github-server-url")
        .unwrap_or_else(|| step.get_github_property("server_url"));
    let token = inputs.get_text("token").unwrap_or_else(|| step.get_github_property("token"));
    let remote = Remote::new(&server, &repository, &token)?;
    console.add_masks(remote.credential.iter().filter_map(|(_, header)| header.rsplit(' ').next()));
    let requested_ref = inputs.get_text("ref");
    ensure!(
        requested_ref.as_deref().is_none_or(is_ref_name),
        "'{}' is not a branch, tag or commit",
        requested_ref.unwrap_or_default()
    );

    let name = context.environment.generate_file_name("_checkout");
    let cloner = Cloner {
        mirrors: &shared_resources.mirrors,
        run_id: job.key.run,
        options: parse_clone_options(context, inputs, &remote, major_version)?,
        views_directory: job.get_views_directory().join(&name),
    };
    let source = &job.source;
    // For a commit that is published on GitHub, only the run's commit is pinned. Any other ref
    // resolves to its current value.
    let is_pinned = |requested_ref: &String| {
        !source.is_published
            || [&source.commit, &step.get_github_property("ref")].contains(&requested_ref)
    };
    let origin = if repository.eq_ignore_ascii_case(&step.get_github_property("repository"))
        && server == step.get_github_property("server_url")
        && requested_ref.as_ref().is_none_or(is_pinned)
    {
        resolve_snapshot_origin(context, remote, requested_ref).await?
    } else {
        cloner.resolve_remote_origin(remote, requested_ref).await?
    };
    let private_directory = job.private_directory.join(&name);
    let commit = cloner.clone_into(&origin, &private_directory).await?;
    // Git rejects fetches from a repository that another user owns.
    workspace.chown_to_job_user(&cloner.views_directory)?;
    console.log_line(format!(
        "Checked out {repository} at {commit} {}",
        origin.git_ref.as_deref().unwrap_or_default()
    ));

    let previous_checkout = context
        .actions
        .checkouts
        .insert(relative_path.clone(), (origin.store.clone(), commit.clone()));
    let replaced_files = match previous_checkout
        .filter(|(store, _)| store.path() == origin.store.path())
    {
        Some((store, commit)) if !inputs.get_bool("clean", true)? => {
            let files = store.git().run(&["ls-tree", "-r", "-z", "--name-only", &commit]).await?;
            Some(files.split_terminator('\0').map(str::to_owned).collect())
        }
        _ => None,
    };
    let source_directory =
        workspace.move_into_workspace(&private_directory, &name)?.step_path.into();
    let target_directory =
        Path::new(&workspace.get_repository_path().step_path).join(relative_path);
    run_helper(
        context,
        &Task::MoveCheckout(CheckoutMove { source_directory, target_directory, replaced_files }),
    )
    .await?;
    Ok(vec![("ref", origin.git_ref.unwrap_or_default()), ("commit", commit)])
}

fn parse_clone_options(
    context: &mut StepContext,
    inputs: &Inputs,
    remote: &Remote,
    major_version: u32,
) -> Result<CloneOptions> {
    let depth = inputs
        .get_text("fetch-depth")
        .map_or(Ok(1), |depth| depth.parse::<i32>())
        .context("fetch-depth must be a number")?;
    let credential_entry = match inputs.get_bool("persist-credentials", true) {
        Ok(false) => None,
        _ => persist_credential(context, remote, major_version)?,
    };
    Ok(CloneOptions {
        depth: u32::try_from(depth).ok().filter(|&depth| depth > 0),
        should_fetch_tags: inputs.get_bool("fetch-tags", false)?,
        sparse_patterns: inputs.get_lines("sparse-checkout"),
        is_cone_mode: inputs.get_bool("sparse-checkout-cone-mode", true)?,
        should_fetch_lfs: inputs.get_bool("lfs", false)?,
        submodules: match inputs.get_text("submodules").unwrap_or_default().to_lowercase().as_str()
        {
            "recursive" => SubmoduleMode::Recursive,
            "true" => SubmoduleMode::Direct,
            _ => SubmoduleMode::None,
        },
        config_entries: Vec::from_iter(credential_entry),
    })
}

/// Returns the git config entry through which git commands in later steps use the credential of
/// `remote`, if it has one.
fn persist_credential(
    context: &mut StepContext,
    remote: &Remote,
    major_version: u32,
) -> Result<Option<(String, String)>> {
    // Since v6 the token is stored outside the workspace, so that uploading `.git` does not leak
    // it. Token renewal also requires a separate file.
    let should_use_file = major_version >= 6 || context.token.is_renewable();
    if remote.credential.is_none() || !should_use_file {
        return Ok(remote.credential.clone());
    }
    let name = context.environment.generate_file_name("_credentials");
    let file = context.workspace.write_temp_file(&name, remote.render_credential_config())?;
    let job_remote = Remote::new(
        &context.step.get_github_property("server_url"),
        &context.step.get_github_property("repository"),
        context.token.get_value(),
    );
    let is_job_token =
        job_remote.is_ok_and(|job_remote| job_remote.credential == remote.credential);
    if context.token.is_renewable() && is_job_token {
        context.token.register_credential_file(file.clone());
    }
    Ok(Some(("include.path".into(), file.step_path)))
}

async fn resolve_snapshot_origin(
    context: &mut StepContext<'_>,
    remote: Remote,
    requested_ref: Option<String>,
) -> Result<Origin> {
    let StepContext { step, job, shared_resources, client, .. } = *context;
    let source = &job.source;
    let store = shared_resources.mirrors.fetch_source(source, client).await?;
    let refs = Refs { ids: source.refs.clone(), default_branch: None };
    let run_ref = step.get_github_property("ref");
    let (id, git_ref) = match requested_ref {
        Some(id) if is_object_id(&id) => {
            ensure!(
                store.contains_commits(std::slice::from_ref(&id)).await,
                "the snapshot has no commit {id}"
            );
            (id, None)
        }
        Some(name) if name != run_ref => {
            let name = refs
                .qualify_name(&name)
                .with_context(|| format!("the snapshot has no branch or tag '{name}'"))?;
            (refs.ids[&name].clone(), Some(name))
        }
        _ => (source.commit.clone(), Some(run_ref)),
    };
    Ok(Origin {
        store,
        refs: refs.ids,
        id,
        git_ref,
        remote,
        snapshot: (!source.is_published).then(|| source.clone()),
    })
}
