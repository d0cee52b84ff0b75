//! Performs one launcher's cluster operations: listing, starting and removing jobs.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use gridci_common::{compute_sha256, generate_random_hex, now};
use gridci_engine::LaunchRequirements;
use gridci_transport::Address;
use tokio::time::Instant;

use super::backend::{Backend, ClusterJobStatuses, LaunchSpec};
use super::error::{BackendError, InvalidSetting, StartError};
use super::kubernetes::Kubernetes;
use super::plan::{LauncherPlan, TOKEN_LIFETIME};
use super::settings::Settings;
use crate::auth::{Role, generate_pinned_token};
use crate::storage::db::launches::{self, Launch};
use crate::storage::writer::Writer;
use crate::storage::{self, Storage, StorageError};

/// While a launch is being watched, the interval between listings doubles from the minimum to the
/// maximum. It is reset when a new launch is watched.
const MIN_POLL_INTERVAL: Duration = Duration::from_secs(2);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(30);
/// Interval between listings while no launch is being watched.
const IDLE_POLL_INTERVAL: Duration = Duration::from_secs(15 * 60);
/// Added to the job's time limit, for the runner to connect before the job and to upload the
/// remaining log after it.
const TIME_LIMIT_MARGIN: Duration = Duration::from_secs(10 * 60);

pub struct Launcher {
    pub settings: Settings,
    backend: Backend,
    url: String,
    /// Prefix of the launch names, unique to this deployment and launcher.
    prefix: String,
    pub next_poll_at: Instant,
    poll_interval: Duration,
    watched_launches: BTreeSet<String>,
}

/// A launch whose start returned an error. The cluster job may exist nevertheless.
pub struct StartFailure {
    pub launch: Launch,
    pub error: StartError,
}

/// Stores new launches together with their tokens.
pub struct LaunchStore {
    pub storage: Arc<Storage>,
    pub writer: Writer,
}

impl LaunchStore {
    /// Inserts `launch`, and returns the token with which its runner enrols.
    async fn insert_launch(&self, launch: Launch) -> storage::Result<String> {
        let generation =
            self.storage.run_blocking(|storage| generate_pinned_token(storage, Role::Runner));
        let token = generation.await?;
        let digest = compute_sha256(token.as_bytes());
        self.writer
            .call(move |transaction| launches::insert(transaction.db, &launch, &digest))
            .await?;
        Ok(token)
    }
}

impl Launcher {
    /// Validates `settings` and creates the launcher. `public_url` is the default for its `url`.
    pub fn open(
        settings: &Settings,
        public_url: Option<&str>,
        deployment_id: &str,
    ) -> Result<Self, InvalidSetting> {
        settings.validate()?;
        let url = settings.url.as_deref().or(public_url).ok_or(InvalidSetting::MissingUrl)?;
        Address::from_urls(url, None, "")?;
        let launcher_id =
            compute_sha256(format!("{deployment_id} {}", settings.name).as_bytes())[..8].to_owned();
        let backend = match (&settings.slurm, &settings.kubernetes) {
            (Some(slurm), None) => slurm.validate().map(|()| Backend::Slurm(slurm.clone()))?,
            (None, Some(kubernetes)) => {
                Backend::Kubernetes(Kubernetes::open(kubernetes, &launcher_id)?.into())
            }
            _ => return Err(InvalidSetting::BackendCount),
        };
        Ok(Self {
            prefix: format!("gridci-{}-{launcher_id}-", settings.name),
            settings: settings.clone(),
            backend,
            url: url.to_owned(),
            next_poll_at: Instant::now(),
            poll_interval: MIN_POLL_INTERVAL,
            watched_launches: BTreeSet::new(),
        })
    }

    /// Lists this launcher's cluster jobs, or returns `None` before `next_poll_at`.
    pub async fn poll_jobs(&mut self) -> Option<Result<ClusterJobStatuses, BackendError>> {
        if Instant::now() < self.next_poll_at {
            return None;
        }
        let mut listing = self.backend.list_jobs().await;
        if let Ok(statuses) = &mut listing {
            statuses.retain(|name, _| name.starts_with(&self.prefix));
        }
        self.poll_interval = MAX_POLL_INTERVAL.min(2 * self.poll_interval);
        self.next_poll_at =
            Instant::now() + if listing.is_ok() { IDLE_POLL_INTERVAL } else { self.poll_interval };
        Some(listing)
    }

    /// Removes and starts the cluster jobs of `plan`, and schedules the next listing. After a
    /// failed start, the remaining starts with the same requirements are skipped.
    pub async fn apply_plan(
        &mut self,
        plan: LauncherPlan,
        store: &LaunchStore,
    ) -> Vec<StartFailure> {
        let mut failures = Vec::<StartFailure>::new();
        let mut watched_launches = plan.watched_launches;
        for name in plan.removals {
            let remove_result = self.backend.remove_job(&name).await;
            watched_launches.insert(name);
            if let Err(error) = remove_result {
                // The next listing returns the remaining jobs, so their removal is retried.
                tracing::warn!("launcher {}: {error}", self.settings.name);
                break;
            }
        }
        for requirements in plan.starts {
            let key = requirements.to_key();
            if failures.iter().any(|failure| failure.launch.requirements_key == key) {
                continue;
            }
            let mut launch = Launch {
                launcher: self.settings.name.clone(),
                requirements_key: key,
                ..Launch::default()
            };
            let start_result = self.start_runner(&mut launch, &requirements, store).await;
            watched_launches.insert(launch.name.clone());
            if let Err(error) = start_result {
                failures.push(StartFailure { launch, error });
            }
        }
        if !watched_launches.is_subset(&self.watched_launches) {
            self.poll_interval = MIN_POLL_INTERVAL;
        }
        if !watched_launches.is_empty() {
            self.next_poll_at = self.next_poll_at.min(Instant::now() + self.poll_interval);
        }
        self.watched_launches = watched_launches;
        failures
    }

    /// Starts a runner. The database row is inserted first, so that every job in the cluster can be
    /// matched to a row by name.
    async fn start_runner(
        &self,
        launch: &mut Launch,
        requirements: &LaunchRequirements,
        store: &LaunchStore,
    ) -> Result<(), StartError> {
        let suffix = generate_random_hex::<4>().map_err(StorageError::from)?;
        launch.name = format!("{}{suffix}", self.prefix);
        launch.created_at = now();
        launch.token_expires_at = Some(launch.created_at + TOKEN_LIFETIME);
        let token = store.insert_launch(launch.clone()).await?;
        self.backend.start_job(&self.build_launch_spec(&launch.name, token, requirements)).await?;
        tracing::info!("launcher {}: started {}", self.settings.name, launch.name);
        Ok(())
    }

    fn build_launch_spec(
        &self,
        name: &str,
        token: String,
        requirements: &LaunchRequirements,
    ) -> LaunchSpec {
        let (request, capabilities) = (&requirements.request, self.settings.parse_capabilities());
        let mut arguments = Vec::from(["runner", "--launched", "--slots=1"].map(String::from));
        arguments.extend([format!("--name={name}"), format!("--url={}", self.url)]);
        arguments.extend(capabilities.labels.iter().map(|label| format!("--label={label}")));
        arguments.extend(self.settings.is_trusted_only().then(|| "--trusted-only".into()));
        arguments.extend(self.settings.runner_flags.iter().cloned());
        LaunchSpec {
            name: name.into(),
            token,
            arguments,
            gpu_count: if request.requires_whole_host && request.gpus > 0 {
                capabilities.gpus
            } else {
                request.gpus
            },
            vendor: capabilities.vendor.or(request.vendor),
            cpu_count: request.cpus,
            memory_mib: request.memory.div_ceil(1 << 20),
            time_limit: requirements.duration.to_std().unwrap_or_default() + TIME_LIMIT_MARGIN,
        }
    }
}
