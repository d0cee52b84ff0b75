//! Verifies incoming webhooks, and stores the relevant events in the inbox.

use aws_lc_rs::hmac;
use http::HeaderMap;
use serde_json::Value;

use super::kind::{EventKind, is_supported_event};
use super::trigger_event::get_sender_login;
use crate::github::clock::Clock;
use crate::github::credentials::AppIdentity;
use crate::github::inbox::Inbox;
use crate::github::repositories::Repositories;
use crate::storage::StorageError;
use crate::storage::db::github::deliveries::Delivery;

#[derive(Debug, thiserror::Error)]
pub enum WebhookError {
    #[error("X-Hub-Signature-256 does not match the webhook secret of this deployment's App")]
    InvalidSignature,
    #[error("a webhook requires a JSON object as its body, X-GitHub-Event and X-GitHub-Delivery")]
    InvalidRequest,
    #[error(transparent)]
    Storage(#[from] StorageError),
}

#[derive(Clone)]
pub struct WebhookReceiver {
    pub(in crate::github) secret: Option<String>,
    pub(in crate::github) app: AppIdentity,
    pub(in crate::github) repositories: Repositories,
    pub(in crate::github) inbox: Inbox,
    pub(in crate::github) clock: Clock,
}

impl WebhookReceiver {
    /// Verifies a webhook's signature. Returns after the event has been stored or discarded as
    /// irrelevant.
    pub async fn receive(&self, headers: &HeaderMap, body: &[u8]) -> Result<(), WebhookError> {
        let get_header = |name| headers.get(name)?.to_str().ok().filter(|value| !value.is_empty());
        if !self.is_signature_valid(get_header("x-hub-signature-256"), body) {
            return Err(WebhookError::InvalidSignature);
        }
        let (Some(guid), Some(event), Ok(payload @ Value::Object(_))) = (
            get_header("x-github-delivery"),
            get_header("x-github-event"),
            serde_json::from_slice(body),
        ) else {
            return Err(WebhookError::InvalidRequest);
        };
        Ok(self.accept_event(guid, event, payload).await?)
    }

    fn is_signature_valid(&self, header: Option<&str>, body: &[u8]) -> bool {
        let secret = self.secret.as_ref().filter(|secret| !secret.is_empty());
        let signature = header.and_then(|header| hex::decode(header.strip_prefix("sha256=")?).ok());
        secret.zip(signature).is_some_and(|(secret, signature)| {
            let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
            hmac::verify(&key, body, &signature).is_ok()
        })
    }

    /// Stores an authenticated event, unless it is unsupported, belongs to a repository that is not
    /// allowed, or reports a check write by the App.
    pub(super) async fn accept_event(
        &self,
        guid: &str,
        event: &str,
        payload: Value,
    ) -> Result<(), StorageError> {
        let is_check_event = matches!(
            EventKind::from_name(event),
            EventKind::CheckRun | EventKind::CheckSuite | EventKind::Status
        );
        let is_self_triggered = is_check_event && self.app.is_bot(get_sender_login(&payload));
        let delivery = Delivery::new(guid.to_owned(), event, payload, (self.clock)());
        if is_self_triggered
            || !is_supported_event(event)
            || !self.repositories.is_allowed(&delivery.repository)
        {
            return Ok(());
        }
        self.inbox.enqueue(delivery).await
    }
}
