//! A job's sequence-numbered reports, persisted until the controller acknowledges the job's end.

use std::collections::VecDeque;
use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gridci_common::lock_mutex;
use gridci_proto::report::Event;
use gridci_proto::{CellKey, Report};
use prost::Message;
use tokio::sync::{Notify, watch};

use super::sender::SessionSender;

/// The batching delay for reports whose commit is not awaited, so that short steps share one
/// database commit.
const REPORT_DELAY: Duration = Duration::from_millis(20);

/// Buffers a job's reports, and resends them until they are acknowledged.
pub(super) struct Outbox {
    key: CellKey,
    sender: Arc<SessionSender>,
    /// True if a later process may recover the job. The log upload then waits for the first
    /// report's commit.
    is_persistent: bool,
    state: Mutex<OutboxState>,
    acknowledged_number: watch::Sender<u32>,
    batch_started: Notify,
}

#[derive(Default)]
struct OutboxState {
    file: Option<File>,
    last_number: u32,
    last_sent_number: u32,
    has_end: bool,
    is_closed: bool,
    unacknowledged_reports: VecDeque<Report>,
}

impl Outbox {
    /// Loads the reports in the file at `path`. If `path` is `None`, reports are stored only in
    /// memory.
    pub fn open(key: CellKey, path: Option<&Path>, sender: Arc<SessionSender>) -> Self {
        let state = path.and_then(|path| {
            Self::read_state(path)
                .inspect_err(|error| {
                    tracing::error!(
                        "cannot persist the reports of job {key} in {}: {error}",
                        path.display()
                    );
                })
                .ok()
        });
        let state = Mutex::new(state.unwrap_or_default());
        let (acknowledged_number, batch_started) = Default::default();
        Self {
            key,
            sender,
            is_persistent: path.is_some(),
            state,
            acknowledged_number,
            batch_started,
        }
    }

    fn read_state(path: &Path) -> io::Result<OutboxState> {
        let mut file = OpenOptions::new().read(true).append(true).create(true).open(path)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let (mut state, mut remaining_bytes, mut valid_length) =
            (OutboxState::default(), &bytes[..], 0);
        while let Ok(report) = Report::decode_length_delimited(&mut remaining_bytes) {
            state.add_report(report);
            valid_length = bytes.len() - remaining_bytes.len();
        }
        if valid_length < bytes.len() {
            file.set_len(valid_length as u64)?;
        }
        Ok(OutboxState { file: Some(file), ..state })
    }

    /// Assigns the next sequence number to `report`, persists it, and sends or batches it. Returns
    /// the number.
    pub fn push(&self, report: Report) -> u32 {
        let mut state = lock_mutex(&self.state);
        let report = Report { key: Some(self.key.into()), number: state.last_number + 1, ..report };
        if state
            .file
            .as_mut()
            .is_some_and(|file| file.write_all(&report.encode_length_delimited_to_vec()).is_err())
        {
            state.file = None;
        }
        let should_send_now = (report.number == 1 && self.is_persistent) || report.exposes_secret;
        state.add_report(report);
        if should_send_now || state.has_end {
            state.send_pending_reports(&self.sender);
        } else if state.last_number == state.last_sent_number + 1 {
            self.batch_started.notify_one();
        }
        state.last_number
    }

    /// Sends the reports that [`push`](Self::push) has batched. Never returns.
    pub async fn run_flush_loop<T>(&self) -> T {
        loop {
            self.batch_started.notified().await;
            tokio::time::sleep(REPORT_DELAY).await;
            lock_mutex(&self.state).send_pending_reports(&self.sender);
        }
    }

    pub fn resend_reports(&self) {
        let mut state = lock_mutex(&self.state);
        state.last_sent_number = 0;
        state.send_pending_reports(&self.sender);
    }

    pub fn acknowledge_reports(&self, number: u32) {
        let mut state = lock_mutex(&self.state);
        while state.unacknowledged_reports.pop_front_if(|report| report.number <= number).is_some()
        {
        }
        self.acknowledged_number.send_modify(|max_number| *max_number = number.max(*max_number));
    }

    /// Stops sending reports, because another controller may assign the same key to a different
    /// job.
    pub fn close(&self) {
        lock_mutex(&self.state).is_closed = true;
    }

    pub fn get_last_number(&self) -> u32 {
        lock_mutex(&self.state).last_number
    }

    pub fn get_end_number(&self) -> Option<u32> {
        let state = lock_mutex(&self.state);
        state.has_end.then_some(state.last_number)
    }

    pub async fn wait_until_committed(&self, number: u32) {
        let _ =
            self.acknowledged_number.subscribe().wait_for(|max_number| *max_number >= number).await;
    }
}

impl OutboxState {
    fn send_pending_reports(&mut self, sender: &SessionSender) {
        let first_unsent_index = self
            .unacknowledged_reports
            .partition_point(|report| report.number <= self.last_sent_number);
        if !self.is_closed {
            self.unacknowledged_reports
                .range(first_unsent_index..)
                .for_each(|report| sender.send_report(report.clone()));
        }
        self.last_sent_number = self.last_number;
    }

    fn add_report(&mut self, report: Report) {
        self.last_number = report.number;
        self.has_end |= matches!(report.event, Some(Event::End(_)));
        self.unacknowledged_reports.push_back(report);
    }
}
