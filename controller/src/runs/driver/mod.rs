//! The single thread that owns the engine and serves the writer's queue.
//!
//! The thread applies all queued updates in one transaction. Only after the commit does it send
//! messages to runners, notify subscribers and reply to the requests. A batch that contains only
//! queries is answered from the committed state, without a transaction and therefore without a
//! check of the leader's epoch.

mod loader;
mod publisher;
#[cfg(test)]
mod tests;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use gridci_common::now;
use gridci_engine::{Engine, Output};

pub(super) use self::loader::EngineLoader;
pub(super) use self::publisher::OutputPublisher;
use crate::metrics;
use crate::storage::db::{self, Connection};
use crate::storage::writer::{Batch, RequestQueue};
use crate::storage::{Result, StorageError};

const COMMIT_RETRY_DELAY: Duration = Duration::from_secs(1);

pub(super) struct Driver {
    loader: EngineLoader,
    publisher: OutputPublisher,
    connection: Connection,
    /// `None` after a failed commit, because the in-memory state is then ahead of the database.
    engine: Option<Engine>,
    /// False until the first commit, which performs the work that loading the engine left pending.
    has_committed: bool,
}

impl Driver {
    /// Loads the engine and spawns its thread, which exits when every writer of `queue` is dropped.
    pub fn spawn(
        queue: RequestQueue,
        loader: EngineLoader,
        publisher: OutputPublisher,
    ) -> Result<()> {
        let mut connection = loader.storage.database.connect()?;
        let engine = Some(loader.load_engine(&mut connection)?);
        let driver = Self { loader, publisher, connection, engine, has_committed: false };
        std::thread::Builder::new()
            .name("engine".into())
            .spawn(move || driver.serve_queue(queue))?;
        Ok(())
    }

    fn serve_queue(mut self, queue: RequestQueue) {
        while let Some(batch) = queue.receive_batch(self.get_time_until_deadline()) {
            let should_commit = !batch.has_only_queries()
                || !self.has_committed
                || self.get_time_until_deadline() == Some(Duration::ZERO);
            match &mut self.engine {
                Some(engine) if !should_commit => {
                    engine.set_time(now());
                    batch.complete(engine);
                }
                _ => self.process_batch(batch),
            }
        }
    }

    /// Returns the time until the engine's next deadline, which is zero if the deadline has passed.
    fn get_time_until_deadline(&self) -> Option<Duration> {
        let deadline = self.engine.as_ref()?.get_next_deadline()?;
        Some((deadline - now()).to_std().unwrap_or_default())
    }

    /// Commits `batch`, and then publishes the engine's output and sends the replies.
    fn process_batch(&mut self, mut batch: Batch) {
        let start_time = Instant::now();
        let commit_result = catch_unwind(AssertUnwindSafe(|| self.commit_batch(&mut batch)));
        match commit_result.unwrap_or_else(|_| Err(anyhow!("the engine panicked").into())) {
            Ok((engine, output)) => {
                metrics::record_commit(&output, start_time.elapsed());
                self.publisher.publish_output(&engine, output);
                batch.complete(&engine);
                (self.engine, self.has_committed) = (Some(engine), true);
            }
            Err(cause) => {
                let cause = Arc::new(cause);
                let error = StorageError::CommitFailed(cause.clone());
                tracing::error!("{error}");
                metrics::record_failed_commit();
                self.publisher.publish_failure(&cause);
                batch.fail(&error);
                std::thread::sleep(COMMIT_RETRY_DELAY);
            }
        }
    }

    /// Takes the engine, or reloads it, and applies `batch` in one transaction. The engine is
    /// returned only if the commit succeeds.
    fn commit_batch(&mut self, batch: &mut Batch) -> Result<(Engine, Output)> {
        let database = &self.loader.storage.database;
        let mut engine = match self.engine.take() {
            Some(engine) => engine,
            None => {
                self.connection = database.location.connect()?;
                self.loader.load_engine(&mut self.connection)?
            }
        };
        let transaction = database.begin_write(&mut self.connection)?;
        let now = now();
        engine.set_time(now);
        batch.apply(&mut engine, &transaction, now)?;
        let output = engine.drain_output();
        db::commit_output(&transaction, &output)?;
        transaction.commit()?;
        Ok((engine, output))
    }
}
