//! The GitHub integration: starts runs from GitHub's events, and publishes their results as checks.
//!
//! ```text
//! webhook, poll, schedule -> inbox -> event handler -> run starter -> triggers -> check publisher
//! ```
//!
//! Each background task is a loop over state in the database, so a restart loses no events.

mod actions_import;
mod checks;
mod client;
mod clock;
mod connection;
mod credentials;
mod error;
mod events;
mod inbox;
mod job_tokens;
mod mirror;
mod repositories;
mod settings;
mod setup;
mod sign_in;
mod wiring;

use std::sync::Arc;

use tokio::task::JoinSet;

use crate::storage::Storage;
use crate::storage::writer::Writer;
pub use actions_import::{ImportedJob, read_actions_run};
pub use checks::ChangedRuns;
use checks::Publisher;
pub use clock::Clock;
pub use connection::GitHubConnection;
use credentials::Credentials;
pub use error::{GitHubError, SetupError};
pub use events::{
    Approvals, CommandError, Dispatcher, RunCommands, TrustRules, WebhookError, WebhookReceiver,
};
use events::{InboxWorker, Poller};
use job_tokens::TokenRevoker;
pub use job_tokens::{JobTokenError, JobTokens};
pub use repositories::Repositories;
pub use settings::{GitHubConfig, Settings, SettingsError};
pub use setup::{AppSetup, store_token};
pub use sign_in::{CALLBACK_PATH, SignIn};
use wiring::Wiring;

/// The components of a connection to GitHub. The public fields serve requests, and
/// [`start`](Self::start) runs the others in the background.
pub struct GitHub {
    pub approvals: Approvals,
    pub dispatcher: Dispatcher,
    pub job_tokens: JobTokens,
    pub repositories: Repositories,
    pub sign_in: SignIn,
    pub trust_rules: TrustRules,
    pub webhooks: WebhookReceiver,
    server_url: String,
    public_url: Option<String>,
    inbox_worker: Arc<InboxWorker>,
    poller: Arc<Poller>,
    publisher: Arc<Publisher>,
    token_revoker: Arc<TokenRevoker>,
}

impl GitHub {
    /// Loads the credentials and creates the components. Returns `None` if `storage` has no
    /// credentials. Blocks on the database.
    pub fn open(
        storage: Arc<Storage>,
        writer: Writer,
        changed_runs: ChangedRuns,
        config: GitHubConfig,
        clock: Clock,
    ) -> Result<Option<Self>, SetupError> {
        let Some(credentials) = Credentials::load(&storage)? else { return Ok(None) };
        let wiring = Wiring::new(credentials, config, storage, writer, clock)?;
        Ok(Some(wiring.build_components(changed_runs)))
    }

    /// Returns `public-url` from the config, or else the URL stored by `gridci github setup`.
    pub fn public_url(&self) -> Option<&str> {
        self.public_url.as_deref()
    }

    /// Spawns the background tasks. They run until the returned `JoinSet` is dropped.
    pub fn start(&self, commands: impl RunCommands) -> JoinSet<()> {
        tracing::info!(
            "receiving events of {} from {}",
            self.repositories.allowed_patterns().join(", "),
            self.server_url
        );
        let mut tasks = JoinSet::new();
        tasks.spawn(self.inbox_worker.clone().run(Arc::new(commands)));
        tasks.spawn(self.poller.clone().run());
        tasks.spawn(self.token_revoker.clone().run());
        tasks.spawn(self.publisher.clone().run());
        tasks
    }
}
