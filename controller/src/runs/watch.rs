//! Streams a run's job updates and logs to one client.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use chrono::{DateTime, Utc};
use gridci_engine::model::{Cell, CellKind, Phase};
use gridci_proto::{CellKey, CellNumber, LogText, RunId, Update, WatchRequest, update};
use gridci_transport::transfer::CHUNK_BYTES;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::events::Change;
use super::queries::{NotFound, QueryError, RunQueries};
use crate::auth::Principal;
use crate::storage::db::reports;
use crate::storage::{self, StorageError};

/// Polling interval for a run that a `gridci run` executes in the same data directory, because this
/// process receives no notifications for it.
const EXTERNAL_RUN_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Maximum size of a read on the async thread. Reading this much recently written data is faster
/// than a switch to the blocking pool.
const MAX_INLINE_READ_BYTES: usize = 16 << 10;

const MAX_BUFFERED_UPDATES: usize = 4;

impl RunQueries {
    /// Returns the updates that `request` selects. Dropping the stream stops its task.
    pub async fn watch_run(
        &self,
        principal: &Principal,
        request: WatchRequest,
    ) -> Result<ReceiverStream<Result<Update, QueryError>>, QueryError> {
        let run = RunId(request.run);
        let is_external = self.authorize(principal, run).await?.owner != *self.owner;
        let (sender, receiver) = mpsc::channel(MAX_BUFFERED_UPDATES);
        let watcher = Watcher {
            queries: self.clone(),
            run,
            request,
            is_external,
            sender: sender.clone(),
            log_offsets: HashMap::new(),
            has_matched: false,
        };
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = sender.closed() => {}
                result = watcher.send_updates() => if let Err(error) = result {
                    let _ = sender.send(Err(error)).await;
                },
            }
        });
        Ok(receiver.into())
    }
}

struct Watcher {
    queries: RunQueries,
    run: RunId,
    request: WatchRequest,
    /// True if another process owns the run.
    is_external: bool,
    sender: mpsc::Sender<Result<Update, QueryError>>,
    /// For each job that was sent to the client, the number of log bytes sent.
    log_offsets: HashMap<CellNumber, u64>,
    has_matched: bool,
}

impl Watcher {
    async fn send_updates(mut self) -> Result<(), QueryError> {
        let subscription = self.queries.event_bus.subscribe(self.run);
        let mut changes = self.load_cells().await?;
        loop {
            let mut has_ended = !self.request.follow;
            if self.request.follow {
                // Sort by finish time, so that a job's log follows the logs of its `needs` even if
                // the client lags.
                changes.sort_by_key(|(_, change)| match change {
                    Change::Cell(cell) => cell.finished_at.unwrap_or(DateTime::<Utc>::MAX_UTC),
                    Change::Log | Change::Removed => DateTime::<Utc>::MAX_UTC,
                });
            }
            for (cell_number, change) in changes {
                has_ended |= cell_number == CellNumber::ROOT
                    && matches!(&change, Change::Cell(cell) if cell.phase == Phase::Done);
                self.apply_change(cell_number, change).await?;
            }
            if has_ended {
                break;
            }
            changes = if self.is_external {
                tokio::time::sleep(EXTERNAL_RUN_POLL_INTERVAL).await;
                self.load_cells().await?
            } else {
                subscription.receive_changes().await.into_iter().collect()
            };
        }
        match self.request.job {
            Some(selector) if !self.has_matched => {
                Err(NotFound::Job { run: self.run, selector }.into())
            }
            _ => Ok(()),
        }
    }

    async fn load_cells(&self) -> storage::Result<Vec<(CellNumber, Change)>> {
        let (run, is_external) = (self.run, self.is_external);
        let cells = self.queries.storage.run_blocking(move |storage| {
            if is_external {
                storage.cancel_orphaned_runs()?;
            }
            storage.database.read(|db| reports::list_cells(db, run))
        });
        Ok(cells.await?.into_iter().map(|cell| (cell.number, Change::Cell(cell.into()))).collect())
    }

    fn is_selected(&self, cell: &Cell) -> bool {
        match &self.request.job {
            Some(selector) => cell.matches_selector(selector),
            None => cell.kind == CellKind::Current,
        }
    }

    async fn apply_change(
        &mut self,
        cell_number: CellNumber,
        change: Change,
    ) -> Result<(), QueryError> {
        let is_tracked = self.log_offsets.contains_key(&cell_number);
        match change {
            Change::Cell(cell) if self.is_selected(&cell) => {
                self.has_matched = true;
                if !is_tracked {
                    self.log_offsets.insert(cell_number, 0);
                    // The client receives a job as completed only after its log.
                    let phase = cell.phase.min(Phase::Running);
                    self.send_job(&Cell { phase, ..(*cell).clone() }).await;
                }
                if cell.started_at.is_some() {
                    self.send_log(cell_number, cell.phase == Phase::Done).await?;
                }
                if is_tracked || cell.phase == Phase::Done {
                    self.send_job(&cell).await;
                }
            }
            Change::Log if is_tracked => self.send_log(cell_number, false).await?,
            Change::Cell(_) | Change::Removed if is_tracked => {
                self.log_offsets.remove(&cell_number);
                self.send_update(update::Update::RemovedJob(cell_number.0)).await;
            }
            _ => {}
        }
        Ok(())
    }

    async fn send_log(&mut self, cell: CellNumber, has_ended: bool) -> Result<(), QueryError> {
        if !self.request.logs {
            return Ok(());
        }
        let key = CellKey { run: self.run, cell };
        let mut path = self.queries.storage.blobs.get_local_log_path(key);
        if has_ended {
            match self.queries.fetch_log(key).await {
                Err(QueryError::NotFound(removal)) => {
                    let data = format!("gridci: {removal}\n").into();
                    let notice = LogText { job: cell.0, data, progress: None };
                    self.send_update(update::Update::Log(notice)).await;
                    return Ok(());
                }
                fetch_result => path = fetch_result?.unwrap_or(path),
            }
        }
        // Send only up to the current length, so that a job with high log volume cannot starve the
        // others.
        let length = path.metadata().map_or(0, |metadata| metadata.len());
        while let Some(&offset) = self.log_offsets.get(&cell).filter(|&&offset| offset < length) {
            let read_length = CHUNK_BYTES.min((length - offset) as usize);
            let data = self.read_log(&path, offset, read_length).await?.into();
            self.log_offsets.insert(cell, offset + read_length as u64);
            let progress = self.queries.event_bus.get_progress(key);
            self.send_update(update::Update::Log(LogText { job: cell.0, data, progress })).await;
        }
        Ok(())
    }

    async fn read_log(&self, path: &Path, offset: u64, length: usize) -> storage::Result<Vec<u8>> {
        if self.request.follow && length <= MAX_INLINE_READ_BYTES {
            return read_range(path, offset, length).map_err(StorageError::from);
        }
        let path = path.to_owned();
        self.queries.storage.run_blocking(move |_| Ok(read_range(&path, offset, length)?)).await
    }

    async fn send_job(&self, cell: &Cell) {
        self.send_update(update::Update::Job(cell.to_job().into())).await;
    }

    /// Sends `update`. If the client has disconnected, waits until the task drops the watcher.
    async fn send_update(&self, update: update::Update) {
        if self.sender.send(Ok(Update { update: Some(update) })).await.is_err() {
            std::future::pending().await
        }
    }
}

fn read_range(path: &Path, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    let mut data = vec![0; length];
    File::open(path)?.read_exact_at(&mut data, offset).map(|()| data)
}
