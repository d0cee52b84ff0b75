//! Fetches remote actions and copies them into a job's workspace.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gridci_git::{Git, Store};
use gridci_lang::workflow::{Remote, Uses};
use tokio::task::block_in_place;

use super::{ActionLocation, Target};
use crate::steps::StepContext;
use crate::workspace::{WorkspacePath, normalize_path};

/// Copies `target` into the workspace. Each job gets a separate copy, because actions write to
/// their directories.
pub(super) async fn copy_action(
    context: &mut StepContext<'_>,
    target: &Target,
) -> Result<ActionLocation> {
    let (key, path, remote) = match target {
        Target::Uses(Uses::Remote(remote)) => (
            format!("{}@{}", remote.repository, remote.git_ref),
            &*remote.path,
            Some(remote.clone()),
        ),
        Target::Uses(Uses::SameRepository(path)) => ("$".to_owned(), &**path, None),
        other_target => (other_target.to_string(), "", None),
    };
    let root = match context.actions.copies.get(&key) {
        Some(root) => root.clone(),
        None => unpack_action(context, target)
            .await
            .with_context(|| format!("cannot fetch {target}"))?,
    };
    let directory = context
        .workspace
        .resolve_path(normalize_path(&root.relative_path.join(path.trim_start_matches('/'))));
    ensure!(
        directory.relative_path.starts_with(&root.relative_path),
        "{target} is outside its repository"
    );
    context.actions.copies.insert(key, root);
    Ok(ActionLocation { directory, remote })
}

async fn unpack_action(context: &mut StepContext<'_>, target: &Target) -> Result<WorkspacePath> {
    let name = context.environment.generate_file_name("_action");
    let unpack_directory = context.job.private_directory.join(&name);
    let job_archive = unpack_directory.with_extension("tar");
    let archive = match target {
        Target::Uses(Uses::Remote(remote)) => fetch_archive(context, remote).await?,
        Target::Directory(directory) => {
            let mut tar = tar::Builder::new(File::create(&job_archive)?);
            block_in_place(|| tar.append_dir_all(".", directory).and_then(|()| tar.finish()))?;
            job_archive
        }
        _ => {
            let source = &context.job.source;
            let store =
                context.shared_resources.mirrors.fetch_source(source, context.client).await?;
            create_archive(&store.git(), &source.commit, &job_archive).await?;
            job_archive
        }
    };
    block_in_place(|| tar::Archive::new(File::open(archive)?).unpack(&unpack_directory))?;
    context.workspace.move_into_workspace(&unpack_directory, &name)
}

/// Returns the path of the runner's archive of `action`, and downloads it if it is missing.
async fn fetch_archive(context: &mut StepContext<'_>, action: &Remote) -> Result<PathBuf> {
    let StepContext { step, job, shared_resources, console, .. } = *context;
    let remote = gridci_git::Remote::new(
        &step.get_github_property("server_url"),
        &action.repository,
        &step.get_github_property("token"),
    )?;
    let cache = &shared_resources.action_cache;
    let key = format!("{} {} {}", job.key.run, remote.url, action.git_ref);
    let id = cache.resolved_refs.get_or_try_init(key, remote.resolve_ref(&action.git_ref)).await?;
    let directory =
        shared_resources.directories.cache.join("actions").join(action.repository.to_lowercase());
    let path = directory.join(format!("{id}.tar"));
    let download = async {
        if path.exists() {
            return anyhow::Ok(());
        }
        console.log_line(format!("Fetching {}", remote.url));
        fs::create_dir_all(&directory)?;
        let temp_directory = tempfile::tempdir_in(&directory)?;
        let store = Store::open(&temp_directory.path().join("git"), &[], &[])?;
        let commit = remote.fetch_commit(&store, &id).await?;
        let temp_file = temp_directory.path().join("tar");
        create_archive(&store.git(), &commit, &temp_file).await?;
        block_in_place(|| {
            File::open(&temp_file)?.sync_all()?;
            fs::rename(&temp_file, &path)?;
            drop(temp_directory);
            Ok(())
        })
    };
    let cache_epoch = shared_resources.directories.get_cache_epoch();
    let key = format!("{} {} {cache_epoch:?}", job.key.run, path.display());
    cache.archives.get_or_try_init(key, download).await?;
    console.log_line(format!("{}@{} is {id}", action.repository, action.git_ref));
    Ok(path)
}

async fn create_archive(git: &Git, commit: &str, output_path: &Path) -> Result<()> {
    git.run(&[
        "archive".as_ref(),
        "--format=tar".as_ref(),
        "--output".as_ref(),
        output_path.as_os_str(),
        commit.as_ref(),
    ])
    .await?;
    Ok(())
}
