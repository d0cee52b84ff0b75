//! An engine with a fake store and two fake runners.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, TimeDelta, Utc};
use gridci_lang::request::LabelMap;
use gridci_proto::report::Event;
use gridci_proto::{CellKey, CellNumber, Conclusion, Hello, JobEnd, Report, RunId, RunnerId};
use itertools::Itertools;

use super::invariants::assert_invariants;
use super::workflow::{create_history, create_spec};
use crate::model::{self, Cell, CellKind, Phase, RunSecrets};
use crate::{Effect, Engine, EngineConfig, RankingMode, RerunError, RerunSelection, StoredRun};

const ENGINE_CONFIG: EngineConfig = EngineConfig {
    labels: LabelMap::new(),
    lease_timeout: TimeDelta::seconds(1),
    queue_timeout: TimeDelta::seconds(1_000),
    is_fleet_fixed: false,
    shares_gpus: false,
    ranking_mode: RankingMode::History,
    simulated_labels: None,
};
pub const RUNNERS: [&str; 2] = ["one", "two"];
pub const SLOT_COUNT: usize = 2;

/// The engine, its committed cells, and the jobs on each runner.
pub struct EngineFixture {
    pub engine: Engine,
    pub now: DateTime<Utc>,
    pub run_count: u64,
    pub stored_cells: BTreeMap<CellKey, Cell>,
    pub running_jobs: BTreeMap<CellKey, RunnerId>,
    assigned_jobs: BTreeSet<CellKey>,
}

impl EngineFixture {
    pub fn new() -> Self {
        let (stored_cells, running_jobs, assigned_jobs) = Default::default();
        let mut fixture = Self {
            engine: Engine::new(ENGINE_CONFIG, Vec::new(), Vec::new(), DateTime::UNIX_EPOCH).0,
            now: DateTime::UNIX_EPOCH,
            run_count: 0,
            stored_cells,
            running_jobs,
            assigned_jobs,
        };
        RUNNERS.into_iter().for_each(|runner| fixture.connect_runner(runner));
        fixture
    }

    fn connect_runner(&mut self, runner: &str) {
        let running_jobs = self
            .running_jobs
            .iter()
            .filter(|(_, holder)| holder.as_str() == runner)
            .map(|(&key, _)| key.into())
            .collect();
        let hello = Hello {
            runner_id: runner.into(),
            name: runner.into(),
            labels: vec!["x".into()],
            slots: SLOT_COUNT as u32,
            active_jobs: running_jobs,
            ..Hello::default()
        };
        self.engine.fleet_mut().connect_runner(&hello);
        self.commit(true);
    }

    pub fn submit_run(&mut self) {
        self.run_count += 1;
        let run = RunId(self.run_count);
        let spec = create_spec(run);
        let bundle = model::load_bundle(&spec.workflows, spec.tuning.as_deref());
        assert!(bundle.is_valid(), "{:?}", bundle.diagnostics);
        self.engine.submit_run(run, spec, bundle, RunSecrets::default(), create_history(run));
    }

    pub fn create_end_report(key: CellKey, conclusion: Conclusion, now: DateTime<Utc>) -> Report {
        let end = JobEnd {
            conclusion: conclusion.into(),
            outputs_json: r#"{"list": "[1, 2]"}"#.into(),
            finished_at: now.timestamp_millis(),
            ..JobEnd::default()
        };
        Report {
            key: Some(key.into()),
            number: 1,
            event: Some(Event::End(end)),
            ..Report::default()
        }
    }

    pub fn finish_job(&mut self, index: usize, conclusion: Conclusion) {
        let Some((&key, runner)) = self.running_jobs.iter().cycle().nth(index) else { return };
        let runner = runner.clone();
        self.running_jobs.remove(&key);
        self.engine.apply_report(&runner, Self::create_end_report(key, conclusion, self.now));
        // Neither a duplicate report nor a report from another runner changes the result.
        RUNNERS.into_iter().for_each(|other_runner| {
            self.engine.apply_report(
                &other_runner.into(),
                Self::create_end_report(key, Conclusion::Cancelled, self.now),
            )
        });
    }

    pub fn commit(&mut self, should_deliver: bool) {
        let output = self.engine.drain_output();
        for (key, cell) in output.cells {
            assert!(
                self.stored_cells.get(&key).zip(cell.as_ref()).is_none_or(
                    |(old_cell, new_cell)| {
                        let is_superseded = new_cell.kind == CellKind::Superseded
                            && new_cell.conclusion == old_cell.conclusion;
                        old_cell.phase != Phase::Done
                            || old_cell.kind == CellKind::Call
                            || is_superseded
                    }
                ),
                "{key} changed after it finished"
            );
            match cell {
                Some(cell) => self.stored_cells.insert(key, cell),
                None => self.stored_cells.remove(&key),
            };
        }
        for (runner, effect) in output.effects.into_iter().filter(|_| should_deliver) {
            if let Effect::Assign(assignment) = effect {
                assert!(
                    self.assigned_jobs.insert(CellKey::from(assignment.key.unwrap())),
                    "an attempt was assigned twice"
                );
                self.running_jobs.insert(CellKey::from(assignment.key.unwrap()), runner);
            }
        }
        assert_invariants(self);
        self.now += TimeDelta::milliseconds(1);
        self.engine.set_time(self.now);
    }

    fn load_run(&self, id: RunId) -> StoredRun {
        let cells =
            self.stored_cells.iter().filter(|(key, _)| key.run == id).map(|(_, cell)| cell.clone());
        let cells = cells.sorted_by_key(|cell| (cell.position.clone(), cell.attempt)).collect();
        StoredRun {
            id,
            spec: create_spec(id),
            secrets: RunSecrets::default(),
            history: create_history(id),
            cells,
        }
    }

    pub fn start_rerun(
        &mut self,
        run: RunId,
        selection: &RerunSelection,
    ) -> Result<(), RerunError> {
        let stored_run = (!self.engine.is_run_active(run)).then(|| self.load_run(run));
        self.engine.start_rerun(run, stored_run, selection, "someone")
    }

    /// Restarts the engine from the stored cells. The effects of the last commit are lost.
    pub fn simulate_crash(&mut self) {
        self.commit(false);
        let unfinished_runs = (1..=self.run_count).map(RunId).filter(|&run| {
            self.stored_cells[&CellKey { run, cell: CellNumber::ROOT }].phase != Phase::Done
        });
        let invalid_runs;
        (self.engine, invalid_runs) = Engine::new(
            ENGINE_CONFIG,
            unfinished_runs.map(|id| self.load_run(id)).collect(),
            Vec::new(),
            self.now,
        );
        assert_eq!(invalid_runs, []);
        RUNNERS.into_iter().for_each(|runner| self.connect_runner(runner));
    }

    pub fn expire_runner(&mut self, runner: &str) {
        self.engine.fleet_mut().disconnect_runner(&runner.into());
        self.running_jobs.retain(|_, holder| holder.as_str() != runner);
        self.now += ENGINE_CONFIG.lease_timeout;
        self.engine.set_time(self.now);
        self.commit(true);
        self.connect_runner(runner);
    }

    pub fn run_to_completion(&mut self) {
        self.commit(true);
        while !self.running_jobs.is_empty() {
            self.finish_job(0, Conclusion::Success);
            self.commit(true);
        }
    }
}
