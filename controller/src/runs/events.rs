//! Notifies the subscribers of a run about changes to its cells. Changes are coalesced per cell, so
//! a slow subscriber uses bounded memory and never blocks the publisher.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};

use gridci_common::lock_mutex;
use gridci_engine::model::Cell;
use gridci_proto::{CellKey, CellNumber, Progress, RunId};
use indexmap::IndexMap;
use tokio::sync::Notify;

/// Distributes cell changes and job progress within the process.
#[derive(Default)]
pub struct RunEventBus {
    subscribers: Mutex<HashMap<RunId, Vec<Arc<ChangeQueue>>>>,
    /// The latest progress of each running job that reports it. Not persisted.
    job_progress: Mutex<HashMap<CellKey, Progress>>,
}

/// A subscription to one run's changes. Dropping it unsubscribes.
pub struct Subscription {
    event_bus: Arc<RunEventBus>,
    run: RunId,
    queue: Arc<ChangeQueue>,
}

#[derive(Default)]
struct ChangeQueue {
    pending_changes: Mutex<IndexMap<CellNumber, Change>>,
    notify: Notify,
}

#[derive(Clone)]
pub enum Change {
    Log,
    /// The cell's new state. Its log may also have grown.
    Cell(Arc<Cell>),
    Removed,
}

impl RunEventBus {
    pub fn subscribe(self: &Arc<Self>, run: RunId) -> Subscription {
        let queue = Arc::<ChangeQueue>::default();
        lock_mutex(&self.subscribers).entry(run).or_default().push(queue.clone());
        Subscription { event_bus: self.clone(), run, queue }
    }

    pub fn set_progress(&self, key: CellKey, progress: Option<Progress>) {
        match progress {
            Some(progress) => lock_mutex(&self.job_progress).insert(key, progress),
            None => lock_mutex(&self.job_progress).remove(&key),
        };
    }

    pub fn get_progress(&self, key: CellKey) -> Option<Progress> {
        lock_mutex(&self.job_progress).get(&key).copied()
    }

    /// Delivers `changes` to each subscriber as one atomic batch.
    pub fn publish(&self, changes: impl IntoIterator<Item = (CellKey, Change)>) {
        let queues = lock_mutex(&self.subscribers);
        let mut changes_by_run = HashMap::<_, Vec<_>>::new();
        for (key, change) in changes.into_iter().filter(|(key, _)| queues.contains_key(&key.run)) {
            changes_by_run.entry(key.run).or_default().push((key.cell, change));
        }
        for (run, changes) in changes_by_run {
            queues[&run].iter().for_each(|queue| queue.push_changes(&changes));
        }
    }
}

impl ChangeQueue {
    fn push_changes(&self, changes: &[(CellNumber, Change)]) {
        let mut pending_changes = lock_mutex(&self.pending_changes);
        for (cell_number, change) in changes {
            if !(matches!(change, Change::Log) && pending_changes.contains_key(cell_number)) {
                pending_changes.insert(*cell_number, change.clone());
            }
        }
        self.notify.notify_one();
    }
}

impl Subscription {
    /// Waits for changes and returns the cells that changed since the last call, ordered by their
    /// first change.
    pub async fn receive_changes(&self) -> IndexMap<CellNumber, Change> {
        self.queue.notify.notified().await;
        std::mem::take(&mut lock_mutex(&self.queue.pending_changes))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if let Entry::Occupied(mut queues) = lock_mutex(&self.event_bus.subscribers).entry(self.run)
        {
            queues.get_mut().retain(|queue| !Arc::ptr_eq(queue, &self.queue));
            if queues.get().is_empty() {
                queues.remove();
            }
        }
    }
}
