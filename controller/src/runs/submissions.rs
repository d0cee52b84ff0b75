//! Receives a client's commits, and starts the runs that the client submits.

use std::io;
use std::sync::Arc;

use futures_util::Stream;
use gridci_engine::submission::{SubmissionError, ValidatedRun, validate_source};
use gridci_git::{GitError, PackError};
use gridci_proto::upload::Part;
use gridci_proto::{RunId, Source, Submission, Upload};
use gridci_transport::transfer;
use tempfile::NamedTempFile;

use crate::auth::{AuthError, Principal};
use crate::storage::db::{history, runs};
use crate::storage::uploads::{self, UploadError};
use crate::storage::writer::Writer;
use crate::storage::{ProcessLock, SERVE_OWNER, Storage, StorageError};

const MAX_PACK_BYTES: u64 = 20_000_000_000;

#[derive(Debug, thiserror::Error)]
pub enum SubmitError {
    #[error(transparent)]
    Invalid(#[from] SubmissionError),
    #[error("the first message of a pack upload must be its Source")]
    MissingHeader,
    #[error(transparent)]
    InvalidPack(PackError<io::Error>),
    /// The pack depends on objects that the controller does not have.
    #[error(transparent)]
    IncompletePack(GitError),
    #[error("the run's commits have not been uploaded")]
    CommitsNotUploaded,
    #[error(transparent)]
    Auth(#[from] AuthError),
    #[error(transparent)]
    Upload(#[from] UploadError),
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error(transparent)]
    Blob(io::Error),
    #[error("{0:#}")]
    Internal(anyhow::Error),
}

#[derive(Clone)]
pub struct Submissions {
    pub(super) storage: Arc<Storage>,
    pub(super) writer: Writer,
    /// Owns the submitted runs and the directory for uploaded packs.
    pub(super) process_lock: Arc<ProcessLock>,
    pub(super) github_url: Arc<str>,
}

impl Submissions {
    /// Returns the ids of stored objects that a pack for `source` can omit.
    pub async fn list_known_commits(
        &self,
        principal: &Principal,
        source: &Source,
    ) -> Result<Vec<String>, SubmitError> {
        authorize_source(principal, source)?;
        let _git_guard = self.storage.git_stores.lock_shared().await;
        let store = self.storage.git_stores.open_store(source).await.map_err(to_internal_error)?;
        store.list_known_objects(&source.list_tips()).await.map_err(to_internal_error)
    }

    /// Receives a git pack and adds it to the git store of its repository.
    pub async fn upload_source(
        &self,
        principal: &Principal,
        mut upload: impl Stream<Item = Result<Upload, UploadError>> + Unpin,
    ) -> Result<(), SubmitError> {
        let Part::Source(source) = uploads::read_next_part(&mut upload).await? else {
            return Err(SubmitError::MissingHeader);
        };
        authorize_source(principal, &source)?;
        let pack = NamedTempFile::new_in(&self.process_lock.scratch_directory)
            .map_err(SubmitError::Blob)?;
        uploads::receive(upload, pack.path(), MAX_PACK_BYTES).await?;
        let file = tokio::fs::File::open(&pack).await.map_err(to_internal_error)?;
        let _git_guard = self.storage.git_stores.lock_shared().await;
        let store = self.storage.git_stores.open_store(&source).await.map_err(to_internal_error)?;
        let chunks = transfer::read_chunks(file);
        store.receive_pack(chunks, &source.list_tips()).await.map_err(|error| match error {
            PackError::Git(error @ GitError::IncompletePack) => SubmitError::IncompletePack(error),
            error => SubmitError::InvalidPack(error),
        })
    }

    /// Validates and stores `submission`, and starts its run.
    pub async fn submit_run(
        &self,
        principal: &Principal,
        submission: Submission,
    ) -> Result<RunId, SubmitError> {
        let source = submission.source.clone().unwrap_or_default();
        authorize_source(principal, &source)?;
        // The guard is held until the run is stored, after which garbage collection retains its
        // commits.
        let git_guard = self.storage.git_stores.lock_shared().await;
        self.persist_commits(&source).await?;
        let mut run = self.validate_submission(submission, principal.name.clone()).await?;
        let (storage, owner) = (self.storage.clone(), self.process_lock.name.clone());
        let id = self.writer.call(move |transaction| {
            let _git_guard = git_guard;
            let id =
                runs::store_run(transaction.db, &storage.keys, &owner, &mut run, transaction.now)?;
            run.submit(id, &mut transaction.engine);
            Ok(id)
        });
        Ok(id.await?)
    }

    /// Checks that the commits of `source` were uploaded, and copies them to the bucket if one is
    /// configured.
    async fn persist_commits(&self, source: &Source) -> Result<(), SubmitError> {
        // A `gridci run` needs no upload, because its runner reads objects directly from the local
        // repository.
        if self.process_lock.name == SERVE_OWNER {
            let store =
                self.storage.git_stores.open_store(source).await.map_err(to_internal_error)?;
            if !store.contains_commits(&source.list_tips()).await {
                return Err(SubmitError::CommitsNotUploaded);
            }
        }
        self.storage.git_stores.upload_source_packs(source).await.map_err(to_internal_error)
    }

    /// Parses the workflows and loads their history on a blocking thread, so that neither delays
    /// job dispatch.
    async fn validate_submission(
        &self,
        submission: Submission,
        actor: String,
    ) -> Result<ValidatedRun, SubmitError> {
        let github_url = self.github_url.clone();
        let validation = self.storage.run_blocking(move |storage| {
            match ValidatedRun::new(submission, &actor, &github_url, None) {
                Ok(run) => storage.database.read(|db| history::attach_history(db, run)).map(Ok),
                Err(error) => Ok(Err(error)),
            }
        });
        Ok(validation.await??)
    }
}

fn authorize_source(principal: &Principal, source: &Source) -> Result<(), SubmitError> {
    validate_source(source)?;
    Ok(principal.require_access(&source.repository)?)
}

fn to_internal_error(error: impl Into<anyhow::Error>) -> SubmitError {
    SubmitError::Internal(error.into())
}
