//! Waits until a service container passes its health check.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use gridci_lang::Value;

use super::Engine;

const HEALTH_POLL_INTERVAL: Duration = Duration::from_millis(250);
const DEFAULT_HEALTH_INTERVAL: Duration = Duration::from_secs(30);

/// Returns once container `id` is healthy, or immediately if it has no health check.
pub(super) async fn wait_until_healthy(engine: &Engine, id: &str) -> Result<()> {
    let (mut previous_log, mut last_check_time) = (String::new(), Instant::now());
    loop {
        let inspect_output: Value =
            serde_json::from_str(&engine.run(&["container", "inspect", id]).await?)?;
        let container = inspect_output.items().first().context("the container no longer exists")?;
        // Before version 4.4, Podman named this field `Healthcheck`.
        let health_fields =
            ["State.Health", "State.Healthcheck"].map(|name| container.get_path(name));
        let Some(health) =
            health_fields.into_iter().find(|health| health.get("Status").is_truthy())
        else {
            return Ok(());
        };
        match &*health.get("Status").to_text() {
            "healthy" => return Ok(()),
            _ if !container.get_path("State.Running").is_truthy() => {
                bail!("the container exited with code {}", container.get_path("State.ExitCode"))
            }
            "starting" => {}
            status => bail!("the health check reports the status {status}"),
        }
        let log = health.get("Log").to_json();
        if previous_log != log {
            (previous_log, last_check_time) = (log, Instant::now());
        }
        tokio::time::sleep(HEALTH_POLL_INTERVAL).await;
        // Never run a check before its interval has elapsed, because each failure consumes one
        // of the service's retries.
        let interval = Some(container.get_path("Config.Healthcheck.Interval").to_number() as u64)
            .filter(|&interval| interval > 0);
        if last_check_time.elapsed()
            > interval.map_or(DEFAULT_HEALTH_INTERVAL, Duration::from_nanos) + HEALTH_POLL_INTERVAL
        {
            engine.run_health_check(id).await;
            last_check_time = Instant::now();
        }
    }
}
