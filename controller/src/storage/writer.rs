//! The request queue of the driver, the single thread that runs the engine and writes its state to
//! the database.
//!
//! Tasks send requests through a [`Writer`]. The driver receives them as a [`Batch`], applies the
//! batch in one transaction, and replies only after the commit.
//!
//! Each fallible update runs in a savepoint, so its error does not affect the other requests. The
//! engine has no savepoints: an update must complete every operation that can fail on its input
//! before it modifies the engine.

use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::anyhow;
use chrono::{DateTime, Utc};
use gridci_engine::Engine;
use tokio::sync::oneshot;

use super::db::Connection;
use super::{Result, StorageError};

/// Maximum requests per transaction; bounds the commit latency of the first request in a batch.
const MAX_BATCH_SIZE: usize = 1024;

/// The state that an update can access on the driver thread, within one database transaction.
pub struct EngineTransaction<'a> {
    pub engine: TrackedEngine<'a>,
    pub db: &'a Connection,
    pub now: DateTime<Utc>,
}

/// Records whether the current update has borrowed the engine mutably.
pub struct TrackedEngine<'a> {
    engine: &'a mut Engine,
    is_modified: bool,
}

impl Deref for TrackedEngine<'_> {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        self.engine
    }
}

impl DerefMut for TrackedEngine<'_> {
    fn deref_mut(&mut self) -> &mut Engine {
        self.is_modified = true;
        self.engine
    }
}

type FallibleHandler = Box<dyn FnOnce(&mut EngineTransaction) -> Result<()> + Send>;
type InfallibleHandler = Box<dyn FnOnce(&mut EngineTransaction) + Send>;
type QueryHandler = Box<dyn FnOnce(&Engine) + Send>;

/// Channel that receives a request's outcome after the commit.
type ReplySender = oneshot::Sender<Result<()>>;

enum Request {
    Call(FallibleHandler, ReplySender),
    Send(InfallibleHandler),
    Query(QueryHandler, ReplySender),
}

/// Creates the sending and the receiving end of a request queue.
pub fn create_channel() -> (Writer, RequestQueue) {
    let (sender, receiver) = mpsc::channel();
    (Writer { requests: sender }, RequestQueue { requests: receiver })
}

/// A handle that sends requests to the driver thread.
#[derive(Clone)]
pub struct Writer {
    requests: mpsc::Sender<Request>,
}

impl Writer {
    /// Runs `handler` on the driver thread and returns its result after the commit. An error rolls
    /// back the statements of `handler`.
    pub async fn call<T: Send + 'static>(
        &self,
        handler: impl FnOnce(&mut EngineTransaction) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (value_sender, value_receiver) = oneshot::channel();
        let handler: FallibleHandler = Box::new(|transaction| {
            handler(transaction).map(|value| drop(value_sender.send(value)))
        });
        self.send_and_wait(|reply| Request::Call(handler, reply), value_receiver).await
    }

    /// Queues the infallible `handler` without waiting for the commit.
    pub fn send(&self, handler: impl FnOnce(&mut EngineTransaction) + Send + 'static) {
        let _ = self.requests.send(Request::Send(Box::new(handler)));
    }

    /// Runs `handler` on the engine's committed state, which includes the updates that were queued
    /// earlier. A query does not require a database transaction.
    pub async fn query<T: Send + 'static>(
        &self,
        handler: impl FnOnce(&Engine) -> T + Send + 'static,
    ) -> Result<T> {
        let (value_sender, value_receiver) = oneshot::channel();
        let handler: QueryHandler = Box::new(|engine| drop(value_sender.send(handler(engine))));
        self.send_and_wait(|reply| Request::Query(handler, reply), value_receiver).await
    }

    async fn send_and_wait<T>(
        &self,
        build_request: impl FnOnce(ReplySender) -> Request,
        value_receiver: oneshot::Receiver<T>,
    ) -> Result<T> {
        let (reply_sender, reply_receiver) = oneshot::channel();
        let _ = self.requests.send(build_request(reply_sender));
        reply_receiver.await.map_err(|_| StorageError::Stopping)??;
        value_receiver.await.map_err(|_| StorageError::Stopping)
    }
}

/// The receiving end of the queue, which the driver thread owns.
pub struct RequestQueue {
    requests: mpsc::Receiver<Request>,
}

impl RequestQueue {
    /// Blocks until a request arrives, and returns the queued requests. Returns an empty batch
    /// after `timeout`, and `None` once every [`Writer`] is dropped.
    pub fn receive_batch(&self, timeout: Option<Duration>) -> Option<Batch> {
        let first_request = match timeout {
            Some(timeout) => self.requests.recv_timeout(timeout),
            None => self.requests.recv().map_err(RecvTimeoutError::from),
        };
        if matches!(first_request, Err(RecvTimeoutError::Disconnected)) {
            return None;
        }
        let mut batch = Batch::default();
        let requests = first_request.into_iter().chain(self.requests.try_iter());
        for request in requests.take(MAX_BATCH_SIZE) {
            match request {
                Request::Call(handler, reply) => {
                    batch.updates.push(Update::Fallible(handler));
                    batch.replies.push(reply);
                }
                Request::Send(handler) => batch.updates.push(Update::Infallible(handler)),
                Request::Query(handler, reply) => batch.queries.push((handler, reply)),
            }
        }
        Some(batch)
    }
}

enum Update {
    Fallible(FallibleHandler),
    Infallible(InfallibleHandler),
}

/// The requests that share one transaction.
#[derive(Default)]
pub struct Batch {
    updates: Vec<Update>,
    /// The reply channel of each fallible update, in order.
    replies: Vec<ReplySender>,
    /// The outcome of each fallible update that has been applied, in order.
    outcomes: Vec<Result<()>>,
    queries: Vec<(QueryHandler, ReplySender)>,
}

impl Batch {
    /// Returns true if the batch has queries but no updates to apply.
    pub fn has_only_queries(&self) -> bool {
        self.updates.is_empty() && !self.queries.is_empty()
    }

    /// Runs the updates in the transaction `db`. After an error, the caller must roll back the
    /// transaction and reload `engine`.
    pub fn apply(
        &mut self,
        engine: &mut Engine,
        db: &Connection,
        now: DateTime<Utc>,
    ) -> Result<()> {
        let engine = TrackedEngine { engine, is_modified: false };
        let mut transaction = EngineTransaction { engine, db, now };
        for update in self.updates.drain(..) {
            match update {
                Update::Fallible(handler) => {
                    self.outcomes.push(run_in_savepoint(&mut transaction, handler)?);
                }
                Update::Infallible(handler) => handler(&mut transaction),
            }
        }
        Ok(())
    }

    /// Replies to the updates and answers the queries. Must be called after the commit.
    pub fn complete(self, engine: &Engine) {
        for (reply, outcome) in self.replies.into_iter().zip(self.outcomes) {
            let _ = reply.send(outcome);
        }
        for (handler, reply) in self.queries {
            let _ = reply.send(catch_panic(|| handler(engine)));
        }
    }

    /// Fails every request with [`StorageError::CommitFailed`], for the cause that `error` reports.
    pub fn fail(self, error: &StorageError) {
        let cause = match error {
            StorageError::CommitFailed(cause) => cause.clone(),
            _ => StorageError::Other(anyhow!("{error}")).into(),
        };
        let query_replies = self.queries.into_iter().map(|(_, reply)| reply);
        for reply in self.replies.into_iter().chain(query_replies) {
            let _ = reply.send(Err(StorageError::CommitFailed(cause.clone())));
        }
    }
}

/// Runs `handler` in a savepoint. The inner error fails one request. The outer error fails the
/// batch: the database is unavailable, or the engine has a change that cannot be rolled back.
fn run_in_savepoint(
    transaction: &mut EngineTransaction,
    handler: FallibleHandler,
) -> Result<Result<()>> {
    transaction.engine.is_modified = false;
    transaction.db.create_savepoint()?;
    match catch_panic(|| handler(transaction)).and_then(|outcome| outcome) {
        Ok(()) => transaction.db.release_savepoint().map(Ok),
        Err(error) if transaction.engine.is_modified || error.is_outage() => Err(error),
        Err(error) => transaction.db.roll_back_savepoint().map(|()| Err(error)),
    }
}

fn catch_panic<T>(handler: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(handler))
        .map_err(|_| anyhow!("the request's handler panicked").into())
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use gridci_common::now;
    use gridci_engine::EngineConfig;
    use pollster::block_on;

    use super::*;
    use crate::storage::db::metadata;
    use crate::storage::db::testing::run_on_each_database;

    fn create_engine() -> Engine {
        Engine::new(EngineConfig::default(), Vec::new(), Vec::new(), now()).0
    }

    /// Polls `requests` so that they are queued, then calls `process_batch` with their batch.
    fn run_batch<T>(
        queue: &RequestQueue,
        requests: impl Future<Output = T>,
        process_batch: impl FnOnce(Batch),
    ) -> T {
        let driver = async { process_batch(queue.receive_batch(Some(Duration::ZERO)).unwrap()) };
        block_on(futures_util::future::join(requests, driver)).0
    }

    #[test]
    fn failed_update_rolls_back_without_affecting_its_batch() {
        type Operation = fn(&Connection) -> Result<()>;
        let updates: [(&str, Operation); 4] = [
            ("first", |_| Ok(())),
            ("sql error", |db| db.execute_batch("INSERT INTO site VALUES (NULL, NULL)")),
            ("panic", |_| panic!("expected")),
            ("last", |_| Ok(())),
        ];
        run_on_each_database(|database| {
            let (writer, queue) = create_channel();
            let calls = updates.map(|(name, next_operation)| {
                writer.call(move |transaction| {
                    metadata::set(transaction.db, name, "")?;
                    next_operation(transaction.db)
                })
            });

            let results = run_batch(&queue, join_all(calls), |mut batch| {
                let mut engine = create_engine();
                database.write(|db| batch.apply(&mut engine, db, now())).unwrap();
                batch.complete(&engine);
            });

            assert!(matches!(
                results[..],
                [Ok(()), Err(StorageError::Database(_)), Err(StorageError::Other(_)), Ok(())]
            ));
            let is_stored = updates
                .map(|(name, _)| database.read(|db| metadata::get(db, name)).unwrap().is_some());
            assert_eq!(is_stored, [true, false, false, true]);
            Ok(())
        });
    }

    #[test]
    fn queries_need_no_transaction_and_fail_independently() {
        let (writer, queue) = create_channel();
        let handlers: [fn(&Engine) -> u32; 2] = [|_| panic!("expected"), |_| 7];

        let queries = join_all(handlers.map(|handler| writer.query(handler)));
        let results = run_batch(&queue, queries, |batch| {
            assert!(batch.has_only_queries());
            batch.complete(&create_engine());
        });

        assert!(matches!(results[..], [Err(StorageError::Other(_)), Ok(7)]));
    }

    #[test]
    fn failed_batch_reports_its_cause_to_calls_and_queries() {
        let (writer, queue) = create_channel();
        let error = StorageError::CommitFailed(StorageError::TermEnded.into());

        let requests = futures_util::future::join(writer.call(|_| Ok(())), writer.query(|_| ()));
        let results = run_batch(&queue, requests, |batch| batch.fail(&error));

        for result in [results.0, results.1] {
            let Err(StorageError::CommitFailed(cause)) = result else { panic!("{result:?}") };
            assert!(matches!(*cause, StorageError::TermEnded));
        }
    }
}
