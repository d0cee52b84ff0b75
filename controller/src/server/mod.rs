//! Constructs the controller's services from its configuration, starts its background tasks and
//! serves its API.

mod config;
mod connection;
mod error;
mod limits;
mod listener;
mod service;
mod tls;

use std::path::Path;
use std::sync::Arc;

use gridci_common::generate_random_hex;
use tokio::task::JoinSet;

use crate::api::{self, ApiState};
use crate::auth::Authenticator;
use crate::github::{ChangedRuns, GitHub};
use crate::launchers::{ReconcileSignal, spawn_launchers};
use crate::runs::{Dependencies, Services};
use crate::storage::config::StorageConfig;
use crate::storage::retention::Retention;
use crate::storage::{ProcessLock, SERVE_OWNER, Storage, writer};
pub use config::Config;
use error::ServerError;
use limits::RequestLimiter;
pub use listener::Listener;
pub use service::Service;

/// A controller whose engine is loaded, and which is ready to serve requests.
pub struct Server {
    state: Arc<ApiState>,
    config: Config,
    process_lock: Arc<ProcessLock>,
    launcher_signal: ReconcileSignal,
}

impl Server {
    /// Creates the server for `gridci run`. Also returns a client token and a runner token.
    pub fn new_private(
        data_directory: &Path,
        config: Config,
        actor: &str,
    ) -> Result<(Self, String, String), ServerError> {
        let (authenticator, client_token, runner_token) = Authenticator::new_private(actor)?;
        // Ignore the storage environment variables, which apply only to `serve`.
        let storage_config = StorageConfig::from_file(data_directory)?;
        if !storage_config.is_local() {
            return Err(ServerError::RemoteStorage { directory: data_directory.to_owned() });
        }
        let storage = Storage::open_with(data_directory, storage_config)?;
        let process_lock = storage.acquire_process_lock(&generate_random_hex::<8>()?)?;
        let server = Self::new(storage.into(), config, process_lock.into(), authenticator)?;
        Ok((server, client_token, runner_token))
    }

    /// Creates the server and resumes the unfinished runs of the owner of `process_lock`.
    fn new(
        storage: Arc<Storage>,
        config: Config,
        process_lock: Arc<ProcessLock>,
        authenticator: Authenticator,
    ) -> Result<Self, ServerError> {
        let is_private = process_lock.name != SERVE_OWNER;
        let (writer, request_queue) = writer::create_channel();
        let (changed_runs, launcher_signal) = (ChangedRuns::default(), ReconcileSignal::default());
        let github = if is_private {
            None
        } else {
            let (github_config, clock) = (config.to_github_config(), Arc::new(gridci_common::now));
            GitHub::open(
                storage.clone(),
                writer.clone(),
                changed_runs.clone(),
                github_config,
                clock,
            )?
        };
        let dependencies = Dependencies {
            storage: storage.clone(),
            writer: writer.clone(),
            process_lock: process_lock.clone(),
            authenticator: authenticator.clone(),
            changed_runs,
            trust_rules: github.as_ref().map(|github| github.trust_rules.clone()),
            launcher_signal: launcher_signal.clone(),
        };
        let services =
            Services::start(request_queue, dependencies, config.to_run_settings(is_private))?;
        let settings = config.to_api_settings(
            github.as_ref().and_then(GitHub::public_url),
            &process_lock.scratch_directory,
        );
        let state = ApiState { settings, storage, writer, authenticator, services, github };
        Ok(Self { state: state.into(), config, process_lock, launcher_signal })
    }

    /// Returns this process's private scratch directory. After a crash, the next process that opens
    /// the data directory removes it.
    pub fn scratch_directory(&self) -> &Path {
        &self.process_lock.scratch_directory
    }

    /// Serves until the future is dropped. No graceful shutdown is needed, because all durable
    /// state is already committed.
    pub async fn serve(self, listener: Listener) {
        let Self { state, config, .. } = &self;
        let _github_tasks =
            state.github.as_ref().map(|github| github.start(state.services.commands.clone()));
        let _maintenance_tasks =
            (self.process_lock.name == SERVE_OWNER).then(|| self.spawn_maintenance_tasks());
        let _launcher_task = spawn_launchers(
            &config.launchers,
            config.public_url.as_deref(),
            state.storage.clone(),
            state.writer.clone(),
            self.launcher_signal.clone(),
        );
        let limiter =
            RequestLimiter::new(&config.limits, state.storage.clone(), state.authenticator.clone());
        let router = api::build_router(state, |router, route| limiter.wrap_router(router, route));
        listener.serve(router, &config.limits).await;
    }

    /// Spawns the retention and runner revocation loops, which run until the result is dropped.
    fn spawn_maintenance_tasks(&self) -> JoinSet<()> {
        let retention = Retention {
            storage: self.state.storage.clone(),
            writer: self.state.writer.clone(),
            config: self.config.retention.clone(),
            scratch_directory: self.scratch_directory().to_owned(),
        };
        let mut tasks = JoinSet::new();
        tasks.spawn(retention.run());
        tasks.spawn(self.state.services.fleet.clone().run_revocation_loop());
        tasks
    }
}
