//! Counts and logs the committed state transitions of runs and jobs.

use std::sync::LazyLock;
use std::time::Duration;

use gridci_engine::Output;
use gridci_engine::model::{Cell, CellKind, Phase};
use gridci_proto::{CellKey, CellNumber, Conclusion};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::{Label, create_counter_family};

/// Histogram buckets in seconds, from the dispatch latency with idle runners to the default queue
/// timeout of one day.
const QUEUE_WAIT_BUCKETS: [f64; 11] =
    [0.01, 0.1, 1., 5., 15., 60., 300., 900., 3600., 14_400., 86_400.];

static ENDED_RUNS: LazyLock<Family<Label, Counter>> =
    LazyLock::new(|| create_counter_family("result", Outcome::RUN_OUTCOMES.map(Outcome::as_str)));
static ENDED_JOBS: LazyLock<Family<Label, Counter>> =
    LazyLock::new(|| create_counter_family("result", Outcome::JOB_OUTCOMES.map(Outcome::as_str)));
static QUEUE_WAIT_SECONDS: LazyLock<Histogram> =
    LazyLock::new(|| Histogram::new(QUEUE_WAIT_BUCKETS));
static COMMIT_SECONDS: LazyLock<Histogram> =
    LazyLock::new(|| Histogram::new(exponential_buckets(0.000_25, 2., 16)));
static FAILED_COMMITS: LazyLock<Counter> = LazyLock::new(Counter::default);

/// The result of a run or a job attempt that has ended.
#[derive(Clone, Copy)]
enum Outcome {
    Success,
    Failure,
    Cancelled,
    Skipped,
    Lost,
}

impl Outcome {
    const RUN_OUTCOMES: [Self; 4] = [Self::Success, Self::Failure, Self::Cancelled, Self::Skipped];
    const JOB_OUTCOMES: [Self; 5] =
        [Self::Success, Self::Failure, Self::Cancelled, Self::Skipped, Self::Lost];

    fn from_cell(cell: &Cell) -> Self {
        match cell.conclusion {
            _ if cell.is_lost => Self::Lost,
            Conclusion::Success => Self::Success,
            Conclusion::Failure | Conclusion::None => Self::Failure,
            Conclusion::Cancelled => Self::Cancelled,
            Conclusion::Skipped => Self::Skipped,
        }
    }

    /// Returns the value of the `result` label.
    fn as_str(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Failure => "failure",
            Self::Cancelled => "cancelled",
            Self::Skipped => "skipped",
            Self::Lost => "lost",
        }
    }
}

pub fn register_metrics(registry: &mut Registry) {
    registry.register("runs_ended", "Runs that have ended", ENDED_RUNS.clone());
    registry.register("jobs_ended", "Attempts of jobs that have ended", ENDED_JOBS.clone());
    registry.register(
        "queue_wait_seconds",
        "How long jobs waited for a runner",
        QUEUE_WAIT_SECONDS.clone(),
    );
    registry.register(
        "commit_seconds",
        "Time to apply and commit a batch of requests",
        COMMIT_SECONDS.clone(),
    );
    registry.register("commit_failures", "Batches that failed to commit", FAILED_COMMITS.clone());
}

pub fn record_failed_commit() {
    FAILED_COMMITS.inc();
}

/// Records a batch that took `duration`, and the phase transitions in its `output`.
pub fn record_commit(output: &Output, duration: Duration) {
    COMMIT_SECONDS.observe(duration.as_secs_f64());
    for &(key, phase) in &output.phase_transitions {
        let Some(Some(cell)) = output.cells.get(&key) else { continue };
        let (run, is_root) = (key.run.0, key.cell == CellNumber::ROOT);
        match phase {
            Phase::Done if is_root => {
                let result = Outcome::from_cell(cell).as_str();
                ENDED_RUNS.get_or_create(&[("result", result)]).inc();
                tracing::info!(run, result, reason = cell.reason, "run ended");
            }
            _ if is_root => tracing::info!(run, attempt = cell.attempt, "run started"),
            _ if cell.kind == CellKind::Call => {}
            Phase::Done => record_job_end(key, cell),
            _ => record_job_start(key, cell),
        }
    }
}

fn record_job_start(key: CellKey, cell: &Cell) {
    let (Some(runner), Some(queued_at), Some(started_at)) =
        (&cell.runner, cell.queued_at, cell.started_at)
    else {
        return;
    };
    QUEUE_WAIT_SECONDS.observe((started_at - queued_at).as_seconds_f64().max(0.0));
    tracing::debug!(run = key.run.0, job = key.cell.0, runner, name = cell.name, "job assigned");
}

fn record_job_end(key: CellKey, cell: &Cell) {
    let (run, job, Cell { runner, name, attempt, reason, .. }) = (key.run.0, key.cell.0, cell);
    let outcome = Outcome::from_cell(cell);
    let result = outcome.as_str();
    ENDED_JOBS.get_or_create(&[("result", result)]).inc();
    match outcome {
        Outcome::Lost => tracing::warn!(run, job, runner, name, attempt, reason, "job lost"),
        Outcome::Failure => tracing::info!(run, job, runner, name, attempt, reason, "job failed"),
        _ => tracing::debug!(run, job, runner, name, result, "job ended"),
    }
}
