//! Runs a scenario through the engine with a virtual clock.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BinaryHeap, HashMap, HashSet};
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use gridci_lang::request::to_plain_label;
use gridci_proto::report::Event;
use gridci_proto::{
    CellKey, CellNumber, Conclusion, JobEnd, Report, RunId, RunnerId, decode_timestamp,
};
use itertools::Itertools;

use super::{JobInterval, RecordedCell, START_TIME, Scenario, Simulation, SimulationError, fleet};
use crate::history::{CellIdentity, History};
use crate::model::{Cell, RunSecrets};
use crate::submission::validate_bundle;
use crate::{Effect, Engine, EngineConfig, Output};

pub const MAX_MACHINES: u64 = 100_000;
const RUN_ID: RunId = RunId(1);

impl Scenario {
    pub fn simulate(&self) -> Result<Simulation, SimulationError> {
        let simulation = self.simulate_with_timer(|| Duration::ZERO)?;
        Ok(Simulation { decision_latencies: Vec::new(), ..simulation })
    }

    /// Like [`simulate`](Self::simulate), and also measures `Simulation::decision_latencies`.
    /// `read_timer` returns the real time that has elapsed since any fixed instant.
    pub fn simulate_with_timer(
        &self,
        mut read_timer: impl FnMut() -> Duration,
    ) -> Result<Simulation, SimulationError> {
        let mut engine = self.create_engine()?;
        let mut replay = Replay::new(&self.recorded_cells);
        let mut decision_latencies = Vec::new();
        replay.apply_output(engine.drain_output())?;
        while replay.advance_clock() {
            let decision_start = read_timer();
            replay.report_completions(&mut engine);
            let output = engine.drain_output();
            decision_latencies.push(read_timer().saturating_sub(decision_start));
            replay.apply_output(output)?;
        }

        let Replay { cells, now, estimated_names, .. } = replay;
        let omitted_cells =
            cells[&CellNumber::ROOT].state.omitted_cells.values().flatten().cloned().collect();
        let cells = cells.into_values().sorted_by(|a, b| a.position.cmp(&b.position)).collect_vec();
        for cell in &cells {
            if let (Conclusion::Failure, Some(reason)) = (cell.conclusion, &cell.reason) {
                let (name, reason) = (cell.name.clone(), reason.clone());
                return Err(SimulationError::CellFailed { name, reason });
            }
        }
        let to_interval = |cell: &Cell| {
            Some(JobInterval {
                name: cell.name.clone(),
                runner: cell.runner.clone()?,
                start: cell.started_at? - START_TIME,
                end: cell.finished_at? - START_TIME,
            })
        };
        Ok(Simulation {
            makespan: now - START_TIME,
            jobs: cells.iter().filter_map(to_interval).collect(),
            warnings: self.collect_warnings(&cells, &estimated_names),
            cells,
            omitted_cells,
            decision_latencies,
        })
    }

    /// Returns an engine with the fleet connected and the run submitted.
    fn create_engine(&self) -> Result<Engine, SimulationError> {
        match self.fleet.iter().map(|(_, count)| u64::from(*count)).sum() {
            0 => return Err(SimulationError::EmptyFleet),
            1..=MAX_MACHINES => {}
            _ => return Err(SimulationError::FleetTooLarge),
        }
        let bundle = self.load_bundle();
        validate_bundle(&bundle)?;
        let config = EngineConfig {
            lease_timeout: TimeDelta::MAX,
            queue_timeout: TimeDelta::MAX,
            is_fleet_fixed: true,
            ranking_mode: self.ranking_mode,
            simulated_labels: Some(fleet::map_to_plain_labels(&self.fleet)),
            ..EngineConfig::default()
        };
        let (mut engine, _) = Engine::new(config, Vec::new(), Vec::new(), START_TIME);
        fleet::connect_machines(&mut engine, &self.fleet);
        let history = match &self.estimates {
            Some(estimates) => History::new(estimates.clone(), HashSet::new()),
            None => build_history(&self.recorded_cells),
        };
        engine.submit_run(RUN_ID, self.spec.clone(), bundle, RunSecrets::default(), history);
        Ok(engine)
    }

    fn collect_warnings(&self, cells: &[Cell], estimated_names: &[String]) -> Vec<String> {
        let mut warnings = self.warnings.clone();
        if let Some(name) = estimated_names.first() {
            warnings.push(format!(
                "{} jobs have no recorded duration and are estimated from similar cells, such as '{name}'",
                estimated_names.len()
            ));
        }
        // Includes the ids of the callers of each recorded job.
        let mut recorded_job_ids = HashSet::new();
        for job_id in self.recorded_cells.iter().map(|cell| cell.identity.job_id.as_str()) {
            recorded_job_ids.extend(job_id.match_indices('/').map(|(end, _)| &job_id[..end]));
            recorded_job_ids.insert(job_id);
        }
        let skipped_cells = cells.iter().filter(|cell| {
            cell.conclusion == Conclusion::Skipped && recorded_job_ids.contains(&*cell.job_id)
        });
        for Cell { name, reason, .. } in skipped_cells.unique_by(|cell| &cell.job_id) {
            let reason = reason.as_deref().unwrap_or_default();
            warnings.push(format!(
                "'{name}' has a recorded duration but is skipped, as {reason}; if that depends on \
                 the real event or on outputs, replay a stored run with --run"
            ));
        }
        let requested_labels: HashSet<_> =
            cells.iter().flat_map(|cell| &cell.state.labels).collect();
        for label in fleet::iter_labels(&self.fleet).unique() {
            if !requested_labels.contains(&to_plain_label(&label)) {
                warnings.push(format!("no job requests the fleet's label '{label}'"));
            }
        }
        warnings
    }
}

fn build_history(recorded_cells: &[RecordedCell]) -> History {
    let durations = recorded_cells.iter().map(|cell| (cell.identity.clone(), cell.duration));
    History::new(durations.collect(), HashSet::new())
}

/// Acts as the store, the clock and the runners of a simulated run.
struct Replay<'a> {
    now: DateTime<Utc>,
    cells: HashMap<CellNumber, Cell>,
    /// The recordings that have not been replayed. Those of each identity are in reverse order.
    recordings: HashMap<&'a CellIdentity, Vec<&'a RecordedCell>>,
    /// Estimates the durations of the cells without a recording.
    history: History,
    /// The names of the cells without a recording.
    estimated_names: Vec<String>,
    completions: BinaryHeap<Reverse<Completion>>,
}

/// The scheduled end of a running cell.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Completion {
    finished_at: DateTime<Utc>,
    cell: CellNumber,
    runner: RunnerId,
    outputs_json: String,
}

impl<'a> Replay<'a> {
    fn new(recorded_cells: &'a [RecordedCell]) -> Self {
        Self {
            now: START_TIME,
            cells: HashMap::new(),
            recordings: recorded_cells.iter().rev().into_group_map_by(|cell| &cell.identity),
            history: build_history(recorded_cells),
            estimated_names: Vec::new(),
            completions: BinaryHeap::new(),
        }
    }

    /// Stores the cells of `output`, and starts its assignments.
    fn apply_output(&mut self, output: Output) -> Result<(), SimulationError> {
        for (key, cell) in output.cells {
            match cell {
                Some(cell) => self.cells.insert(key.cell, cell),
                None => self.cells.remove(&key.cell),
            };
        }
        for (runner, effect) in output.effects {
            if let Effect::Assign(assignment) = effect {
                self.start_cell(CellKey::from(assignment.key.unwrap_or_default()).cell, runner)?;
            }
        }
        Ok(())
    }

    fn start_cell(&mut self, number: CellNumber, runner: RunnerId) -> Result<(), SimulationError> {
        let cell = &self.cells[&number];
        let recording = self.recordings.get_mut(&CellIdentity::from_cell(cell)).and_then(Vec::pop);
        let (duration, outputs_json) = match recording {
            Some(recording) => (recording.duration, recording.outputs.to_json()),
            None => {
                let Some(estimate) = self.history.estimate_duration(cell) else {
                    return Err(SimulationError::MissingDuration { name: cell.name.clone() });
                };
                self.estimated_names.push(cell.name.clone());
                (estimate, String::new())
            }
        };
        // `decode_timestamp` clamps the time, as the engine does for the reported `finished_at`.
        let finished_ms = self.now.timestamp_millis().saturating_add(duration.num_milliseconds());
        let finished_at = decode_timestamp(finished_ms);
        self.completions.push(Reverse(Completion {
            finished_at,
            cell: number,
            runner,
            outputs_json,
        }));
        Ok(())
    }

    /// Advances `now` to the next completion. Returns false if no cell is running.
    fn advance_clock(&mut self) -> bool {
        let Some(Reverse(completion)) = self.completions.peek() else { return false };
        self.now = completion.finished_at;
        true
    }

    /// Reports the cells that finish at `now` to `engine` as successful.
    fn report_completions(&mut self, engine: &mut Engine) {
        let now = self.now;
        engine.set_time(now);
        while let Some(heap_top) =
            self.completions.peek_mut().filter(|heap_top| heap_top.0.finished_at == now)
        {
            let Reverse(Completion { cell, runner, outputs_json, .. }) = PeekMut::pop(heap_top);
            let end = JobEnd {
                conclusion: Conclusion::Success.into(),
                outputs_json,
                finished_at: now.timestamp_millis(),
                ..JobEnd::default()
            };
            let report = Report {
                key: Some(CellKey { run: RUN_ID, cell }.into()),
                number: 1,
                event: Some(Event::End(end)),
                ..Report::default()
            };
            engine.apply_report(&runner, report);
        }
    }
}
