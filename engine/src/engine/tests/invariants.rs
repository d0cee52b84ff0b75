//! The invariants that must be true after every commit, and a test with random events.

use gridci_proto::{CellNumber, Conclusion, RunId};
use itertools::Itertools;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::fixture::{EngineFixture, RUNNERS, SLOT_COUNT};
use crate::RerunSelection;
use crate::model::{CancelRequest, Cell, CellKind, Phase};

pub fn assert_invariants(fixture: &EngineFixture) {
    assert!(
        (1..=fixture.run_count)
            .map(RunId)
            .filter_map(|run| fixture.engine.snapshot_schedule(run, fixture.now))
            .all(|snapshot| snapshot.estimate_finish() >= fixture.now)
    );
    let iter_active_cells = || {
        fixture
            .stored_cells
            .iter()
            .filter(|(_, cell)| matches!(cell.phase, Phase::Queued | Phase::Running))
    };
    assert!(
        iter_active_cells()
            .filter_map(|(_, cell)| cell.runner.as_ref())
            .counts()
            .values()
            .all(|&job_count| job_count <= SLOT_COUNT)
    );
    assert!(
        iter_active_cells()
            .flat_map(|(_, cell)| &cell.state.concurrency_groups)
            .map(|concurrency| &concurrency.group)
            .all_unique(),
        "two cells hold the same concurrency group"
    );
    for (key, cell) in iter_active_cells().filter(|(key, _)| key.cell != CellNumber::ROOT) {
        let iter_run_cells = || {
            fixture
                .stored_cells
                .iter()
                .filter(|(other_key, _)| other_key.run == key.run)
                .map(|(_, cell)| cell)
        };
        let siblings = iter_active_cells().filter(|(other_key, sibling)| {
            other_key.run == key.run
                && other_key.cell != CellNumber::ROOT
                && sibling.state.node == cell.state.node
        });
        assert!(siblings.count() <= cell.state.get_max_parallel());
        let is_needed = |other_cell: &&Cell| match cell.job_id.as_str() {
            "build" => false,
            "report" => {
                other_cell.number != CellNumber::ROOT
                    && !["report", "last"].contains(&&*other_cell.job_id)
            }
            "last" => {
                other_cell.job_id == "call"
                    && (cell.name == "last (3)"
                        || other_cell.matrix.to_json() == cell.matrix.to_json())
            }
            call if call.starts_with("call") && key.run.0.is_multiple_of(2) => {
                cell.name.starts_with(&other_cell.name.replace("build", "call"))
                    && other_cell.job_id == "build"
            }
            _ => other_cell.job_id == "build",
        };
        assert!(
            iter_run_cells().filter(is_needed).all(|need| need.phase == Phase::Done),
            "{} started before its needs finished",
            cell.name
        );
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::with_cases(300) })]

    #[test]
    fn invariants_hold_and_runs_finish_under_random_events(script in prop::collection::vec((0..20_u8, 0..4_usize, 0..4_u8), 0..60)) {
        let mut fixture = EngineFixture::new();
        (0..2).for_each(|_| fixture.submit_run());
        fixture.commit(true);
        for (action, index, variant) in script {
            match action {
                0..3 if fixture.run_count < 5 => fixture.submit_run(),
                3 => fixture.finish_job(index, Conclusion::Failure),
                4 => _ = fixture.engine.cancel_run(RunId(index as u64), CancelRequest { is_forced: variant == 1, reason: "requested".into() }),
                5 => fixture.expire_runner(RUNNERS[index % 2]),
                6..10 => {
                    let job = ["build (2)", "call (1) / second (1)", "call/first", ["deploy", "last (1)"][usize::from(variant / 2)]][index].into();
                    let selection = [RerunSelection::All, RerunSelection::Failed, RerunSelection::Job(job)].into_iter().nth(usize::from(action - 6).min(2));
                    _ = fixture.start_rerun(RunId(1 + u64::from(variant) % fixture.run_count), &selection.unwrap());
                }
                _ => fixture.finish_job(index, Conclusion::Success),
            }
            if variant == 0 { fixture.simulate_crash() } else { fixture.commit(true) }
        }
        fixture.run_to_completion();
        prop_assert!(fixture.stored_cells.values().all(|cell| cell.phase == Phase::Done));
        let current_cells = fixture.stored_cells.iter().filter(|(_, cell)| cell.kind != CellKind::Superseded);
        prop_assert!(current_cells.map(|(key, cell)| (key.run, &cell.position)).all_unique());
        prop_assert!(fixture.engine.runs.is_empty() && fixture.engine.shared.concurrency_groups.is_empty() && fixture.engine.shared.placement.is_idle());
    }
}
