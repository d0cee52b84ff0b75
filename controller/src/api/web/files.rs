//! Handlers that serve job logs and artifacts.

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use gridci_proto::{CellKey, CellNumber, RunId};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use regex::bytes::RegexBuilder;
use serde::{Deserialize, Serialize};

use super::SharedState;
use super::error::{JsonError, PageError};
use super::extractors::Viewer;
use crate::api::ApiError;
use crate::storage::blobs::read_file;
use crate::storage::log_index::IndexedLog;

const DEFAULT_LINE_COUNT: u64 = 500;
const MAX_LINE_COUNT: u64 = 2000;
const MAX_SEARCH_BYTES: usize = 500;

pub async fn get_log(
    State(state): SharedState,
    viewer: Viewer,
    Path((run, cell)): Path<(RunId, CellNumber)>,
) -> Result<Response, PageError> {
    let queries = &state.services.queries;
    queries.authorize(&viewer.principal, run).await?;
    let path = queries.fetch_log(CellKey { run, cell }).await?;
    let path = path.ok_or_else(|| ApiError::not_found("this job has no log"))?;
    let body = Body::from_stream(read_file(&path).await.map_err(ApiError::from_blob_error)?);
    Ok(([(header::CONTENT_TYPE, "text/plain; charset=utf-8")], body).into_response())
}

/// Selects a range of log lines. By default, selects the last lines.
#[derive(Deserialize)]
pub struct LogRangeQuery {
    #[serde(rename = "from")]
    from_line: Option<u64>,
    #[serde(rename = "around")]
    around_line: Option<u64>,
    offset: Option<u64>,
    /// Selects the lines around the first case-insensitive match of this text at or after
    /// `from_line`.
    search: Option<String>,
    count: Option<u64>,
}

/// Consecutive lines of a log. Line numbers start at 1.
#[derive(Serialize)]
pub struct LogRange {
    #[serde(rename = "first")]
    first_line: u64,
    lines: Vec<String>,
    #[serde(rename = "total")]
    total_lines: u64,
    /// The line that `around_line`, `offset` or `search` has selected.
    #[serde(rename = "target")]
    target_line: Option<u64>,
}

impl LogRangeQuery {
    fn read_range(&self, log: &IndexedLog) -> anyhow::Result<LogRange> {
        let line_count = self.count.unwrap_or(DEFAULT_LINE_COUNT).min(MAX_LINE_COUNT);
        let end_line = log.get_line_number(log.bytes)?;
        let total_lines = end_line - 1;
        let target_line = match (&self.search, self.offset) {
            (Some(text), _) => {
                let mut builder = RegexBuilder::new(&regex::escape(text));
                let pattern = builder.case_insensitive(true).unicode(false).build()?;
                log.find_line(&pattern, text.len() as u64, self.from_line.unwrap_or(1))?
            }
            (None, Some(offset)) => Some(log.get_line_number(offset)?),
            (None, None) => self.around_line.map(|line| line.min(total_lines)),
        };
        let first_line = target_line
            .map(|line| line.saturating_sub(line_count / 4))
            .or(self.from_line)
            .unwrap_or(end_line.saturating_sub(line_count))
            .max(1);
        let line_count = line_count.min(end_line.saturating_sub(first_line));
        let lines = log.read_lines(first_line, line_count)?;
        Ok(LogRange { first_line, lines, total_lines, target_line })
    }
}

pub async fn get_log_lines(
    State(state): SharedState,
    viewer: Viewer,
    Path((run, cell)): Path<(RunId, CellNumber)>,
    Query(query): Query<LogRangeQuery>,
) -> Result<Json<LogRange>, JsonError> {
    let queries = &state.services.queries;
    queries.authorize(&viewer.principal, run).await?;
    if query.search.as_ref().is_some_and(|text| text.len() > MAX_SEARCH_BYTES) {
        let message = format!("the search text is limited to {MAX_SEARCH_BYTES} bytes");
        return Err(ApiError::invalid_argument(message).into());
    }
    let Some(path) = queries.fetch_log(CellKey { run, cell }).await? else {
        let lines = Vec::new();
        return Ok(Json(LogRange { first_line: 1, lines, total_lines: 0, target_line: None }));
    };
    let read_range = move |_: &_| Ok(query.read_range(&IndexedLog::open(&path)?)?);
    Ok(Json(state.storage.run_blocking(read_range).await?))
}

pub async fn download_artifact(
    State(state): SharedState,
    viewer: Viewer,
    Path((run, artifact_id)): Path<(RunId, u64)>,
) -> Result<Response, PageError> {
    let queries = &state.services.queries;
    queries.authorize(&viewer.principal, run).await?;
    let (artifact, blob) = queries.get_artifact(run, artifact_id).await?;
    let data = state.storage.blobs.read(&blob).await.map_err(ApiError::from_blob_error)?;
    let name = utf8_percent_encode(&artifact.name, NON_ALPHANUMERIC);
    let extension = if artifact.is_zipped { ".zip" } else { "" };
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".into()),
        (header::CONTENT_LENGTH, artifact.bytes.to_string()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename*=UTF-8''{name}{extension}")),
    ];
    Ok((headers, Body::from_stream(data)).into_response())
}
