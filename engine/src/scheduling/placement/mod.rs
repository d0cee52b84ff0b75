//! Matches queued cells to free runner capacity.
//!
//! Cells with equal requests share a queue, which indexes the runners that can serve the request. A
//! placement decision therefore examines each distinct request once, regardless of queue length.

mod capacity;
mod explain;
mod gpu_selection;
mod launched;
mod matching;
mod queue;
mod runner;
mod selection;
mod stats;

#[cfg(test)]
mod fair_share_tests;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use chrono::{DateTime, Utc};
use gridci_lang::request::Request;
use gridci_proto::{CellKey, Hello, RunId, RunnerId};

use crate::model::{Cell, CellState, Phase, StoredRunner};
use queue::{Queue, QueueEntry, RunShare};
use runner::Allocation;

pub use capacity::compute_capacity;
pub use explain::{WaitKind, explain_wait};
pub use launched::{LaunchMismatch, LaunchStatus};
pub use runner::{Runner, RunnerState};
pub use stats::SchedulerStats;

/// The queues, the runners and the indexes used to match them.
#[derive(Default)]
pub struct Placement {
    queues: BTreeMap<Request, Queue>,
    /// By id: the connected runners, and the disconnected runners that have jobs or restrictions.
    runners: BTreeMap<RunnerId, Runner>,
    /// The id of each connected runner, by runner name.
    ids_by_name: HashMap<String, RunnerId>,
    /// `(disconnected_at, id)` of each disconnected runner that has jobs.
    disconnected_runners: BTreeSet<(DateTime<Utc>, RunnerId)>,
    /// The share of each run, by request class and run id.
    shares: BTreeMap<RequestClass, HashMap<RunId, RunShare>>,
    sequence_number: u64,
    /// The preferences of each queued cell.
    preferences: HashMap<CellKey, PlacementPreferences>,
    /// The launcher status for each request, or `None` if no launcher serves it.
    launch_statuses: BTreeMap<Request, Option<LaunchStatus>>,
}

/// `(needs_gpus, labels)`. Requests of the same class are assumed to compete for the same machines.
type RequestClass = (bool, BTreeSet<String>);

fn classify_request(request: &Request) -> RequestClass {
    (request.gpus > 0, if request.gpus > 0 { BTreeSet::new() } else { request.labels.clone() })
}

/// Soft preferences for choosing between the runners that have capacity for a cell.
#[derive(Default)]
struct PlacementPreferences {
    locality_keys: Vec<String>,
    previous_runner_id: Option<RunnerId>,
}

/// The runner and the GPUs chosen for a cell.
pub struct RunnerAllocation {
    pub runner_id: RunnerId,
    pub runner_name: String,
    pub gpus: Vec<String>,
}

impl Placement {
    /// Applies `update` to runner `id` and updates the indexes. All runner mutations must use this
    /// method.
    pub fn update_runner<T>(&mut self, id: &RunnerId, update: impl FnOnce(&mut Runner) -> T) -> T {
        let runner = self.runners.entry(id.clone()).or_default();
        for (request, queue) in &mut self.queues {
            runner.build_offer(id, request).map(|offer| queue.offers.remove(&offer));
        }
        match runner.disconnected_at {
            Some(disconnected_at) => {
                _ = self.disconnected_runners.remove(&(disconnected_at, id.clone()))
            }
            None => drop(self.ids_by_name.remove(&runner.name)),
        }
        let result = update(runner);
        for (request, queue) in &mut self.queues {
            queue.offers.extend(runner.build_offer(id, request));
        }
        match runner.disconnected_at {
            None => drop(self.ids_by_name.insert(runner.name.clone(), id.clone())),
            Some(disconnected_at) if !runner.jobs.is_empty() => {
                _ = self.disconnected_runners.insert((disconnected_at, id.clone()))
            }
            Some(_) if runner.restrictions.is_empty() => drop(self.runners.remove(id)),
            Some(_) => {}
        }
        self.queues.retain(|_, queue| queue.should_retain(self.runners.len()));
        result
    }

    pub fn get_runner(&self, id: &RunnerId) -> Option<&Runner> {
        self.runners.get(id)
    }

    /// Returns the id of the runner named `name`, preferring a connected runner.
    pub fn find_runner_id(&self, name: &str) -> Option<RunnerId> {
        let matching_runners = self.runners.iter().filter(|(_, runner)| runner.name == name);
        matching_runners.min_by_key(|(_, runner)| runner.disconnected_at).map(|(id, _)| id.clone())
    }

    /// Returns the first of `NAME`, `NAME-2` and so on that is neither reserved nor used by another
    /// connected runner.
    pub fn choose_name(&self, hello: &Hello, is_reserved: impl Fn(&str) -> bool) -> String {
        let is_available = |name: &String| {
            self.ids_by_name
                .get(name)
                .map_or_else(|| !is_reserved(name), |id| id.as_str() == hello.runner_id)
        };
        let numbered_names = (2_u64..).map(|number| format!("{}-{number}", hello.name));
        [hello.name.clone()]
            .into_iter()
            .chain(numbered_names)
            .find(is_available)
            .unwrap_or_default()
    }

    pub fn connect_runner(&mut self, hello: &Hello) {
        let name = self.choose_name(hello, |_| false);
        self.update_runner(&RunnerId(hello.runner_id.clone()), |runner| {
            runner.apply_hello(hello, name)
        });
    }

    pub fn disconnect_runner(&mut self, id: &RunnerId, now: DateTime<Utc>) {
        self.update_runner(id, |runner| {
            runner.disconnected_at = runner.disconnected_at.or(Some(now))
        });
    }

    pub fn restore_runner(&mut self, stored_runner: StoredRunner, now: DateTime<Utc>) {
        self.update_runner(&stored_runner.id, |runner| {
            (runner.name, runner.restrictions, runner.disconnected_at) =
                (stored_runner.name, stored_runner.restrictions, Some(now));
        });
    }

    /// Restores a lease after a controller restart. Its timeout restarts at `now`.
    pub fn restore_lease(
        &mut self,
        key: CellKey,
        state: &CellState,
        id: &RunnerId,
        name: &str,
        now: DateTime<Utc>,
    ) {
        let request = state.build_request();
        self.update_runner(id, |runner| {
            (runner.name, runner.disconnected_at) = (name.to_owned(), Some(now));
            runner.allocate_resources(key, Allocation::new(&request, state.gpus.clone()));
        });
        self.update_share(key.run, &request, |share, _| {
            (share.running_count, share.priority) = (share.running_count + 1, state.priority)
        });
    }

    pub fn enqueue_cell(&mut self, key: CellKey, cell: &Cell) {
        let (request, entry) = (cell.state.build_request(), QueueEntry::from_cell(key, cell));
        let queue = self.queues.entry(request.clone()).or_insert_with(|| {
            let mut queue = Queue::default();
            queue.offers.extend(
                self.runners.iter().filter_map(|(id, runner)| runner.build_offer(id, &request)),
            );
            queue
        });
        queue.insert(entry);
        self.preferences.insert(
            key,
            PlacementPreferences {
                locality_keys: cell.state.locality_keys.clone(),
                previous_runner_id: cell.state.previous_runner_id.clone(),
            },
        );
        self.update_share(key.run, &request, |share, sequence_number| {
            if share.queued_count == 0 {
                share.last_served = (entry.queued_at, sequence_number);
            }
            (share.queued_count, share.priority) = (share.queued_count + 1, cell.state.priority);
        });
    }

    /// Moves a queued `cell` to `rank` in its queue. Must be called before `cell.state.rank` is
    /// updated.
    pub fn rerank_cell(&mut self, key: CellKey, cell: &Cell, rank: u32) {
        if cell.phase == Phase::Queued
            && let Some(queue) = self.queues.get_mut(&cell.state.build_request())
        {
            queue.remove(QueueEntry::from_cell(key, cell));
            queue.insert(QueueEntry { rank, ..QueueEntry::from_cell(key, cell) });
        }
    }

    /// Applies `update` to the share of `run` and reindexes the queues. All share mutations must
    /// use this method.
    fn update_share(
        &mut self,
        run: RunId,
        request: &Request,
        update: impl FnOnce(&mut RunShare, u64),
    ) {
        let shares = self.shares.entry(classify_request(request)).or_default();
        let share = shares.entry(run).or_default();
        let old_share = *share;
        self.sequence_number += 1;
        update(share, self.sequence_number);
        let is_same_class = |other_request: &Request| {
            (other_request.gpus > 0) == (request.gpus > 0)
                && (other_request.gpus > 0 || other_request.labels == request.labels)
        };
        for (_, queue) in
            self.queues.iter_mut().filter(|(other_request, _)| is_same_class(other_request))
        {
            queue.unindex_run(run, &old_share);
            queue.index_run(run, share);
        }
        if share.running_count + share.queued_count == 0
            && shares.remove(&run).is_some()
            && shares.is_empty()
        {
            self.shares.remove(&classify_request(request));
        }
    }

    /// Removes a queued `cell` from its queue, or frees the resources of a running one.
    pub fn release_cell(&mut self, key: CellKey, cell: &Cell) {
        match (cell.phase, &cell.state.runner_id) {
            (Phase::Queued, _) => drop(self.dequeue_cell(
                &cell.state.build_request(),
                QueueEntry::from_cell(key, cell),
                None,
            )),
            (Phase::Running, Some(id)) => {
                self.update_runner(id, |runner| runner.release_resources(key));
                self.update_share(key.run, &cell.state.build_request(), |share, _| {
                    share.running_count = share.running_count.saturating_sub(1)
                });
            }
            _ => {}
        }
    }

    /// Removes `entry` from its queue and returns the cell's locality keys.
    fn dequeue_cell(
        &mut self,
        request: &Request,
        entry: QueueEntry,
        starts_at: Option<DateTime<Utc>>,
    ) -> Vec<String> {
        if let Some(queue) = self.queues.get_mut(request) {
            queue.remove(entry);
        }
        self.queues.retain(|_, queue| queue.should_retain(self.runners.len()));
        self.update_share(entry.key.run, request, |share, sequence_number| {
            share.queued_count = share.queued_count.saturating_sub(1);
            starts_at.inspect(|&now| {
                (share.running_count, share.last_served) =
                    (share.running_count + 1, (now, sequence_number))
            });
        });
        self.preferences.remove(&entry.key).unwrap_or_default().locality_keys
    }

    /// Places the next cell in scheduling order that can start.
    pub fn place_next_cell(&mut self, now: DateTime<Utc>) -> Option<(CellKey, RunnerAllocation)> {
        let (entry, request, id, gpus) = selection::select_placement(self, now)?;
        let (request, id) = (request.clone(), id.clone());
        Some((entry.key, self.place_cell(&request, entry, id, gpus, now)))
    }

    fn place_cell(
        &mut self,
        request: &Request,
        entry: QueueEntry,
        id: RunnerId,
        gpus: Vec<String>,
        now: DateTime<Utc>,
    ) -> RunnerAllocation {
        let locality_keys = self.dequeue_cell(request, entry, Some(now));
        let name = self.update_runner(&id, |runner| {
            runner.allocate_resources(entry.key, Allocation::new(request, gpus.clone()));
            runner.record_cached_keys(locality_keys);
            runner.is_shutting_down |= runner.is_ephemeral;
            runner.name.clone()
        });
        RunnerAllocation { runner_id: id, runner_name: name, gpus }
    }

    pub fn list_runner_jobs(&self, id: &RunnerId) -> Vec<CellKey> {
        self.runners.get(id).map(|runner| runner.jobs.keys().copied().collect()).unwrap_or_default()
    }

    pub fn get_oldest_disconnect(&self) -> Option<&(DateTime<Utc>, RunnerId)> {
        self.disconnected_runners.first()
    }

    pub fn get_oldest_queued_cell(&self) -> Option<(DateTime<Utc>, CellKey)> {
        self.queues.values().filter_map(Queue::get_oldest_entry).min()
    }

    /// Returns a queued cell that no connected runner can serve.
    pub fn find_unservable_cell(&self) -> Option<CellKey> {
        let unserved_queues = self.queues.values().filter(|queue| queue.offers.is_empty());
        unserved_queues.filter_map(Queue::get_oldest_entry).map(|(_, key)| key).next()
    }

    pub fn describe_runners(&self) -> Vec<gridci_proto::Runner> {
        self.runners.values().map(Runner::to_proto).collect()
    }
}
