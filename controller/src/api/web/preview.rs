//! Serves an artifact that contains a static web site, such as built documentation.
//!
//! The content is untrusted. The CSP sandbox gives it an opaque origin, so it can read neither
//! gridci's pages nor the session cookie. Its requests therefore have no cookie, and are authorized
//! by a signed token in the path, which is valid for one artifact and one day.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::PathBuf;

use axum::extract::{Path, State};
use axum::http::header;
use axum::response::{IntoResponse, Redirect, Response};
use chrono::TimeDelta;
use gridci_common::now;
use gridci_proto::{RunId, decode_timestamp};
use itertools::Itertools;
use zip::ZipArchive;

use super::SharedState;
use super::error::PageError;
use super::extractors::Viewer;
use super::pages::encode_path;
use crate::api::{ApiError, ApiState};
use crate::storage::keys::Keys;

const SIGNATURE_PURPOSE: &str = "preview";
const TOKEN_LIFETIME: TimeDelta = TimeDelta::days(1);
const MAX_FILE_BYTES: u64 = 64 << 20;
const SANDBOX_POLICY: &str =
    "sandbox allow-scripts allow-forms allow-popups allow-downloads; frame-ancestors 'none'";

fn sign_token(keys: &Keys, run: RunId, artifact_id: u64) -> String {
    let expires_at_ms = (now() + TOKEN_LIFETIME).timestamp_millis();
    keys.sign(SIGNATURE_PURPOSE, &format!("{run}-{artifact_id}-{expires_at_ms}"))
}

/// Returns the run and the artifact id in `token`, or `None` if it is invalid or has expired.
fn verify_token(keys: &Keys, token: &str) -> Option<(RunId, u64)> {
    let claim = keys.verify(SIGNATURE_PURPOSE, token)?;
    let (run, artifact_id, expires_at_ms) = claim.split('-').collect_tuple()?;
    let is_unexpired = decode_timestamp(expires_at_ms.parse().ok()?) > now();
    is_unexpired.then_some((run.parse().ok()?, artifact_id.parse().ok()?))
}

pub async fn redirect_to_preview(
    State(state): SharedState,
    viewer: Viewer,
    Path((run, artifact_id)): Path<(RunId, u64)>,
) -> Result<Redirect, PageError> {
    let queries = &state.services.queries;
    queries.authorize(&viewer.principal, run).await?;
    let (artifact, _) = queries.get_artifact(run, artifact_id).await?;
    let Some(page_path) = artifact.preview_path else {
        return Err(ApiError::not_found("this artifact has no index.html").into());
    };
    let token = sign_token(&state.storage.keys, run, artifact_id);
    Ok(Redirect::to(&format!("/previews/{token}/{}", encode_path(&page_path))))
}

pub async fn serve_file(
    State(state): SharedState,
    Path((token, path)): Path<(String, String)>,
) -> Response {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, SANDBOX_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "private, max-age=3600"),
        // Sandboxed pages load their fonts and search index as cross-origin requests.
        (header::ACCESS_CONTROL_ALLOW_ORIGIN, "*"),
    ];
    let name = if path.ends_with('/') { path + "index.html" } else { path };
    let content_type = mime_guess::from_path(&name).first_or_octet_stream().to_string();
    match load_file(&state, &token, name).await {
        Ok(content) => (headers, [(header::CONTENT_TYPE, content_type)], content).into_response(),
        Err(error) => (error.to_http_status(), headers, error.to_string()).into_response(),
    }
}

/// Returns the content of the file `name` in the artifact that `token` grants access to.
async fn load_file(state: &ApiState, token: &str, name: String) -> Result<Vec<u8>, ApiError> {
    let (run, artifact_id) = verify_token(&state.storage.keys, token).ok_or_else(|| {
        ApiError::unauthenticated("this link has expired; open the preview from the run's page")
    })?;
    let (_, blob) = state.services.queries.get_artifact(run, artifact_id).await?;
    let archive_path =
        state.storage.blobs.fetch_file(&blob).await.map_err(ApiError::from_blob_error)?;
    let content = state.storage.run_blocking(move |_| Ok(read_zip_entry(archive_path, &name)?));
    content.await?.ok_or_else(|| {
        ApiError::not_found(format!(
            "the file is not in the artifact, or is larger than {} MiB",
            MAX_FILE_BYTES >> 20
        ))
    })
}

/// Returns `None` if the entry `name` does not exist or is larger than `MAX_FILE_BYTES`.
fn read_zip_entry(archive_path: PathBuf, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
    let mut archive = ZipArchive::new(BufReader::new(File::open(archive_path)?))?;
    let Ok(entry) = archive.by_name(name) else { return Ok(None) };
    let mut content = Vec::new();
    entry.take(MAX_FILE_BYTES + 1).read_to_end(&mut content)?;
    Ok((content.len() as u64 <= MAX_FILE_BYTES).then_some(content))
}
