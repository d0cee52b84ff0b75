//! Prepares a job before its first step runs.

use std::sync::Arc;

use anyhow::{Result, bail};
use gridci_lang::{Problem, Value};
use itertools::Itertools;

use super::contexts::{Contexts, EVENT_FILE, Frame};
use super::plan::JobPlan;
use super::resources::JobResources;
use super::sequencer::Sequencer;
use super::{JobHost, JobLease, LossCause};
use crate::client::JobClient;
use crate::exec::container::{ContainerPlan, Containers, JobScope};
use crate::exec::{Executor, ExecutorOptions};
use crate::host::isolation::Confinement;
use crate::host::volumes::{Volume, Volumes};
use crate::log::Console;
use crate::steps::actions::{ActionResolver, JobActions};
use crate::steps::{JobEnvironment, JobState, JobToken, ProcessRuntime, SetupStep};
use crate::sys::Env;
use crate::toolkit::{Toolkit, ToolkitOptions};
use crate::workspace::{HOME_DIRECTORY, TEMP_DIRECTORY, Workspace};

/// The immutable inputs from which a job is set up.
pub(super) struct JobSetup<'a> {
    pub plan: &'a JobPlan<'a>,
    pub host: &'a JobHost,
    pub lease: &'a dyn JobLease,
    pub resources: &'a JobResources,
    pub console: &'a Console,
}

impl<'a> JobSetup<'a> {
    /// Creates the job's workspace and state. No process is started.
    pub fn create_sequencer(&self) -> Result<Sequencer<'a>> {
        let Self { plan, host, console, .. } = *self;
        console.add_masks(plan.secrets.iter_masks());
        let contexts = Contexts::new(plan)?;
        let repository = contexts.get_github_property("repository").to_string();
        let workspace =
            Arc::new(Workspace::create(self.resources.workspace_root.clone(), &repository)?);
        workspace
            .write_temp_file(EVENT_FILE, contexts.get_github_property("event").to_pretty_json())?;
        console.set_workspace(workspace.clone());

        let executor = self.create_executor(&workspace)?;
        let client = JobClient::new(host.bulk_channel.clone(), &plan.lease_token)?;
        let containers = Containers::new(JobScope {
            runtime: host.shared_resources.container_runtime.clone(),
            run_id: plan.info.key.run,
            repository,
            is_from_fork: plan.is_from_fork,
            label: self.lease.get_info().format_label(),
            private_directory: plan.info.private_directory.clone(),
            has_job_user: host.shared_resources.job_user.is_some(),
            volumes: self.get_volumes(&contexts),
            visibility: self.resources.gpu_visibility.clone(),
            workspace: workspace.clone(),
            console: console.clone(),
        });
        let toolkit = Toolkit::new(ToolkitOptions {
            key: plan.info.key,
            job_client: client.clone(),
            console: console.clone(),
            staging_directory: plan.info.private_directory.clone(),
            requires_id_token: plan.info.requires_id_token,
        });
        let gpu_visibility = self.resources.gpu_visibility.clone();
        let state = JobState {
            job: &plan.info,
            shared_resources: &host.shared_resources,
            console,
            workspace,
            client,
            runtime: ProcessRuntime { executor, containers, toolkit, gpu_visibility },
            environment: JobEnvironment::default(),
            token: JobToken::new(plan.secrets.token_offer.as_ref()),
            actions: JobActions::default(),
        };
        Ok(Sequencer::new(self.lease, &plan.secrets, contexts, state))
    }

    /// Evaluates the job's environment, starts its containers and fetches its actions.
    pub async fn prepare_job(
        &self,
        sequencer: &mut Sequencer<'_>,
        frame: &mut Frame,
    ) -> Result<()> {
        let Self { plan, host, console, .. } = *self;
        let volumes = self.get_volumes(&sequencer.contexts);
        volumes.create_directories()?;
        self.initialize_environment(&volumes, sequencer, frame)?;

        let definition = plan.definition;
        let scope = sequencer.build_scope(frame, &frame.env);
        let timeouts = [&definition.timeout, &definition.cancel_timeout].into_iter();
        for warning in timeouts.filter_map(|timeout| timeout.evaluate(&scope).ok()?.warning) {
            console.log_warning(warning);
        }
        let container_plan = ContainerPlan::new(
            &definition.container.evaluate(&scope)?,
            &definition.services.evaluate(&scope)?,
        );
        if !host.gpus.gpus().is_empty()
            && !plan.has_exclusive_host
            && sequencer.state.runtime.containers.can_access_all_gpus(&container_plan)
        {
            self.lease.stop_as_lost(LossCause::ExclusiveHostRequired);
            bail!(
                "the job's containers can access every GPU of this host, so it is restarted with all of them"
            );
        }
        if let Some(user) = &host.shared_resources.job_user
            && !container_plan.has_job_container()
        {
            sequencer.state.workspace.change_owner(user)?;
            volumes.iter().try_for_each(|volume| user.chown(&volume.host_path))?;
        }
        if !container_plan.is_empty() {
            console.add_masks(container_plan.iter_passwords());
            sequencer.run_setup_step(SetupStep::StartContainers(container_plan), frame).await;
            let runtime = &mut sequencer.state.runtime;
            if let Some(gpu_visibility) = &mut runtime.gpu_visibility
                && runtime.executor.get_container().is_some()
            {
                gpu_visibility.enter_container();
            }
            // Step paths may now refer to the container's file system.
            self.initialize_environment(&volumes, sequencer, frame)?;
        }
        if ActionResolver::new(&host.shared_resources, &plan.info)
            .has_remote_actions(&definition.steps)
        {
            sequencer.run_setup_step(SetupStep::FetchActions(&definition.steps), frame).await;
        }
        // If setup failed, no step may run, not even one with `always()`, because the job container
        // may be missing.
        match &sequencer.reporter.first_failure {
            Some(failure) => bail!("{failure}"),
            None => Ok(()),
        }
    }

    fn create_executor(&self, workspace: &Arc<Workspace>) -> Result<Executor> {
        let Self { plan, host, resources, .. } = *self;
        let mut host_env = host.inherited_env.clone();
        if !host.is_local {
            workspace.create_home()?;
            host_env.extend([
                ("HOME".into(), workspace.resolve_path(HOME_DIRECTORY).step_path),
                ("TMPDIR".into(), workspace.resolve_path(TEMP_DIRECTORY).step_path),
            ]);
        }
        let user = host.shared_resources.job_user.clone();
        if let Some(user) = &user {
            host_env.extend(["USER", "LOGNAME"].map(|name| (name.into(), user.name.clone())));
        }
        let mut supervisor = host.supervisors.acquire()?;
        for lock in resources.gpu_allocation.locks().iter_descriptors() {
            supervisor.hold_lock(lock)?;
        }
        let no_output_timeout =
            plan.no_output_timeout.or(host.shared_resources.config.no_output_timeout);
        let cgroup = resources.cgroup.as_ref().map(|cgroup| cgroup.0.clone());
        let options = ExecutorOptions {
            host_env,
            confinement: Confinement { user, cgroup },
            no_output_timeout: no_output_timeout.filter(|timeout| !timeout.is_zero()),
            kill_token: self.lease.get_cancellation().kill_token.clone(),
        };
        Ok(Executor::new(supervisor, self.console.clone(), workspace.clone(), options))
    }

    fn get_volumes(&self, contexts: &Contexts) -> Volumes {
        let shared_resources = &self.host.shared_resources;
        // A job from a fork gets empty volumes, which are deleted with the job.
        let root = if self.plan.is_from_fork {
            self.plan.info.shared_directory.clone()
        } else {
            let repository = contexts.get_github_property("repository").to_string();
            shared_resources.directories.get_volume_root(&repository)
        };
        Volumes::new(&shared_resources.config, &root)
    }

    /// Sets the `runner` context, the default variables, and the job's `env` and `defaults.run`,
    /// with paths that are valid for the job's steps.
    fn initialize_environment(
        &self,
        volumes: &Volumes,
        sequencer: &mut Sequencer,
        frame: &Frame,
    ) -> Result<()> {
        let Sequencer { contexts, state, .. } = sequencer;
        let is_in_container = state.runtime.executor.get_container().is_some();
        let get_step_path = |volume: &Volume| {
            if is_in_container {
                volume.container_path.clone()
            } else {
                volume.host_path.to_string_lossy().into_owned()
            }
        };
        let tool_cache = get_step_path(volumes.get_tool_cache());
        contexts.set_runner(&self.host.runner_name, tool_cache, &state.workspace)?;
        if contexts.is_debug_enabled() {
            self.console.enable_debug();
        }
        let mut variables: Env = contexts.iter_variables().collect();
        let vendors = self.host.gpus.gpus().iter().map(|gpu| &gpu.vendor).unique().join(",");
        if !vendors.is_empty() {
            variables.insert("RUNNER_GPU_VENDORS".into(), vendors);
        }
        variables.extend(
            volumes
                .iter()
                .filter_map(|volume| Some((volume.variable.clone()?, get_step_path(volume)))),
        );
        variables.insert("GITHUB_ACTIONS".into(), "true".into());
        state.environment.default_variables = variables;
        Ok(evaluate_job_env(self.plan, sequencer, frame)?)
    }
}

/// Evaluates `env` and then `defaults.run`. In both, the job's entries override the workflow's.
fn evaluate_job_env(
    plan: &JobPlan,
    sequencer: &mut Sequencer,
    frame: &Frame,
) -> Result<(), Problem> {
    let JobPlan { workflow, definition, .. } = plan;
    let scope = sequencer.build_scope(frame, &frame.env);
    let env = [workflow.env.evaluate(&scope)?, definition.env.evaluate(&scope)?];
    sequencer.state.environment.variables = env.iter().flat_map(Value::text_entries).collect();
    let scope = sequencer.build_scope(frame, &frame.env);
    let defaults =
        [workflow.run_defaults.evaluate(&scope)?, definition.run_defaults.evaluate(&scope)?];
    sequencer.state.environment.run_defaults =
        Value::object(defaults.iter().flat_map(Value::entries));
    Ok(())
}
