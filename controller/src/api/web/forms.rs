//! Handlers for the forms on the web pages.

use axum::Form;
use axum::extract::{Path, State};
use axum::response::Redirect;
use gridci_engine::RerunSelection;
use gridci_proto::manage_runner_request::Kind;
use gridci_proto::{CellNumber, DispatchRequest, KeyValue, ManageRunnerRequest, RunId};
use serde::Deserialize;

use super::SharedState;
use super::error::PageError;
use super::extractors::Actor;
use super::queries::CacheSelection;
use crate::api::{ApiError, ApiState};
use crate::auth::{Principal, Role};
use crate::runs::Services;

/// Checks that `principal` may modify `repository`. A GitHub user's access is queried again,
/// because it may have been revoked since sign-in, and the returned principal is named after the
/// user's login.
async fn require_write_access(
    state: &ApiState,
    principal: Principal,
    repository: &str,
) -> Result<Principal, ApiError> {
    principal.require_access(repository)?;
    let Some(user) = &principal.github_user else { return Ok(principal) };
    match state.require_github()?.repositories.has_write_access(repository, &user.login).await {
        Ok(true) => Ok(Principal { name: user.login.clone(), ..principal }),
        Ok(false) => Err(ApiError::permission_denied(format!(
            "{} has no write access to {repository}",
            user.login
        ))),
        Err(error) => Err(ApiError::unavailable(error)),
    }
}

#[derive(Deserialize)]
pub struct RunActionForm {
    job: Option<CellNumber>,
}

pub async fn handle_run_action(
    State(state): SharedState,
    Actor(principal): Actor,
    Path((run, action)): Path<(RunId, String)>,
    Form(RunActionForm { job }): Form<RunActionForm>,
) -> Result<Redirect, PageError> {
    let Services { queries, commands, deletion, .. } = &state.services;
    let repository = queries.authorize(&principal, run).await?.repository;
    let principal = require_write_access(&state, principal, &repository).await?;
    match &*action {
        "cancel" => commands.cancel_run(&principal, run, false).await?,
        "rerun" => {
            let selection =
                job.map_or(RerunSelection::All, |job| RerunSelection::Job(job.to_string()));
            commands.rerun(run, selection, principal.name).await?;
        }
        "rerun-failed" => commands.rerun(run, RerunSelection::Failed, principal.name).await?,
        "approve" => {
            commands.approve_run(run, job, principal.name, principal.role == Role::Admin).await?;
        }
        "delete-logs" => deletion.delete_run(&principal, run, true).await?,
        "delete" => {
            deletion.delete_run(&principal, run, false).await?;
            return Ok(Redirect::to("/"));
        }
        _ => return Err(ApiError::not_found("unknown run action").into()),
    }
    Ok(Redirect::to(&format!("/runs/{run}")))
}

pub async fn delete_caches(
    State(state): SharedState,
    Actor(principal): Actor,
    Path((owner, name)): Path<(String, String)>,
    Form(selection): Form<CacheSelection>,
) -> Result<Redirect, PageError> {
    let repository = format!("{owner}/{name}");
    let principal = require_write_access(&state, principal, &repository).await?;
    let key = selection.into_key()?;
    state.services.caches.delete_entries(&principal, repository.clone(), key).await?;
    Ok(Redirect::to(&format!("/caches/{repository}")))
}

pub async fn dispatch_workflow(
    State(state): SharedState,
    Actor(principal): Actor,
    Form(fields): Form<Vec<(String, String)>>,
) -> Result<Redirect, PageError> {
    let request = parse_dispatch_form(fields);
    let principal = require_write_access(&state, principal, &request.repository).await?;
    let dispatcher = &state.require_github()?.dispatcher;
    let run = dispatcher.dispatch_workflow(&principal.name, request).await?;
    Ok(Redirect::to(&format!("/runs/{run}")))
}

/// Converts the form's `fields` to a request. The field of an input is `input.NAME`, and an empty
/// field selects the input's default.
fn parse_dispatch_form(mut fields: Vec<(String, String)>) -> DispatchRequest {
    fields.retain(|(_, value)| !value.is_empty());
    let get_field = |name: &str| {
        fields.iter().find(|(key, _)| key == name).map(|(_, value)| value.trim().to_owned())
    };
    let inputs = fields.iter().filter_map(|(key, value)| {
        Some(KeyValue { key: key.strip_prefix("input.")?.to_owned(), value: value.clone() })
    });
    DispatchRequest {
        repository: get_field("repository").unwrap_or_default(),
        workflow: get_field("workflow").unwrap_or_default(),
        git_ref: get_field("ref"),
        inputs: inputs.collect(),
    }
}

#[derive(Deserialize)]
pub struct RunnerActionForm {
    runner: String,
    #[serde(rename = "order")]
    action: String,
    gpu: Option<String>,
}

pub async fn handle_runner_action(
    State(state): SharedState,
    Actor(principal): Actor,
    Form(form): Form<RunnerActionForm>,
) -> Result<Redirect, PageError> {
    if principal.role != Role::Admin {
        return Err(ApiError::admin_required("managing a runner").into());
    }
    let kind = match &*form.action {
        "drain" => Kind::Drain,
        "resume" => Kind::Resume,
        "unquarantine" => Kind::Unquarantine,
        _ => {
            let message = "the runner action must be drain, resume or unquarantine";
            return Err(ApiError::invalid_argument(message).into());
        }
    };
    let request = ManageRunnerRequest { kind: kind.into(), runner: form.runner, gpu: form.gpu };
    state.services.fleet.manage_runner(request, principal.name).await?;
    Ok(Redirect::to("/fleet"))
}
