//! The sending side of the queue of deliveries. A delivery is an event that is stored until it has
//! been handled.

use std::sync::Arc;

use chrono::TimeDelta;
use tokio::sync::Notify;

use super::clock::wait_for_notification;
use crate::storage::StorageError;
use crate::storage::db::github::deliveries::{self, Delivery};
use crate::storage::writer::Writer;

#[derive(Clone)]
pub struct Inbox {
    writer: Writer,
    signal: Arc<Notify>,
}

impl Inbox {
    pub fn new(writer: Writer) -> Self {
        Self { writer, signal: Arc::default() }
    }

    /// Stores `delivery`, unless its GUID is already stored.
    pub async fn enqueue(&self, delivery: Delivery) -> Result<(), StorageError> {
        self.writer.call(move |transaction| deliveries::insert(transaction.db, &delivery)).await?;
        self.notify_worker();
        Ok(())
    }

    /// Wakes the worker after a transaction has made a delivery due.
    pub fn notify_worker(&self) {
        self.signal.notify_one();
    }

    /// Waits until a delivery may have become due, or `timeout` has elapsed.
    pub async fn wait_for_delivery(&self, timeout: TimeDelta) {
        wait_for_notification(&self.signal, timeout).await;
    }
}
