//! Transfers the archives of artifacts and cache entries between the workspace and the controller.

use std::io;
use std::path::PathBuf;

use anyhow::Result;
use backon::BackoffBuilder;
use futures_util::{StreamExt, future, stream};
use gridci_proto::upload::Part;
use gridci_transport::transfer;
use tokio::sync::oneshot;

use crate::client::{BACKOFF, Blob, ClientError, StoredBlob};
use crate::exec::Pipes;
use crate::steps::StepContext;
use crate::steps::files::{ArchiveFormat, Search};
use crate::steps::helper::Task;
use crate::steps::helper_client::{start_helper, wait_for_helper};

/// The reason why one attempt of [`upload_archive`] failed.
enum AttemptError {
    Helper(anyhow::Error),
    Upload(ClientError),
}

/// Streams an archive to the controller while the helper creates it. If the upload fails with a
/// retryable error, the archive is created again.
pub(super) async fn upload_archive(
    context: &mut StepContext<'_>,
    header: Part,
    search: Search,
    format: ArchiveFormat,
) -> Result<StoredBlob> {
    let task = Task::Pack(search, format);
    let mut delays = BACKOFF.build();
    loop {
        match try_upload_archive(context, header.clone(), &task).await {
            Ok(stored_blob) => return Ok(stored_blob),
            Err(AttemptError::Upload(error)) if error.is_retryable() => {
                tokio::time::sleep(delays.next().unwrap_or_default()).await;
            }
            Err(AttemptError::Upload(error)) => return Err(error.into()),
            Err(AttemptError::Helper(error)) => return Err(error),
        }
    }
}

async fn try_upload_archive(
    context: &mut StepContext<'_>,
    header: Part,
    task: &Task,
) -> Result<StoredBlob, AttemptError> {
    let Pipes { stdout, stderr } = start_helper(context, task).map_err(AttemptError::Helper)?;
    // The digest is sent only after the helper has succeeded, so a partial archive is never stored.
    let (success_sender, success_receiver) = oneshot::channel();
    let helper_failure = stream::once(success_receiver)
        .filter_map(|signal| future::ready(signal.err().map(io::Error::other).map(Err)));
    let data = transfer::read_chunks(stdout).chain(helper_failure);
    let mut upload = std::pin::pin!(context.client.try_upload(header, data));
    let helper_result = tokio::select! {
        helper_result = wait_for_helper(&mut context.runtime.executor, stderr) => helper_result,
        upload_result = &mut upload => return upload_result.map_err(AttemptError::Upload),
    };
    let Err(helper_error) = helper_result else {
        let _ = success_sender.send(());
        return upload.await.map_err(AttemptError::Upload);
    };
    drop(success_sender);
    Err(match upload.await {
        // If the upload failed first, the helper's error is only a broken pipe.
        Err(error) if !error.is_upload_aborted() => AttemptError::Upload(error),
        _ => AttemptError::Helper(helper_error),
    })
}

/// Downloads `blob` into the workspace and returns a path that is valid for the helper. The file is
/// moved there only after its digest has been verified.
pub(super) async fn download_blob(context: &mut StepContext<'_>, blob: Blob) -> Result<PathBuf> {
    let name = context.environment.generate_file_name("_download");
    let private_path = context.job.private_directory.join(&name);
    let cache = context.shared_resources.artifact_cache.as_ref().filter(|_| !blob.is_cache);
    match cache {
        Some(cache) if cache.restore_file(&blob.sha256, &private_path).await => {
            context.console.log_line("Using this host's cached copy of the artifact")
        }
        _ => context.client.download_blob(&blob, &private_path).await?,
    }
    if let Some(cache) = cache {
        cache.store_file(&blob.sha256, &private_path).await;
    }
    Ok(context.workspace.move_into_workspace(&private_path, &name)?.step_path.into())
}
