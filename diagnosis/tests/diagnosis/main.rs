//! Tests the public API of the crate. All logs are synthetic.

mod attribution;
mod custom_rules;
mod formats;
mod junit;
mod root_cause;
mod stream;

use gridci_diagnosis::{Cause, Diagnosis, Reader};

fn diagnose_log(log: impl AsRef<[u8]>) -> Diagnosis {
    let mut reader = Reader::default();
    reader.process_chunk(log.as_ref(), 0);
    reader.finish(0)
}

/// Returns the root cause of `log` as `kind location: message`, or `none`.
fn format_root_cause(log: &str) -> String {
    diagnose_log(log).causes.first().map_or("none".to_owned(), format_cause)
}

fn format_cause(cause: &Cause) -> String {
    format!("{} {cause}", cause.kind)
}

/// Runs each test case in `cases`: a log, followed by `=> ` and the expected prefix of the result
/// of `format_root_cause`.
fn assert_cases(cases: &str) {
    let (mut log, mut mismatches, mut case_count) = (String::new(), Vec::new(), 0);
    for line in cases.lines().filter(|line| !line.starts_with("// ")) {
        if let Some(expected) = line.strip_prefix("=> ") {
            let actual = format_root_cause(&std::mem::take(&mut log));
            case_count += 1;
            if !actual.starts_with(expected) {
                mismatches.push(format!("expected {expected}\n  actual {actual}"));
            }
        } else {
            log.extend([line, "\n"]);
        }
    }
    assert!(case_count > 0 && mismatches.is_empty(), "{}", mismatches.join("\n"));
}
