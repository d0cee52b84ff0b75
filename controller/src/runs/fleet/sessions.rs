//! Runner sessions. A session is a bidirectional stream that lasts while the runner is connected.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use gridci_proto::from_runner::Message;
use gridci_proto::{FromRunner, Hello, PROTOCOL_VERSION, RunnerId};
use tokio::sync::{Semaphore, mpsc};

use super::error::{CredentialMisuse, SessionError, UnsupportedRunner};
use super::identity::{assign_name, revoke_runner, validate_identity};
use super::registry::{SessionReceiver, SessionRegistry, SessionSender};
use crate::auth::{AuthError, Authenticator, Principal};
use crate::launchers::{self, ReconcileSignal};
use crate::storage;
use crate::storage::db::{launches, runner_names};
use crate::storage::writer::{EngineTransaction, Writer};

/// Interval at which a session's token is revalidated; bounds how long a session outlives a token
/// that has expired or was deleted without a revocation record.
const TOKEN_RECHECK_INTERVAL: Duration = Duration::from_secs(30);
/// Maximum messages of one runner that are queued for the engine. At the limit, reading from its
/// stream is suspended.
const MAX_PENDING_MESSAGES: usize = 256;
const MAX_GPUS: usize = gridci_lang::request::MAX_GPUS as usize;

/// Opens runner sessions, and passes their messages to the engine.
#[derive(Clone)]
pub struct RunnerSessions {
    pub(in crate::runs) writer: Writer,
    pub(in crate::runs) authenticator: Authenticator,
    pub(in crate::runs) registry: SessionRegistry,
    pub(in crate::runs) launcher_signal: ReconcileSignal,
}

/// One connection of a runner. Its methods run on the driver thread.
struct Session {
    runner_id: RunnerId,
    /// The name of the runner's launch, if a launcher started the runner.
    launch: Option<String>,
    has_persistent_name: bool,
    sender: SessionSender,
    registry: SessionRegistry,
}

impl RunnerSessions {
    /// Opens a session and returns the messages for the runner. `principal` and `token_digest`
    /// identify the runner's token. The session ends when `messages` ends.
    pub fn open_session(
        &self,
        principal: Principal,
        token_digest: String,
        first_message: Option<FromRunner>,
        messages: impl Stream<Item = FromRunner> + Send + 'static,
    ) -> Result<SessionReceiver, SessionError> {
        let hello = parse_hello(first_message)?;
        let runner_id = RunnerId::from(hello.runner_id.as_str());
        let launch = launches::get_launch_name(&principal).map(str::to_owned);
        match &principal.runner_id {
            None if launch.is_some() => Err(CredentialMisuse::LaunchTokenNotExchanged),
            Some(enrolled_id) if *enrolled_id != runner_id => Err(CredentialMisuse::OtherHost),
            _ => Ok(()),
        }?;
        let (sender, receiver) = mpsc::unbounded_channel();
        let session = Arc::new(Session {
            runner_id,
            launch,
            has_persistent_name: principal.runner_id.is_some() && !hello.is_ephemeral,
            sender,
            registry: self.registry.clone(),
        });
        // A spawned task registers and unregisters the session, because the caller can be cancelled
        // at any await point.
        tokio::spawn(self.clone().run_session(session, hello, token_digest, messages));
        Ok(receiver)
    }

    async fn run_session(
        self,
        session: Arc<Session>,
        hello: Hello,
        token_digest: String,
        messages: impl Stream<Item = FromRunner>,
    ) {
        let (name, is_launched) = (hello.name.clone(), session.launch.is_some());
        let new_session = session.clone();
        let connection =
            self.writer.call(move |transaction| new_session.connect(transaction, hello));
        if let Err(error) = connection.await {
            let _ = session.sender.send(Err(error.into()));
            return;
        }
        tracing::info!(runner = name, "runner connected");
        let mut messages = pin!(messages);
        let token_error = tokio::select! {
            () = self.forward_messages(&session, &mut messages) => None,
            error = self.wait_for_invalid_token(token_digest) => Some(error),
        };
        tracing::info!(runner = name, "runner disconnected");
        let disconnection =
            self.writer.call(move |transaction| session.disconnect(transaction, token_error));
        // The driver logs a failed commit, which closes every session.
        if let Err(error) = disconnection.await
            && !error.is_unavailable()
        {
            tracing::error!("cannot record the disconnection of runner {name}: {error}");
        }
        if is_launched {
            self.launcher_signal.notify();
        }
    }

    async fn forward_messages(
        &self,
        session: &Arc<Session>,
        mut messages: impl Stream<Item = FromRunner> + Unpin,
    ) {
        let permits = Arc::new(Semaphore::new(MAX_PENDING_MESSAGES));
        while let Some(message) = messages.next().await {
            let permit = permits.clone().acquire_owned().await;
            let session = session.clone();
            self.writer.send(move |transaction| {
                drop(permit);
                session.apply_message(transaction, message);
            });
        }
    }

    /// Returns the authentication error once the token whose SHA-256 is `digest` is invalid.
    async fn wait_for_invalid_token(&self, digest: String) -> AuthError {
        loop {
            tokio::time::sleep(TOKEN_RECHECK_INTERVAL).await;
            match self.authenticator.authenticate(digest.clone()).await {
                Ok(_) => {}
                Err(AuthError::Storage(error)) => {
                    tracing::error!("cannot revalidate a runner's token: {error}");
                }
                Err(error) => return error,
            }
        }
    }
}

impl Session {
    fn connect(&self, transaction: &mut EngineTransaction, hello: Hello) -> storage::Result<()> {
        let name = assign_name(transaction, &hello, self.has_persistent_name)?;
        transaction.engine.fleet_mut().connect_runner(&Hello { name, ..hello });
        self.registry.register(self.runner_id.clone(), self.sender.clone());
        match &self.launch {
            Some(launch) => {
                launchers::handle_runner_connection(transaction, launch, &self.runner_id)
            }
            None => Ok(()),
        }
    }

    fn apply_message(&self, transaction: &mut EngineTransaction, message: FromRunner) {
        let (engine, runner_id) = (&mut transaction.engine, &self.runner_id);
        match message.message.filter(|_| self.is_current()) {
            Some(Message::Report(report)) => engine.apply_report(runner_id, *report),
            Some(Message::Draining(_)) => engine.fleet_mut().drain_runner(runner_id),
            Some(Message::PauseReason(reason)) => {
                engine.fleet_mut().pause_runner(runner_id, reason)
            }
            _ => {}
        }
    }

    /// Ends the session. With a `token_error`, the runner also loses its name and its leases.
    fn disconnect(
        &self,
        transaction: &mut EngineTransaction,
        token_error: Option<AuthError>,
    ) -> storage::Result<()> {
        if !self.is_current() {
            return Ok(());
        }
        if let Some(error) = token_error {
            let _ = self.sender.send(Err(SessionError::Auth(error)));
            let reason = "no longer has a valid token";
            return revoke_runner(transaction, &self.registry, &self.runner_id, reason);
        }
        runner_names::record_disconnection(transaction.db, &self.runner_id, transaction.now)?;
        self.registry.unregister(&self.runner_id);
        transaction.engine.fleet_mut().disconnect_runner(&self.runner_id);
        Ok(())
    }

    fn is_current(&self) -> bool {
        self.registry.is_current(&self.runner_id, &self.sender)
    }
}

fn parse_hello(first_message: Option<FromRunner>) -> Result<Hello, SessionError> {
    let Some(FromRunner { message: Some(Message::Hello(hello)) }) = first_message else {
        return Err(SessionError::MissingHello);
    };
    if hello.protocol_version != PROTOCOL_VERSION {
        return Err(UnsupportedRunner::ProtocolVersion(hello.protocol_version).into());
    }
    if hello.hardware.as_ref().is_some_and(|hardware| hardware.gpus.len() > MAX_GPUS) {
        return Err(UnsupportedRunner::TooManyGpus { max_count: MAX_GPUS }.into());
    }
    validate_identity(&hello.runner_id, &hello.name)?;
    Ok(*hello)
}
