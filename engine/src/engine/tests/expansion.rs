//! Tests the expansion of workflow calls and matrices into cells.

use gridci_proto::Conclusion;
use itertools::Itertools;

use super::fixture::EngineFixture;
use crate::model::CellKind;

#[test]
fn run_with_calls_and_deferred_matrix_lists_jobs_in_order() {
    let mut fixture = EngineFixture::new();
    fixture.submit_run();
    fixture.run_to_completion();
    let current_cells = fixture
        .stored_cells
        .values()
        .filter(|cell| cell.kind == CellKind::Current)
        .sorted_by_key(|cell| &cell.position);
    let expected = "build (1), build (2), build (3), call (1) / first, call (1) / second (1), call (1) / second (2), \
                    call (2) / first, call (2) / second (1), call (2) / second (2), deploy, report";
    assert_eq!(current_cells.map(|cell| &cell.name).join(", "), expected);
    assert!(fixture.stored_cells.values().all(|cell| cell.conclusion == Conclusion::Success));
}
