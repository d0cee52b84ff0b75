//! The page that shows the runners, their GPUs and the queue.

use askama::Template;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use chrono::{DateTime, Utc};
use gridci_common::now;

use super::format::format_duration;
use super::{Layout, render_page};
use crate::api::web::SharedState;
use crate::api::web::error::PageError;
use crate::api::web::extractors::Viewer;
use crate::runs::FleetStatus;

#[derive(Template)]
#[template(path = "fleet.html")]
struct FleetPage {
    layout: Layout,
    fleet: FleetStatus,
    now: DateTime<Utc>,
}

pub async fn show_fleet(State(state): SharedState, viewer: Viewer) -> Result<Response, PageError> {
    viewer.require_fleet_access()?;
    let page = FleetPage {
        layout: Layout::from_viewer(&viewer, true),
        fleet: state.services.fleet.get_status().await?,
        now: now(),
    };
    Ok(render_page(StatusCode::OK, &page))
}

impl FleetPage {
    /// Returns the GPU counts `(total, allocated, quarantined)`.
    fn count_gpus(&self) -> (usize, usize, usize) {
        let iter_gpus = || self.fleet.hosts.iter().flat_map(|host| &host.gpus);
        (
            iter_gpus().count(),
            iter_gpus().filter(|gpu| gpu.running_job.is_some()).count(),
            iter_gpus().filter(|gpu| gpu.quarantine.is_some()).count(),
        )
    }

    fn count_queued_jobs(&self) -> usize {
        self.fleet.queue.iter().map(|entry| entry.job_count).sum()
    }

    fn format_time_since(&self, time: &DateTime<Utc>) -> String {
        format_duration(self.now - time)
    }
}
