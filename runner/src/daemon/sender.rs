//! Sends messages to the controller over the current session, if there is one.

use std::sync::Mutex;

use gridci_common::lock_mutex;
use gridci_proto::{Empty, FromRunner, Report, from_runner};
use tokio::sync::mpsc;

/// The sender for messages to the controller. Contains `None` while the runner is disconnected.
#[derive(Default)]
pub(super) struct SessionSender(Mutex<Option<mpsc::UnboundedSender<FromRunner>>>);

impl SessionSender {
    pub fn connect(&self, stream: mpsc::UnboundedSender<FromRunner>) {
        *lock_mutex(&self.0) = Some(stream);
    }

    /// Drops the session's stream. Returns false if there was none.
    pub fn disconnect(&self) -> bool {
        lock_mutex(&self.0).take().is_some()
    }

    /// Sends `report` if connected. A report that is dropped is resent when the next session
    /// starts.
    pub fn send_report(&self, report: Report) {
        self.send_message(from_runner::Message::Report(report.into()));
    }

    pub fn send_draining(&self) {
        self.send_message(from_runner::Message::Draining(Empty {}));
    }

    pub fn send_pause_reason(&self, reason: String) {
        self.send_message(from_runner::Message::PauseReason(reason));
    }

    pub fn is_connected(&self) -> bool {
        lock_mutex(&self.0).is_some()
    }

    fn send_message(&self, message: from_runner::Message) {
        if let Some(sender) = &*lock_mutex(&self.0) {
            let _ = sender.send(FromRunner { message: Some(message) });
        }
    }
}
