//! The steps that the runner inserts before those of the workflow.

use std::fs;

use anyhow::Result;
use gridci_lang::workflow::Step;

use super::actions::prefetch_actions;
use super::{ProcessRuntime, StepContext};
use crate::exec::container::ContainerPlan;

/// A setup operation that is reported as a step.
pub enum SetupStep<'a> {
    StartContainers(ContainerPlan),
    FetchActions(&'a [Step]),
}

impl SetupStep<'_> {
    pub fn get_name(&self) -> &'static str {
        match self {
            Self::StartContainers(_) => "Initialize containers",
            Self::FetchActions(_) => "Fetch actions",
        }
    }

    pub async fn run(self, context: &mut StepContext<'_>) -> Result<()> {
        match self {
            Self::StartContainers(plan) => start_containers(context, plan).await,
            Self::FetchActions(steps) => prefetch_actions(context, steps).await,
        }
    }
}

async fn start_containers(context: &mut StepContext<'_>, plan: ContainerPlan) -> Result<()> {
    // The job container mounts the repositories that `git fetch` in a step reads.
    let mut git_directories = Vec::new();
    if plan.has_job_container() {
        let views_directory = context.job.get_views_directory();
        fs::create_dir_all(&views_directory)?;
        git_directories.push(views_directory);
        git_directories
            .extend(context.shared_resources.mirrors.list_source_directories(&context.job.source)?);
    }
    let ProcessRuntime { containers, executor, .. } = context.runtime;
    containers.start(plan, git_directories, executor).await
}
