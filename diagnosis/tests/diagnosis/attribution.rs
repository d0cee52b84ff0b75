//! Tests the conditions that are derived from passed and failed cells.

use gridci_diagnosis::attribution::{Cell, Outcome, RUNNER_AXIS, attribute_failures};
use gridci_diagnosis::{Cause, Kind};
use itertools::Itertools;

fn create_cause(message: &str) -> Cause {
    Cause { message: message.to_owned(), ..Cause::default() }
}

/// Returns the attribution text of each group. A cell has the format `cc=gcc py=12 @host !message`;
/// a cell without `!` passed.
fn render_attributions(cells: &[impl AsRef<str>]) -> Vec<String> {
    let parsed_cells = cells.iter().map(|cell| match cell.as_ref().split_once('!') {
        Some((axes, message)) => (axes, Some(create_cause(message))),
        None => (cell.as_ref(), None),
    });
    let parsed_cells = parsed_cells.collect_vec();
    let cells = parsed_cells.iter().map(|(axes, cause)| Cell {
        axes: (axes.split_whitespace())
            .map(|word| word.split_once('=').unwrap_or((RUNNER_AXIS, &word[1..])))
            .map(|(axis, value)| (axis.to_owned(), value.to_owned()))
            .collect(),
        outcome: cause.as_ref().map_or(Outcome::Passed, Outcome::Failed),
    });
    attribute_failures(&cells.collect_vec())
        .iter()
        .map(|group| group.attribution.to_string())
        .collect()
}

/// Returns the attributions for the product of three axes, with cells alternating between two
/// hosts.
fn attribute_matrix(should_fail: impl Fn(&str) -> bool) -> Vec<String> {
    let cells = itertools::iproduct!(["gcc", "clang"], [11, 12, 13], [1, 2, 3]).enumerate();
    let cells =
        cells.map(|(index, (cc, py, cuda))| format!("cc={cc} py={py} cuda={cuda} @h{}", index % 2));
    render_attributions(
        &cells.map(|cell| if should_fail(&cell) { cell + " !x" } else { cell }).collect_vec(),
    )
}

#[test]
fn attribution_reports_minimal_condition() {
    assert_eq!(
        attribute_matrix(|cell| cell.contains("clang py=12")),
        ["fails only with cc=clang and py=12"]
    );
    assert_eq!(
        attribute_matrix(|cell| !cell.contains("py=11")),
        ["fails only with py in {12, 13}"]
    );
    assert_eq!(attribute_matrix(|cell| cell.contains("@h1")), ["fails only on h1"]);
    assert_eq!(
        attribute_matrix(|cell| cell.contains("gcc") && cell.contains("@h1")),
        ["fails only with cc=gcc on h1"]
    );
    assert_eq!(attribute_matrix(|_| true), ["fails in every cell"]);
    assert_eq!(attribute_matrix(|_| false), [""; 0]);
}

#[test]
fn attribution_reports_ambiguous_evidence() {
    assert_eq!(
        render_attributions(&["cc=gcc py=11", "cc=clang py=12 !x"]),
        ["fails only with cc=clang, or only with py=12 (the evidence fits several conditions)"]
    );
    assert_eq!(
        render_attributions(&["a=1", "a=1 !x"]),
        ["no condition separates these cells from those that passed"]
    );
    assert_eq!(
        render_attributions(&["a=1 !x", "a=2 !y"]),
        ["no cell passed, so there is none to compare with"; 2]
    );
}

#[test]
fn runner_attribution_requires_sufficient_evidence() {
    assert_eq!(render_attributions(&["n=1 @a", "n=2 @b !x", "n=3 @b !x"]), ["fails only on b"]);
    assert_eq!(render_attributions(&["n=1 @a", "n=2 @b !x", "n=2 @c !x"]), ["fails only with n=2"]);
    assert_eq!(
        render_attributions(&["a=1 b=2 @p", "a=2 b=1 @q", "a=2 b=2 @r !x"]),
        ["fails only with a=2 and b=2, or only on r (the evidence fits several conditions)"]
    );
}

#[test]
fn attribution_handles_other_failures_and_missing_axes() {
    assert_eq!(
        render_attributions(&["a=1 b=1", "a=2 b=1 !x", "a=2 b=2 !y"])[0],
        "fails only with a=2"
    );
    assert_eq!(render_attributions(&["a=1", "a=1 asan=on !x"]), ["fails only with asan=on"]);
}

#[test]
fn ten_axes_are_searched_exhaustively() {
    let cells = (0..2560_u32).map(|index| {
        let axes = (0..9).map(|bit| format!("a{bit}={}", index >> bit & 1)).join(" ");
        format!(
            "{axes} top={} {}",
            index >> 9,
            if index & 0b101 == 0b100 && index >> 9 > 2 { "!x" } else { "" }
        )
    });
    assert_eq!(
        render_attributions(&cells.collect_vec()),
        ["fails only with a0=0 and a2=1 and top in {3, 4}"]
    );
}

#[test]
fn cause_key_ignores_volatile_text() {
    let has_same_key = |first_message, second_message| {
        create_cause(first_message).compute_key() == create_cause(second_message).compute_key()
    };
    assert!(has_same_key(
        "fault at 0x7f12ab after 1.5s, pid 7",
        "fault at 0x55aa01 after 20.25s, pid 90"
    ));
    assert!(has_same_key(
        "no ‘f’ in /py3.11/m.cpython-311.so",
        "no 'f' in /py3.12/m.cpython-312.so"
    ));
    assert!(has_same_key("cannot write /tmp/ccQ1w2Er.s", "cannot write /tmp/ccZxCvBn.s"));
    assert!(!has_same_key("no 'f1'", "no 'f2'"));
}

#[test]
fn compile_errors_are_grouped_by_location() {
    let create_compile_error = |message| Cause {
        kind: Kind::Compile,
        file: Some("a.c".into()),
        line: Some(4),
        ..create_cause(message)
    };
    let causes = [
        create_compile_error("'f' undeclared"),
        create_compile_error("use of undeclared identifier 'f'"),
    ];
    let cells =
        causes.each_ref().map(|cause| Cell { axes: Vec::new(), outcome: Outcome::Failed(cause) });
    assert_eq!(
        attribute_failures(&cells).iter().map(|group| &group.cells).collect_vec(),
        [&[0, 1]]
    );
}
