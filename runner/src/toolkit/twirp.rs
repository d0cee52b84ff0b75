//! Implements the methods of the toolkit's `ArtifactService` and `CacheService`.

use std::sync::Arc;

use anyhow::Context;
use axum::Json;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use gridci_lang::Value;
use gridci_proto::Artifact;
use gridci_proto::artifact_header::Mode;
use gridci_report::format::{format_timestamp_ms, parse_timestamp};
use serde_json::json;

use super::blobs::Transfer;
use super::{ApiError, Endpoint};
use crate::client::{build_artifact_header, build_cache_header};

type TwirpResult = Result<serde_json::Value, ApiError>;

pub(super) async fn handle_call(
    State(endpoint): State<Arc<Endpoint>>,
    Path((service, method)): Path<(String, String)>,
    headers: HeaderMap,
    Json(request): Json<Value>,
) -> Result<Json<serde_json::Value>, ApiError> {
    endpoint.authenticate(&headers)?;
    let call = TwirpCall { endpoint: &endpoint, headers: &headers, request };
    let result = match (service.trim_start_matches("github.actions.results.api.v1."), &*method) {
        ("ArtifactService", "CreateArtifact") => call.create_artifact().await,
        ("ArtifactService", "FinalizeArtifact") => call.finalize_artifact().await,
        ("ArtifactService", "ListArtifacts") => call.list_artifacts().await,
        ("ArtifactService", "GetSignedArtifactURL") => call.get_artifact_url().await,
        ("ArtifactService", "DeleteArtifact") => call.delete_artifact().await,
        ("CacheService", "CreateCacheEntry") => call.create_cache().await,
        ("CacheService", "FinalizeCacheEntryUpload") => call.finalize_cache().await,
        ("CacheService", "GetCacheEntryDownloadURL") => call.get_cache_url().await,
        _ => Err(ApiError(
            StatusCode::NOT_FOUND,
            format!("gridci does not implement the method {service}/{method}"),
        )),
    };
    result.map(Json)
}

/// One authenticated request.
struct TwirpCall<'a> {
    endpoint: &'a Endpoint,
    headers: &'a HeaderMap,
    request: Value,
}

fn create_not_found_error() -> ApiError {
    ApiError(StatusCode::NOT_FOUND, "the run has no artifact of that name".into())
}

impl TwirpCall<'_> {
    /// Returns the request field `name`. Protobuf's JSON mapping allows both snake case and camel
    /// case.
    fn get_field(&self, name: &str) -> &Value {
        Some(self.request.get(name))
            .filter(|value| !value.is_null())
            .unwrap_or_else(|| self.request.get(&name.replace('_', "")))
    }

    fn get_text(&self, name: &str) -> String {
        self.get_field(name).to_string()
    }

    async fn find_requested_artifact(&self) -> Result<Option<Artifact>, ApiError> {
        let name = self.get_text("name");
        Ok(self
            .endpoint
            .job_client
            .list_artifacts()
            .await?
            .into_iter()
            .rfind(|artifact| artifact.name == name))
    }

    async fn create_artifact(&self) -> TwirpResult {
        if self.find_requested_artifact().await?.is_some() {
            return Err(ApiError(
                StatusCode::CONFLICT,
                "an artifact with this name already exists on the workflow run".into(),
            ));
        }
        let name = self.get_text("name");
        let header = build_artifact_header(
            &name,
            Mode::Create,
            matches!(&*self.get_text("mime_type"), "" | "application/zip"),
            count_days_until(&self.get_text("expires_at")),
            &self.endpoint.console,
        )?;
        let url = self.endpoint.begin_upload(self.headers, format!("artifact {name}"), header)?;
        Ok(json!({ "ok": true, "signed_upload_url": url }))
    }

    async fn finalize_artifact(&self) -> TwirpResult {
        let name = self.get_text("name");
        let stored_blob = self
            .endpoint
            .finish_upload(&format!("artifact {name}"), self.get_field("size").to_number() as u64)
            .await?;
        if self
            .get_text("hash")
            .strip_prefix("sha256:")
            .is_some_and(|hash| hash != stored_blob.sha256)
        {
            self.endpoint.job_client.delete_artifact(&name).await?;
            return Err(anyhow::anyhow!("the upload does not match its SHA-256").into());
        }
        Ok(json!({ "ok": true, "artifact_id": stored_blob.id.to_string() }))
    }

    async fn list_artifacts(&self) -> TwirpResult {
        let matches_filter = |filter: &str, value: &str| {
            self.get_field(filter).is_null() || self.get_text(filter) == value
        };
        let artifacts = self.endpoint.job_client.list_artifacts().await?.into_iter();
        let matching_artifacts = artifacts.filter(|artifact| {
            matches_filter("name_filter", &artifact.name)
                && matches_filter("id_filter", &artifact.id.to_string())
        });
        let to_json = |artifact: Artifact| {
            json!({
                "workflow_run_backend_id": self.endpoint.key.run.to_string(),
                "workflow_job_run_backend_id": artifact.job.to_string(),
                "database_id": artifact.id.to_string(),
                "name": artifact.name,
                "size": artifact.bytes.to_string(),
                "created_at": format_timestamp_ms(artifact.created_at),
                "digest": format!("sha256:{}", artifact.sha256),
            })
        };
        Ok(json!({ "artifacts": matching_artifacts.map(to_json).collect::<Vec<_>>() }))
    }

    async fn get_artifact_url(&self) -> TwirpResult {
        let artifact = self.find_requested_artifact().await?.ok_or_else(create_not_found_error)?;
        let transfer =
            Transfer::Download((&artifact).into(), (!artifact.is_zipped).then_some(artifact.name));
        Ok(json!({ "signed_url": self.endpoint.create_signed_url(self.headers, transfer)? }))
    }

    async fn delete_artifact(&self) -> TwirpResult {
        let deleted_artifact = self
            .endpoint
            .job_client
            .delete_artifact(&self.get_text("name"))
            .await?
            .pop()
            .ok_or_else(create_not_found_error)?;
        Ok(json!({ "ok": true, "artifact_id": deleted_artifact.id.to_string() }))
    }

    fn format_cache_upload_name(&self) -> String {
        format!("cache {} {}", self.get_text("version"), self.get_text("key"))
    }

    async fn create_cache(&self) -> TwirpResult {
        let (key, version) = (self.get_text("key"), self.get_text("version"));
        if self
            .endpoint
            .job_client
            .find_cache(std::slice::from_ref(&key), &version, true)
            .await?
            .is_some()
        {
            let message = "a cache with this key and version already exists";
            return Ok(json!({ "ok": false, "message": message }));
        }
        let url = self.endpoint.begin_upload(
            self.headers,
            self.format_cache_upload_name(),
            build_cache_header(key, version, &self.endpoint.console),
        )?;
        Ok(json!({ "ok": true, "signed_upload_url": url }))
    }

    async fn finalize_cache(&self) -> TwirpResult {
        let expected_bytes = self.get_field("size_bytes").to_number() as u64;
        let upload_result =
            self.endpoint.finish_upload(&self.format_cache_upload_name(), expected_bytes).await;
        let stored_blob = upload_result.context("cannot save the cache")?;
        Ok(json!({ "ok": true, "entry_id": stored_blob.id.to_string() }))
    }

    async fn get_cache_url(&self) -> TwirpResult {
        let keys: Vec<_> = [self.get_field("key")]
            .into_iter()
            .chain(self.get_field("restore_keys").items())
            .map(Value::to_string)
            .collect();
        let Some(entry) =
            self.endpoint.job_client.find_cache(&keys, &self.get_text("version"), false).await?
        else {
            return Ok(json!({ "ok": false }));
        };
        let url = self.endpoint.create_signed_url(
            self.headers,
            Transfer::Download((&entry).into(), Some("cache".into())),
        )?;
        Ok(json!({ "ok": true, "signed_download_url": url, "matched_key": entry.key }))
    }
}

/// Returns the number of days until `time`, rounded up. This recovers the retention period from
/// which the toolkit has just computed `time`.
fn count_days_until(time: &str) -> Option<u32> {
    let remaining_ms = (parse_timestamp(time)? - gridci_common::now()).num_milliseconds();
    u32::try_from(u64::try_from(remaining_ms).ok()?.div_ceil(24 * 60 * 60 * 1000)).ok()
}
