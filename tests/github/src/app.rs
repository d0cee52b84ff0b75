//! The GitHub App: its private key and its registration from a manifest.

use std::process::Command;
use std::sync::LazyLock;

use aws_lc_rs::signature::{KeyPair, RSA_PKCS1_2048_8192_SHA256, RsaKeyPair, UnparsedPublicKey};
use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use reqwest::Url;
use serde_json::{Value, json};

use crate::GitHub;
use crate::auth::{AccessLevel, Permissions, parse_permissions};
use crate::http::{
    HandlerResult, Reply, Request, enforce_rule, get_array, get_form_field, get_string,
};
use crate::state::{MAINTAINER, ServerState, generate_random_hex, render_user};

#[derive(Clone, Debug)]
pub struct App {
    pub id: u64,
    pub slug: String,
    pub pem: String,
    pub webhook_secret: String,
    pub client_id: String,
    pub client_secret: String,
}

pub struct Manifest {
    pub fields: Value,
    pub submitted_ms: i64,
}

pub struct Registration {
    pub app: App,
    pub permissions: Permissions,
    /// The subscribed events. `None` subscribes to all events.
    events: Option<Vec<Value>>,
}

static PRIVATE_KEY_PEM: LazyLock<String> = LazyLock::new(|| {
    let output = Command::new("openssl").args(["genrsa", "-traditional", "2048"]).output();
    let output = output.expect("openssl is installed");
    assert!(output.status.success(), "openssl: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).expect("the PEM is valid UTF-8")
});

pub static KEY_PAIR: LazyLock<RsaKeyPair> = LazyLock::new(|| {
    let base64_der = PRIVATE_KEY_PEM.lines().filter(|line| !line.starts_with("-----")).join("");
    let der = BASE64_STANDARD.decode(base64_der).expect("the PEM body is valid base64");
    RsaKeyPair::from_der(&der).expect("a PKCS#1 key")
});

pub fn is_signature_valid(message: &[u8], signature: &[u8]) -> bool {
    let key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, KEY_PAIR.public_key().as_ref());
    key.verify(message, signature).is_ok()
}

impl GitHub {
    /// Registers the App without the manifest flow and subscribes it to every event.
    pub fn create_app(&self) -> App {
        let manifest = json!({
            "name": "gridci",
            "default_permissions": {
                "checks": "write",
                "statuses": "write",
                "contents": "write",
                "issues": "write",
                "pull_requests": "write",
                "merge_queues": "read",
            },
        });
        let mut state = self.lock_state();
        let registration = state.register_app(&manifest);
        registration.events = None;
        registration.app.clone()
    }

    pub fn get_app(&self) -> App {
        self.lock_state().registration().app.clone()
    }
}

impl ServerState {
    pub fn registration(&self) -> &Registration {
        self.registration.as_ref().expect("the App has been created")
    }

    pub fn register_app(&mut self, manifest: &Value) -> &mut Registration {
        assert!(self.registration.is_none(), "the fake supports only one App");
        let hook = &manifest["hook_attributes"];
        if let Some(url) = hook["url"].as_str().filter(|_| hook["active"] != false) {
            self.webhooks.url = Some(url.to_owned());
        }
        let name = manifest["name"].as_str().unwrap_or("app").to_lowercase();
        let words = name.split(|character: char| !character.is_ascii_alphanumeric());
        let app = App {
            id: self.next_id(),
            slug: words.filter(|word| !word.is_empty()).join("-"),
            pem: PRIVATE_KEY_PEM.clone(),
            webhook_secret: generate_random_hex(20),
            client_id: format!("Iv23{}", generate_random_hex(8)),
            client_secret: generate_random_hex(20),
        };
        self.registration.insert(Registration {
            app,
            permissions: parse_permissions(&manifest["default_permissions"]),
            events: Some(get_array(&manifest["default_events"]).to_vec()),
        })
    }

    pub fn render_app(&self) -> Value {
        let Registration { app, permissions, events } = self.registration();
        json!({
            "id": app.id,
            "slug": app.slug,
            "name": app.slug,
            "node_id": format!("A_{}", app.id),
            "owner": render_user(MAINTAINER),
            "client_id": app.client_id,
            "external_url": self.url,
            "html_url": format!("{}/github-apps/{}", self.url, app.slug),
            "permissions": permissions,
            "events": events.as_deref().unwrap_or_default(),
        })
    }

    pub fn get_bot_login(&self) -> String {
        format!("{}[bot]", self.registration().app.slug)
    }
}

impl Registration {
    pub fn is_subscribed_to(&self, event: &str) -> bool {
        let is_implied_by_checks = matches!(event, "check_run" | "check_suite")
            && AccessLevel::from_permissions(&self.permissions, "checks") >= AccessLevel::Write;
        is_implied_by_checks
            || self.events.as_ref().is_none_or(|events| events.contains(&json!(event)))
    }
}

/// Handles the browser request of the manifest flow, and confirms it immediately on the user's
/// behalf.
pub fn submit_manifest(state: &mut ServerState, request: &Request) -> HandlerResult {
    enforce_rule(request.method == "POST", "the method must be POST")?;
    let fields: Value = get_form_field(&request.body, "manifest")
        .and_then(|manifest| serde_json::from_str(&manifest).ok())
        .ok_or_else(|| Reply::violation(422, "the form field `manifest` must contain JSON"))?;
    enforce_rule(fields["url"].is_string(), "the manifest must contain `url`")?;
    let hook = &fields["hook_attributes"];
    enforce_rule(
        hook.is_null() || hook["url"].is_string(),
        "`hook_attributes` must contain `url`",
    )?;
    let mut redirect = Url::parse(get_string(&fields["redirect_url"]))
        .map_err(|_| Reply::violation(422, "`redirect_url` must be a valid URL"))?;
    let code = generate_random_hex(20);
    let oauth_state =
        request.get_query_parameter("state").map(|oauth_state| ("state", oauth_state));
    redirect.query_pairs_mut().append_pair("code", &code).extend_pairs(oauth_state);
    let submitted_ms = state.clock.now_ms();
    state.manifests.insert(code, Manifest { fields, submitted_ms });
    Ok(Reply::empty(302).with_header("location", redirect))
}
