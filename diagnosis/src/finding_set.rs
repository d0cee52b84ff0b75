//! The findings of one step and their state: a later failure confirms a finding, and a later
//! success marks it as recovered.
//!
//! Distances are counted in plain lines, which are unindented lines that match no rule. An
//! exception is therefore adjacent to the failure that follows it, whatever the length of its stack
//! trace.

use itertools::Itertools;

use crate::text::{hash_parts, normalize_message};
use crate::{Cause, Kind};

/// Maximum number of stored findings per `Evidence` class.
const MAX_FINDINGS: usize = 32;
/// Maximum distance from a failure back to its cause, in plain lines.
pub const MAX_CAUSE_DISTANCE: u64 = 40;
/// Maximum distance between the lines of one error report, in plain lines.
pub const MAX_REPORT_GAP: u64 = 3;

/// The class of evidence that a finding provides. See the `rules::Role` variants of the same names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    Error,
    RecoverableError,
    PossibleError,
    PromotableWarning,
    UnexplainedFailure,
    PropagatedFailure,
}

impl Evidence {
    pub fn proves_failure(self) -> bool {
        matches!(self, Self::Error | Self::UnexplainedFailure | Self::PropagatedFailure)
    }
}

/// Whether a later failure report has confirmed a finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Confirmation {
    Unconfirmed,
    /// A tool failed. The script may still recover.
    Confirmed,
    /// A test failed. Other tests that pass do not count as a recovery.
    FailedTest,
}

impl Confirmation {
    pub fn from_failure_kind(kind: Kind) -> Self {
        if kind == Kind::Test { Self::FailedTest } else { Self::Confirmed }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RecoveryConfidence {
    /// The job continued, possibly only to clean up.
    Tentative,
    /// A later operation succeeded.
    Definite,
}

/// Records that the job continued after a finding.
#[derive(Clone, Copy, Debug)]
pub struct Recovery {
    /// The plain line count when the recovery was recorded.
    pub line_index: u64,
    pub confidence: RecoveryConfidence,
}

/// A candidate cause of a step's failure.
#[derive(Clone, Debug)]
pub struct Finding {
    pub cause: Cause,
    pub evidence: Evidence,
    pub confirmation: Confirmation,
    /// The test case that produced the finding.
    pub test_name: Option<String>,
    /// The number of the CTest test that produced the finding.
    pub ctest_id: Option<u32>,
    /// The plain line count at the most recent report.
    pub last_line_index: u64,
    pub recovery: Option<Recovery>,
    /// Whether the message usually terminates a process: an uncaught exception, or a line that
    /// starts with `error:`.
    pub is_fatal: bool,
}

impl Finding {
    pub fn is_active(&self) -> bool {
        self.recovery.is_none()
    }

    pub fn is_confirmed(&self) -> bool {
        self.confirmation > Confirmation::Unconfirmed
    }

    fn confirm(&mut self, failure_kind: Kind) {
        self.confirmation = self.confirmation.max(Confirmation::from_failure_kind(failure_kind));
        // Sphinx prints an exception before it reports the crash.
        if (self.evidence, self.cause.kind, failure_kind)
            == (Evidence::RecoverableError, Kind::Other, Kind::Docs)
        {
            self.cause.kind = Kind::Docs;
        }
    }

    /// Returns true if a minor success, such as a passed test case, marks this finding as
    /// recovered. A promotable warning stays active until its tool reports a result.
    pub fn is_provisional(&self) -> bool {
        !self.is_confirmed() && self.evidence != Evidence::PromotableWarning
    }

    /// Returns true for a failed download or a missing tool, from which scripts often recover
    /// silently.
    pub fn is_often_recoverable(&self) -> bool {
        matches!(self.cause.kind, Kind::Network | Kind::Dependency)
    }

    /// Returns a hash that is equal for reports of the same error. Run-time errors are normalized,
    /// because their text varies between ranks and tests; distinct compiler messages are distinct
    /// errors.
    fn compute_fingerprint(&self) -> u64 {
        let Cause { kind, message, .. } = &self.cause;
        let category = [*kind as u8, self.evidence as u8];
        match kind {
            Kind::Test => hash_parts(&[
                &category,
                self.test_name.as_deref().unwrap_or("").as_bytes(),
                message.as_bytes(),
            ]),
            Kind::Compile | Kind::Link | Kind::Docs => {
                // Ignore the suggestion, which depends on the other names in scope.
                let error =
                    message.split_once("; did you mean").map_or(&**message, |(prefix, _)| prefix);
                hash_parts(&[&category, error.as_bytes()])
            }
            _ => hash_parts(&[&category, normalize_message(message).as_bytes()]),
        }
    }
}

/// The deduplicated findings of one step.
#[derive(Default)]
pub struct FindingSet {
    /// `(fingerprint, finding)` pairs, in order of first report.
    entries: Vec<(u64, Box<Finding>)>,
    last_fingerprint: Option<u64>,
    pub plain_line_count: u64,
    /// The log offset at which the build most recently started a target.
    pub last_target_offset: u64,
}

impl FindingSet {
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Finding> + Clone {
        self.entries.iter().map(|(_, finding)| &**finding)
    }

    pub fn iter_active_mut(&mut self) -> impl DoubleEndedIterator<Item = &mut Finding> {
        self.entries
            .iter_mut()
            .map(|(_, finding)| &mut **finding)
            .filter(|finding| finding.is_active())
    }

    fn find_active_index(&self, finding_hash: u64) -> Option<usize> {
        self.entries
            .iter()
            .position(|(entry_hash, finding)| *entry_hash == finding_hash && finding.is_active())
    }

    pub fn add(&mut self, finding: Finding) {
        let finding_hash = finding.compute_fingerprint();
        self.last_fingerprint = Some(finding_hash);
        if let Some(index) = self.find_active_index(finding_hash) {
            let existing_finding = &mut self.entries[index].1;
            existing_finding.cause.count += 1;
            existing_finding.last_line_index = finding.last_line_index;
            existing_finding.is_fatal |= finding.is_fatal;
            existing_finding.confirmation = existing_finding.confirmation.max(finding.confirmation);
        } else if self.ensure_capacity(finding.evidence) {
            self.entries.push((finding_hash, Box::new(finding)));
        }
    }

    /// Returns true if a finding of class `evidence` can be stored, evicting one if necessary.
    /// Keeps the earliest definite errors and the latest uncertain ones.
    fn ensure_capacity(&mut self, evidence: Evidence) -> bool {
        let same_class_findings =
            self.iter().enumerate().filter(|(_, finding)| finding.evidence == evidence);
        if same_class_findings.clone().count() < MAX_FINDINGS {
            return true;
        }
        let is_uncertain = matches!(evidence, Evidence::RecoverableError | Evidence::PossibleError);
        let eviction_index = same_class_findings
            .filter(|(_, finding)| {
                !finding.is_active() || (is_uncertain && !finding.is_confirmed())
            })
            .min_by_key(|(_, finding)| (finding.is_active(), finding.last_line_index))
            .map(|(index, _)| index);
        eviction_index.map(|index| self.entries.remove(index)).is_some()
    }

    /// Removes the most recent report and returns its cause.
    pub fn pop_last_report(&mut self) -> Option<Cause> {
        let finding_hash = self.last_fingerprint.take()?;
        let index = self.find_active_index(finding_hash)?;
        let cause = &mut self.entries[index].1.cause;
        cause.count -= 1;
        Some(if cause.count == 0 { self.entries.remove(index).1.cause } else { cause.clone() })
    }

    /// Records a failure of `kind`, which confirms all earlier errors.
    pub fn confirm_errors(&mut self, kind: Kind, max_distance: u64) {
        for finding in self.iter_active_mut() {
            let should_promote =
                finding.evidence == Evidence::PromotableWarning && finding.cause.kind == kind;
            if should_promote || finding.evidence.proves_failure() {
                finding.confirm(kind);
            }
        }
        self.confirm_recoverable_errors(kind, max_distance);
    }

    /// Confirms the last sequence of recoverable errors and the last possible errors, if they are
    /// within `max_distance`.
    pub fn confirm_recoverable_errors(&mut self, kind: Kind, max_distance: u64) {
        let line_count = self.plain_line_count;
        self.iter_active_mut()
            .filter(|finding| {
                finding.evidence == Evidence::PossibleError
                    && line_count - finding.last_line_index
                        <= max_distance.min(MAX_CAUSE_DISTANCE / 4)
            })
            .for_each(|possible_error| possible_error.confirm(kind));

        let recoverable_errors =
            self.iter_active_mut().filter(|finding| finding.evidence == Evidence::RecoverableError);
        let mut sequence_start = None;
        for recoverable_error in recoverable_errors
            .sorted_by_key(|recoverable_error| recoverable_error.last_line_index)
            .rev()
        {
            let is_in_sequence = match sequence_start {
                None => line_count - recoverable_error.last_line_index <= max_distance,
                Some(next_line_index) if recoverable_error.is_often_recoverable() => {
                    next_line_index == recoverable_error.last_line_index
                }
                Some(next_line_index) => {
                    next_line_index - recoverable_error.last_line_index <= MAX_REPORT_GAP
                }
            };
            // A process can keep running after a GPU error while it waits for other ranks.
            if is_in_sequence
                || (recoverable_error.cause.kind.is_infrastructure_failure()
                    && line_count - recoverable_error.last_line_index <= MAX_CAUSE_DISTANCE / 2)
            {
                recoverable_error.confirm(kind);
                sequence_start = Some(recoverable_error.last_line_index);
            }
        }
    }

    /// Marks the findings that satisfy `is_recovered` as recovered with `confidence`.
    pub fn mark_recovered(
        &mut self,
        confidence: RecoveryConfidence,
        is_recovered: impl Fn(&Finding) -> bool,
    ) {
        for (_, finding) in self.entries.iter_mut().filter(|(_, finding)| is_recovered(finding)) {
            let recovery = finding
                .recovery
                .get_or_insert(Recovery { line_index: self.plain_line_count, confidence });
            recovery.confidence = recovery.confidence.max(confidence);
        }
    }

    /// Handles a tool that propagates the failure of a subtask. If no active finding proves a
    /// failure, reactivates the most recently recovered findings after `start_offset`: their
    /// apparent recovery was the success of another subtask.
    pub fn undo_last_recovery(&mut self, start_offset: u64) {
        if self.iter().any(|finding| finding.is_active() && finding.evidence.proves_failure()) {
            return;
        }
        let get_recovery_line = |finding: &Finding| {
            finding
                .recovery
                .filter(|_| finding.is_confirmed() && finding.cause.offset >= start_offset)
                .map(|recovery| recovery.line_index)
        };
        let Some(last_recovery_line) = self.iter().filter_map(get_recovery_line).max() else {
            return;
        };
        for (_, finding) in &mut self.entries {
            if get_recovery_line(finding) == Some(last_recovery_line) {
                finding.recovery = None;
            }
        }
    }

    /// Marks unconfirmed link errors as recovered if much output followed them. A linker exits at
    /// its error, so these came from a program that probed for a library.
    pub fn mark_link_probes_recovered(&mut self) {
        let line_count = self.plain_line_count;
        self.mark_recovered(RecoveryConfidence::Definite, |finding| {
            finding.cause.kind == Kind::Link
                && finding.evidence.proves_failure()
                && !finding.is_confirmed()
                && line_count - finding.last_line_index > MAX_CAUSE_DISTANCE / 2
        });
    }

    /// Returns true if the most recent report is a possible error and no plain line follows it.
    pub fn ends_with_possible_error(&self) -> bool {
        let last_entry = self
            .last_fingerprint
            .and_then(|finding_hash| self.entries.get(self.find_active_index(finding_hash)?));
        last_entry.is_some_and(|(_, finding)| {
            finding.evidence == Evidence::PossibleError
                && finding.last_line_index == self.plain_line_count
        })
    }

    /// Removes the findings that satisfy `should_remove`.
    pub fn remove_if(&mut self, should_remove: impl Fn(&Finding) -> bool) {
        self.entries.retain(|(_, finding)| !should_remove(finding));
    }
}
