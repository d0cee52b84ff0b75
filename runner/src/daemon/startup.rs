//! Opens a runner's directories and builds its components from its [`Options`].

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use gridci_common::generate_random_hex;
use gridci_lang::request::Request;
use gridci_proto::RunnerId;
use gridci_transport::Bearer;
use tokio_util::task::TaskTracker;

use super::credential::ControllerAccess;
use super::leases::{JOBS_DIRECTORY, LeaseManager, WORK_DIRECTORY};
use super::sender::SessionSender;
use super::session::{RunnerProfile, Session};
use super::{Daemon, LocalOptions, Options};
use crate::exec::container::ContainerRuntime;
use crate::host::artifact_cache::ArtifactCache;
use crate::host::config::Config;
use crate::host::disk::DiskMonitor;
use crate::host::gpu::{GpuPool, GpuPoolOptions, prepare_driver};
use crate::host::isolation::{find_job_user, prepare_directories};
use crate::host::mirrors::Mirrors;
use crate::host::{Directories, collect_inherited_env, describe_hardware};
use crate::job::{JobHost, WorkspaceSlots};
use crate::steps::SharedResources;
use crate::sys::{Env, JobUser, find_programs};

impl Daemon {
    /// Locks and prepares the runner's directories. Does not connect to the controller.
    pub fn open(options: Options) -> Result<Self> {
        let Options { address, auth, name, labels, inventory, config, local_options, .. } = options;
        config.validate()?;
        let mut directories = Directories {
            home: create_private_directory(&options.home)?,
            cache: create_private_directory(&options.cache)?,
        };
        // The ID and credential remain in the original home, even if `prepare_directories`
        // relocates the other files.
        let identity_directory = directories.home.clone();
        let lock = lock_directory(&identity_directory)?;
        let is_local = local_options.is_some();
        let id = get_or_create_id(&identity_directory, is_local)?;
        Bearer::new(auth.token())?;

        let job_user = if is_local { None } else { find_job_user(&config, &inventory.gpus)? };
        if let Some(user) = &job_user {
            prepare_directories(user, &mut directories, &id)?;
            prepare_driver(&inventory);
        }
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(directories.home.join(JOBS_DIRECTORY))?;
        let tasks = TaskTracker::new();
        let work_directory = directories.home.join(WORK_DIRECTORY);
        let retained_root = local_options
            .as_ref()
            .and_then(|local_options| local_options.retained_workspace_root.clone());
        let workspaces =
            WorkspaceSlots::open(work_directory.clone(), retained_root, tasks.clone())?;
        job_user.iter().try_for_each(|user| user.grant_traverse(&work_directory))?;

        // A runner whose labels declare GPUs that its inventory lacks leaves them unmanaged.
        let should_assign_gpus = !(inventory.gpus.is_empty() && Request::new(&labels).gpus > 0);
        // The user of `gridci run` may have other processes on the GPUs.
        let gpu_options =
            GpuPoolOptions { should_assign_gpus, should_check_idle_memory: !is_local };
        let gpus = GpuPool::open(inventory, &config, &directories, gpu_options);
        let profile = RunnerProfile {
            id,
            name: name.clone(),
            labels,
            slots: options.slots,
            hardware: describe_hardware(&gpus, job_user.as_ref()),
            is_ephemeral: options.is_ephemeral,
            is_trusted_only: options.is_trusted_only,
            is_local,
        };

        let sender = Arc::new(SessionSender::default());
        let disk_monitor = (!is_local).then(|| {
            let sender = sender.clone();
            let on_change = move |reason| sender.send_pause_reason(reason);
            Arc::new(DiskMonitor::new(config.disk.clone(), directories.clone(), on_change))
        });
        let secret_names =
            local_options.as_ref().map(|local_options| &local_options.secret_names[..]);
        let inherited_env = collect_inherited_env(&config, secret_names, should_assign_gpus);
        let host = JobHost {
            runner_name: name,
            is_local,
            bulk_channel: address.create_channel(),
            gpus,
            workspaces,
            supervisors: Default::default(),
            workflows: Default::default(),
            shared_resources: create_shared_resources(
                config,
                directories,
                job_user,
                local_options,
                &inherited_env,
            ),
            inherited_env,
        };
        let leases = Arc::new(LeaseManager::new(host, sender.clone(), disk_monitor.clone(), tasks));
        let access = ControllerAccess { address, auth, identity_directory };
        let session = Session::new(profile, access, sender, leases.clone(), disk_monitor.clone());
        Ok(Self { session, leases, disk_monitor, _lock: lock })
    }
}

fn create_shared_resources(
    config: Config,
    directories: Directories,
    job_user: Option<JobUser>,
    local_options: Option<LocalOptions>,
    inherited_env: &Env,
) -> SharedResources {
    let container_runtime =
        ContainerRuntime::new(config.containers.clone(), &directories, inherited_env.clone());
    SharedResources {
        job_user,
        has_bash: find_programs("bash").next().is_some(),
        artifact_cache: local_options.is_none().then(|| ArtifactCache::new(&directories)),
        mirrors: Mirrors::new(
            directories.clone(),
            local_options.map(|local_options| local_options.object_directories),
        ),
        action_cache: Default::default(),
        container_runtime: Arc::new(container_runtime),
        config,
        directories,
    }
}

/// Creates `directory` if it is missing, and returns its canonical path.
fn create_private_directory(directory: &Path) -> Result<PathBuf> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(directory)
        .and_then(|()| directory.canonicalize())
        .with_context(|| format!("cannot create {}", directory.display()))
}

fn lock_directory(directory: &Path) -> Result<File> {
    let lock = File::open(directory)?;
    lock.try_lock().ok().with_context(|| {
        format!("another runner is using {}; give each its own --name", directory.display())
    })?;
    Ok(lock)
}

fn get_or_create_id(identity_directory: &Path, is_local: bool) -> Result<RunnerId> {
    let path = identity_directory.join("id");
    if let Some(id) = fs::read_to_string(&path).ok().filter(|id| !id.is_empty()) {
        return Ok(RunnerId(id));
    }
    let id = generate_random_hex::<16>()?;
    fs::write(&path, &id)?;
    if !is_local {
        // Sync the ID to disk, because the host's credential is bound to it.
        File::open(&path)?.sync_all()?;
    }
    Ok(RunnerId(id))
}
