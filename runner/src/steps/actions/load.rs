//! Loads the manifests of actions, on demand or before a job's first step.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use gridci_lang::action::{Action, Runs};
use gridci_lang::workflow::{Step, StepKind, Uses};

use super::fetch::copy_action;
use super::{ActionInstance, ActionLocation, ActionResolver, Target, composite};
use crate::steps::hooks::PreHook;
use crate::steps::{StepContext, join_step_path};
use crate::workspace::Workspace;

const MAX_ACTIONS_IN_JOB: usize = 10_000;
const MAX_MANIFEST_BYTES: u64 = 1 << 20;

/// Fetches the actions of `steps` and collects their pre hooks. As on GitHub, a missing action
/// fails the job before any step runs, and pre hooks run first.
pub async fn prefetch_actions(context: &mut StepContext<'_>, steps: &[Step]) -> Result<()> {
    prefetch_nested_actions(context, steps, None, "", &mut 0).await
}

fn prefetch_nested_actions<'a>(
    context: &'a mut StepContext<'_>,
    steps: &'a [Step],
    parent_action: Option<&'a ActionLocation>,
    parent_path: &'a str,
    action_count: &'a mut usize,
) -> BoxFuture<'a, Result<()>> {
    async move {
        let resolver = ActionResolver::new(context.shared_resources, context.job);
        for step in steps {
            let StepKind::Uses { action: uses, with } = &step.kind else { continue };
            let Some(target) = resolver.resolve_prefetch_target(uses, parent_action) else {
                continue;
            };
            let Some(instance) = load_action(context, &target).await? else { continue };
            *action_count += 1;
            ensure!(
                *action_count <= MAX_ACTIONS_IN_JOB,
                "a job may use at most {MAX_ACTIONS_IN_JOB} actions"
            );
            let step_path = join_step_path(parent_path, &step.id);
            if let Runs::Composite { steps, .. } = &instance.action.runs {
                composite::check_depth(step_path.split('.').count())?;
                let location = Some(&instance.location);
                prefetch_nested_actions(context, steps, location, &step_path, action_count).await?;
            } else if let Some(pre_hook) = &instance.action.pre {
                context.actions.pre_hooks.push(PreHook {
                    env: step.env.clone(),
                    name: step.name.clone(),
                    uses: uses.clone(),
                    with: with.clone(),
                    step_path,
                    condition: pre_hook.condition.clone(),
                    instance,
                });
            }
        }
        Ok(())
    }
    .boxed()
}

/// Loads the action at `target`. Returns `None` if the operator's rules skip it.
pub(super) async fn load_action(
    context: &mut StepContext<'_>,
    target: &Target,
) -> Result<Option<ActionInstance>> {
    let workspace = context.workspace;
    let location = match target {
        Target::Skip => return Ok(None),
        Target::Uses(Uses::Image(image)) => {
            let action = Action::from_image(&format!("docker://{image}"));
            let location =
                ActionLocation { directory: workspace.get_repository_path(), remote: None };
            return Ok(Some(ActionInstance::new(action, location)));
        }
        Target::Uses(Uses::Local(path)) => {
            let directory = workspace
                .map_step_path(Path::new(path))
                .with_context(|| format!("./{path} is outside the workspace"))?;
            ActionLocation { directory, remote: None }
        }
        other_target => copy_action(context, other_target).await?,
    };
    let action = read_manifest(workspace, &location, target)?;
    Ok(Some(ActionInstance::new(action, location)))
}

fn read_manifest(
    workspace: &Workspace,
    location: &ActionLocation,
    target: &Target,
) -> Result<Action> {
    let read_file = |name: &str| {
        let path = workspace.resolve_path(location.directory.relative_path.join(name));
        workspace.read_file(&path, MAX_MANIFEST_BYTES)
    };
    let manifest = match read_file("action.yml")? {
        None => read_file("action.yaml")?,
        manifest => manifest,
    };
    match manifest {
        Some(source) => {
            Action::parse(&source).with_context(|| format!("the action.yml of {target} is invalid"))
        }
        None if read_file("Dockerfile")?.is_some() => Ok(Action::from_image("Dockerfile")),
        None if location.remote.is_some() => {
            bail!("{target} has no action.yml, action.yaml or Dockerfile")
        }
        None => bail!(
            "{target} has no action.yml, action.yaml or Dockerfile; does actions/checkout run before it?"
        ),
    }
}
