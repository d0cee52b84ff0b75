//! Notifies the check publisher of changed runs.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use gridci_common::lock_mutex;
use gridci_proto::RunId;
use tokio::sync::Notify;

/// The set of runs that have changed since the publisher last read it.
#[derive(Clone, Default)]
pub struct ChangedRuns(Arc<State>);

#[derive(Default)]
struct State {
    /// `None` until the publisher starts, so that the set does not grow without a consumer.
    runs: Mutex<Option<BTreeSet<RunId>>>,
    notify: Notify,
}

impl ChangedRuns {
    /// Marks `runs` as changed. Has no effect before the publisher has started.
    pub fn mark_changed(&self, runs: impl IntoIterator<Item = RunId>) {
        if let Some(changed_runs) = &mut *lock_mutex(&self.0.runs) {
            changed_runs.extend(runs);
            if !changed_runs.is_empty() {
                self.0.notify.notify_one();
            }
        }
    }

    /// Returns and clears the set.
    pub(super) fn take(&self) -> BTreeSet<RunId> {
        lock_mutex(&self.0.runs).replace(BTreeSet::new()).unwrap_or_default()
    }

    pub(super) async fn wait_for_change(&self) {
        self.0.notify.notified().await;
    }
}
