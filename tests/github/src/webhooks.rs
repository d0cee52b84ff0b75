//! Records the App's webhook deliveries and sends each once, unless a test pauses or drops them.

use std::time::Duration;

use aws_lc_rs::hmac;
use itertools::Itertools;
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use crate::GitHub;
use crate::clock::format_timestamp_ms;
use crate::http::merge_objects;
use crate::state::{ServerState, SharedState, generate_random_hex, render_user};

/// GitHub's delivery ids exceed the range that an `f64` represents exactly.
const FIRST_DELIVERY_ID: u64 = (1 << 60) + 1;
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeliveryOrder {
    InOrder,
    Reversed,
}

pub type Outbox = UnboundedSender<OutboxMessage>;

pub enum OutboxMessage {
    Delivery {
        index: usize,
        url: String,
    },
    /// Dropped after all earlier messages have been sent, which wakes the receiver.
    Barrier(std::sync::mpsc::Sender<()>),
}

pub struct Webhooks {
    pub url: Option<String>,
    pub deliveries: Vec<Delivery>,
    buffered_indexes: Option<Vec<usize>>,
    should_drop: bool,
    outbox: Outbox,
}

pub struct Delivery {
    pub id: u64,
    pub payload: Value,
    guid: String,
    event: String,
    signature: String,
    delivered_ms: i64,
    /// The receiver's HTTP status, or zero if it has not responded.
    status_code: u16,
}

/// Returns the value of the `X-Hub-Signature-256` header for `body`.
pub fn sign_payload(secret: &str, body: &[u8]) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
    format!("sha256={}", hex::encode(hmac::sign(&key, body)))
}

impl GitHub {
    pub fn set_webhook_url(&self, url: &str) {
        self.lock_state().webhooks.url = Some(url.to_owned());
    }

    /// Buffers deliveries instead of sending them. The REST API still lists them, with status code
    /// zero.
    pub fn pause_deliveries(&self) {
        self.lock_state().webhooks.buffered_indexes.get_or_insert_default();
    }

    /// Stops buffering and sends all buffered deliveries `repeat_count` times with the same GUIDs.
    pub fn resume_deliveries(&self, order: DeliveryOrder, repeat_count: usize) {
        let webhooks = &mut self.lock_state().webhooks;
        let mut buffered_indexes = webhooks.buffered_indexes.take().expect("deliveries are paused");
        if order == DeliveryOrder::Reversed {
            buffered_indexes.reverse();
        }
        buffered_indexes
            .repeat(repeat_count)
            .into_iter()
            .for_each(|index| webhooks.dispatch_delivery(index));
    }

    /// While `should_drop` is true, deliveries are recorded as failed and are not sent.
    pub fn drop_deliveries(&self, should_drop: bool) {
        self.lock_state().webhooks.should_drop = should_drop;
    }

    /// Blocks until every delivery that is not buffered has received a response or has failed.
    pub fn wait_for_deliveries(&self) {
        let (barrier, barrier_receiver) = std::sync::mpsc::channel();
        self.lock_state().webhooks.outbox.send(OutboxMessage::Barrier(barrier)).ok();
        barrier_receiver.recv().ok();
    }
}

impl ServerState {
    /// Delivers `event` to the App if it is installed on `repo` and subscribed to the event.
    pub fn emit_event(&mut self, repo: &str, event: &str, sender: &str, payload: Value) {
        let registration = self.registration.as_ref().filter(|app| app.is_subscribed_to(event));
        let installation_id = self.find_installation(self.repository(repo));
        let Some((registration, installation_id)) = registration.zip(installation_id) else {
            return;
        };
        let envelope = json!({
            "repository": self.render_repository(repo),
            "sender": render_user(sender),
            "installation": { "id": installation_id },
        });
        let payload = merge_objects(payload, envelope);
        let index = self.webhooks.deliveries.len();
        self.webhooks.deliveries.push(Delivery {
            id: FIRST_DELIVERY_ID + index as u64,
            guid: [4, 2, 2, 2, 6].map(generate_random_hex).iter().join("-"),
            event: event.to_owned(),
            signature: sign_payload(
                &registration.app.webhook_secret,
                payload.to_string().as_bytes(),
            ),
            payload,
            delivered_ms: self.clock.now_ms(),
            status_code: 0,
        });
        self.webhooks.dispatch_delivery(index);
    }
}

impl Webhooks {
    pub fn new(outbox: Outbox) -> Self {
        Self {
            url: None,
            deliveries: Vec::new(),
            buffered_indexes: None,
            should_drop: false,
            outbox,
        }
    }

    fn dispatch_delivery(&mut self, index: usize) {
        if self.should_drop {
            return;
        }
        if let Some(buffered_indexes) = &mut self.buffered_indexes {
            buffered_indexes.push(index);
        } else if let Some(url) = self.url.clone() {
            self.outbox.send(OutboxMessage::Delivery { index, url }).ok();
        }
    }
}

impl Delivery {
    pub fn has_succeeded(&self) -> bool {
        (200..300).contains(&self.status_code)
    }

    pub fn build_headers(&self) -> [(&'static str, &str); 5] {
        [
            ("Content-Type", "application/json"),
            ("User-Agent", "GitHub-Hookshot/fake"),
            ("X-GitHub-Delivery", &self.guid),
            ("X-GitHub-Event", &self.event),
            ("X-Hub-Signature-256", &self.signature),
        ]
    }

    pub fn to_json(&self) -> Value {
        json!({
            "id": self.id,
            "guid": self.guid,
            "event": self.event,
            "action": self.payload["action"],
            "delivered_at": format_timestamp_ms(self.delivered_ms),
            "redelivery": false,
            "duration": 0.1,
            "status": if self.has_succeeded() { "OK" } else { "failed" },
            "status_code": self.status_code,
            "installation_id": self.payload["installation"]["id"],
            "repository_id": self.payload["repository"]["id"],
        })
    }
}

pub async fn run_delivery_loop(
    state: SharedState,
    mut outbox_receiver: UnboundedReceiver<OutboxMessage>,
) {
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .redirect(reqwest::redirect::Policy::none())
        // A pooled connection from before a restart of the receiver would lose a delivery.
        .pool_max_idle_per_host(0)
        .timeout(RESPONSE_TIMEOUT)
        .build()
        .expect("an HTTP client");
    while let Some(message) = outbox_receiver.recv().await {
        match message {
            OutboxMessage::Barrier(barrier) => drop(barrier),
            OutboxMessage::Delivery { index, url } => {
                let request =
                    build_delivery_request(&client, &url, &state.lock().webhooks.deliveries[index]);
                let status_code = request.send().await.map_or(0, |reply| reply.status().as_u16());
                state.lock().webhooks.deliveries[index].status_code = status_code;
            }
        }
    }
}

fn build_delivery_request(
    client: &reqwest::Client,
    url: &str,
    delivery: &Delivery,
) -> reqwest::RequestBuilder {
    let request = client.post(url).body(delivery.payload.to_string());
    delivery
        .build_headers()
        .into_iter()
        .fold(request, |request, (name, text)| request.header(name, text))
}
