//! The bulk transfers of running jobs: logs, source packs, artifacts and caches. Each operation
//! requires that the job still has its lease.

mod artifacts;
mod caches;
mod error;
mod leases;
mod logs;
mod sources;
mod uploads;

use std::sync::Arc;

use self::artifacts::JobArtifacts;
use self::caches::JobCaches;
pub use self::error::JobError;
pub use self::leases::LeaseCache;
use self::leases::Leases;
use self::logs::JobLogs;
use self::sources::JobSources;
use self::uploads::JobUploads;
use super::Settings;
use super::events::RunEventBus;
use crate::storage::writer::Writer;
use crate::storage::{ProcessLock, Storage};

#[derive(Clone)]
pub struct JobServices {
    pub logs: JobLogs,
    pub sources: JobSources,
    pub artifacts: JobArtifacts,
    pub caches: JobCaches,
    pub uploads: JobUploads,
}

impl JobServices {
    pub(super) fn new(
        storage: &Arc<Storage>,
        process_lock: &Arc<ProcessLock>,
        writer: &Writer,
        lease_cache: LeaseCache,
        event_bus: &Arc<RunEventBus>,
        settings: &Settings,
    ) -> Self {
        let leases = Leases { writer: writer.clone(), cache: lease_cache };
        let uploads = JobUploads {
            storage: storage.clone(),
            leases: leases.clone(),
            process_lock: process_lock.clone(),
        };
        Self {
            logs: JobLogs {
                storage: storage.clone(),
                leases: leases.clone(),
                event_bus: event_bus.clone(),
            },
            sources: JobSources { storage: storage.clone(), leases: leases.clone() },
            artifacts: JobArtifacts {
                storage: storage.clone(),
                leases: leases.clone(),
                uploads: uploads.clone(),
                max_bytes: settings.max_artifact_bytes,
            },
            caches: JobCaches {
                storage: storage.clone(),
                writer: writer.clone(),
                leases,
                uploads: uploads.clone(),
                max_bytes: settings.max_cache_bytes,
                idle_ttl: settings.cache_idle_ttl,
            },
            uploads,
        }
    }
}
