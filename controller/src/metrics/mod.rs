//! Prometheus metrics. No label value comes from user input, so the number of series is bounded.

mod process;
mod requests;
mod runs;
mod stats;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use gridci_engine::SchedulerStats;
pub use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use prometheus_client::encoding::prometheus_text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;

use crate::storage::writer::Writer;
pub use requests::{
    RejectionReason, count_grpc_request, count_http_request, count_rejection, record_rejection,
};
pub use runs::{record_commit, record_failed_commit};

/// Timeout for the engine's statistics; below Prometheus's scrape timeout of 10 s.
const ENGINE_TIMEOUT: Duration = Duration::from_secs(5);

type Label = [(&'static str, &'static str); 1];

/// Creates a counter family with a zero series for each of `values`, so that `rate()` includes the
/// first increment.
fn create_counter_family(
    label: &'static str,
    values: impl IntoIterator<Item = &'static str>,
) -> Family<Label, Counter> {
    let family = Family::<Label, Counter>::default();
    values.into_iter().for_each(|value| drop(family.get_or_create(&[(label, value)])));
    family
}

/// Renders all metrics. The disk gauges describe the file system of `disk_directory`. Gauges are
/// computed on demand, so no work runs between scrapes.
pub async fn render_metrics(writer: &Writer, disk_directory: PathBuf) -> Result<String> {
    // Use a write transaction instead of a query, so that `engine_up` also tests the database.
    let stats = writer.call(|transaction| Ok(transaction.engine.fleet().collect_stats()));
    let stats = tokio::time::timeout(ENGINE_TIMEOUT, stats).await.ok().and_then(Result::ok);
    let render_task = tokio::task::spawn_blocking(move || {
        let mut text = String::new();
        encode(&mut text, &build_registry(stats, &disk_directory))?;
        Ok(text)
    });
    render_task.await?
}

/// Builds a registry with all metrics. `stats` is `None` if the engine has not responded.
fn build_registry(stats: Option<SchedulerStats>, disk_directory: &Path) -> Registry {
    let mut root_registry = Registry::default();
    process::register_metrics(&mut root_registry);
    let registry = root_registry.sub_registry_with_prefix("gridci");
    let build_info = Info::new([("version", env!("CARGO_PKG_VERSION"))]);
    registry.register("build", "The gridci version", build_info);
    let is_up = ConstGauge::new(i64::from(stats.is_some()));
    registry.register("engine_up", "Whether the engine has responded and committed", is_up);
    if let Some(stats) = stats {
        stats::register_metrics(registry, stats);
    }
    process::register_disk_metrics(registry, disk_directory);
    runs::register_metrics(registry);
    requests::register_metrics(registry);
    root_registry
}
