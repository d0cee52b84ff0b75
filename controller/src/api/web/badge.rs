//! Renders a workflow's latest result as an SVG status badge.

use askama::Template;
use axum::extract::{Path, Query, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use gridci_proto::{Conclusion, RunId};

use super::SharedState;
use super::error::PageError;
use super::extractors::Viewer;
use super::queries::BranchQuery;
use crate::auth::matches_any_pattern;
use crate::storage::StorageError;
use crate::storage::db::overview::{self, RunFilter};
use crate::storage::db::{Connection, runs};

const MAX_NAME_LENGTH: usize = 60;
/// The number of recent runs that are searched for a success or a failure.
const MAX_SEARCHED_RUNS: usize = 20;

#[derive(Template)]
#[template(path = "badge.svg", escape = "html")]
struct Badge {
    name: String,
    status_text: &'static str,
    colour: &'static str,
}

impl Badge {
    fn new(workflow_name: &str, result: Option<Conclusion>) -> Self {
        let (status_text, colour) = match result {
            Some(Conclusion::Success) => ("passing", "#1a7f37"),
            Some(_) => ("failing", "#c4232d"),
            None => ("no result", "#6e7781"),
        };
        let name = workflow_name.rsplit('/').next().unwrap_or_default();
        let name = name
            .chars()
            .filter(|character| !character.is_control())
            .take(MAX_NAME_LENGTH)
            .collect();
        Self { name, status_text, colour }
    }

    /// Loads the badge of the workflow at `path`, for the default branch unless `query` has a
    /// branch.
    fn load(
        db: &Connection,
        repository: &str,
        path: &str,
        query: &BranchQuery,
    ) -> Result<Self, StorageError> {
        let filter = if query.is_submitted == Some(true) {
            RunFilter::Submitted
        } else {
            RunFilter::Published
        };
        let list_runs =
            |git_ref, limit| overview::list_runs(db, filter, repository, path, git_ref, limit);
        let Some(latest_run) = list_runs(None, 1)?.pop() else {
            return Ok(Self::new("gridci", None));
        };
        let git_ref = match query.to_git_ref() {
            None => runs::load_spec(db, RunId(latest_run.id))?.map(|spec| {
                format!("refs/heads/{}", spec.github.get_path("event.repository.default_branch"))
            }),
            git_ref => git_ref,
        };
        let result = list_runs(git_ref.as_deref(), MAX_SEARCHED_RUNS)?
            .iter()
            .map(|run| run.conclusion())
            .find(|result| matches!(result, Conclusion::Success | Conclusion::Failure));
        Ok(Self::new(&latest_run.workflow, result))
    }

    fn estimate_width(text: &str) -> usize {
        text.chars().count() * 13 / 2 + 14
    }
}

pub async fn render_badge(
    State(state): SharedState,
    viewer: Result<Viewer, Response>,
    Path((owner, name, path)): Path<(String, String, String)>,
    Query(query): Query<BranchQuery>,
) -> Result<Response, PageError> {
    let repository = format!("{owner}/{name}");
    if !matches_any_pattern(&repository, &state.settings.public_badges) {
        match viewer {
            Ok(viewer) => viewer.principal.require_access(&repository)?,
            Err(rejection) => return Ok(rejection),
        }
    }
    let badge = state.storage.read(move |db| Badge::load(db, &repository, &path, &query)).await?;
    let svg = badge.render().unwrap_or_default();
    Ok(([(header::CONTENT_TYPE, "image/svg+xml")], svg).into_response())
}
