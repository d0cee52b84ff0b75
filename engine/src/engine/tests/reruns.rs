//! Tests re-runs of active and finished runs.

use gridci_proto::{CellKey, CellNumber, Conclusion, RunId};
use itertools::Itertools;

use super::fixture::EngineFixture;
use crate::model::CellKind;
use crate::{RerunError, RerunSelection};

#[test]
fn rerun_during_active_run_includes_dependents() {
    let mut fixture = EngineFixture::new();
    fixture.submit_run();
    fixture.commit(true);
    fixture.finish_job(0, Conclusion::Success);
    fixture.commit(true);
    assert_eq!(
        fixture.start_rerun(RunId(1), &RerunSelection::Job("build (2)".into())),
        Err(RerunError::JobNotFinished { name: "build (2)".into() })
    );
    fixture.start_rerun(RunId(1), &RerunSelection::Job("build (1)".into())).unwrap();
    fixture.run_to_completion();
    assert_eq!(
        fixture.start_rerun(RunId(1), &RerunSelection::Failed),
        Err(RerunError::NoFailedJob(RunId(1)))
    );
    fixture.start_rerun(RunId(1), &RerunSelection::Job("call (2) / first".into())).unwrap();
    fixture.run_to_completion();

    let rerun_cells = fixture
        .stored_cells
        .values()
        .filter(|cell| cell.kind == CellKind::Current && cell.attempt > 1);
    let expected =
        "build (1), call (2) / first, call (2) / second (1), call (2) / second (2), report";
    assert_eq!(
        rerun_cells.sorted_by_key(|cell| &cell.position).map(|cell| &cell.name).join(", "),
        expected
    );
    assert_eq!(fixture.stored_cells[&CellKey { run: RunId(1), cell: CellNumber::ROOT }].attempt, 3);
    assert!(fixture.stored_cells.values().all(|cell| cell.conclusion == Conclusion::Success));
}
