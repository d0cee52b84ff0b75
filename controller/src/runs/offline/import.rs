//! Stores runs that were executed by another system or produced by a simulation.

use chrono::{DateTime, Utc};
use gridci_common::now;
use gridci_engine::Output;
use gridci_engine::model::{Cell, CellKind, CellState, Phase};
use gridci_engine::simulation::{
    FinishedRun, Scenario, Simulation, SimulationError, find_entries_by_name,
};
use gridci_engine::submission::{GITHUB_COM, SubmissionError, ValidatedRun};
use gridci_lang::plan::{CellLimitError, MAX_CELLS_IN_RUN, PlanEntry};
use gridci_proto::{CellKey, CellNumber, Conclusion, RunId, Submission};
use itertools::Itertools;

use crate::github::ImportedJob;
use crate::storage::db::commit_output;
use crate::storage::db::runs::{self, IMPORT_OWNER, NewRun};
use crate::storage::{self, Storage, StorageError};

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error(transparent)]
    TooManyJobs(CellLimitError),
    #[error("no imported job name matches a job of the workflow; `gridci plan` lists the names")]
    NoMatchingJob,
    #[error(transparent)]
    Submission(#[from] SubmissionError),
    #[error(transparent)]
    Plan(#[from] SimulationError),
    #[error(transparent)]
    Storage(#[from] StorageError),
}

/// Imports `jobs` as a run. Returns the run's id and the job names that match no cell of the
/// workflow; those jobs are imported too.
pub fn import_run(
    storage: &Storage,
    submission: Submission,
    actor: &str,
    jobs: &[ImportedJob],
) -> Result<(RunId, Vec<String>), ImportError> {
    if jobs.len() > MAX_CELLS_IN_RUN {
        return Err(ImportError::TooManyJobs(CellLimitError));
    }
    let title = submission.commit_message.lines().next().unwrap_or_default().to_owned();
    let spec = ValidatedRun::new(submission, actor, GITHUB_COM, None)?.spec;
    let (entries, is_plan_complete) =
        find_entries_by_name(&spec, jobs.iter().map(|job| &*job.name))?;
    let unmatched_jobs = jobs.iter().zip(&entries).filter(|(_, entry)| entry.is_none());
    let unmatched_names = unmatched_jobs.map(|(job, _)| job.name.clone()).collect_vec();
    if is_plan_complete && unmatched_names.len() == jobs.len() {
        return Err(ImportError::NoMatchingJob);
    }
    let start_time = jobs.iter().filter_map(|job| Some(job.timestamps?.0)).min();
    let cells = (jobs.iter().zip(entries).enumerate())
        .map(|(index, (job, entry))| build_cell(index, job, entry, start_time))
        .collect();
    let run = FinishedRun { spec, title, cells, start_time, root_state: CellState::default() };
    Ok((store_finished_run(storage, run)?, unmatched_names))
}

/// Stores the result of a simulation as a finished run, and returns its id.
pub fn save_simulation(
    storage: &Storage,
    scenario: &Scenario,
    simulation: &Simulation,
) -> storage::Result<RunId> {
    store_finished_run(storage, scenario.build_finished_run(simulation, now()))
}

/// Builds the cell of the imported job at `index`. `entry` is the matching entry of the workflow's
/// plan with its index in the plan. A job without timestamps starts at `run_start_time`.
fn build_cell(
    index: usize,
    job: &ImportedJob,
    entry: Option<(usize, PlanEntry)>,
    run_start_time: Option<DateTime<Utc>>,
) -> Cell {
    let default_time = run_start_time.unwrap_or(DateTime::UNIX_EPOCH);
    let (queued_at, started_at) = job.timestamps.unwrap_or((default_time, default_time));
    let (plan_index, job_id, matrix) = match entry {
        Some((plan_index, entry)) => (plan_index, entry.id, entry.matrix),
        None => {
            let job_id = job.name.split(" (").next().unwrap_or_default();
            (MAX_CELLS_IN_RUN, job_id.to_owned(), Default::default())
        }
    };
    let has_run = job.conclusion != Conclusion::Skipped;
    let finished_at = started_at.checked_add_signed(job.duration);
    Cell {
        number: CellNumber(index as u32 + 1),
        position: format!("{plan_index:06}/{index:06}"),
        job_id,
        matrix,
        name: job.name.clone(),
        conclusion: job.conclusion,
        runner: has_run.then(|| job.runner.clone().unwrap_or_default()),
        queued_at: has_run.then_some(queued_at),
        started_at: has_run.then_some(started_at),
        finished_at: Some(finished_at.unwrap_or(DateTime::<Utc>::MAX_UTC)),
        state: CellState { labels: job.labels.clone(), ..CellState::default() },
        ..Cell::default()
    }
}

/// Stores `run` and returns its id. If its `start_time` is `None`, its cells have durations but no
/// wall-clock timestamps.
fn store_finished_run(storage: &Storage, run: FinishedRun) -> storage::Result<RunId> {
    let FinishedRun { spec, title, cells, start_time, root_state } = run;
    let conclusion = [Conclusion::Failure, Conclusion::Cancelled]
        .into_iter()
        .find(|&conclusion| cells.iter().any(|cell| cell.conclusion == conclusion))
        .unwrap_or(Conclusion::Success);
    let created_at = start_time.unwrap_or_else(now);
    let root = Cell {
        kind: CellKind::Call,
        conclusion,
        queued_at: Some(created_at),
        finished_at: cells.iter().filter_map(|cell| cell.finished_at).chain([created_at]).max(),
        state: root_state,
        ..Cell::default()
    };
    storage.database.write(|db| {
        let (id, number) = runs::get_next_id_and_number(db, &spec)?;
        let row = NewRun {
            id,
            number,
            title: &title,
            owner: IMPORT_OWNER,
            spec: &spec,
            now: created_at,
            is_untimed: start_time.is_none(),
        };
        runs::insert(db, row)?;
        let cells = cells.into_iter().chain([root]).map(|cell| {
            let key = CellKey { run: id, cell: cell.number };
            (key, Some(Cell { phase: Phase::Done, attempt: 1, ..cell }))
        });
        commit_output(db, &Output { cells: cells.collect(), ..Output::default() })?;
        Ok(id)
    })
}
