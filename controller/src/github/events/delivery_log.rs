//! Recovers the events of failed webhook deliveries from the App's delivery log.

use std::collections::HashSet;
use std::sync::Arc;

use chrono::TimeDelta;
use gridci_proto::decode_timestamp;

use super::kind::{EventKind, is_supported_event};
use super::{RETRY_TIMEOUT, WebhookReceiver};
use crate::github::client::Client;
use crate::github::client::apps::{self, DeliveryLogEntry};
use crate::github::clock::Clock;
use crate::github::error::Result;
use crate::storage::Storage;
use crate::storage::db::github::{deliveries, get_state, set_state};
use crate::storage::writer::Writer;

/// The state key of the time, in Unix milliseconds, up to which the log has been processed.
const CURSOR_KEY: &str = "deliveries";
/// How far before the cursor the delivery log is read. GitHub lists a delivery only after it
/// completes, which can be out of order.
const CURSOR_OVERLAP: TimeDelta = TimeDelta::minutes(10);

pub struct DeliveryLogPoller {
    pub client: Client,
    pub webhooks: WebhookReceiver,
    pub storage: Arc<Storage>,
    pub writer: Writer,
    pub clock: Clock,
}

impl DeliveryLogPoller {
    /// Fetches the deliveries that failed since the cursor. `processed_guids` contains those that
    /// need no further request.
    pub(super) async fn poll_deliveries(
        &self,
        processed_guids: &mut HashSet<String>,
    ) -> Result<()> {
        let now = (self.clock)();
        let cursor = self.storage.read(|db| get_state(db, CURSOR_KEY)).await?.map(decode_timestamp);
        let entries =
            apps::list_deliveries(&self.client, cursor.unwrap_or(now) - CURSOR_OVERLAP).await?;
        let mut completed_guids: HashSet<_> =
            entries.iter().map(|entry| entry.guid.clone()).collect();
        let mut watermark = now;
        for entry in entries.iter().rev() {
            let (guid, delivered_at) = (&entry.guid, entry.delivered_at.unwrap_or(now));
            if !needs_recovery(entry) || processed_guids.contains(guid) {
                continue;
            }
            match self.recover_delivery(entry).await {
                Ok(()) => {}
                Err(error) if error.is_permanent() || now - delivered_at > RETRY_TIMEOUT => {
                    tracing::warn!("the delivery {guid} is discarded: {error}");
                }
                Err(error) => {
                    tracing::warn!("the delivery {guid} will be retried: {error}");
                    completed_guids.remove(guid);
                    watermark = watermark.min(delivered_at);
                }
            }
        }
        *processed_guids = completed_guids;
        if cursor.is_none_or(|cursor| watermark - cursor > CURSOR_OVERLAP / 2) {
            let cursor_ms = cursor.map_or(now, |_| watermark).timestamp_millis();
            self.writer
                .call(move |transaction| set_state(transaction.db, CURSOR_KEY, cursor_ms))
                .await?;
        }
        Ok(())
    }

    async fn recover_delivery(&self, entry: &DeliveryLogEntry) -> Result<()> {
        let guid = entry.guid.clone();
        if self.storage.read(move |db| deliveries::exists(db, &guid)).await? {
            return Ok(());
        }
        let payload = apps::get_delivery_payload(&self.client, entry.id).await?;
        let event = entry.event.as_deref().unwrap_or_default();
        Ok(self.webhooks.accept_event(&entry.guid, event, payload).await?)
    }
}

/// Returns true if `entry` is a failed delivery of an event that gridci handles.
fn needs_recovery(entry: &DeliveryLogEntry) -> bool {
    let event = entry.event.as_deref().unwrap_or_default();
    let is_self_triggered =
        matches!(EventKind::from_name(event), EventKind::CheckRun | EventKind::CheckSuite)
            && matches!(entry.action.as_deref(), Some("created" | "completed" | "requested"));
    !matches!(entry.status_code, Some(200..300)) && is_supported_event(event) && !is_self_triggered
}
