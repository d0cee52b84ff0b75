//! The queue of cells with the same request, with fair-share scheduling between their runs.
//!
//! The next job is taken from the run with the fewest running jobs, weighted by priority, so that
//! runs share machines regardless of job duration. Within a run, the cell with the lowest rank
//! starts first.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, TimeDelta, Utc};
use gridci_proto::{CellKey, RunId};

use super::runner::Offer;
use crate::model::{Cell, Priority};

/// A run that has not started a job for this long is scheduled first, regardless of its priority.
pub const STARVATION_THRESHOLD: TimeDelta = TimeDelta::hours(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueEntry {
    pub rank: u32,
    pub queued_at: DateTime<Utc>,
    pub key: CellKey,
}

impl QueueEntry {
    pub fn from_cell(key: CellKey, cell: &Cell) -> Self {
        Self { rank: cell.state.rank, queued_at: cell.queued_at.unwrap_or_default(), key }
    }
}

/// One run's usage of the machines of one request class.
#[derive(Clone, Copy, Default)]
pub struct RunShare {
    pub priority: Priority,
    pub running_count: u32,
    pub queued_count: u32,
    /// The time at which the run began to wait or last started a job, and a sequence number to
    /// break ties.
    pub last_served: (DateTime<Utc>, u64),
}

/// `(weighted_load, last_served)`; the lowest key is scheduled first. A starved run has a load of
/// zero.
pub type SchedulingKey = (u64, (DateTime<Utc>, u64));

impl Priority {
    /// Returns the load that one running job adds. For example, a pull request gets 20 times as
    /// many machines as a scheduled run.
    pub fn get_load_weight(self) -> u64 {
        match self {
            Self::MergeQueue => 1,
            Self::Normal => 20,
            Self::Scheduled => 400,
        }
    }
}

impl RunShare {
    fn get_scheduling_key(&self) -> SchedulingKey {
        (u64::from(self.running_count + 1) * self.priority.get_load_weight(), self.last_served)
    }
}

#[derive(Default)]
pub struct Queue {
    /// One offer from each runner that can serve the request when it has capacity, best first.
    pub offers: BTreeSet<Offer>,
    /// The queued cells, by run id.
    entries_by_run: BTreeMap<RunId, BTreeSet<QueueEntry>>,
    runs_by_key: BTreeSet<(SchedulingKey, RunId)>,
    /// Contains only the runs that have no running job.
    idle_runs: BTreeSet<((DateTime<Utc>, u64), RunId)>,
    entries_by_age: BTreeSet<(DateTime<Utc>, CellKey)>,
    /// The number of `should_retain` calls since the queue became empty.
    idle_count: usize,
}

impl Queue {
    /// Adds `entry`. Must be called between [`unindex_run`](Self::unindex_run) and
    /// [`index_run`](Self::index_run), unless the run stays in the queue.
    pub fn insert(&mut self, entry: QueueEntry) {
        self.idle_count = 0;
        self.entries_by_run.entry(entry.key.run).or_default().insert(entry);
        self.entries_by_age.insert((entry.queued_at, entry.key));
    }

    pub fn remove(&mut self, entry: QueueEntry) {
        self.entries_by_age.remove(&(entry.queued_at, entry.key));
        if self
            .entries_by_run
            .get_mut(&entry.key.run)
            .is_some_and(|entries| entries.remove(&entry) && entries.is_empty())
        {
            self.entries_by_run.remove(&entry.key.run);
        }
    }

    /// Returns false once the queue should be dropped. Creating a queue collects an offer from
    /// every runner, so an empty queue is retained for the next cell of a dependency chain until
    /// maintaining its offers has cost as much.
    pub fn should_retain(&mut self, runner_count: usize) -> bool {
        self.idle_count += usize::from(self.entries_by_run.is_empty());
        self.idle_count <= runner_count
    }

    /// Removes `run` from the indexes. Must be called before its `share` changes.
    pub fn unindex_run(&mut self, run: RunId, share: &RunShare) {
        self.runs_by_key.remove(&(share.get_scheduling_key(), run));
        self.idle_runs.remove(&(share.last_served, run));
    }

    pub fn index_run(&mut self, run: RunId, share: &RunShare) {
        if self.entries_by_run.contains_key(&run) {
            self.runs_by_key.insert((share.get_scheduling_key(), run));
            self.idle_runs.extend((share.running_count == 0).then_some((share.last_served, run)));
        }
    }

    pub fn peek(&self, now: DateTime<Utc>) -> Option<(SchedulingKey, QueueEntry)> {
        let starved_run = self
            .idle_runs
            .first()
            .filter(|(last_served, _)| now - last_served.0 >= STARVATION_THRESHOLD)
            .map(|&(last_served, run)| ((0, last_served), run));
        let (scheduling_key, run) = starved_run.or(self.runs_by_key.first().copied())?;
        Some((scheduling_key, *self.entries_by_run.get(&run)?.first()?))
    }

    /// Returns all entries grouped by run, in scheduling order.
    pub fn iter_entries(&self, now: DateTime<Utc>) -> impl Iterator<Item = &QueueEntry> {
        let first_run = self.peek(now).map(|(_, entry)| entry.key.run);
        let other_runs =
            self.runs_by_key.iter().map(|&(_, run)| run).filter(move |run| Some(*run) != first_run);
        first_run
            .into_iter()
            .chain(other_runs)
            .filter_map(|run| self.entries_by_run.get(&run))
            .flatten()
    }

    pub fn get_oldest_entry(&self) -> Option<(DateTime<Utc>, CellKey)> {
        self.entries_by_age.first().copied()
    }

    pub fn count_other_runs(&self) -> usize {
        self.entries_by_run.len().saturating_sub(1)
    }
}
