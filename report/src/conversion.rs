//! Converts between the types of `gridci_diagnosis` and the corresponding protobuf messages.

use gridci_diagnosis as diagnosis;
use gridci_diagnosis::junit::{TestCase, TestSummary};
use gridci_proto::{Cause, Findings, Phase, Test, Tests, Warning};

/// Converts `diagnosis`. The caller adds the new warnings and the tests.
pub fn convert_diagnosis(diagnosis: &diagnosis::Diagnosis) -> Findings {
    Findings {
        causes: diagnosis.causes.iter().map(convert_cause).collect(),
        warning_count: diagnosis.warning_count,
        phases: diagnosis.phases.iter().map(convert_phase).collect(),
        ..Findings::default()
    }
}

pub fn convert_cause(cause: &diagnosis::Cause) -> Cause {
    Cause {
        kind: cause.kind.to_string(),
        message: cause.message.clone(),
        file: cause.file.clone(),
        line: cause.line,
        count: cause.count,
        log_line: cause.log_line,
        offset: cause.offset,
        gpu_target: cause.gpu_target.clone(),
    }
}

/// Reverses [`convert_cause`]. An unknown `cause.kind` becomes `Kind::Other`.
pub(crate) fn decode_cause(cause: &Cause) -> diagnosis::Cause {
    diagnosis::Cause {
        kind: cause.kind.parse().unwrap_or_default(),
        message: cause.message.clone(),
        file: cause.file.clone(),
        line: cause.line,
        count: cause.count,
        log_line: cause.log_line,
        offset: cause.offset,
        gpu_target: cause.gpu_target.clone(),
    }
}

pub fn convert_warning(warning: &diagnosis::Warning) -> Warning {
    Warning {
        message: warning.message.clone(),
        file: warning.file.clone(),
        line: warning.line,
        log_line: warning.log_line,
    }
}

fn convert_phase(phase: &diagnosis::Phase) -> Phase {
    Phase {
        name: phase.name.clone(),
        log_line: phase.log_line,
        started_ms: phase.started_ms.try_into().unwrap_or_default(),
        ended_ms: phase.ended_ms.try_into().unwrap_or_default(),
    }
}

/// Converts `summary`. The caller adds the flaky tests, which also depend on other jobs.
pub fn convert_test_summary(summary: &TestSummary) -> Tests {
    Tests {
        passed: summary.passed_count,
        failed: summary.failed_count,
        skipped: summary.skipped_count,
        failures: summary.failures.iter().map(convert_test_case).collect(),
        slowest_tests: summary.slowest_tests.iter().map(convert_test_case).collect(),
        flaky_tests: Vec::new(),
    }
}

fn convert_test_case(test: &TestCase) -> Test {
    Test {
        name: test.name.clone(),
        seconds: test.seconds,
        message: test.message.clone(),
        file: test.file.clone(),
        line: test.line,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cause_conversion_preserves_all_fields() {
        let cause = diagnosis::Cause {
            kind: diagnosis::Kind::GpuMemory,
            message: "out of memory".into(),
            file: Some("train.py".into()),
            line: Some(1),
            count: 2,
            log_line: 3,
            offset: 4,
            gpu_target: Some("sm_90".into()),
        };
        let message = convert_cause(&cause);
        assert_eq!(message.kind, "gpu-memory");
        assert_eq!(decode_cause(&message), cause);
    }
}
