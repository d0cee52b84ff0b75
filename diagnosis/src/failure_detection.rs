//! Infers whether a log without an exit status comes from a failed step.

use crate::Kind;
use crate::finding_set::{Evidence, Finding, FindingSet, MAX_CAUSE_DISTANCE, MAX_REPORT_GAP};
use crate::log_tail::TailOutcome;

/// Returns true if `findings` or `tail_outcome`, the outcome of the last log line, indicate a
/// failure.
pub fn detect_failure(findings: &FindingSet, tail_outcome: TailOutcome) -> bool {
    let mut active_findings = findings.iter().filter(|finding| finding.is_active());
    tail_outcome == TailOutcome::Failure
        || active_findings.any(|finding| is_terminal_error(finding, findings, tail_outcome))
}

fn is_terminal_error(finding: &Finding, findings: &FindingSet, tail_outcome: TailOutcome) -> bool {
    let lines_since_report = findings.plain_line_count - finding.last_line_index;
    let Finding { cause, evidence, .. } = finding;
    match evidence {
        // The rest of the message, exit handlers and buffered output may follow a fatal error.
        Evidence::RecoverableError if finding.is_fatal && tail_outcome != TailOutcome::Success => {
            lines_since_report < MAX_CAUSE_DISTANCE / 2
        }
        Evidence::RecoverableError if finding.is_often_recoverable() => lines_since_report <= 1,
        // GPU exceptions are often followed by several lines of troubleshooting text.
        Evidence::RecoverableError
            if cause.kind.is_infrastructure_failure() && cause.file.is_some() =>
        {
            lines_since_report < MAX_CAUSE_DISTANCE / 4
        }
        Evidence::RecoverableError => lines_since_report < MAX_REPORT_GAP,
        // make and ninja always report their failure. If the build continued, the error came from a
        // feature probe.
        _ if matches!(cause.kind, Kind::Compile | Kind::Link) && !finding.is_confirmed() => {
            evidence.proves_failure() && cause.offset >= findings.last_target_offset
        }
        Evidence::PossibleError if finding.is_fatal && tail_outcome != TailOutcome::Success => {
            lines_since_report <= MAX_REPORT_GAP
        }
        Evidence::PossibleError => lines_since_report == 0,
        _ => evidence.proves_failure(),
    }
}
