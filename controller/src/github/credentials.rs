//! The deployment's GitHub credentials and server URL, stored encrypted.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::client::apps::App;
use super::client::{ApiError, Client};
use super::clock::Clock;
use crate::storage::db::audit;
use crate::storage::db::github::{get_state, set_state};
use crate::storage::{Result, Storage};

const STATE_KEY: &str = "credentials";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Credentials {
    pub server: String,
    pub repositories: Vec<String>,
    /// The controller's public URL. If set, the App sends its webhooks to this URL.
    pub public_url: Option<String>,
    pub app: Option<App>,
    /// The personal access token, used if `app` is `None`.
    pub token: String,
}

/// Recognizes the App in event payloads. Matches nothing if the deployment has no App.
#[derive(Clone)]
pub struct AppIdentity {
    id: Option<u64>,
    bot_login: Option<String>,
}

impl AppIdentity {
    pub fn has_id(&self, id: u64) -> bool {
        self.id == Some(id)
    }

    /// Returns true if `login` is the App's bot user, which is the actor of requests made with a
    /// job's `GITHUB_TOKEN`.
    pub fn is_bot(&self, login: &str) -> bool {
        self.bot_login.as_deref() == Some(login)
    }
}

impl Credentials {
    pub fn load(storage: &Storage) -> Result<Option<Self>> {
        let ciphertext: Option<String> = storage.database.read(|db| get_state(db, STATE_KEY))?;
        ciphertext
            .map(|ciphertext| {
                Ok(serde_json::from_slice(&storage.keys.open(STATE_KEY.as_bytes(), &ciphertext)?)?)
            })
            .transpose()
    }

    /// Replaces the stored credentials. The stored repositories are retained if `server` is
    /// unchanged. Returns the connected repositories.
    pub fn connect(mut self, storage: &Storage) -> Result<Vec<String>> {
        if let Some(stored_credentials) = Self::load(storage)?
            .filter(|stored_credentials| stored_credentials.server == self.server)
        {
            let new_patterns =
                std::mem::replace(&mut self.repositories, stored_credentials.repositories);
            self.add_repositories(new_patterns);
        }
        self.save(storage, "github.connect")?;
        Ok(self.repositories)
    }

    pub fn add_repositories(&mut self, patterns: Vec<String>) {
        let combined_patterns = std::mem::take(&mut self.repositories).into_iter().chain(patterns);
        self.repositories = combined_patterns.unique_by(|pattern| pattern.to_lowercase()).collect();
    }

    pub fn save(&self, storage: &Storage, audit_action: &'static str) -> Result<()> {
        let ciphertext = storage.keys.seal(STATE_KEY.as_bytes(), serde_json::to_vec(self)?)?;
        let identity =
            self.app.as_ref().map_or("a token".into(), |app| format!("the App {}", app.slug));
        let subject = format!("{identity} on {} for {}", self.server, self.repositories.join(", "));
        storage.database.write(|db| {
            set_state(db, STATE_KEY, ciphertext)?;
            audit::record_entry(
                db,
                &audit::get_shell_user(),
                audit_action,
                &subject,
                gridci_common::now(),
            )
        })
    }

    pub fn create_client(&self, clock: Clock) -> Result<Client, ApiError> {
        let client = Client::new(&self.server, clock)?;
        match &self.app {
            Some(app) => client.with_app(app.id, &app.pem),
            None => Ok(client.with_user_token(&self.token)),
        }
    }

    pub fn get_app_identity(&self) -> AppIdentity {
        let app = self.app.as_ref();
        AppIdentity {
            id: app.map(|app| app.id),
            bot_login: app.map(|app| format!("{}[bot]", app.slug)),
        }
    }

    pub fn has_webhook(&self) -> bool {
        self.app.is_some() && self.public_url.is_some()
    }
}
