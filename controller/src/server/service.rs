//! The main loop of `gridci serve`: serves requests while this controller is the leader, and
//! otherwise runs as a standby.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use super::error::ServerError;
use super::listener::{Listener, probe_address};
use super::tls::build_acceptor;
use super::{Config, Server};
use crate::auth::Authenticator;
use crate::storage::config::verify_blob_store;
use crate::storage::db::leadership::Term;
use crate::storage::tls::get_or_create_certificate;
use crate::storage::{ProcessLock, SERVE_OWNER, Storage, StorageError};

const STANDBY_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The parameters of `gridci serve`.
pub struct Service {
    pub data_directory: PathBuf,
    pub config: Config,
    pub address: SocketAddr,
    /// Enables TLS even on a loopback address.
    pub requires_tls: bool,
}

/// State that persists across leadership terms.
#[derive(Default)]
struct ServiceState {
    /// `None` until the startup checks have passed.
    process_lock: Option<Arc<ProcessLock>>,
    last_standby_reason: String,
}

impl Service {
    /// Runs until a fatal error. After a successful start, it retries while the database is
    /// unavailable.
    pub async fn run(mut self) -> Result<Infallible, ServerError> {
        self.config.validate()?;
        let mut state = ServiceState::default();
        loop {
            match self.serve_one_term(&mut state).await {
                Ok(()) => {}
                Err(ServerError::Storage(error)) if state.is_transient(&error) => {
                    state.wait_as_standby(error.to_string()).await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn serve_one_term(&mut self, state: &mut ServiceState) -> Result<(), ServerError> {
        let data_directory = self.data_directory.clone();
        let storage = Arc::new(spawn_blocking(move || Storage::open(&data_directory)).await??);
        let mut config = self.config.clone();
        if config.tls.is_none() && (self.requires_tls || !self.address.ip().is_loopback()) {
            config.tls = Some(storage.run_blocking(get_or_create_certificate).await?);
        }
        let tls = config.tls.as_ref().map(build_acceptor).transpose()?;
        let process_lock = match &state.process_lock {
            Some(process_lock) => process_lock.clone(),
            None => state.process_lock.insert(self.run_startup_checks(&storage).await?).clone(),
        };
        let term = state.wait_for_leadership(&storage).await?;
        let epoch = term.epoch;
        storage.run_blocking(move |storage| Ok(storage.blobs.begin_term(epoch)?)).await?;
        let heartbeat_task =
            AbortOnDropHandle::new(tokio::spawn(async move { term.run_heartbeat().await }));
        let listener = Listener::bind_tcp(self.address, tls).await?;
        let authenticator = Authenticator::new(storage.clone());
        let server =
            spawn_blocking(|| Server::new(storage, config, process_lock, authenticator)).await??;
        tracing::info!(
            "listening on {} with the data in {}",
            listener.get_url().unwrap_or_default(),
            self.data_directory.display()
        );
        tokio::select! {
            () = server.serve(listener) => {}
            error = heartbeat_task => tracing::warn!("lost the leadership: {}", error?),
        }
        Ok(())
    }

    /// Locks the data directory, and verifies the blob store and the address, so that a
    /// misconfigured standby fails at startup and not at failover.
    async fn run_startup_checks(
        &mut self,
        storage: &Arc<Storage>,
    ) -> Result<Arc<ProcessLock>, ServerError> {
        let process_lock =
            storage.run_blocking(|storage| storage.acquire_process_lock(SERVE_OWNER)).await?;
        verify_blob_store(storage).await?;
        self.address = probe_address(self.address)?;
        Ok(process_lock.into())
    }
}

impl ServiceState {
    fn is_transient(&self, error: &StorageError) -> bool {
        error.is_database_in_use() || (self.process_lock.is_some() && error.is_database_error())
    }

    async fn wait_for_leadership(&mut self, storage: &Arc<Storage>) -> Result<Term, StorageError> {
        loop {
            let term = storage.run_blocking(|storage| storage.database.try_acquire_leadership());
            if let Some(term) = term.await? {
                self.last_standby_reason.clear();
                return Ok(term);
            }
            self.wait_as_standby("another controller is the leader".into()).await;
        }
    }

    /// Logs `reason` if it has changed, and sleeps for one poll interval.
    async fn wait_as_standby(&mut self, reason: String) {
        if self.last_standby_reason != reason {
            tracing::info!("standing by: {reason}");
            self.last_standby_reason = reason;
        }
        tokio::time::sleep(STANDBY_POLL_INTERVAL).await;
    }
}
