//! The gRPC client with which the commands call a controller.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use gridci_git::Snapshot;
use gridci_proto::RunId;
use gridci_proto::runs_client::RunsClient;
use gridci_proto::update::Update;
use gridci_proto::upload::Part;
use gridci_proto::{Artifact, Run, RunArtifact, RunRef, Source, Submission, WatchRequest};
use gridci_transport::transfer::DownloadError;
use gridci_transport::{Address, Bearer, transfer};
use tonic::{Code, Status};

use crate::args::Connection;
use crate::output::print_stderr;

const RECONNECT_DELAY: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Client {
    pub rpc: RunsClient<gridci_transport::Connection>,
    /// If true, calls are retried while the controller is unavailable. Set once the run is known to
    /// exist, so that following it survives a controller restart.
    pub should_retry: bool,
}

impl Connection {
    pub fn url(&self) -> &str {
        self.url.as_deref().unwrap_or("http://127.0.0.1:7878")
    }

    pub fn token(&self) -> Result<&str> {
        let token = self.token.as_deref().filter(|token| !token.trim().is_empty());
        token.context("no token: set GRIDCI_TOKEN to one that `gridci token create` printed")
    }

    pub fn create_client(&self) -> Result<Client> {
        Client::new(
            &Address::from_urls(self.url(), self.ca.as_ref(), self.token()?)?,
            self.token()?,
        )
    }
}

fn is_transport_error(status: &Status) -> bool {
    std::error::Error::source(status).is_some()
}

pub fn format_status(status: &Status) -> String {
    let hint = if is_transport_error(status) {
        "; is `gridci serve` running, and is GRIDCI_URL its address?"
    } else {
        ""
    };
    gridci_transport::describe_status(status) + hint
}

impl Client {
    pub fn new(address: &Address, token: &str) -> Result<Self> {
        Ok(Self {
            rpc: RunsClient::new(Bearer::new(token)?.wrap_channel(address.create_channel()))
                .max_decoding_message_size(usize::MAX),
            should_retry: false,
        })
    }

    pub async fn get_run(&mut self, id: RunId) -> Result<Run> {
        let mut has_warned = false;
        loop {
            match self.rpc.show(RunRef { id: id.0 }).await {
                Ok(run) => return Ok(run.into_inner()),
                Err(status) => self.wait_before_retry(status.into(), &mut has_warned).await?,
            }
        }
    }

    /// Waits before a retry if `error` is transient and `should_retry` is set. Otherwise returns
    /// `error`.
    async fn wait_before_retry(&self, error: anyhow::Error, has_warned: &mut bool) -> Result<()> {
        let is_transient =
            |status: &Status| is_transport_error(status) || status.code() == Code::Unavailable;
        if !(self.should_retry && error.downcast_ref().is_some_and(is_transient)) {
            return Err(error);
        }
        if !std::mem::replace(has_warned, true) {
            print_stderr("The controller is unreachable; retrying.");
        }
        tokio::time::sleep(RECONNECT_DELAY).await;
        Ok(())
    }

    /// Uploads `snapshot`, starts the run and returns its ID.
    pub async fn submit_run(
        &mut self,
        snapshot: &Snapshot,
        submission: Submission,
    ) -> Result<RunId> {
        let mut try_submit = async || {
            self.upload_snapshot(snapshot, submission.source.clone().unwrap_or_default()).await?;
            anyhow::Ok(RunId(self.rpc.submit(submission.clone()).await?.into_inner().id))
        };
        let is_missing_objects = |status: &Status| status.code() == Code::FailedPrecondition;
        match try_submit().await {
            // The controller garbage-collected objects after it listed its commits, so upload
            // again.
            Err(error) if error.downcast_ref().is_some_and(is_missing_objects) => {
                try_submit().await
            }
            result => result,
        }
    }

    /// Uploads the git objects of `snapshot` that the controller does not have.
    async fn upload_snapshot(&mut self, snapshot: &Snapshot, source: Source) -> Result<()> {
        let known_commits = self.rpc.known_commits(source.clone()).await?.into_inner().object_ids;
        let tips = source.list_tips();
        if tips.iter().all(|tip| known_commits.contains(tip)) {
            return Ok(());
        }
        let (error_sender, mut error_receiver) = tokio::sync::mpsc::unbounded_channel();
        let pack = snapshot.open_repository()?.create_pack(&tips, &known_commits).await?;
        let pack = futures_util::TryStreamExt::inspect_err(pack, move |error| {
            drop(error_sender.send(error.to_string()))
        });
        let upload_result = self
            .rpc
            .upload_source(transfer::build_upload_stream(Part::Source(source), 0, pack))
            .await;
        error_receiver.try_recv().map_or_else(
            |_| Ok(upload_result.map(drop)?),
            |reason| Err(anyhow::anyhow!("cannot pack the snapshot: {reason}")),
        )
    }

    /// Calls `handle_update` for each update of the run. When following a run, reconnects after a
    /// controller restart, without repeating log output.
    pub async fn watch_run(
        &mut self,
        request: WatchRequest,
        mut handle_update: impl FnMut(Update) -> Result<()>,
    ) -> Result<()> {
        let (mut deduplicator, mut has_warned) = (UpdateDeduplicator::default(), false);
        loop {
            deduplicator.received_bytes.clear();
            let attempt = async {
                let mut updates = self.rpc.watch(request.clone()).await?.into_inner();
                (self.should_retry, has_warned) = (request.follow, false);
                while let Some(update) = updates.message().await?.and_then(|message| message.update)
                {
                    deduplicator.filter_update(update).try_for_each(&mut handle_update)?;
                }
                anyhow::Ok(())
            };
            let Err(error) = attempt.await else { return Ok(()) };
            self.wait_before_retry(error, &mut has_warned).await?;
        }
    }

    /// Downloads each of `artifacts`, and unpacks it into a subdirectory of `output_directory` with
    /// the artifact's name.
    pub async fn download_artifacts(
        &mut self,
        run: RunId,
        artifacts: &[&Artifact],
        output_directory: &Path,
    ) -> Result<()> {
        std::fs::create_dir_all(output_directory)
            .with_context(|| format!("cannot create {}", output_directory.display()))?;
        for artifact in artifacts {
            gridci_proto::names::check_artifact_name(&artifact.name)?;
            let archive = tempfile::NamedTempFile::new_in(output_directory)?;
            let chunks = self
                .rpc
                .download_artifact(RunArtifact { run: run.0, id: artifact.id })
                .await?
                .into_inner();
            transfer::write_stream(
                transfer::verify_download(chunks, artifact.sha256.clone()),
                tokio::fs::File::from_std(archive.reopen()?),
            )
            .await
            .map_err(|error| match error {
                // `main` adds a hint to a `Status`.
                DownloadError::Status(status) => anyhow::Error::from(status),
                error => error.into(),
            })?;
            let raw_file_name = (!artifact.is_zipped).then_some(artifact.name.as_str());
            gridci_runner::unpack_artifact(
                archive.path(),
                &output_directory.join(&artifact.name),
                raw_file_name,
            )?;
        }
        Ok(())
    }
}

/// Filters out the updates that were already handled. Each new stream replays the run from the
/// start.
#[derive(Default)]
struct UpdateDeduplicator {
    /// Log bytes per job: `handled_bytes` counts across all streams, and `received_bytes` on the
    /// current stream.
    handled_bytes: HashMap<u32, usize>,
    received_bytes: HashMap<u32, usize>,
    completed_jobs: HashSet<u32>,
    /// Maps a cell's position to the job number of its latest attempt.
    latest_attempts: HashMap<String, u32>,
}

impl UpdateDeduplicator {
    fn filter_update(&mut self, mut update: Update) -> impl Iterator<Item = Update> + use<> {
        let (mut superseded_job, mut is_new) = (None, true);
        match &mut update {
            Update::Log(log_chunk) => {
                let handled_bytes = self.handled_bytes.entry(log_chunk.job).or_default();
                let received_bytes = self.received_bytes.entry(log_chunk.job).or_default();
                let length = log_chunk.data.len();
                log_chunk.data =
                    log_chunk.data.slice((*handled_bytes - *received_bytes).min(length)..);
                *received_bytes += length;
                *handled_bytes = (*handled_bytes).max(*received_bytes);
            }
            Update::Job(job) => {
                is_new = !self.completed_jobs.contains(&job.number);
                self.completed_jobs.extend(
                    (job.status() == gridci_proto::Status::Completed).then_some(job.number),
                );
                superseded_job = self
                    .latest_attempts
                    .insert(job.position.clone(), job.number)
                    .filter(|&previous_number| previous_number != job.number);
            }
            Update::RemovedJob(_) => {}
        }
        superseded_job.map(Update::RemovedJob).into_iter().chain(is_new.then_some(update))
    }
}

/// Returns the artifacts of `run`, oldest first, so that a later upload overwrites an earlier one
/// with the same name.
pub fn list_artifacts(run: &Run) -> Vec<&Artifact> {
    let mut artifacts: Vec<_> = run.jobs.iter().flat_map(|job| &job.artifacts).collect();
    artifacts.sort_by_key(|artifact| artifact.id);
    artifacts
}

#[cfg(test)]
mod tests {
    use gridci_proto::Job;
    use gridci_proto::Status::{Completed, Running};

    use super::*;

    #[test]
    fn replayed_stream_skips_completed_jobs_and_removes_lost_attempts() {
        let job = |number, position: &str, status: gridci_proto::Status| {
            let job =
                Job { number, position: position.into(), status: status.into(), ..Job::default() };
            Update::Job(job.into())
        };
        let mut deduplicator = UpdateDeduplicator::default();
        let mut filter_updates = |updates: Vec<_>| {
            Vec::from_iter(
                updates.into_iter().flat_map(|update| deduplicator.filter_update(update)),
            )
        };
        let first_stream = vec![job(1, "a", Completed), job(2, "b", Running)];
        assert_eq!(filter_updates(first_stream.clone()), first_stream);
        let second_stream =
            vec![job(1, "a", Running), job(1, "a", Completed), job(3, "b", Running)];
        assert_eq!(filter_updates(second_stream), [Update::RemovedJob(2), job(3, "b", Running)]);
    }
}
