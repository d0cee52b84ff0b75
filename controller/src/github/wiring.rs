//! Constructs the components of the GitHub integration from the resources that they share.

use std::sync::Arc;

use gridci_engine::submission::GITHUB_COM;
use tokio::sync::Notify;

use super::GitHub;
use super::checks::{ChangedRuns, CheckSender, DesiredCheckBuilder, Publisher};
use super::client::Client;
use super::clock::Clock;
use super::credentials::Credentials;
use super::error::SetupError;
use super::events::{
    Approvals, CheckActionHandler, DeliveryLogPoller, Dispatcher, EventHandler, InboxWorker,
    Poller, PullRequestHandler, RepositoryPoller, RunBuilder, RunStarter, Scheduler, TrustRules,
    WebhookReceiver,
};
use super::inbox::Inbox;
use super::job_tokens::{JobTokens, TokenRevoker};
use super::mirror::Mirrors;
use super::repositories::Repositories;
use super::settings::{GitHubConfig, Settings};
use super::sign_in::SignIn;
use crate::storage::Storage;
use crate::storage::writer::Writer;

/// All state that components share in memory. The components store only handles to it, so
/// a `build_*` method may be called more than once.
pub struct Wiring {
    credentials: Credentials,
    settings: Arc<Settings>,
    public_url: Option<String>,
    client: Client,
    repositories: Repositories,
    inbox: Inbox,
    trigger_signal: Arc<Notify>,
    revocation_signal: Arc<Notify>,
    storage: Arc<Storage>,
    writer: Writer,
    clock: Clock,
}

impl Wiring {
    /// Values in `config` override those stored in `credentials`.
    pub fn new(
        credentials: Credentials,
        config: GitHubConfig,
        storage: Arc<Storage>,
        writer: Writer,
        clock: Clock,
    ) -> Result<Self, SetupError> {
        let GitHubConfig { server_url, public_url, mut settings } = config;
        let server_url = server_url.trim_end_matches('/');
        if server_url != GITHUB_COM && server_url != credentials.server {
            return Err(SetupError::ServerMismatch {
                configured_url: server_url.to_owned(),
                connected_url: credentials.server,
            });
        }
        if settings.repositories.is_empty() {
            settings.repositories.clone_from(&credentials.repositories);
        }
        let public_url = public_url.as_ref().or(credentials.public_url.as_ref());
        let client = credentials.create_client(clock.clone())?;
        Ok(Self {
            public_url: public_url.map(|url| url.trim_end_matches('/').to_owned()),
            repositories: Repositories::new(
                client.clone(),
                settings.repositories.clone(),
                clock.clone(),
            ),
            inbox: Inbox::new(writer.clone()),
            trigger_signal: Arc::default(),
            revocation_signal: Arc::default(),
            settings: settings.into(),
            credentials,
            client,
            storage,
            writer,
            clock,
        })
    }

    pub fn build_components(self, changed_runs: ChangedRuns) -> GitHub {
        GitHub {
            approvals: self.build_approvals(),
            dispatcher: Dispatcher {
                mirrors: self.build_mirrors(),
                run_starter: self.build_run_starter(),
            },
            job_tokens: self.build_job_tokens(),
            sign_in: self.build_sign_in(),
            trust_rules: self.build_trust_rules(),
            webhooks: self.build_webhook_receiver(),
            inbox_worker: self.build_inbox_worker().into(),
            poller: self.build_poller().into(),
            publisher: self.build_publisher(changed_runs).into(),
            token_revoker: self.build_token_revoker().into(),
            repositories: self.repositories,
            server_url: self.credentials.server,
            public_url: self.public_url,
        }
    }

    fn build_mirrors(&self) -> Mirrors {
        Mirrors {
            server_url: self.credentials.server.clone(),
            repositories: self.repositories.clone(),
            storage: self.storage.clone(),
        }
    }

    fn build_trust_rules(&self) -> TrustRules {
        TrustRules { settings: self.settings.clone(), has_token: self.client.is_app() }
    }

    fn build_run_starter(&self) -> Arc<RunStarter> {
        let builder = RunBuilder {
            server_url: self.credentials.server.clone(),
            trust_rules: self.build_trust_rules(),
            repositories: self.repositories.clone(),
            storage: self.storage.clone(),
            clock: self.clock.clone(),
        };
        Arc::new(RunStarter {
            builder,
            settings: self.settings.clone(),
            trigger_signal: self.trigger_signal.clone(),
            storage: self.storage.clone(),
            writer: self.writer.clone(),
        })
    }

    fn build_approvals(&self) -> Approvals {
        Approvals {
            check_name: self.settings.format_check_name("approval"),
            inbox: self.inbox.clone(),
            trigger_signal: self.trigger_signal.clone(),
            storage: self.storage.clone(),
            writer: self.writer.clone(),
            clock: self.clock.clone(),
        }
    }

    fn build_webhook_receiver(&self) -> WebhookReceiver {
        WebhookReceiver {
            secret: self.credentials.app.as_ref().and_then(|app| app.webhook_secret.clone()),
            app: self.credentials.get_app_identity(),
            repositories: self.repositories.clone(),
            inbox: self.inbox.clone(),
            clock: self.clock.clone(),
        }
    }

    fn build_inbox_worker(&self) -> InboxWorker {
        let (app, run_starter) = (self.credentials.get_app_identity(), self.build_run_starter());
        let check_actions = CheckActionHandler {
            app: app.clone(),
            approvals: self.build_approvals(),
            repositories: self.repositories.clone(),
            storage: self.storage.clone(),
        };
        let pull_requests = PullRequestHandler {
            app: app.clone(),
            approvals: self.build_approvals(),
            run_starter: run_starter.clone(),
            settings: self.settings.clone(),
            writer: self.writer.clone(),
        };
        let handler = EventHandler {
            check_actions,
            pull_requests,
            app,
            run_starter,
            mirrors: self.build_mirrors(),
            settings: self.settings.clone(),
            writer: self.writer.clone(),
        };
        InboxWorker {
            handler,
            inbox: self.inbox.clone(),
            storage: self.storage.clone(),
            writer: self.writer.clone(),
            clock: self.clock.clone(),
        }
    }

    fn build_poller(&self) -> Poller {
        let has_webhook = self.credentials.has_webhook();
        let delivery_log = has_webhook.then(|| DeliveryLogPoller {
            webhooks: self.build_webhook_receiver(),
            client: self.client.clone(),
            storage: self.storage.clone(),
            writer: self.writer.clone(),
            clock: self.clock.clone(),
        });
        let scheduler = Scheduler {
            settings: self.settings.clone(),
            inbox: self.inbox.clone(),
            storage: self.storage.clone(),
            writer: self.writer.clone(),
            clock: self.clock.clone(),
        };
        let repository_poller = RepositoryPoller {
            has_webhook,
            scheduler,
            mirrors: self.build_mirrors(),
            inbox: self.inbox.clone(),
            storage: self.storage.clone(),
            writer: self.writer.clone(),
            clock: self.clock.clone(),
        };
        Poller {
            interval: self.settings.poll_interval,
            delivery_log,
            repository_poller,
            repositories: self.repositories.clone(),
            writer: self.writer.clone(),
            clock: self.clock.clone(),
        }
    }

    fn build_publisher(&self, changed_runs: ChangedRuns) -> Publisher {
        let has_check_runs = self.client.is_app();
        let builder = DesiredCheckBuilder {
            has_check_runs,
            settings: self.settings.clone(),
            public_url: self.public_url.clone(),
        };
        let sender = CheckSender {
            has_check_runs,
            storage: self.storage.clone(),
            writer: self.writer.clone(),
            clock: self.clock.clone(),
        };
        Publisher {
            builder: builder.into(),
            sender,
            changed_runs,
            repositories: self.repositories.clone(),
            inbox: self.inbox.clone(),
            trigger_signal: self.trigger_signal.clone(),
            revocation_signal: self.revocation_signal.clone(),
            storage: self.storage.clone(),
            writer: self.writer.clone(),
            clock: self.clock.clone(),
        }
    }

    fn build_job_tokens(&self) -> JobTokens {
        JobTokens {
            is_read_only: self.settings.is_shadow_mode,
            client: self.client.clone(),
            repositories: self.repositories.clone(),
            revocation_signal: self.revocation_signal.clone(),
            storage: self.storage.clone(),
            writer: self.writer.clone(),
            clock: self.clock.clone(),
        }
    }

    fn build_token_revoker(&self) -> TokenRevoker {
        TokenRevoker {
            signal: self.revocation_signal.clone(),
            client: self.client.clone(),
            storage: self.storage.clone(),
            writer: self.writer.clone(),
            clock: self.clock.clone(),
        }
    }

    fn build_sign_in(&self) -> SignIn {
        SignIn {
            server_url: self.credentials.server.clone(),
            app: self.credentials.app.clone().map(Arc::new),
            public_url: self.public_url.clone(),
            client: self.client.clone(),
            repositories: self.repositories.clone(),
            clock: self.clock.clone(),
        }
    }
}
