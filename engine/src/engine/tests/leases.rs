//! Tests lost leases and runner sessions.

use gridci_proto::{Conclusion, Hello, Report};
use itertools::Itertools;

use super::fixture::{EngineFixture, RUNNERS};
use crate::Effect;

#[test]
fn lost_job_is_attempted_three_times_and_stale_report_is_rejected() {
    let mut fixture = EngineFixture::new();
    fixture.submit_run();
    fixture.commit(true);
    let first_job = *fixture.running_jobs.keys().next().unwrap();
    for _ in 0..3 {
        RUNNERS
            .into_iter()
            .for_each(|runner| fixture.engine.fleet_mut().disconnect_runner(&runner.into()));
        fixture.running_jobs.clear();
        fixture.expire_runner(RUNNERS[0]);
    }
    fixture.engine.apply_report(
        &RUNNERS[0].into(),
        EngineFixture::create_end_report(first_job, Conclusion::Success, fixture.now),
    );
    assert!(matches!(fixture.engine.drain_output().effects[..], [(_, Effect::Stop(_))]));
    let attempts = fixture
        .stored_cells
        .values()
        .filter(|cell| cell.name == "build (1)")
        .map(|cell| (cell.attempt, cell.is_lost, cell.conclusion));
    assert_eq!(
        attempts.collect_vec(),
        [1, 2, 3].map(|attempt| (attempt, true, Conclusion::Failure))
    );
}

#[test]
fn new_session_discards_effects_for_previous_session() {
    let mut engine = EngineFixture::new().engine;
    RUNNERS.into_iter().for_each(|runner| engine.apply_report(&runner.into(), Report::default()));
    engine.fleet_mut().connect_runner(&Hello { runner_id: "one".into(), ..Hello::default() });
    let effects = engine.drain_output().effects;
    assert!(
        matches!(&effects[..], [(runner_id, Effect::Stop(_)), (_, Effect::HelloResponse(_))] if runner_id.as_str() == "two")
    );
}
