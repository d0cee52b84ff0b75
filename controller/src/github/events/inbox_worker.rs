//! Processes the stored deliveries in order per repository, with retries.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use chrono::TimeDelta;
use tokio::task::JoinSet;

use super::{DeliveryOutcome, EventHandler, RETRY_TIMEOUT, RunCommands, run_with_timeout};
use crate::github::clock::{Clock, IDLE_INTERVAL, compute_backoff};
use crate::github::inbox::Inbox;
use crate::storage::db::github::deliveries::{self, Delivery};
use crate::storage::writer::Writer;
use crate::storage::{Storage, StorageError};

const MAX_CONCURRENT_REPOSITORIES: usize = 8;
const ERROR_DELAY: Duration = Duration::from_secs(1);

/// The background task that passes each due delivery to the event handler.
pub struct InboxWorker {
    pub handler: EventHandler,
    pub inbox: Inbox,
    pub storage: Arc<Storage>,
    pub writer: Writer,
    pub clock: Clock,
}

impl InboxWorker {
    pub async fn run(self: Arc<Self>, commands: Arc<impl RunCommands>) {
        let mut tasks = JoinSet::new();
        let mut repositories_by_task = HashMap::new();
        loop {
            let due_times = self.storage.read(deliveries::list_due_times).await;
            let mut delay = if due_times.is_ok() { IDLE_INTERVAL } else { compute_backoff(0) };
            for (repository, due_at) in due_times.unwrap_or_default() {
                if repositories_by_task.len() >= MAX_CONCURRENT_REPOSITORIES
                    || repositories_by_task
                        .values()
                        .any(|active_repository| *active_repository == repository)
                {
                    continue;
                }
                let remaining_time = due_at - (self.clock)();
                if remaining_time > TimeDelta::zero() {
                    delay = delay.min(remaining_time);
                } else {
                    let task =
                        self.clone().process_next_delivery(repository.clone(), commands.clone());
                    repositories_by_task.insert(tasks.spawn(task).id(), repository);
                }
            }
            tokio::select! {
                Some(join_result) = tasks.join_next_with_id() => {
                    let (task_id, error) = match join_result {
                        Ok((task_id, Ok(()))) => (task_id, None),
                        Ok((task_id, Err(error))) => (task_id, Some(error.to_string())),
                        Err(panic) => (panic.id(), Some(panic.to_string())),
                    };
                    repositories_by_task.remove(&task_id);
                    if let Some(error) = error {
                        tracing::error!("cannot process GitHub's events: {error}");
                        tokio::time::sleep(ERROR_DELAY).await;
                    }
                }
                () = self.inbox.wait_for_delivery(delay) => {}
            }
        }
    }

    async fn process_next_delivery(
        self: Arc<Self>,
        repository: String,
        commands: Arc<impl RunCommands>,
    ) -> Result<(), StorageError> {
        let now = (self.clock)();
        let delivery = self.storage.read(move |db| deliveries::find_next_due(db, &repository, now));
        let Some(delivery) = delivery.await? else { return Ok(()) };
        let outcome = run_with_timeout(self.handler.handle_delivery(&delivery, &*commands)).await;
        let Delivery { guid, event, repository, failure_count, received_at, .. } = delivery;
        let retry_at = match outcome {
            Ok(DeliveryOutcome::Deferred) => return Ok(()),
            Ok(DeliveryOutcome::Completed) => None,
            Err(error) if error.is_permanent() || now - received_at > RETRY_TIMEOUT => {
                tracing::warn!("a {event} event of {repository} is discarded: {error}");
                None
            }
            Err(error) => {
                tracing::warn!("a {event} event of {repository} will be retried: {error}");
                Some((self.clock)() + compute_backoff(failure_count))
            }
        };
        self.writer
            .call(move |transaction| match retry_at {
                Some(retry_at) => deliveries::schedule_retry(transaction.db, &guid, retry_at),
                None => deliveries::mark_processed(transaction.db, &guid),
            })
            .await
    }
}
