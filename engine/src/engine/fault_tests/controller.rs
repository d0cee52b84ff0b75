//! The real engine with a fake driver, fake sessions and a fake store.

use std::collections::BTreeMap;

use chrono::{DateTime, TimeDelta, Utc};
use gridci_lang::Value;
use gridci_proto::from_runner::Message;
use gridci_proto::manage_runner_request::Kind;
use gridci_proto::{CellKey, CellNumber, ManageRunnerRequest, RunId, RunnerId};
use itertools::Itertools;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::connection::FakeConnection;
use super::invariants::InvariantChecker;
use crate::engine::deadlines::find_timed_out_runner;
use crate::model::{Cell, Phase, RunSecrets, Spec, StoredRunner};
use crate::{Engine, EngineConfig, StoredRun, Write, model};

pub const LEASE_TIMEOUT: TimeDelta = TimeDelta::seconds(10);

/// The state that persists across a controller crash.
#[derive(Default)]
pub struct FakeStore {
    pub specs: BTreeMap<RunId, Spec>,
    pub cells: BTreeMap<CellKey, Cell>,
    runners: BTreeMap<RunnerId, StoredRunner>,
}

pub struct FakeController {
    pub engine: Engine,
    pub store: FakeStore,
    /// The index of each connected runner's connection, by runner id.
    pub sessions: BTreeMap<RunnerId, usize>,
    /// The runs submitted since the last commit.
    pending_runs: Vec<(RunId, Spec)>,
}

/// The point at which the controller process crashes.
#[derive(Clone, Copy, PartialEq)]
pub enum CrashPoint {
    BeforeCommit,
    BeforeEffects,
}

fn create_secrets() -> RunSecrets {
    RunSecrets::from_secrets(Value::object([("KEY", "secret value")]))
}

fn round_trip_json<T: Serialize + DeserializeOwned>(value: &T) -> T {
    serde_json::from_str(&serde_json::to_string(value).unwrap()).unwrap()
}

impl FakeStore {
    pub fn list_cells(&self, run: RunId) -> impl Iterator<Item = &Cell> {
        let keys =
            CellKey { run, cell: CellNumber::ROOT }..=CellKey { run, cell: CellNumber(u32::MAX) };
        self.cells.range(keys).map(|(_, cell)| cell)
    }

    fn load_engine(&self, now: DateTime<Utc>) -> Engine {
        let config = EngineConfig {
            lease_timeout: LEASE_TIMEOUT,
            // Disables the queue timeout, which would otherwise finish a job that is stuck in its
            // queue and hide the bug.
            queue_timeout: TimeDelta::MAX,
            ..EngineConfig::default()
        };
        let is_active =
            |run: RunId| self.cells[&CellKey { run, cell: CellNumber::ROOT }].phase != Phase::Done;
        let runs = self.specs.iter().filter(|(run, _)| is_active(**run)).map(|(&id, spec)| {
            let cells = self.list_cells(id).sorted_by_key(|cell| (&cell.position, cell.attempt));
            let reload_cell = |cell: &Cell| Cell {
                matrix: round_trip_json(&cell.matrix),
                outputs: round_trip_json(&cell.outputs),
                state: round_trip_json(&cell.state),
                ..cell.clone()
            };
            StoredRun {
                id,
                spec: round_trip_json(spec),
                secrets: round_trip_json(&create_secrets()),
                history: Default::default(),
                cells: cells.map(reload_cell).collect(),
            }
        });
        let runners = self.runners.values().cloned().collect();
        let (engine, invalid_runs) = Engine::new(config, runs.collect(), runners, now);
        assert_eq!(invalid_runs, []);
        engine
    }
}

impl FakeController {
    pub fn new() -> Self {
        let store = FakeStore::default();
        Self {
            engine: store.load_engine(DateTime::UNIX_EPOCH),
            store,
            sessions: BTreeMap::new(),
            pending_runs: Vec::new(),
        }
    }

    pub fn submit_run(&mut self, spec: Spec) {
        let run = RunId((self.store.specs.len() + self.pending_runs.len() + 1) as u64);
        let bundle = model::load_bundle(&spec.workflows, spec.tuning.as_deref());
        assert!(bundle.is_valid(), "{:?}", bundle.diagnostics);
        self.engine.submit_run(run, spec.clone(), bundle, create_secrets(), Default::default());
        self.pending_runs.push((run, spec));
    }

    /// Processes the next message on connection `index`, even if its session has been replaced.
    pub fn receive_message(
        &mut self,
        connections: &mut [FakeConnection],
        index: usize,
        checker: &mut InvariantChecker,
    ) {
        let runner = connections[index].runner.clone();
        match connections[index].to_controller.pop_front() {
            Some(Message::Hello(hello)) => {
                self.engine.fleet_mut().connect_runner(&hello);
                self.sessions
                    .insert(runner, index)
                    .into_iter()
                    .for_each(|old_connection| connections[old_connection].close());
            }
            Some(Message::Report(report)) => {
                checker.count_event("late message", self.sessions.get(&runner) != Some(&index));
                checker.count_event(
                    "rejected report",
                    self.engine.get_leased_spec(CellKey::from(report.key.unwrap())).is_none(),
                );
                self.engine.apply_report(&runner, *report);
            }
            _ => {}
        }
    }

    /// Closes connection `index`, and disconnects its runner if this is the runner's current
    /// session.
    pub fn close_connection(&mut self, connections: &mut [FakeConnection], index: usize) {
        let connection = &mut connections[index];
        connection.close();
        if self.sessions.get(&connection.runner) == Some(&index) {
            self.sessions.remove(&connection.runner);
            self.engine.fleet_mut().disconnect_runner(&connection.runner);
        }
    }

    /// Clears all quarantines, which random failures can cause and only an operator can clear.
    /// Returns true if there were any.
    pub fn clear_quarantines(&mut self) -> bool {
        let restricted_runners =
            self.store.runners.values().filter(|runner| !runner.restrictions.is_empty());
        let names = restricted_runners.map(|runner| runner.name.clone()).collect_vec();
        for runner in names.iter().cloned() {
            let request =
                ManageRunnerRequest { runner, kind: Kind::Unquarantine.into(), gpu: None };
            self.engine.fleet_mut().manage_runner(&request, "an operator").unwrap();
        }
        !names.is_empty()
    }

    pub fn commit(
        &mut self,
        connections: &mut [FakeConnection],
        checker: &mut InvariantChecker,
        crash: Option<CrashPoint>,
        now: DateTime<Utc>,
    ) {
        let has_expired_lease = find_timed_out_runner(&self.engine).is_some();
        let (output, pending_runs) =
            (self.engine.drain_output(), std::mem::take(&mut self.pending_runs));
        if crash != Some(CrashPoint::BeforeCommit) {
            checker.count_event("expired lease", has_expired_lease);
            self.store.specs.extend(pending_runs);
            for (&key, cell) in &output.cells {
                let old_cell = match cell {
                    Some(cell) => self.store.cells.insert(key, Cell::clone(cell)),
                    None => self.store.cells.remove(&key),
                };
                assert!(
                    old_cell.is_none_or(|old_cell| old_cell.phase != Phase::Done),
                    "{key} changed after it finished"
                );
            }
            for write in &output.writes {
                if let Write::Runner(runner) = write {
                    self.store.runners.insert(runner.id.clone(), runner.clone());
                }
            }
            checker.check_commit(&self.store, &output, &self.engine);
        }
        if crash.is_some() {
            for connection in connections {
                connection.close();
                connection.to_controller.clear();
            }
            self.sessions.clear();
            self.engine = self.store.load_engine(now);
            return;
        }
        for (runner, effect) in output.effects {
            if let Some(&connection) = self.sessions.get(&runner) {
                connections[connection].send_to_runner(effect);
            }
        }
    }
}
