//! Handlers for the metrics and the audit log.

use axum::Json;
use axum::extract::{Query, State};
use axum::http::header;
use axum::response::IntoResponse;

use super::SharedState;
use super::error::JsonError;
use super::extractors::ApiClient;
use crate::api::ApiError;
use crate::auth::Role;
use crate::metrics;
use crate::storage::db::audit::{self, AuditEntry, AuditQuery};

pub async fn get_metrics(
    State(state): SharedState,
    ApiClient(principal): ApiClient,
) -> Result<impl IntoResponse, JsonError> {
    if !matches!(principal.role, Role::Metrics | Role::Admin) {
        let message =
            "reading the metrics requires a token from `gridci token create --role metrics`";
        return Err(ApiError::permission_denied(message).into());
    }
    let text = metrics::render_metrics(&state.writer, state.settings.disk_directory.clone()).await;
    Ok(([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text.map_err(ApiError::internal)?))
}

pub async fn list_audit_entries(
    State(state): SharedState,
    ApiClient(principal): ApiClient,
    Query(query): Query<AuditQuery>,
) -> Result<Json<Vec<AuditEntry>>, JsonError> {
    if principal.role != Role::Admin {
        return Err(ApiError::admin_required("reading the audit log").into());
    }
    query.validate().map_err(ApiError::invalid_argument)?;
    Ok(Json(state.storage.read(move |db| audit::list(db, &query)).await?))
}
