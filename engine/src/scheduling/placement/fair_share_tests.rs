//! Tests fair-share scheduling between runs, and the choice between equivalent runners.

use std::collections::VecDeque;

use chrono::{DateTime, Utc};
use gridci_proto::{CellKey, CellNumber, RunId};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::queue::STARVATION_THRESHOLD;
use super::*;
use crate::model::Priority;

const PRIORITIES: [Priority; 3] = [Priority::Scheduled, Priority::Normal, Priority::MergeQueue];

/// A fleet of machines with one slot each.
#[derive(Default)]
struct FakePool {
    placement: Placement,
    now: DateTime<Utc>,
    run_count: u64,
    cells: BTreeMap<CellKey, Cell>,
    /// The running jobs, oldest first.
    running_jobs: VecDeque<CellKey>,
}

impl FakePool {
    fn new(machine_count: usize) -> Self {
        let mut pool = Self::default();
        (0..machine_count).for_each(|id| {
            pool.placement.connect_runner(&Hello {
                runner_id: id.to_string(),
                slots: 1,
                ..Hello::default()
            })
        });
        pool
    }

    fn submit_run(&mut self, priority: Priority, job_count: u32, locality_key: &str) -> RunId {
        self.run_count += 1;
        let run = RunId(self.run_count);
        for number in (0..job_count).map(CellNumber) {
            let state = CellState {
                priority,
                locality_keys: vec![locality_key.into()],
                ..CellState::default()
            };
            let (key, cell) = (
                CellKey { run, cell: number },
                Cell { phase: Phase::Queued, queued_at: Some(self.now), state, ..Cell::default() },
            );
            self.placement.enqueue_cell(key, &cell);
            self.cells.insert(key, cell);
        }
        self.place_jobs();
        run
    }

    fn place_jobs(&mut self) {
        while let Some((key, allocation)) = self.placement.place_next_cell(self.now) {
            let cell = self.cells.get_mut(&key).unwrap();
            (cell.phase, cell.state.runner_id) = (Phase::Running, Some(allocation.runner_id));
            self.running_jobs.push_back(key);
        }
    }

    fn finish_jobs(&mut self, count: usize) {
        for _ in 0..count {
            let Some(key) = self.running_jobs.pop_front() else { return };
            self.placement.release_cell(key, &self.cells.remove(&key).unwrap());
            self.place_jobs();
        }
    }

    fn count_running_jobs(&self, run: RunId) -> usize {
        self.running_jobs.iter().filter(|key| key.run == run).count()
    }
}

#[test]
fn runs_share_machines_by_priority() {
    let mut pool = FakePool::new(6);
    let runs = [(Priority::Scheduled, 100), (Priority::Normal, 1000), (Priority::Normal, 20)]
        .map(|(priority, job_count)| pool.submit_run(priority, job_count, ""));
    pool.finish_jobs(12);
    assert_eq!(runs.map(|run| pool.count_running_jobs(run)), [0, 3, 3]);
    let merge_queue_run = pool.submit_run(Priority::MergeQueue, 10, "");
    pool.finish_jobs(6);
    assert_eq!(pool.count_running_jobs(merge_queue_run), 6);
}

#[test]
fn placement_prefers_runner_with_cached_repository() {
    let mut pool = FakePool::new(3);
    ["a", "b", "c"]
        .into_iter()
        .for_each(|repository| _ = pool.submit_run(Priority::Normal, 1, repository));
    pool.finish_jobs(3);
    let run = pool.submit_run(Priority::Normal, 1, "b");
    assert_eq!(pool.cells[&CellKey { run, cell: CellNumber(0) }].state.runner_id, Some("1".into()));
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::with_cases(50) })]

    #[test]
    fn low_priority_run_does_not_starve(machine_count in 1..5_usize, stream in prop::collection::vec((1..3_usize, 2..6_u32), 40)) {
        let mut pool = FakePool::new(machine_count);
        pool.submit_run(Priority::MergeQueue, 200, "");
        let scheduled_run = pool.submit_run(Priority::Scheduled, 1, "");
        for (priority, job_count) in stream {
            pool.now += STARVATION_THRESHOLD / 20;
            pool.submit_run(PRIORITIES[priority], job_count, "");
            pool.finish_jobs(1);
            prop_assert!(pool.running_jobs.len() == machine_count);
        }
        prop_assert!(!pool.cells.contains_key(&CellKey { run: scheduled_run, cell: CellNumber(0) }), "the scheduled run's job did not finish");
        pool.finish_jobs(usize::MAX);
        prop_assert!(pool.cells.is_empty() && pool.placement.is_idle());
    }
}
