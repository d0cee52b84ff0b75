//! Tests the selection of the root cause among the errors in a log.

use gridci_diagnosis::Reader;

use crate::{assert_cases, format_cause, format_root_cause};

#[test]
fn root_cause_is_first_and_success_has_no_cause() {
    assert_cases(include_str!("root_cause.txt"));
}

fn diagnose_steps(steps: &[(&str, bool)]) -> Vec<String> {
    let mut reader = Reader::default();
    for (log, has_succeeded) in steps {
        reader.start_step(0);
        reader.process_chunk(log.as_bytes(), 0);
        reader.end_step(*has_succeeded, 0);
    }
    reader.finish(0).causes.iter().map(format_cause).collect()
}

#[test]
fn only_failed_steps_have_causes() {
    let passed_step = ("a.c:1:1: error: probe\n##[error]Process completed with exit code 1.", true);
    let failed_step = ("Post job cleanup.\nb.c:2:1: error: real", false);
    assert_eq!(diagnose_steps(&[passed_step, passed_step]), [""; 0]);
    assert_eq!(diagnose_steps(&[passed_step, failed_step, passed_step]), ["compile b.c:2: real"]);
}

#[test]
fn unmatched_failure_reports_last_line() {
    assert_eq!(diagnose_steps(&[("one\ntwo\n", false)]), ["other two"]);
    assert_eq!(diagnose_steps(&[("", false)]), [""; 0]);
}

#[test]
fn link_error_followed_by_long_output_is_ignored() {
    let log = format!("ld: cannot find -laio\n{}", "step\n".repeat(30));
    assert_eq!(format_root_cause(&log), "none");
    assert_eq!(format_root_cause(&format!("{log}KeyError: 'lr'\n")), "other KeyError: 'lr'");
}

#[test]
fn gpu_fault_in_later_step_becomes_root_cause() {
    let test_step = ("RuntimeError: CUDA error: unspecified launch failure\n", false);
    let kernel_log = ("NVRM: GPU 0000:01:00.0: GPU has fallen off the bus.\n", true);
    assert!(diagnose_steps(&[test_step, kernel_log])[0].starts_with("gpu-fault"));
    assert_eq!(diagnose_steps(&[kernel_log]), [""; 0]);
}
