//! The outgoing stream of each connected runner.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use gridci_common::lock_mutex;
use gridci_proto::{RunnerId, ToRunner};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use super::error::SessionError;
use crate::storage::StorageError;

pub type SessionSender = UnboundedSender<Result<ToRunner, SessionError>>;
/// The messages for one runner. An error closes the session.
pub type SessionReceiver = UnboundedReceiver<Result<ToRunner, SessionError>>;

/// The current session of each runner.
///
/// Access it only on the driver thread, that is, from a writer request, so that a session starts
/// and ends in the same order as the corresponding changes to the engine.
#[derive(Clone, Default)]
pub struct SessionRegistry(Arc<Mutex<HashMap<RunnerId, SessionSender>>>);

impl SessionRegistry {
    /// Makes `session` the runner's current session, and closes its previous one.
    pub fn register(&self, runner_id: RunnerId, session: SessionSender) {
        if let Some(previous_session) = lock_mutex(&self.0).insert(runner_id, session) {
            let _ = previous_session.send(Err(SessionError::Replaced));
        }
    }

    pub fn unregister(&self, runner_id: &RunnerId) {
        lock_mutex(&self.0).remove(runner_id);
    }

    /// Returns true if `session` is the runner's current session. A replaced session may still
    /// deliver buffered messages.
    pub fn is_current(&self, runner_id: &RunnerId, session: &SessionSender) -> bool {
        let sessions = lock_mutex(&self.0);
        sessions.get(runner_id).is_some_and(|current_session| current_session.same_channel(session))
    }

    /// Sends `message` if the runner is connected. If a runner misses a message, its next `Hello`
    /// resynchronizes the state.
    pub fn send_message(&self, runner_id: &RunnerId, message: ToRunner) {
        if let Some(session) = lock_mutex(&self.0).get(runner_id) {
            let _ = session.send(Ok(message));
        }
    }

    /// Unregisters the runner's session, if it has one, and sends it `error`.
    pub fn close(&self, runner_id: &RunnerId, error: SessionError) {
        if let Some(session) = lock_mutex(&self.0).remove(runner_id) {
            let _ = session.send(Err(error));
        }
    }

    /// Closes every session because a commit has failed with `cause`.
    pub fn close_all(&self, cause: &Arc<StorageError>) {
        for (_, session) in lock_mutex(&self.0).drain() {
            let _ = session.send(Err(StorageError::CommitFailed(cause.clone()).into()));
        }
    }
}
