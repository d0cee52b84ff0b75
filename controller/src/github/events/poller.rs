//! The loop that detects events that no webhook delivered, from the App's delivery log and from the
//! state of each repository.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};

use super::repository_poller::PollState;
use super::{DeliveryLogPoller, RepositoryPoller, run_with_timeout};
use crate::github::clock::Clock;
use crate::github::repositories::Repositories;
use crate::storage::db::github::deliveries;
use crate::storage::writer::Writer;

/// If a webhook is configured, repositories are polled once per this many iterations.
const WEBHOOK_POLL_PERIOD: u64 = 4;
/// Expired deliveries are deleted once per this many iterations.
const CLEANUP_PERIOD: u64 = 10_000;
const MAX_CONCURRENT_POLLS: usize = 4;

pub struct Poller {
    pub interval: Duration,
    /// `None` if no webhook is configured.
    pub delivery_log: Option<DeliveryLogPoller>,
    pub repository_poller: RepositoryPoller,
    pub repositories: Repositories,
    pub writer: Writer,
    pub clock: Clock,
}

impl Poller {
    pub async fn run(self: Arc<Self>) {
        let (mut states, mut processed_guids) = (HashMap::new(), HashSet::new());
        for iteration in 0.. {
            if let Some(delivery_log) = &self.delivery_log
                && let Err(error) = delivery_log.poll_deliveries(&mut processed_guids).await
            {
                tracing::warn!("cannot poll the deliveries: {error}");
            }
            if self.delivery_log.is_none() || iteration % WEBHOOK_POLL_PERIOD == 0 {
                self.poll_repositories(&mut states).await;
            }
            if iteration % CLEANUP_PERIOD == 0 {
                self.delete_expired_deliveries().await;
            }
            tokio::time::sleep(self.interval).await;
        }
    }

    /// Polls each repository. `states` is keyed by the repository's name in lower case.
    async fn poll_repositories(&self, states: &mut HashMap<String, PollState>) {
        let repositories = match self.repositories.list().await {
            Ok(repositories) => repositories,
            Err(error) => return tracing::warn!("cannot poll the repositories: {error}"),
        };
        let polls: Vec<_> = repositories
            .keys()
            .map(|name| self.poll_repository(name.clone(), states.remove(name).unwrap_or_default()))
            .collect();
        let polls = stream::iter(polls).buffer_unordered(MAX_CONCURRENT_POLLS);
        states.extend(polls.collect::<Vec<_>>().await);
    }

    async fn poll_repository(&self, name: String, mut state: PollState) -> (String, PollState) {
        // Boxed, because a future for every repository exists before the first one is polled.
        let poll = Box::pin(self.repository_poller.poll_repository(&name, &mut state));
        if let Err(error) = run_with_timeout(poll).await {
            tracing::warn!("cannot poll {name}: {error}");
        }
        (name, state)
    }

    async fn delete_expired_deliveries(&self) {
        let now = (self.clock)();
        let deletion = self
            .writer
            .call(move |transaction| deliveries::delete_expired_deliveries(transaction.db, now));
        if let Err(error) = deletion.await {
            tracing::warn!("cannot delete expired deliveries: {error}");
        }
    }
}
