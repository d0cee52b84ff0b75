//! Performs the effects of a commit: notifies the components that subscribe to runs, and sends messages
//! to runners.

use std::sync::Arc;

use gridci_engine::{Effect, Engine, Output};
use gridci_proto::to_runner::Message;
use gridci_proto::{Empty, ToRunner};

use crate::auth::sign_job_token;
use crate::github::ChangedRuns;
use crate::launchers::ReconcileSignal;
use crate::runs::events::{Change, RunEventBus};
use crate::runs::fleet::SessionRegistry;
use crate::runs::jobs::LeaseCache;
use crate::storage::{Storage, StorageError};

pub struct OutputPublisher {
    /// Provides the key that signs job tokens.
    pub storage: Arc<Storage>,
    pub event_bus: Arc<RunEventBus>,
    pub registry: SessionRegistry,
    pub lease_cache: LeaseCache,
    pub changed_runs: ChangedRuns,
    pub launcher_signal: ReconcileSignal,
}

impl OutputPublisher {
    /// Publishes the committed `output` of `engine`.
    pub(super) fn publish_output(&self, engine: &Engine, output: Output) {
        self.lease_cache.refresh(engine, output.cells.keys().copied());
        if !output.cells.is_empty() {
            self.launcher_signal.notify();
        }
        self.changed_runs.mark_changed(output.cells.keys().map(|key| key.run));
        for (&key, cell) in &output.cells {
            if cell.as_ref().is_some_and(|cell| cell.finished_at.is_some()) {
                self.event_bus.set_progress(key, None);
            }
        }
        self.event_bus.publish(output.cells.into_iter().map(|(key, cell)| {
            (key, cell.map_or(Change::Removed, |cell| Change::Cell(cell.into())))
        }));
        for (runner_id, effect) in output.effects {
            self.registry.send_message(&runner_id, self.build_message(effect));
        }
    }

    /// Discards the state that a failed commit invalidates. The runners reconnect and resend all
    /// unacknowledged reports.
    pub(super) fn publish_failure(&self, cause: &Arc<StorageError>) {
        self.lease_cache.clear();
        self.registry.close_all(cause);
    }

    fn build_message(&self, effect: Effect) -> ToRunner {
        let message = match effect {
            Effect::Assign(mut assignment) => {
                let key = assignment.key.unwrap_or_default().into();
                assignment.token = sign_job_token(&self.storage.keys, key);
                Message::Assignment(assignment)
            }
            Effect::Acknowledge(acknowledgement) => Message::Acknowledgement(acknowledgement),
            Effect::HelloResponse(response) => Message::HelloResponse(response),
            Effect::Stop(stop) => Message::Stop(stop),
            Effect::AcknowledgeDrain => Message::DrainAcknowledgement(Empty {}),
        };
        ToRunner { message: Some(message) }
    }
}
