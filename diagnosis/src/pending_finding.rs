//! Accumulates a finding whose message may continue on the following lines.

use crate::finding_set::{Evidence, Finding};
use crate::prefixes::Line;
use crate::rules::{Role, RuleDefinition, find_symptom};
use crate::text::{
    MAX_MESSAGE_BYTES, append_with_space, to_printable_line, truncate_with_ellipsis,
};
use crate::{Cause, Kind};

/// Maximum length of the start of a message. The remaining bytes are reserved for a later line that
/// determines the kind.
const MAX_PREFIX_BYTES: usize = MAX_MESSAGE_BYTES * 6 / 10;
/// Maximum continuation lines for a rule with a `terminator`, so that a missing terminator does not
/// consume the rest of the log.
const MAX_UNTERMINATED_LINES: usize = 12;
const MAX_LINES: usize = 200;

/// A finding that is not yet committed, because continuation lines may follow.
pub struct PendingFinding {
    finding: Finding,
    rule: &'static RuleDefinition,
    /// Lines with a greater indentation than this are continuation lines.
    indent: Option<usize>,
    line_count: usize,
    has_symptom: bool,
}

impl PendingFinding {
    pub fn new(finding: Finding, rule: &'static RuleDefinition, indent: usize) -> Self {
        let message = finding.cause.message.clone();
        let expects_continuation =
            message.ends_with(':') && finding.evidence != Evidence::PropagatedFailure;
        let indent = (rule.continues_on_indent || expects_continuation).then_some(indent);
        let mut pending_finding = Self { finding, rule, indent, line_count: 0, has_symptom: false };
        pending_finding.apply_symptom(&message);
        pending_finding
    }

    /// Appends `line` and returns true if it continues the message.
    pub fn try_append_line(&mut self, line: &Line<'_>) -> bool {
        self.line_count += 1;
        let rule = self.rule;
        if self.line_count > MAX_LINES {
            return false;
        }
        if let Some(groups) =
            rule.continuation.as_ref().and_then(|continuation| continuation.find(line.text))
        {
            let cause = &mut self.finding.cause;
            match groups.get_text("file") {
                Some(file) if rule.uses_frame_location => {
                    cause.update_location(file, groups.get_number("line"))
                }
                Some(_) if cause.file.is_some() => {}
                Some(file) => {
                    (cause.file, cause.line) = (Some(file), groups.get_number("line"));
                    if let Some(kind) = rule.kind_if_located {
                        (cause.kind, self.finding.evidence) = (kind, Evidence::Error);
                    }
                }
                None => {}
            }
            self.append_text(&groups.get_text("message").unwrap_or_default());
            return true;
        }
        let is_before_terminator = rule.terminator.as_ref().is_some_and(|terminator| {
            self.line_count <= MAX_UNTERMINATED_LINES && terminator.find(line.text).is_none()
        });
        // Python prints the colon after the exception type only if a message follows.
        let is_exception_message = self.line_count == 1
            && rule.role == Role::RecoverableError
            && self.finding.cause.message.ends_with("Error:")
            && !line.has_error_annotation;
        let is_continuation = is_before_terminator
            || is_exception_message
            || self.indent.is_some_and(|indent| line.indent > indent);
        if is_continuation {
            self.append_text(&to_printable_line(line.text));
        }
        is_continuation
    }

    fn append_text(&mut self, text: &str) {
        let is_symptom = self.apply_symptom(text);
        let message = &mut self.finding.cause.message;
        if is_symptom {
            truncate_with_ellipsis(message, MAX_PREFIX_BYTES);
        }
        if (is_symptom || message.len() < MAX_PREFIX_BYTES) && !text.is_empty() {
            append_with_space(message, text);
        }
    }

    /// Applies the first symptom or wrapper rule that matches `text`. Returns true if a symptom
    /// matched, which determines the kind.
    fn apply_symptom(&mut self, text: &str) -> bool {
        if self.has_symptom || self.rule.keeps_kind || is_comparison(&self.finding.cause.message) {
            return false;
        }
        let Some(symptom) = find_symptom(text, self.finding.cause.kind) else { return false };
        if symptom.role == Role::Wrapper {
            if self.finding.evidence != Evidence::PossibleError {
                self.finding.evidence = Evidence::UnexplainedFailure;
            }
        } else {
            self.has_symptom = true;
            self.finding.evidence = match self.finding.evidence {
                Evidence::PossibleError => Evidence::RecoverableError,
                Evidence::UnexplainedFailure if self.rule.role != Role::UnexplainedFailure => {
                    Evidence::Error
                }
                evidence => evidence,
            };
        }
        if symptom.kind != Kind::Other {
            self.finding.cause.kind = symptom.kind;
        }
        self.has_symptom
    }

    /// Returns the completed finding, or `None` for a false positive. `chained_cause` is the
    /// exception that was being handled when this one was raised.
    pub fn finish(mut self, chained_cause: Option<Cause>) -> Option<Finding> {
        if let Some(chained_cause) = chained_cause
            .filter(|chained_cause| chained_cause.message != self.finding.cause.message)
        {
            let cause = &mut self.finding.cause;
            truncate_with_ellipsis(&mut cause.message, MAX_PREFIX_BYTES);
            cause.message = format!("{} (after {})", cause.message, chained_cause.message);
            truncate_with_ellipsis(&mut cause.message, MAX_MESSAGE_BYTES);
            // A build that gets a 404 for a prebuilt binary falls back to compiling, so the 404
            // does not determine the kind.
            let is_http_not_found = chained_cause.message.contains("HTTP Error 404");
            if !self.has_symptom
                && !is_http_not_found
                && !matches!(chained_cause.kind, Kind::Other | Kind::Test)
            {
                cause.kind = chained_cause.kind;
            }
        }
        (self.rule.role != Role::FalsePositive).then_some(self.finding)
    }
}

/// Returns true if `message` is an assertion that compares strings. Errors that it quotes did not
/// occur.
fn is_comparison(message: &str) -> bool {
    let message = message.strip_prefix("AssertionError: ").unwrap_or(message);
    ["assert '", "assert \"", "'", "\"", "Regex pattern", "Failed: DID NOT RAISE"]
        .iter()
        .any(|prefix| message.starts_with(prefix))
}
