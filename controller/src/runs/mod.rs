//! The services through which clients, runners and jobs operate on runs.
//!
//! Each service is a cloneable handle that contains only its dependencies. A service modifies the engine
//! by sending a request to the [`Writer`], whose queue the [`driver`] thread serves.

mod caches;
mod commands;
mod deletion;
mod driver;
mod events;
mod fleet;
mod jobs;
mod offline;
mod queries;
mod submissions;
mod watch;

use std::sync::Arc;

use chrono::TimeDelta;
use gridci_engine::EngineConfig;

pub use self::caches::{CacheError, RepositoryCaches};
pub use self::commands::{CommandError, Commands};
pub use self::deletion::RunDeletion;
use self::driver::{Driver, EngineLoader, OutputPublisher};
use self::events::RunEventBus;
use self::fleet::SessionRegistry;
pub use self::fleet::{Fleet, FleetError, FleetStatus, RunnerSessions, SessionError, enrol_runner};
use self::jobs::LeaseCache;
pub use self::jobs::{JobError, JobServices};
pub use self::offline::{
    find_last_scenario, import_run, load_scenario, save_simulation, suggest_tuning,
};
pub use self::queries::{QueryError, RunQueries};
pub use self::submissions::{Submissions, SubmitError};
use crate::auth::Authenticator;
use crate::github::{ChangedRuns, TrustRules};
use crate::launchers::ReconcileSignal;
use crate::storage::writer::{RequestQueue, Writer};
use crate::storage::{self, ProcessLock, Storage};

/// The settings of the services and of the engine.
pub struct Settings {
    pub engine: EngineConfig,
    /// The `github.server_url` of submitted runs.
    pub github_url: String,
    /// Maximum size of one artifact, in bytes.
    pub max_artifact_bytes: u64,
    /// Maximum total size of one repository's cache entries, in bytes.
    pub max_cache_bytes: u64,
    /// The time after its last use at which a cache entry expires.
    pub cache_idle_ttl: TimeDelta,
}

/// The components of the lower layers from which the services are built.
pub struct Dependencies {
    pub storage: Arc<Storage>,
    pub writer: Writer,
    pub process_lock: Arc<ProcessLock>,
    pub authenticator: Authenticator,
    pub changed_runs: ChangedRuns,
    /// `None` if the deployment is not connected to GitHub.
    pub trust_rules: Option<TrustRules>,
    pub launcher_signal: ReconcileSignal,
}

/// The handles of all services, which share one driver thread.
#[derive(Clone)]
pub struct Services {
    pub submissions: Submissions,
    pub commands: Commands,
    pub deletion: RunDeletion,
    pub queries: RunQueries,
    pub caches: RepositoryCaches,
    pub fleet: Fleet,
    pub sessions: RunnerSessions,
    pub jobs: JobServices,
}

impl Services {
    /// Loads the unfinished runs of the process lock's owner, spawns the driver thread that serves
    /// `queue`, and creates the services. Blocks on the database.
    pub fn start(
        queue: RequestQueue,
        dependencies: Dependencies,
        settings: Settings,
    ) -> storage::Result<Self> {
        let Dependencies {
            storage,
            writer,
            process_lock,
            authenticator,
            changed_runs,
            trust_rules,
            launcher_signal,
        } = dependencies;
        let event_bus = Arc::<RunEventBus>::default();
        let (registry, lease_cache) = (SessionRegistry::default(), LeaseCache::default());
        let loader = EngineLoader {
            storage: storage.clone(),
            owner: process_lock.name.clone(),
            config: settings.engine.clone(),
        };
        let publisher = OutputPublisher {
            storage: storage.clone(),
            event_bus: event_bus.clone(),
            registry: registry.clone(),
            lease_cache: lease_cache.clone(),
            changed_runs: changed_runs.clone(),
            launcher_signal: launcher_signal.clone(),
        };
        Driver::spawn(queue, loader, publisher)?;

        let owner = Arc::<str>::from(process_lock.name.as_str());
        Ok(Self {
            jobs: JobServices::new(
                &storage,
                &process_lock,
                &writer,
                lease_cache,
                &event_bus,
                &settings,
            ),
            submissions: Submissions {
                storage: storage.clone(),
                writer: writer.clone(),
                process_lock,
                github_url: settings.github_url.into(),
            },
            commands: Commands {
                storage: storage.clone(),
                writer: writer.clone(),
                owner: owner.clone(),
                trust_rules,
            },
            deletion: RunDeletion {
                storage: storage.clone(),
                writer: writer.clone(),
                changed_runs,
            },
            queries: RunQueries {
                storage: storage.clone(),
                writer: writer.clone(),
                event_bus,
                owner,
            },
            caches: RepositoryCaches { storage: storage.clone(), writer: writer.clone() },
            fleet: Fleet { storage, writer: writer.clone(), registry: registry.clone() },
            sessions: RunnerSessions { writer, authenticator, registry, launcher_signal },
        })
    }
}
