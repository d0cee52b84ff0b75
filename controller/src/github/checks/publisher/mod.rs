//! The background task that sends check updates to GitHub. Only the latest state of each check is
//! sent, in priority order and within the rate limits. No other task blocks on this one.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};
use gridci_proto::{Run, RunId};
use serde_json::json;
use tokio::sync::Notify;

use super::rate_limiter::{WritePriority, WriteRateLimiter};
use super::sender::PendingWrite;
use super::{ChangedRuns, CheckSender, DesiredCheckBuilder};
use crate::github::clock::{Clock, IDLE_INTERVAL, compute_backoff, wait_for_notification};
use crate::github::error::{GitHubError, Result};
use crate::github::inbox::Inbox;
use crate::github::repositories::{Repositories, Repository};
use crate::storage::Storage;
use crate::storage::db::github::deliveries::Delivery;
use crate::storage::db::github::triggers::Trigger;
use crate::storage::db::github::{checks, triggers};
use crate::storage::db::reports;
use crate::storage::writer::Writer;

/// Failing writes are abandoned when their trigger has been open for this long.
const PUBLISH_TIMEOUT: TimeDelta = TimeDelta::days(3);
/// Limits how often a frequently changing run is read from the database.
const MIN_REFRESH_INTERVAL: TimeDelta = TimeDelta::milliseconds(100);

pub struct Publisher {
    pub builder: Arc<DesiredCheckBuilder>,
    pub sender: CheckSender,
    pub repositories: Repositories,
    /// Receives the `workflow_run` event of each finished run.
    pub inbox: Inbox,
    pub changed_runs: ChangedRuns,
    /// Notified when a trigger is inserted.
    pub trigger_signal: Arc<Notify>,
    /// Wakes the token revoker when a run has changed, because a lease may have ended.
    pub revocation_signal: Arc<Notify>,
    pub storage: Arc<Storage>,
    pub writer: Writer,
    pub clock: Clock,
}

#[derive(Default)]
struct PublisherState {
    /// The rate limiter of each account.
    limiters: HashMap<u64, WriteRateLimiter>,
    is_write_history_loaded: bool,
    /// The backlog of each open trigger, keyed by trigger ID.
    backlogs: BTreeMap<u64, Backlog>,
    /// The runs whose backlog must be reloaded.
    outdated_runs: BTreeSet<RunId>,
}

/// The pending check writes of one trigger.
#[derive(Default)]
struct Backlog {
    trigger: Trigger,
    writes: Vec<PendingWrite>,
    /// The run's attempt number once the run has finished, or 0 for a trigger without a run.
    final_attempt: Option<u32>,
    failure_count: u32,
    not_before: DateTime<Utc>,
}

/// A write that the rate limits allow now.
struct DueWrite<'a> {
    priority: WritePriority,
    repository: Arc<Repository>,
    backlog: &'a mut Backlog,
    index: usize,
}

impl Publisher {
    pub async fn run(self: Arc<Self>) {
        let mut state = PublisherState::default();
        loop {
            let delay = self.send_next_write(&mut state).await.unwrap_or_else(|error| {
                tracing::error!("cannot update the checks: {error}");
                compute_backoff(0)
            });
            if delay > TimeDelta::zero() {
                tokio::time::sleep(MIN_REFRESH_INTERVAL.to_std().unwrap_or_default()).await;
                let remaining_delay = delay - MIN_REFRESH_INTERVAL;
                tokio::select! {
                    () = self.changed_runs.wait_for_change() => {}
                    () = wait_for_notification(&self.trigger_signal, remaining_delay) => {}
                }
            }
        }
    }

    /// Sends at most one write. Returns the delay until the next write may be due.
    async fn send_next_write(&self, state: &mut PublisherState) -> Result<TimeDelta> {
        self.refresh_backlogs(state).await?;
        let PublisherState { backlogs, limiters, .. } = state;
        let DueWrite { repository, backlog, index, .. } =
            match self.select_write(backlogs, limiters).await {
                Ok(write) => write,
                Err(delay) => return Ok(delay),
            };
        let (write, limiter) =
            (&mut backlog.writes[index], limiters.entry(repository.account).or_default());
        match self.sender.send_check(&repository, &backlog.trigger, write, limiter).await {
            Ok(()) => backlog.failure_count = 0,
            Err(error) => backlog.record_failure(&error, (self.clock)()),
        }
        backlog.writes.retain(PendingWrite::is_pending);
        Ok(TimeDelta::zero())
    }

    /// Returns the due write with the highest priority, preferring newer triggers. If none is due,
    /// returns the delay until one may be.
    async fn select_write<'a>(
        &self,
        backlogs: &'a mut BTreeMap<u64, Backlog>,
        limiters: &mut HashMap<u64, WriteRateLimiter>,
    ) -> Result<DueWrite<'a>, TimeDelta> {
        let (now, mut delay) = ((self.clock)(), IDLE_INTERVAL);
        let mut best_write: Option<DueWrite> = None;
        for backlog in backlogs.values_mut().rev() {
            if backlog.writes.is_empty() {
                continue;
            }
            let Some(repository) = self.get_repository_if_due(backlog, now).await else {
                delay = delay.min(backlog.not_before - now);
                continue;
            };
            let limiter = limiters.entry(repository.account).or_default();
            let due_writes = backlog.writes.iter().enumerate().filter_map(|(index, write)| {
                let priority = WritePriority::classify_write(&backlog.trigger, write);
                let due_at =
                    limiter.get_next_write_time(priority, write.sent_check.written_at, now);
                delay = delay.min(due_at - now);
                (due_at <= now).then_some((priority, index))
            });
            if let Some((priority, index)) = due_writes.min()
                && best_write.as_ref().is_none_or(|best_write| priority < best_write.priority)
            {
                best_write = Some(DueWrite { priority, repository, backlog, index });
            }
        }
        best_write.ok_or(delay)
    }

    /// Returns the repository of `backlog`, or `None` if the backlog must wait until `not_before`.
    async fn get_repository_if_due(
        &self,
        backlog: &mut Backlog,
        now: DateTime<Utc>,
    ) -> Option<Arc<Repository>> {
        if backlog.not_before > now {
            return None;
        }
        let repository = self.repositories.get(&backlog.trigger.repository).await;
        repository.inspect_err(|error| backlog.record_failure(error, now)).ok()
    }

    /// Reloads the triggers that are new or whose run has changed, and closes the completed
    /// triggers.
    async fn refresh_backlogs(&self, state: &mut PublisherState) -> Result<()> {
        state.outdated_runs.extend(self.changed_runs.take());
        if !state.outdated_runs.is_empty() {
            self.revocation_signal.notify_one();
        }
        if !state.is_write_history_loaded {
            for (account, time) in self.storage.read(checks::list_writes).await? {
                state.limiters.entry(account).or_default().record_write(time);
            }
            state.is_write_history_loaded = true;
        }
        for (trigger_id, run) in self.storage.read(triggers::list_open_triggers).await? {
            if !state.backlogs.contains_key(&trigger_id)
                || run.is_some_and(|run| state.outdated_runs.contains(&run))
            {
                let new_backlog = self.read_backlog(trigger_id).await?;
                let backlog = state.backlogs.entry(trigger_id).or_default();
                let Backlog { failure_count, not_before, .. } = *backlog;
                *backlog = Backlog { failure_count, not_before, ..new_backlog };
            }
            let backlog = &state.backlogs[&trigger_id];
            if let Some(attempt) = backlog.final_attempt
                && (backlog.writes.is_empty() || backlog.has_timed_out((self.clock)()))
            {
                self.writer
                    .call(move |transaction| triggers::close(transaction.db, trigger_id, attempt))
                    .await?;
                state.backlogs.remove(&trigger_id);
            }
        }
        state.outdated_runs.clear();
        Ok(())
    }

    /// Reads the backlog of a trigger. If its run has finished, also enqueues the run's
    /// `workflow_run` event.
    async fn read_backlog(&self, trigger_id: u64) -> Result<Backlog> {
        let builder = self.builder.clone();
        let query = self.storage.read(move |db| {
            let Some(trigger) = triggers::find(db, trigger_id)? else { return Ok(None) };
            let run = trigger.run.map(|run| reports::load_run(db, run)).transpose()?.flatten();
            let mut sent_checks = checks::list_by_trigger(db, trigger_id)?;
            let desired_checks = builder.build_checks(&trigger, run.as_ref(), &sent_checks);
            let writes = desired_checks.into_iter().map(|desired_check| PendingWrite {
                sent_check: sent_checks.remove(&desired_check.slot).unwrap_or_default(),
                desired_check,
            });
            let writes = writes.filter(PendingWrite::is_pending).collect();
            let final_attempt =
                run.as_ref().map_or(Some(0), |run| run.finished_at.and(Some(run.attempt)));
            Ok(Some((Backlog { trigger, writes, final_attempt, ..Backlog::default() }, run)))
        });
        let (backlog, run) = query.await?.ok_or(GitHubError::TriggerNotFound(trigger_id))?;
        if let Some(run) = run.filter(|run| run.finished_at.is_some()) {
            let delivery = build_completion_delivery(&backlog.trigger, &run, (self.clock)());
            self.inbox.enqueue(delivery).await?;
        }
        Ok(backlog)
    }
}

impl Backlog {
    fn record_failure(&mut self, error: &GitHubError, now: DateTime<Utc>) {
        let Trigger { name, repository, .. } = &self.trigger;
        tracing::warn!("the check '{name}' of {repository} will be retried: {error}");
        self.not_before = now + compute_backoff(self.failure_count);
        self.failure_count += 1;
    }

    fn has_timed_out(&self, now: DateTime<Utc>) -> bool {
        self.failure_count > 0 && now - self.trigger.opened_at > PUBLISH_TIMEOUT
    }
}

/// Builds the `workflow_run` delivery for a finished `run`.
fn build_completion_delivery(trigger: &Trigger, run: &Run, now: DateTime<Utc>) -> Delivery {
    let mut workflow_run = json!({
        "id": run.id,
        "name": run.workflow,
        "display_title": run.title,
        "event": run.event,
        "run_attempt": run.attempt,
        "status": "completed",
        "conclusion": run.conclusion().as_str(),
        "actor": { "login": run.actor },
    });
    for (key, value) in trigger.details.workflow_run.as_object().into_iter().flatten() {
        workflow_run[key] = value.clone();
    }
    let (owner, name) = run.repository.split_once('/').unwrap_or_default();
    let payload = json!({
        "action": "completed",
        "workflow_run": workflow_run,
        "repository": { "full_name": run.repository, "name": name, "owner": { "login": owner } },
        "sender": { "login": run.actor },
    });
    Delivery::new(format!("run {} {}", run.id, run.attempt), "workflow_run", payload, now)
}
