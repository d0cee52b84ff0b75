//! Appends to a log file on the blocking thread pool, so that a slow disk stalls no async thread.

use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gridci_common::lock_mutex;
use gridci_proto::MAX_LOG_BYTES;
use gridci_report::format::format_size;
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};

/// Process output is not read while more than this many bytes wait for the next write.
const MAX_QUEUED_BYTES: usize = 1 << 20;
/// After a write, further bytes are collected for this long, or until there are `BATCH_BYTES`.
/// Waking a thread for each line would cost more than the write itself.
const BATCH_DELAY: Duration = Duration::from_millis(2);
const BATCH_BYTES: usize = 256 << 10;

/// The reason why a log is incomplete.
#[derive(Clone, Debug, thiserror::Error)]
pub enum LogError {
    #[error("the runner cannot write the job's log: {0}")]
    Write(Arc<io::Error>),
    #[error("the log exceeds the limit of {}", format_size(MAX_LOG_BYTES))]
    TooLarge,
}

/// A write queue for one log file. At most one write task runs at a time, which preserves the order
/// of the bytes, and it ends when no bytes arrive for `BATCH_DELAY`.
pub(super) struct LogWriter {
    queue: Mutex<WriteQueue>,
    /// Notified when the write task takes a batch from the queue, and when it has written one.
    queue_changed: Notify,
    /// Notified when `WriteQueue::is_batch_ready` is set.
    batch_ready: Condvar,
    /// The number of bytes in the file.
    stored_length: watch::Sender<u64>,
    runtime: Handle,
}

struct WriteQueue {
    pending_bytes: Vec<u8>,
    /// True if `pending_bytes` must be written without further delay.
    is_batch_ready: bool,
    /// `None` while the write task owns the file.
    idle_file: Option<File>,
    /// The length of the file after all accepted bytes are written.
    accepted_length: u64,
    /// After an error, no more bytes are accepted.
    error: Option<LogError>,
}

impl LogWriter {
    pub fn new(file: File, stored_length: watch::Sender<u64>) -> Arc<Self> {
        let queue = WriteQueue {
            pending_bytes: Vec::new(),
            is_batch_ready: false,
            idle_file: Some(file),
            accepted_length: 0,
            error: None,
        };
        Arc::new(Self {
            queue: Mutex::new(queue),
            queue_changed: Notify::new(),
            batch_ready: Condvar::new(),
            stored_length,
            runtime: Handle::current(),
        })
    }

    /// Queues `bytes`, which must already be masked. Never waits for the disk.
    pub fn append(self: &Arc<Self>, bytes: &[u8]) {
        let mut queue = lock_mutex(&self.queue);
        if queue.error.is_some() {
            return;
        }
        let length = queue.accepted_length + bytes.len() as u64;
        if length > MAX_LOG_BYTES {
            queue.error = Some(LogError::TooLarge);
            return;
        }
        queue.accepted_length = length;
        queue.pending_bytes.extend_from_slice(bytes);
        if let Some(file) = queue.idle_file.take() {
            drop(queue);
            let writer = self.clone();
            self.runtime.spawn_blocking(move || writer.write_until_empty(file));
        } else if queue.pending_bytes.len() >= BATCH_BYTES {
            self.mark_batch_ready(queue);
        }
    }

    fn mark_batch_ready(&self, mut queue: MutexGuard<WriteQueue>) {
        if !queue.pending_bytes.is_empty() && !std::mem::replace(&mut queue.is_batch_ready, true) {
            drop(queue);
            self.batch_ready.notify_one();
        }
    }

    fn write_until_empty(&self, mut file: File) {
        let mut batch = Vec::new();
        let mut queue = lock_mutex(&self.queue);
        while !queue.pending_bytes.is_empty() {
            std::mem::swap(&mut batch, &mut queue.pending_bytes);
            queue.is_batch_ready = false;
            drop(queue);
            self.queue_changed.notify_waiters();
            let write_result = file.write_all(&batch);
            queue = lock_mutex(&self.queue);
            match write_result {
                Ok(()) => self.stored_length.send_modify(|length| *length += batch.len() as u64),
                Err(error) => {
                    queue.error = Some(LogError::Write(error.into()));
                    queue.pending_bytes.clear();
                }
            }
            batch.clear();
            self.queue_changed.notify_waiters();
            (queue, _) = self
                .batch_ready
                .wait_timeout_while(queue, BATCH_DELAY, |queue| !queue.is_batch_ready)
                .unwrap_or_else(PoisonError::into_inner);
        }
        queue.idle_file = Some(file);
    }

    pub fn get_accepted_length(&self) -> u64 {
        lock_mutex(&self.queue).accepted_length
    }

    pub fn get_error(&self) -> Option<LogError> {
        lock_mutex(&self.queue).error.clone()
    }

    /// Waits until at most `MAX_QUEUED_BYTES` are queued.
    pub async fn wait_for_capacity(&self) {
        self.wait_until(|queue| queue.pending_bytes.len() <= MAX_QUEUED_BYTES).await;
    }

    /// Waits until the bytes queued so far are written, and returns the length of the file.
    pub async fn flush(&self) -> u64 {
        let accepted_length = self.get_accepted_length();
        self.mark_batch_ready(lock_mutex(&self.queue));
        let get_stored_length = || *self.stored_length.borrow();
        let has_failed = |queue: &WriteQueue| matches!(queue.error, Some(LogError::Write(_)));
        self.wait_until(|queue| get_stored_length() >= accepted_length || has_failed(queue)).await;
        get_stored_length()
    }

    async fn wait_until(&self, condition: impl Fn(&WriteQueue) -> bool) {
        loop {
            // Subscribe before checking, so that no notification is missed.
            let notification = self.queue_changed.notified();
            if condition(&lock_mutex(&self.queue)) {
                return;
            }
            notification.await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn appended_bytes_are_stored_in_order() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (length_sender, stored_length) = watch::channel(0);
        let writer = LogWriter::new(file.reopen().unwrap(), length_sender);
        let mut expected = String::new();
        for line_number in 0..5000 {
            let line = format!("{line_number:01000}\n");
            writer.append(line.as_bytes());
            expected += &line;
            assert_eq!(writer.get_accepted_length(), expected.len() as u64);
            let published_length = *stored_length.borrow();
            assert!(published_length <= file.as_file().metadata().unwrap().len());
            writer.wait_for_capacity().await;
            assert!(lock_mutex(&writer.queue).pending_bytes.len() <= MAX_QUEUED_BYTES);
        }
        assert_eq!(writer.flush().await, expected.len() as u64);
        assert!(std::fs::read_to_string(file).unwrap() == expected);
    }

    #[tokio::test]
    async fn write_error_is_reported_and_later_bytes_are_dropped() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read_only_file = File::open(&file).unwrap();
        let writer = LogWriter::new(read_only_file, watch::Sender::new(0));
        writer.append(b"first\n");
        assert_eq!(writer.flush().await, 0);
        assert!(matches!(writer.get_error(), Some(LogError::Write(_))));
        writer.append(b"second\n");
        assert_eq!((writer.flush().await, writer.get_accepted_length()), (0, 6));
    }

    #[tokio::test]
    async fn bytes_beyond_size_limit_are_rejected() {
        let writer = LogWriter::new(tempfile::tempfile().unwrap(), watch::Sender::new(0));
        lock_mutex(&writer.queue).accepted_length = MAX_LOG_BYTES - 2;
        writer.stored_length.send_replace(MAX_LOG_BYTES - 2);
        writer.append(b"a\n");
        writer.append(b"b\n");
        assert_eq!(writer.flush().await, MAX_LOG_BYTES);
        assert!(matches!(writer.get_error(), Some(LogError::TooLarge)));
    }
}
