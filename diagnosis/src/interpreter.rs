//! Converts the lines of one step to findings according to the role of each matching rule.

use std::mem::replace;

use crate::command_tracker::{CommandTracker, FollowUpCommand};
use crate::compilation::Compilation;
use crate::finding_set::{
    Confirmation, Evidence, Finding, FindingSet, MAX_CAUSE_DISTANCE, MAX_REPORT_GAP,
    RecoveryConfidence,
};
use crate::lines::Position;
use crate::log_tail::LogTail;
use crate::pending_finding::PendingFinding;
use crate::prefixes::Line;
use crate::rules::{CaptureGroups, Role, RuleDefinition};
use crate::text::{to_printable_line, truncate_with_ellipsis};
use crate::traceback::Traceback;
use crate::{Cause, Kind, Progress, failure_detection, ranking};

const MAX_TEST_NAME_BYTES: usize = 200;

/// A log section with the output of a failed command or test.
struct FailureSection {
    header: Finding,
    /// Whether the section contains a source code listing.
    has_source_listing: bool,
}

/// The state machine that processes the log of one step.
#[derive(Default)]
pub struct Interpreter {
    findings: FindingSet,
    /// Boxed, like `failure`, because both are moved out on most lines.
    pending_finding: Option<Box<PendingFinding>>,
    failure: Option<Box<FailureSection>>,
    /// The test case that is running or whose report is being printed.
    test_name: Option<String>,
    /// The number of the failed CTest test whose output is being printed.
    ctest_id: Option<u32>,
    is_suppressed: bool,
    pub traceback: Traceback,
    chained_cause: Option<Cause>,
    compilation: Compilation,
    commands: CommandTracker,
    command_start_offset: u64,
    log_tail: LogTail,
}

impl Interpreter {
    /// Consumes `line` and returns true if it continues the preceding message or stack frame.
    pub fn consume_continuation(&mut self, line: &Line<'_>) -> bool {
        self.log_tail.record_offset(line);
        if self
            .pending_finding
            .as_mut()
            .is_some_and(|pending_finding| pending_finding.try_append_line(line))
        {
            return true;
        }
        self.commit_finding();
        self.traceback.is_source_line(line)
    }

    /// Processes a line that matches no rule.
    pub fn handle_unmatched_line(&mut self, line: &Line<'_>) {
        if line.has_error_annotation {
            let mut finding = self.create_finding(Evidence::RecoverableError, Kind::Other, line);
            finding.cause.message = to_printable_line(line.text);
            return self.findings.add(finding);
        }
        self.findings.plain_line_count += u64::from(line.indent == 0);
        self.log_tail.push(line);
    }

    /// Processes a progress line, which shows that a build tool started its next target.
    pub fn handle_build_progress(&mut self, progress: Progress, line: &Line<'_>) {
        // A build inside a test case does not end the test's section.
        if self.test_name.is_none() {
            self.end_failure();
            if self.compilation.update_progress(progress) {
                self.handle_retry();
            }
        }
        self.findings.plain_line_count += 1;
        self.compilation.start_target(&mut self.findings, line.position.offset);
    }

    /// Processes a line that matches a custom rule of the repository.
    pub fn apply_custom_rule(
        &mut self,
        rule: &RuleDefinition,
        groups: &CaptureGroups<'_>,
        line: &Line<'_>,
    ) {
        self.commit_finding();
        if rule.role == Role::Error {
            let mut finding = self.create_finding_from_match(Evidence::Error, rule, groups, line);
            // Custom rules are authoritative: the success of another tool does not mark this
            // finding as recovered.
            finding.confirmation = Confirmation::FailedTest;
            self.findings.add(finding);
        }
    }

    pub fn apply_rule(
        &mut self,
        rule: &'static RuleDefinition,
        groups: &CaptureGroups<'_>,
        line: &Line<'_>,
    ) {
        let has_source_listing =
            self.failure.as_ref().is_some_and(|failure| failure.has_source_listing);
        let ctest_id = groups.get_number("ctest_id");
        if ctest_id.is_some() || rule.role == Role::Command {
            self.end_ctest_output();
            self.ctest_id = ctest_id.filter(|_| rule.role == Role::FailureHeader);
        }
        match rule.role {
            Role::Section => {
                self.end_section();
                self.test_name = extract_test_name(groups);
            }
            Role::Command => self.handle_command(line),
            Role::Exit => self.start_finding(Evidence::PropagatedFailure, rule, groups, line),
            _ if self.is_suppressed && !rule.ends_suppression => {}
            Role::SuppressedSection => {
                self.end_section();
                self.is_suppressed = true;
            }
            Role::FailureHeader => self.handle_failure_header(rule, groups, line),
            Role::Frame => self.traceback.add_frame(
                rule,
                groups,
                line,
                self.findings.ends_with_possible_error(),
            ),
            Role::ExceptionChain => self.chained_cause = self.findings.pop_last_report(),
            _ if has_source_listing && (line.indent > 0 || line.text.starts_with(b">")) => {}
            Role::Error => self.start_finding(Evidence::Error, rule, groups, line),
            // In the report of a failed test, an exception is the cause of the failure.
            Role::RecoverableError
                if rule.uses_frame_location
                    && self.failure.is_some()
                    && self.test_name.is_some() =>
            {
                self.start_finding(Evidence::Error, rule, groups, line);
            }
            Role::RecoverableError | Role::Symptom => {
                self.start_finding(Evidence::RecoverableError, rule, groups, line)
            }
            Role::PossibleError if line.has_error_annotation => {
                self.start_finding(Evidence::RecoverableError, rule, groups, line)
            }
            Role::PossibleError | Role::Wrapper => {
                self.start_finding(Evidence::PossibleError, rule, groups, line)
            }
            Role::PromotableWarning if self.commands.treats_warnings_as_errors() => {
                self.start_finding(Evidence::Error, rule, groups, line);
            }
            Role::PromotableWarning => {
                self.start_finding(Evidence::PromotableWarning, rule, groups, line)
            }
            Role::UnexplainedFailure => {
                self.start_finding(Evidence::UnexplainedFailure, rule, groups, line)
            }
            Role::PropagatedFailure => {
                self.start_finding(Evidence::PropagatedFailure, rule, groups, line)
            }
            Role::GpuTarget => self.compilation.finish_compiler(
                &mut self.findings,
                line.position.offset,
                groups.get_text("target"),
            ),
            Role::CasePassed => self.handle_case_passed(groups),
            // In the output of a failed test, a success message comes from a program that the test
            // ran.
            Role::ToolPassed if self.failure.is_some() && self.test_name.is_some() => {}
            Role::ToolPassed => {
                self.end_section();
                self.compilation.has_started = false;
                self.findings.mark_recovered(RecoveryConfidence::Definite, |finding| {
                    finding.confirmation < Confirmation::FailedTest || !finding.is_active()
                });
            }
            Role::Recovered => {
                let line_count = self.findings.plain_line_count;
                self.findings.mark_recovered(RecoveryConfidence::Definite, |finding| {
                    !finding.evidence.proves_failure()
                        && finding.is_provisional()
                        && line_count - finding.last_line_index <= MAX_REPORT_GAP
                });
                self.handle_unmatched_line(line);
            }
            Role::CompilerCommand => {
                self.compilation.start_target(&mut self.findings, line.position.offset);
                self.handle_unmatched_line(line);
            }
            Role::Plain => self.handle_unmatched_line(line),
            Role::Retry => self.handle_retry(),
            Role::FalsePositive => self.start_finding(Evidence::PossibleError, rule, groups, line),
            Role::Ignore | Role::Warning | Role::Step => {}
        }
    }

    /// Returns the causes of the step's failure. If `has_failed` is `None`, the outcome is inferred
    /// from the log.
    pub fn into_causes(mut self, has_failed: Option<bool>) -> Vec<Cause> {
        self.commit_finding();
        self.end_failure();
        self.findings.mark_link_probes_recovered();
        if !has_failed.unwrap_or_else(|| {
            failure_detection::detect_failure(&self.findings, self.log_tail.infer_outcome())
        }) {
            return Vec::new();
        }
        let lacks_failure_report = !self
            .findings
            .iter()
            .any(|finding| finding.is_active() && finding.evidence.proves_failure());
        self.findings.confirm_recoverable_errors(
            Kind::Other,
            if lacks_failure_report { MAX_CAUSE_DISTANCE } else { MAX_REPORT_GAP },
        );
        let mut causes = ranking::rank_causes(&self.findings);
        if causes.is_empty()
            && let Some((message, position)) = self.log_tail.take_error_line()
        {
            causes.push(Cause { message, ..create_cause(Kind::Other, position) });
        }
        causes
    }

    /// Returns the first GPU hardware fault in the step's output, for example in a printed kernel
    /// log.
    pub fn find_gpu_fault(&mut self) -> Option<Cause> {
        self.commit_finding();
        self.findings
            .iter()
            .find(|finding| finding.cause.kind == Kind::GpuFault)
            .map(|finding| finding.cause.clone())
    }

    fn create_finding(&self, evidence: Evidence, kind: Kind, line: &Line<'_>) -> Finding {
        let header = self.failure.as_ref().map(|failure| &failure.header);
        let is_in_test =
            kind == Kind::Other && header.is_some_and(|header| header.cause.kind == Kind::Test);
        // A configure script exits at its error and prints no further confirmation.
        let is_final =
            line.has_error_annotation || (kind == Kind::Configure && evidence == Evidence::Error);
        let default_confirmation =
            if is_final { Confirmation::Confirmed } else { Confirmation::Unconfirmed };
        Finding {
            cause: create_cause(if is_in_test { Kind::Test } else { kind }, line.position),
            evidence,
            confirmation: header.map_or(default_confirmation, |header| header.confirmation),
            test_name: self.test_name.clone(),
            ctest_id: line.ctest_id.or(self.ctest_id),
            last_line_index: self.findings.plain_line_count,
            recovery: None,
            is_fatal: false,
        }
    }

    fn create_finding_from_match(
        &self,
        evidence: Evidence,
        rule: &RuleDefinition,
        groups: &CaptureGroups<'_>,
        line: &Line<'_>,
    ) -> Finding {
        let mut finding = self.create_finding(evidence, rule.kind, line);
        finding.cause.message = groups.get_message();
        finding.cause.file = groups.get_text("file");
        finding.cause.line = groups.get_number("line");
        finding.is_fatal = rule.is_fatal;
        finding.test_name = extract_test_name(groups).or(finding.test_name);
        finding.ctest_id = groups.get_number("ctest_id").or(finding.ctest_id);
        finding
    }

    fn start_finding(
        &mut self,
        evidence: Evidence,
        rule: &'static RuleDefinition,
        groups: &CaptureGroups<'_>,
        line: &Line<'_>,
    ) {
        let mut finding = self.create_finding_from_match(evidence, rule, groups, line);
        if rule.uses_frame_location && finding.cause.file.is_none() {
            self.traceback.apply_location(&mut finding);
        }
        if rule.is_duplicate_report {
            self.findings.undo_last_recovery(self.command_start_offset);
        }
        if evidence == Evidence::PropagatedFailure {
            self.end_failure();
            (self.is_suppressed, self.compilation.progress) = (false, None);
            if let Some((last_line, position)) = self.log_tail.take_error_line() {
                let message = format!("{last_line} ({})", finding.cause.message);
                finding.cause = Cause { message, ..create_cause(rule.kind, position) };
            }
        }
        self.pending_finding = Some(Box::new(PendingFinding::new(finding, rule, line.indent)));
    }

    fn commit_finding(&mut self) {
        let Some(pending_finding) = self.pending_finding.take() else { return };
        let Some(finding) = pending_finding.finish(self.chained_cause.take()) else { return };
        let (evidence, kind) = (finding.evidence, finding.cause.kind);
        if evidence.proves_failure() {
            self.commands.record_failure(kind == Kind::Test);
        }
        self.findings.mark_link_probes_recovered();
        self.findings.add(finding);
        match evidence {
            Evidence::PropagatedFailure => self.findings.confirm_errors(kind, MAX_CAUSE_DISTANCE),
            Evidence::UnexplainedFailure if kind == Kind::Test => {
                self.findings.confirm_errors(kind, MAX_REPORT_GAP)
            }
            Evidence::UnexplainedFailure => {
                self.findings.confirm_recoverable_errors(kind, MAX_REPORT_GAP)
            }
            _ => {}
        }
    }

    fn handle_failure_header(
        &mut self,
        rule: &RuleDefinition,
        groups: &CaptureGroups<'_>,
        line: &Line<'_>,
    ) {
        self.end_section();
        self.test_name = extract_test_name(groups);
        let has_no_kind = rule.kind == Kind::Other;
        let mut header = self.create_finding_from_match(
            if has_no_kind { Evidence::PropagatedFailure } else { Evidence::UnexplainedFailure },
            rule,
            groups,
            line,
        );
        header.confirmation = Confirmation::from_failure_kind(rule.kind);
        // pytest reports the cause of each failed test. Earlier errors may come from tests that
        // passed.
        if rule.has_source_listing {
            self.findings.mark_recovered(RecoveryConfidence::Tentative, |finding| {
                finding.evidence == Evidence::Error && !finding.is_confirmed()
            });
        }
        // With `ctest --verbose`, the output of a test precedes its failure header.
        for finding in self
            .findings
            .iter_active_mut()
            .filter(|finding| finding.ctest_id.is_some() && finding.ctest_id == header.ctest_id)
        {
            finding.confirmation = header.confirmation;
            if finding.cause.kind == Kind::Other {
                finding.cause.kind = Kind::Test;
                finding.test_name.clone_from(&header.test_name);
            }
        }
        if header.ctest_id.is_some() && rule.kind == Kind::Timeout {
            self.findings.remove_if(|finding| {
                finding.ctest_id == header.ctest_id && !finding.evidence.proves_failure()
            });
            header.evidence = Evidence::Error;
        }
        self.compilation.start_offset = line.position.offset;
        self.log_tail.clear();
        self.findings.add(header.clone());
        self.failure =
            Some(Box::new(FailureSection { header, has_source_listing: rule.has_source_listing }));
    }

    /// Closes the failure section and appends the last output line of the failed command to the
    /// header's message.
    fn end_failure(&mut self) {
        let Some(failure) = self.failure.take() else { return };
        let header = failure.header;
        self.test_name = None;
        if let Some((last_line, _)) = self.log_tail.take_error_line()
            && let Some(entry) = self
                .findings
                .iter_active_mut()
                .find(|finding| finding.cause.offset == header.cause.offset)
            && matches!(header.cause.kind, Kind::Other | Kind::Test)
        {
            entry.cause.message = format!("{}: {last_line}", header.cause.message);
        }
    }

    fn end_ctest_output(&mut self) {
        if self.ctest_id.take().is_some() {
            self.end_section();
            self.findings.confirm_errors(Kind::Test, MAX_REPORT_GAP);
        }
    }

    fn end_section(&mut self) {
        self.end_failure();
        (self.test_name, self.is_suppressed, self.chained_cause) = (None, false, None);
        self.traceback.reset();
    }

    fn handle_case_passed(&mut self, groups: &CaptureGroups<'_>) {
        let (ctest_id, test_name) = (groups.get_number("ctest_id"), extract_test_name(groups));
        if ctest_id.is_some() {
            // CTest runs tests in parallel, so remove only the findings of this test.
            self.findings.remove_if(|finding| finding.ctest_id == ctest_id);
        } else if self.failure.is_none() {
            if test_name.is_some() {
                self.findings.remove_if(|finding| finding.test_name == test_name);
            }
            self.findings.mark_recovered(RecoveryConfidence::Definite, Finding::is_provisional);
        } else {
            return;
        }
        self.end_section();
        self.log_tail.clear();
    }

    fn handle_command(&mut self, line: &Line<'_>) {
        self.end_section();
        self.log_tail.push(line);
        self.compilation.has_started = false;
        let previous_command_offset = replace(&mut self.command_start_offset, line.position.offset);
        match self.commands.start_command(&to_printable_line(line.text)) {
            FollowUpCommand::Retry | FollowUpCommand::LogFailure => self.handle_retry(),
            FollowUpCommand::IgnoreFailure => {
                self.findings.remove_if(|finding| finding.cause.offset >= previous_command_offset)
            }
            FollowUpCommand::Unrelated => self
                .findings
                .mark_recovered(RecoveryConfidence::Tentative, |finding| !finding.is_confirmed()),
        }
    }

    /// Marks all findings, including failed tests, as tentatively recovered: the next attempt
    /// determines the result.
    fn handle_retry(&mut self) {
        if self.failure.is_none() {
            self.findings.mark_recovered(RecoveryConfidence::Tentative, |_| true);
        }
    }
}

fn create_cause(kind: Kind, position: Position) -> Cause {
    Cause { kind, count: 1, log_line: position.line, offset: position.offset, ..Cause::default() }
}

fn extract_test_name(groups: &CaptureGroups<'_>) -> Option<String> {
    let mut name = groups.get_text("test")?;
    truncate_with_ellipsis(&mut name, MAX_TEST_NAME_BYTES);
    Some(name)
}
