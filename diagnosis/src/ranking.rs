//! Selects the root cause among the findings of a failed step.

use std::cmp::Reverse;

use itertools::Itertools;

use crate::finding_set::{
    Evidence, Finding, FindingSet, MAX_CAUSE_DISTANCE, MAX_REPORT_GAP, Recovery, RecoveryConfidence,
};
use crate::text::{MAX_MESSAGE_BYTES, find_gpu_target, truncate_with_ellipsis};
use crate::{Cause, Kind};

/// Maximum search distance, in plain lines, if no finding near the failure explains it.
const MAX_FALLBACK_DISTANCE: u64 = 10 * MAX_CAUSE_DISTANCE;

/// Returns the root cause, followed by the other errors in log order.
pub fn rank_causes(findings: &FindingSet) -> Vec<Cause> {
    let Some(first_failure) = find_first_failure(findings) else { return Vec::new() };
    let root_cause = findings
        .iter()
        .find(|candidate| is_cause_of(candidate, first_failure))
        .unwrap_or(first_failure);
    let other_errors = findings.iter().filter(|finding| {
        finding.is_active()
            && finding.evidence == first_failure.evidence
            && is_reportable_cause(finding)
    });
    [root_cause, first_failure]
        .into_iter()
        .chain(other_errors)
        .unique_by(|finding| finding.cause.offset)
        .map(build_cause)
        .collect()
}

fn is_reportable_cause(finding: &Finding) -> bool {
    match finding.evidence {
        Evidence::Error => true,
        Evidence::RecoverableError | Evidence::PromotableWarning => finding.is_confirmed(),
        Evidence::PossibleError | Evidence::UnexplainedFailure | Evidence::PropagatedFailure => {
            false
        }
    }
}

fn find_first_failure(findings: &FindingSet) -> Option<&Finding> {
    // CTest tests are independent, so use the first failed test, even if it printed no message.
    let failure_reports =
        findings.iter().filter(|finding| finding.is_active() && finding.evidence.proves_failure());
    let ctest_id = failure_reports.clone().next().and_then(|finding| finding.ctest_id);
    let active_findings = findings.iter().filter(|finding| {
        finding.is_active() && (ctest_id.is_none() || finding.ctest_id == ctest_id)
    });
    let filter_by_evidence =
        |evidence| active_findings.clone().filter(move |finding| finding.evidence == evidence);
    let filter_confirmed =
        |evidence| filter_by_evidence(evidence).filter(|finding| finding.is_confirmed());
    let has_specific_kind =
        |finding: &&Finding| !matches!(finding.cause.kind, Kind::Other | Kind::Test);

    let is_within = |max_distance, finding: &Finding| {
        findings.plain_line_count - finding.last_line_index <= max_distance
    };

    filter_by_evidence(Evidence::Error)
        .next()
        .or_else(|| filter_confirmed(Evidence::PromotableWarning).next())
        .or_else(|| {
            filter_confirmed(Evidence::RecoverableError)
                .min_by_key(|finding| finding.cause.kind == Kind::Other)
        })
        // Rank network errors last: when one rank crashes, the others report a closed connection.
        .or_else(|| {
            filter_by_evidence(Evidence::UnexplainedFailure)
                .filter(has_specific_kind)
                .min_by_key(|finding| finding.cause.kind == Kind::Network)
        })
        .or_else(|| find_recovered_cause(findings, is_recently_recovered))
        .or_else(|| filter_confirmed(Evidence::PossibleError).next())
        .or_else(|| filter_by_evidence(Evidence::UnexplainedFailure).next())
        .or_else(|| {
            filter_by_evidence(Evidence::RecoverableError).rfind(|finding| {
                is_within(MAX_FALLBACK_DISTANCE, finding) && !finding.is_often_recoverable()
            })
        })
        .or_else(|| {
            filter_by_evidence(Evidence::PromotableWarning).find(|finding| is_within(0, finding))
        })
        .or_else(|| find_recovered_cause(findings, is_followed_by_cleanup))
        .or_else(|| filter_by_evidence(Evidence::PropagatedFailure).next())
}

/// Returns the most recently recovered finding that satisfies `predicate`. The step failed, so the
/// recovery may have been only apparent.
fn find_recovered_cause(
    findings: &FindingSet,
    predicate: fn(&Finding, Recovery, u64) -> bool,
) -> Option<&Finding> {
    let recovered_findings =
        findings.iter().filter_map(|finding| Some((finding, finding.recovery?)));
    recovered_findings
        .filter(|&(finding, recovery)| {
            predicate(finding, recovery, findings.plain_line_count - recovery.line_index)
        })
        .min_by_key(|(finding, recovery)| {
            (Reverse(recovery.line_index), finding.evidence == Evidence::UnexplainedFailure)
        })
        .map(|(finding, _)| finding)
}

/// Returns true if little output followed the recovery, as when a script saves the exit status and
/// runs a few commands, or a parallel build finishes other targets.
fn is_recently_recovered(finding: &Finding, recovery: Recovery, lines_since_recovery: u64) -> bool {
    let max_distance = if recovery.confidence == RecoveryConfidence::Definite {
        MAX_CAUSE_DISTANCE / 4
    } else {
        MAX_CAUSE_DISTANCE
    };
    match finding.evidence {
        Evidence::Error | Evidence::UnexplainedFailure => lines_since_recovery <= max_distance,
        Evidence::RecoverableError | Evidence::PossibleError
            if recovery.confidence == RecoveryConfidence::Tentative =>
        {
            let kind = finding.cause.kind;
            let max_distance = if kind.is_infrastructure_failure() || kind == Kind::Crash {
                MAX_CAUSE_DISTANCE
            } else {
                0
            };
            recovery.line_index - finding.last_line_index <= MAX_REPORT_GAP
                && lines_since_recovery <= max_distance
        }
        _ => false,
    }
}

/// Returns true if the output after `finding` may come from an exit trap, which can print any
/// amount of statistics and logs.
fn is_followed_by_cleanup(finding: &Finding, recovery: Recovery, _: u64) -> bool {
    let is_program_exit = finding.cause.file.is_some()
        && recovery.line_index - finding.last_line_index <= MAX_CAUSE_DISTANCE / 4;
    recovery.confidence == RecoveryConfidence::Tentative
        && match finding.evidence {
            Evidence::Error | Evidence::UnexplainedFailure => true,
            Evidence::RecoverableError => is_program_exit,
            Evidence::PossibleError | Evidence::PromotableWarning | Evidence::PropagatedFailure => {
                false
            }
        }
}

/// Returns true if `failure` looks like a root cause but is a consequence of `candidate`.
fn is_cause_of(candidate: &Finding, failure: &Finding) -> bool {
    use Kind::*;
    let is_before = candidate.cause.offset < failure.cause.offset;
    let distance = candidate.last_line_index.abs_diff(failure.last_line_index);
    let is_uncaught = candidate.is_fatal && candidate.evidence == Evidence::RecoverableError;
    let is_same_test = candidate.test_name.is_some() && candidate.test_name == failure.test_name;
    if candidate.cause.kind == failure.cause.kind || (is_before && !candidate.is_active()) {
        return false;
    }
    match (candidate.cause.kind, failure.cause.kind) {
        (GpuFault, Compile | Link | Configure | Dependency | Docs | Network) => false,
        // The kernel log is printed after the failure, if at all.
        (GpuFault, _) => !is_before || distance <= MAX_FALLBACK_DISTANCE,
        (OutOfMemory, Crash | Other)
            if !is_before && candidate.evidence == Evidence::RecoverableError =>
        {
            true
        }
        (Disk, Test) => is_same_test,
        (Disk, _) => distance <= MAX_REPORT_GAP,
        (Network, Dependency | Configure) => {
            distance <= MAX_REPORT_GAP
                && (is_before || failure.evidence == Evidence::UnexplainedFailure)
        }
        // One rank crashed, and the others timed out or were terminated.
        (_, Timeout) if is_uncaught && failure.ctest_id == candidate.ctest_id => {
            is_before && failure.test_name.is_none() && distance <= MAX_FALLBACK_DISTANCE
        }
        (_, Crash) if is_uncaught && distance == 0 => is_before,
        (GpuMemory | GpuIncompatible | OutOfMemory, Crash | Timeout | Other) => {
            is_before && distance <= MAX_CAUSE_DISTANCE / 4
        }
        (GpuMemory | GpuIncompatible | OutOfMemory | Crash, Test) => {
            // pytest prints the output of a test's subprocess after the failed assertion.
            is_same_test && (is_before || failure.cause.message.contains("returncode"))
        }
        (Crash | Other, Timeout) => {
            is_before && candidate.evidence == Evidence::RecoverableError && distance == 0
        }
        _ => false,
    }
}

fn build_cause(finding: &Finding) -> Cause {
    let mut cause = finding.cause.clone();
    if matches!(cause.kind, Kind::Compile | Kind::Link | Kind::GpuIncompatible) {
        let message_target = find_gpu_target(&cause.message).map(str::to_owned);
        cause.gpu_target = cause.gpu_target.or(message_target);
    }
    if let Some(test_name) =
        finding.test_name.as_ref().filter(|test_name| !cause.message.contains(*test_name))
    {
        // An infrastructure failure is the same cause in every test, so omit the test name.
        if !cause.kind.is_infrastructure_failure() {
            cause.message = format!("{test_name}: {}", cause.message);
        }
    }
    truncate_with_ellipsis(&mut cause.message, MAX_MESSAGE_BYTES);
    cause
}
