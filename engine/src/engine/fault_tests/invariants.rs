//! Records the events of a simulation and checks invariants after each commit and at the end.

use std::collections::{BTreeMap, BTreeSet};

use gridci_proto::report::Event;
use gridci_proto::{CellKey, CellNumber, Conclusion, JobEnd, RunId};
use itertools::Itertools;

use super::controller::FakeStore;
use super::runner::SLOT_COUNT;
use crate::model::{Cell, CellKind, Phase};
use crate::{Effect, Engine, Output, Write};

/// The number of occurrences of each event, by event name.
pub type EventCounts = BTreeMap<&'static str, u64>;

#[derive(Default)]
pub struct InvariantChecker {
    event_counts: EventCounts,
    /// The parsed workflow and tuning file of each run.
    files: BTreeMap<RunId, [serde_json::Value; 2]>,
    assigned_jobs: BTreeSet<CellKey>,
    started_jobs: BTreeSet<CellKey>,
    /// The job attempt of each started step that had access to a secret.
    secret_steps: Vec<CellKey>,
    /// The sequence number of each attempt's last committed report.
    last_report_numbers: BTreeMap<CellKey, u32>,
    /// The committed `JobEnd` of each attempt that was not lost.
    results: BTreeMap<CellKey, JobEnd>,
}

fn has_lease(cell: &Cell) -> bool {
    cell.phase == Phase::Running && cell.runner.is_some()
}

fn is_active(cell: &Cell) -> bool {
    matches!(cell.phase, Phase::Queued | Phase::Running)
}

impl InvariantChecker {
    pub fn count_event(&mut self, event_name: &'static str, has_occurred: bool) {
        if has_occurred {
            *self.event_counts.entry(event_name).or_default() += 1;
        }
    }

    pub fn record_attempt_start(&mut self, key: CellKey) {
        let is_new = self.started_jobs.insert(key);
        self.count_event(if is_new { "attempt" } else { "duplicate attempt" }, true);
    }

    pub fn record_secret_step(&mut self, key: CellKey) {
        self.secret_steps.push(key);
        self.count_event("secret step", true);
    }

    pub fn check_commit(&mut self, store: &FakeStore, output: &Output, engine: &Engine) {
        for write in &output.writes {
            let Write::Report(report) = write else { continue };
            let key = CellKey::from(report.key.unwrap());
            let last_number = self.last_report_numbers.insert(key, report.number).unwrap_or(0);
            assert_eq!(report.number, last_number + 1, "{key} has a duplicate or missing report");
            assert!(!self.results.contains_key(&key), "{key} has a report after its JobEnd");
            if let Some(Event::End(end @ JobEnd { is_lost: false, .. })) = report.event.clone() {
                self.results.insert(key, JobEnd::clone(&end));
            }
        }
        for (_, effect) in &output.effects {
            match effect {
                Effect::Acknowledge(acknowledgement) => {
                    let key = CellKey::from(acknowledgement.key.unwrap());
                    let committed_number = self.last_report_numbers.get(&key).copied().unwrap_or(0);
                    assert!(
                        acknowledgement.number <= committed_number,
                        "{key} has an acknowledgement for an uncommitted report"
                    );
                }
                Effect::Assign(assignment) => {
                    let is_new = self.assigned_jobs.insert(CellKey::from(assignment.key.unwrap()));
                    self.count_event("resent assignment", !is_new);
                    self.count_event("lease of GPUs", !assignment.gpus.is_empty());
                }
                _ => {}
            }
        }
        if !output.cells.is_empty() {
            check_leases(store, engine);
            for run in output.cells.keys().map(|key| key.run).unique() {
                let spec = &store.specs[&run];
                let sources = [&spec.workflows[0].1, spec.tuning.as_ref().unwrap()];
                let parse_sources = || sources.map(|text| serde_json::from_str(text).unwrap());
                check_order(store, run, self.files.entry(run).or_insert_with(parse_sources));
            }
        }
    }

    pub fn check_final_state(mut self, store: &FakeStore) -> EventCounts {
        let unfinished_cells = store.cells.iter().filter(|(_, cell)| cell.phase != Phase::Done);
        let unfinished_cells = unfinished_cells
            .map(|(key, cell)| format!("{key} {:?}: {:?}", cell.phase, cell.reason));
        assert_eq!(unfinished_cells.collect_vec(), [""; 0], "cells did not finish");
        for &run in store.specs.keys() {
            let positions = store.list_cells(run).into_group_map_by(|cell| &cell.position);
            positions.values().for_each(|attempts| self.check_job(run, attempts));
        }
        self.event_counts.insert("run", store.specs.len() as u64);
        self.event_counts
    }

    fn check_job(&mut self, run: RunId, attempts: &[&Cell]) {
        let get_key = |cell: &Cell| CellKey { run, cell: cell.number };
        let (last_attempt, earlier_attempts) = attempts.split_last().unwrap();
        let name = format!("{} ({})", get_key(last_attempt), last_attempt.name);
        assert_ne!(last_attempt.kind, CellKind::Superseded, "{name} has no result");
        for cell in earlier_attempts {
            let result = self.results.get(&get_key(cell)).map(JobEnd::conclusion);
            let is_retryable =
                if cell.is_lost { result.is_none() } else { result == Some(Conclusion::Failure) };
            assert!(cell.kind == CellKind::Superseded && is_retryable, "{name} has two results");
        }
        match self.results.get(&get_key(last_attempt)) {
            Some(end) => assert_eq!(
                (last_attempt.is_lost, last_attempt.conclusion, last_attempt.outputs.to_json()),
                (false, end.conclusion(), end.outputs_json.clone()),
                "{name} differs from the result that its runner reported"
            ),
            None => assert!(
                last_attempt.conclusion != Conclusion::Success
                    || last_attempt.kind == CellKind::Call,
                "{name} succeeded without running"
            ),
        }
        let secret_step_count = self
            .secret_steps
            .iter()
            .filter(|step| attempts.iter().any(|cell| get_key(cell) == **step));
        let secret_step_count = secret_step_count.count();
        assert!(
            secret_step_count <= 1 || last_attempt.state.is_safe_to_retry,
            "{name} started its secret step {secret_step_count} times"
        );

        let was_lost = earlier_attempts.iter().any(|cell| cell.is_lost);
        self.count_event("lost attempt", was_lost || last_attempt.is_lost);
        self.count_event("lost after a secret step", last_attempt.is_lost && secret_step_count > 0);
        self.count_event(
            "success after a loss",
            was_lost && last_attempt.conclusion == Conclusion::Success,
        );
        self.count_event("cancelled job", last_attempt.conclusion == Conclusion::Cancelled);
    }
}

fn check_leases(store: &FakeStore, engine: &Engine) {
    for (&key, cell) in &store.cells {
        // Uploads are authorized by `Engine::get_leased_spec`.
        assert_eq!(
            engine.get_leased_spec(key).is_some(),
            has_lease(cell),
            "the lease of {key} is wrong"
        );
    }
    let iter_leased_cells = || store.cells.values().filter(|cell| has_lease(cell));
    let mut gpus =
        iter_leased_cells().flat_map(|cell| cell.state.gpus.iter().map(|gpu| (&cell.runner, gpu)));
    assert!(gpus.all_unique(), "a GPU has two leases");
    assert!(
        iter_leased_cells()
            .all(|cell| cell.state.gpus.len() == cell.state.build_request().gpus as usize)
    );
    let job_counts =
        iter_leased_cells().map(|cell| (&cell.runner, cell.state.gpus.is_empty())).counts();
    assert!(
        job_counts.values().all(|&job_count| job_count <= SLOT_COUNT),
        "a runner has too many jobs"
    );
    let active_cells = store.cells.values().filter(|cell| is_active(cell));
    let mut groups = active_cells
        .flat_map(|cell| cell.state.concurrency_groups.iter())
        .map(|concurrency| &concurrency.group);
    assert!(groups.all_unique(), "two cells hold the same concurrency group");
}

/// Checks the queued and running cells of `run` against `max-parallel` and `needs` in the workflow
/// source.
fn check_order(store: &FakeStore, run: RunId, [workflow, tuning]: &[serde_json::Value; 2]) {
    let active_cells =
        store.list_cells(run).filter(|cell| cell.number != CellNumber::ROOT && is_active(cell));
    for (id, cells) in active_cells.into_group_map_by(|cell| &*cell.job_id) {
        let job = &workflow["jobs"][id];
        let max_parallel = job["strategy"]["max-parallel"].as_u64().unwrap_or(u64::MAX);
        assert!(cells.len() as u64 <= max_parallel, "{id} of run {run} exceeds max-parallel");
        let pairings = &tuning["workflows"]["ci.yml"]["jobs"][id]["needs-cell"];
        let needs = job["needs"].as_array().into_iter().flatten().filter_map(|need| need.as_str());
        for (need, cell) in needs.cartesian_product(&cells) {
            let is_dependency = |other_cell: &&Cell| {
                *other_cell.job_id == *need
                    && (pairings[need].is_null()
                        || other_cell.matrix.to_json() == cell.matrix.to_json())
            };
            let mut dependencies = store.list_cells(run).filter(is_dependency);
            assert!(
                dependencies.all(|other_cell| other_cell.phase == Phase::Done),
                "{} started before its needs finished",
                cell.name
            );
        }
    }
}
