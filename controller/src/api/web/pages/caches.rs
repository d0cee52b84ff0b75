//! The page that lists a repository's cache entries.

use askama::Template;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use gridci_proto::ListedCache;

use super::format::{format_size, format_timestamp_ms};
use super::{Layout, render_page};
use crate::api::web::SharedState;
use crate::api::web::error::PageError;
use crate::api::web::extractors::{Actor, Viewer};

const MAX_ROWS: usize = 500;

#[derive(Template)]
#[template(path = "caches.html")]
struct CachesPage {
    layout: Layout,
    repository: String,
    entries: Vec<ListedCache>,
    total_bytes: u64,
    can_write: bool,
}

pub async fn show_caches(
    State(state): SharedState,
    Actor(principal): Actor,
    Path((owner, name)): Path<(String, String)>,
) -> Result<Response, PageError> {
    let repository = format!("{owner}/{name}");
    let entries = state.services.caches.list_entries(&principal, repository.clone()).await?;
    let viewer = Viewer::new(Some(principal), &[]);
    let page = CachesPage {
        layout: Layout::from_viewer(&viewer, false),
        can_write: viewer.can_write(&repository),
        total_bytes: entries.iter().map(|entry| entry.bytes).sum(),
        repository,
        entries,
    };
    Ok(render_page(StatusCode::OK, &page))
}
