//! Handlers for API clients. They ignore cookies, which prevents cross-site request forgery.

use std::collections::BTreeMap;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use gridci_proto::{DispatchRequest, KeyValue, ListedCache, RunId};
use gridci_report::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};

use super::SharedState;
use super::error::JsonError;
use super::extractors::ApiClient;
use super::queries::CacheSelection;
use crate::api::ApiError;

/// GitHub's maximum webhook payload size.
pub const MAX_WEBHOOK_BYTES: usize = 25 << 20;

pub async fn receive_webhook(
    State(state): SharedState,
    headers: HeaderMap,
    body: Bytes,
) -> Result<StatusCode, JsonError> {
    state.require_github()?.webhooks.receive(&headers, &body).await?;
    Ok(StatusCode::ACCEPTED)
}

/// The request body, in the same format as for GitHub's workflow dispatch endpoint.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct DispatchBody {
    #[serde(rename = "ref")]
    git_ref: Option<String>,
    inputs: BTreeMap<String, gridci_lang::Value>,
}

pub async fn dispatch_workflow(
    State(state): SharedState,
    Path((owner, name, workflow)): Path<(String, String, String)>,
    ApiClient(principal): ApiClient,
    body: Bytes,
) -> Result<(StatusCode, Json<Value>), JsonError> {
    let repository = format!("{owner}/{name}");
    principal.require_access(&repository)?;
    let DispatchBody { git_ref, inputs } = serde_json::from_slice(&body)
        .map_err(|error| ApiError::invalid_argument(format!("invalid request body: {error}")))?;
    let inputs =
        inputs.into_iter().map(|(key, value)| KeyValue { key, value: value.to_string() }).collect();
    let request = DispatchRequest { repository, workflow, git_ref, inputs };
    let dispatcher = &state.require_github()?.dispatcher;
    let run = dispatcher.dispatch_workflow(&principal.name, request).await?;
    Ok((StatusCode::CREATED, Json(json!({ "id": run.to_string() }))))
}

pub async fn delete_run(
    State(state): SharedState,
    ApiClient(principal): ApiClient,
    Path(run): Path<RunId>,
) -> Result<StatusCode, JsonError> {
    state.services.deletion.delete_run(&principal, run, false).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn delete_logs(
    State(state): SharedState,
    ApiClient(principal): ApiClient,
    Path(run): Path<RunId>,
) -> Result<StatusCode, JsonError> {
    state.services.deletion.delete_run(&principal, run, true).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn list_caches(
    State(state): SharedState,
    ApiClient(principal): ApiClient,
    Path((owner, name)): Path<(String, String)>,
) -> Result<Json<Value>, JsonError> {
    let entries = state.services.caches.list_entries(&principal, format!("{owner}/{name}")).await?;
    Ok(Json(entries.iter().map(ListedCache::to_json).collect()))
}

pub async fn delete_caches(
    State(state): SharedState,
    ApiClient(principal): ApiClient,
    Path((owner, name)): Path<(String, String)>,
    Query(selection): Query<CacheSelection>,
) -> Result<Json<Value>, JsonError> {
    let (repository, key) = (format!("{owner}/{name}"), selection.into_key()?);
    let entries = state.services.caches.delete_entries(&principal, repository, key).await?;
    Ok(Json(entries.iter().map(ListedCache::to_json).collect()))
}
