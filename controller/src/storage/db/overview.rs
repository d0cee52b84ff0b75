//! Summary queries over many runs, for the workflow and fleet pages.

use chrono::{DateTime, TimeDelta, Utc};
use gridci_proto::Run;
use gridci_report::timing::trend::Attempt;

use super::reports::{SELECT_RUNS, read_run};
use super::sql::for_each_row;
use super::{Connection, read_conclusion, select};
use crate::storage::Result;

/// Maximum attempts loaded for one page; bounds the latency for a workflow with a large matrix.
const MAX_ATTEMPTS: usize = 20_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RunFilter {
    All,
    /// Runs that GitHub has triggered.
    Published,
    /// Runs that GitHub has triggered, and imported runs.
    Trusted,
    /// Runs submitted from a working tree without `--job` or `--matrix`.
    Submitted,
}

/// Returns up to `limit` runs of a workflow, newest first, without their jobs.
pub fn list_runs(
    db: &Connection,
    filter: RunFilter,
    repository: &str,
    path: &str,
    git_ref: Option<&str>,
    limit: usize,
) -> Result<Vec<Run>> {
    let condition = match filter {
        RunFilter::All => "TRUE",
        RunFilter::Published => "is_published",
        RunFilter::Trusted => "NOT is_submitted",
        RunFilter::Submitted => "is_submitted AND NOT is_partial",
    };
    let sql = format!(
        "{SELECT_RUNS} WHERE repository = ?1 AND path = ?2 AND NOT is_deleted AND {condition}"
    );
    match git_ref {
        Some(git_ref) => select(
            db,
            &format!("{sql} AND git_ref = ?4 ORDER BY id DESC LIMIT ?3"),
            (repository, path, limit, git_ref),
            read_run,
        ),
        None => select(
            db,
            &format!("{sql} ORDER BY runs.number DESC LIMIT ?3"),
            (repository, path, limit),
            read_run,
        ),
    }
}

pub fn load_attempts(db: &Connection, runs: Vec<Run>) -> Result<Vec<(Run, Vec<Attempt>)>> {
    let sql = "SELECT name, conclusion, listing = 'shown', lost, finished_at - started_at, started_at - queued_at
               FROM cells WHERE run = ?1 AND runner IS NOT NULL";
    let (mut runs_with_attempts, mut attempt_count) = (Vec::new(), 0);
    for run in runs {
        let attempts = select(db, sql, [run.id], |row| {
            let read_duration = |column: usize| {
                let duration = row.get::<_, Option<TimeDelta>>(column);
                duration.map(|duration| duration.unwrap_or_default().max(TimeDelta::zero()))
            };
            Ok(Attempt {
                name: row.get(0)?,
                conclusion: read_conclusion(row, "conclusion")?,
                is_latest: row.get(2)?,
                is_lost: row.get(3)?,
                run_time: read_duration(4)?,
                queue_time: read_duration(5)?,
            })
        })?;
        attempt_count += attempts.len();
        runs_with_attempts.push((run, attempts));
        if attempt_count > MAX_ATTEMPTS {
            break;
        }
    }
    Ok(runs_with_attempts)
}

/// Calls `visit` with `(runner, started_at, finished_at, gpu_count)` for each job that finished
/// after `start_time`.
pub fn for_each_job_interval(
    db: &Connection,
    start_time: DateTime<Utc>,
    mut visit: impl FnMut((String, DateTime<Utc>, DateTime<Utc>, u32)),
) -> Result<()> {
    let sql = "SELECT runner, started_at, finished_at, gpus FROM cells
               WHERE finished_at > ?1 AND runner IS NOT NULL AND started_at IS NOT NULL";
    for_each_row(db, sql, [start_time], |row| row.try_into().map(&mut visit))
}
