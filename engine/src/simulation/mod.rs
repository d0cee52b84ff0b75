//! Replays job durations on a simulated fleet, using the same engine and placement code as real
//! runs.

mod error;
mod fleet;
mod replay;
mod suggestion;

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use gridci_lang::pairing::Pairing;
use gridci_lang::{Bundle, Value, plan};
use gridci_proto::{CellNumber, Conclusion, Source, Submission};
use itertools::{Either, Itertools};

use crate::history::CellIdentity;
use crate::model::{Cell, CellKind, CellState, Spec};
use crate::submission::{GITHUB_COM, ValidatedRun};
use crate::{RankingMode, model};

pub use error::SimulationError;
pub use suggestion::{SimulatedEffect, TuningSuggestion};

const SIMULATION_REPOSITORY: &str = "local/simulation";
/// The initial time of the virtual clock.
const START_TIME: DateTime<Utc> = DateTime::UNIX_EPOCH;

/// The input of a simulation: a workflow, job durations and a fleet.
#[derive(Clone)]
pub struct Scenario {
    spec: Spec,
    recorded_cells: Vec<RecordedCell>,
    /// The durations used for ranking. Defaults to `recorded_cells`.
    estimates: Option<Vec<(CellIdentity, TimeDelta)>>,
    /// Comma-separated labels and the number of machines that have them. Each machine runs one job
    /// at a time.
    pub fleet: Vec<(String, u32)>,
    pub ranking_mode: RankingMode,
    /// Pairings in addition to those in the tuning file.
    pub pairings: Vec<Pairing>,
    warnings: Vec<String>,
}

/// The duration and the outputs with which a cell is replayed.
#[derive(Clone)]
struct RecordedCell {
    identity: CellIdentity,
    duration: TimeDelta,
    outputs: Value,
}

/// The result of simulating a `Scenario`.
pub struct Simulation {
    pub makespan: TimeDelta,
    /// In workflow order.
    pub jobs: Vec<JobInterval>,
    pub omitted_cells: Vec<String>,
    /// Warnings about possible differences from the requested scenario.
    pub warnings: Vec<String>,
    /// The time that the engine took to process each batch of job completions. Empty unless
    /// [`Scenario::simulate_with_timer`] was used.
    pub decision_latencies: Vec<Duration>,
    cells: Vec<Cell>,
}

/// The start and the end of a job, relative to the start of the run.
pub struct JobInterval {
    pub name: String,
    pub runner: String,
    pub start: TimeDelta,
    pub end: TimeDelta,
}

impl Scenario {
    /// Creates a scenario from `durations`, by job name. `commit` seeds the pairwise
    /// reduction.
    pub fn new(
        submission: Submission,
        commit: &str,
        durations: &[(String, TimeDelta)],
    ) -> Result<Self, SimulationError> {
        let source = Source {
            repository: SIMULATION_REPOSITORY.into(),
            commit: "0".repeat(40),
            ..Source::default()
        };
        let submission = Submission {
            source: Some(source),
            git_ref: "refs/heads/main".into(),
            default_branch: "main".into(),
            ..submission
        };
        let mut spec = ValidatedRun::new(submission, "simulation", GITHUB_COM, None)?.spec;
        spec.github.set("sha", commit);
        let mut scenario = Self::from_spec(spec, Vec::new());
        scenario.recorded_cells = scenario
            .resolve_job_names(durations)?
            .into_iter()
            .map(|(identity, duration)| RecordedCell { identity, duration, outputs: Value::Null })
            .collect();
        Ok(scenario)
    }

    /// Creates a scenario from a stored run. The fleet has as many machines of each kind as the run
    /// used at its peak.
    pub fn from_run(spec: Spec, cells: Vec<Cell>) -> Self {
        let intervals = cells
            .iter()
            .filter(|cell| {
                cell.kind == CellKind::Current
                    && cell.conclusion != Conclusion::Cancelled
                    && !cell.is_lost
            })
            .filter_map(|cell| Some((cell, cell.started_at?, cell.finished_at?)))
            .collect_vec();
        let recorded_cells = intervals.iter().map(|&(cell, start, end)| RecordedCell {
            identity: CellIdentity::from_cell(cell),
            duration: (end - start).max(TimeDelta::zero()),
            outputs: cell.outputs.clone(),
        });
        Self {
            fleet: fleet::infer_fleet(&intervals),
            ..Self::from_spec(spec, recorded_cells.collect())
        }
    }

    fn from_spec(mut spec: Spec, recorded_cells: Vec<RecordedCell>) -> Self {
        // Removes the trust policy, because a simulation has no approvers. The head commit must
        // still seed the pairwise reduction.
        let head = spec.github.get_path("event.pull_request.head.sha").clone();
        if spec.trust_policy.take().is_some() && head.is_truthy() {
            spec.github.set("sha", head);
        }
        Self {
            spec,
            recorded_cells,
            estimates: None,
            fleet: Vec::new(),
            ranking_mode: RankingMode::History,
            pairings: Vec::new(),
            warnings: Vec::new(),
        }
    }

    pub fn set_tuning(&mut self, tuning: String) {
        self.spec.tuning = Some(tuning);
    }

    pub fn set_event(&mut self, event: &str) {
        self.spec.github.set("event_name", event);
    }

    pub fn set_estimates(
        &mut self,
        durations: &[(String, TimeDelta)],
    ) -> Result<(), SimulationError> {
        self.estimates = Some(self.resolve_job_names(durations)?);
        Ok(())
    }

    pub fn load_bundle(&self) -> Bundle {
        let mut bundle = model::load_bundle(&self.spec.workflows, self.spec.tuning.as_deref());
        bundle.tuning.extra_pairings.clone_from(&self.pairings);
        bundle
    }

    /// Resolves the job names in `durations` to cell identities.
    fn resolve_job_names(
        &mut self,
        durations: &[(String, TimeDelta)],
    ) -> Result<Vec<(CellIdentity, TimeDelta)>, SimulationError> {
        let (entries, is_plan_complete) =
            find_entries_by_name(&self.spec, durations.iter().map(|(name, _)| &**name))?;
        if !is_plan_complete {
            return Err(SimulationError::DeferredMatrix);
        }
        let (cells, unmatched_names): (Vec<_>, Vec<_>) =
            durations.iter().zip(entries).partition_map(|((name, duration), entry)| match entry {
                Some((_, entry)) => Either::Left((
                    CellIdentity {
                        job_id: entry.id,
                        name: entry.name,
                        matrix: entry.matrix.to_json(),
                    },
                    *duration,
                )),
                None => Either::Right(name),
            });
        if cells.is_empty() {
            return Err(SimulationError::NoMatchingJob);
        }
        self.warnings.extend(unmatched_names.first().map(|name| {
            format!(
                "{} of the durations match no job, such as that of '{name}'",
                unmatched_names.len()
            )
        }));
        Ok(cells)
    }

    /// Converts `simulation` to a run that finished at `now`, for the caller to store.
    pub fn build_finished_run(&self, simulation: &Simulation, now: DateTime<Utc>) -> FinishedRun {
        let (mut spec, start_time) =
            (self.spec.clone(), now.checked_sub_signed(simulation.makespan).unwrap_or_default());
        spec.source.repository = SIMULATION_REPOSITORY.into();
        let shift_timestamps = |cell: &Cell| {
            let [queued_at, started_at, finished_at] =
                [cell.queued_at, cell.started_at, cell.finished_at]
                    .map(|time| time.map(|time| start_time + (time - START_TIME)));
            Cell { queued_at, started_at, finished_at, ..cell.clone() }
        };
        let (root, cells): (Vec<_>, Vec<_>) = simulation
            .cells
            .iter()
            .map(shift_timestamps)
            .partition(|cell| cell.number == CellNumber::ROOT);
        let title = format!(
            "Simulated on {}",
            self.fleet.iter().map(|(labels, count)| format!("{count} × {labels}")).join(", ")
        );
        let root_state = root.into_iter().next().unwrap_or_default().state;
        FinishedRun { spec, title, cells, start_time: Some(start_time), root_state }
    }
}

/// A run that was simulated or imported, and that the engine never executes.
pub struct FinishedRun {
    pub spec: Spec,
    pub title: String,
    pub cells: Vec<Cell>,
    /// `None` if the cells have durations but no wall-clock timestamps.
    pub start_time: Option<DateTime<Utc>>,
    pub root_state: CellState,
}

/// A plan entry with its index in the plan.
type IndexedEntry = (usize, plan::PlanEntry);

/// Returns the plan entry for each of `names`; duplicate names are matched in order. Also returns
/// whether every matrix can be expanded before the run.
pub fn find_entries_by_name<'a>(
    spec: &Spec,
    names: impl Iterator<Item = &'a str>,
) -> Result<(Vec<Option<IndexedEntry>>, bool), SimulationError> {
    let plan = plan::build_plan(
        &model::load_bundle(&spec.workflows, None),
        &spec.github.get("event_name").to_text(),
    )?;
    let is_plan_complete = !plan.jobs.iter().any(|entry| entry.is_deferred);
    let normalize_name = |name: &str| name.split_whitespace().join(" ").to_lowercase();
    let mut entries = plan
        .jobs
        .into_iter()
        .enumerate()
        .rev()
        .into_group_map_by(|(_, entry)| normalize_name(&entry.name));
    Ok((
        names.map(|name| entries.get_mut(&normalize_name(name))?.pop()).collect(),
        is_plan_complete,
    ))
}
