//! The streaming parser for one job's log.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use crate::lines::{LineSplitter, Position};
use crate::phases::PhaseTracker;
use crate::prefixes::Line;
use crate::rules::{Matcher, Role};
use crate::steps::StepTracker;
use crate::warnings::WarningCollector;
use crate::{Cause, Key, Phase, Progress, Rule, RuleError, Warning};

/// The failure causes, warnings and phases in one job's log.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Diagnosis {
    /// The root cause is first. Empty if the job succeeded.
    pub causes: Vec<Cause>,
    #[serde(rename = "warnings")]
    pub warning_count: u64,
    pub distinct_warnings: Vec<Warning>,
    /// Whether `distinct_warnings` was truncated at its size limit.
    #[serde(rename = "warnings_left_out")]
    pub has_omitted_warnings: bool,
    pub phases: Vec<Phase>,
}

impl Diagnosis {
    /// Returns the warnings whose keys are not in `baseline_keys`.
    pub fn find_new_warnings(&self, baseline_keys: impl IntoIterator<Item = Key>) -> Vec<&Warning> {
        let baseline_keys: HashSet<Key> = baseline_keys.into_iter().collect();
        self.distinct_warnings
            .iter()
            .filter(|warning| !baseline_keys.contains(&warning.key))
            .collect()
    }
}

/// Parses a log in bounded memory. Timestamps are milliseconds since an arbitrary epoch.
#[derive(Default)]
pub struct Reader {
    splitter: LineSplitter,
    scratch_buffer: Vec<u8>,
    handlers: LineHandlers,
}

impl Reader {
    /// Creates a reader that applies a repository's `rules` before the built-in rules.
    pub fn with_rules(rules: &[Rule]) -> Result<Self, RuleError> {
        let mut reader = Self::default();
        reader.handlers.matcher = Matcher::new(rules)?;
        Ok(reader)
    }

    pub fn process_chunk(&mut self, chunk: &[u8], now_ms: u64) {
        let Self { splitter, scratch_buffer, handlers } = self;
        splitter.process_chunk(chunk, |raw_line, position| {
            handlers.process_line(raw_line, position, scratch_buffer, now_ms)
        });
    }

    /// Starts a step. After the first call, only steps that fail or never end produce causes.
    pub fn start_step(&mut self, now_ms: u64) {
        self.flush(now_ms);
        self.handlers.phases.start_step();
        self.handlers.steps.start_step();
    }

    pub fn end_step(&mut self, has_succeeded: bool, now_ms: u64) {
        self.flush(now_ms);
        self.handlers.steps.end_step(Some(!has_succeeded));
    }

    /// Returns the most recent progress of the current step.
    pub fn progress(&self) -> Option<Progress> {
        self.handlers.progress
    }

    pub fn finish(mut self, now_ms: u64) -> Diagnosis {
        self.flush(now_ms);
        let LineHandlers { steps, warnings, phases, .. } = self.handlers;
        Diagnosis {
            causes: steps.finish(),
            warning_count: warnings.total_count,
            distinct_warnings: warnings.distinct_warnings,
            has_omitted_warnings: warnings.has_omitted_warnings,
            phases: phases.into_phases(),
        }
    }

    fn flush(&mut self, now_ms: u64) {
        let Self { splitter, scratch_buffer, handlers } = self;
        splitter.flush(|raw_line, position| {
            handlers.process_line(raw_line, position, scratch_buffer, now_ms)
        });
        handlers.phases.close_all(now_ms);
        handlers.progress = None;
    }
}

/// The components that process each line.
#[derive(Default)]
struct LineHandlers {
    matcher: Matcher,
    steps: StepTracker,
    warnings: WarningCollector,
    phases: PhaseTracker,
    progress: Option<Progress>,
}

impl LineHandlers {
    fn process_line(
        &mut self,
        raw_line: &[u8],
        position: Position,
        scratch_buffer: &mut Vec<u8>,
        now_ms: u64,
    ) {
        let mut line = Line::new(raw_line, position, scratch_buffer);
        self.steps.current_step.traceback.strip_line_prefix(&mut line);
        if line.text.is_empty() || line.is_quoted_source() || line.is_script {
            return;
        }
        let is_phase_boundary = self.phases.process_line(line.text, position.line, now_ms);
        let build_progress = Progress::parse_build_progress(line.text);
        self.progress =
            build_progress.or_else(|| Progress::parse_tool_percentage(line.text)).or(self.progress);
        if line.has_error_annotation {
            self.steps.handle_annotation();
        }

        let step = &mut self.steps.current_step;
        if let Some((rule, groups)) = self.matcher.match_custom(line.text) {
            return step.apply_custom_rule(rule, &groups, &line);
        }
        if step.consume_continuation(&line) {
            return;
        }
        let warning_offset = self.matcher.scan_line(line.text, step.traceback.detect_end(&line));
        step.traceback.record_log_level(warning_offset.is_some());
        let is_warning = warning_offset
            .is_some_and(|offset| self.warnings.process_line(line.text, offset, position.line));
        if let Some(progress) = build_progress {
            step.handle_build_progress(progress, &line);
        }
        match self.matcher.match_builtin(line.text, is_warning) {
            Some((rule, _)) if rule.role == Role::Step => self.steps.handle_boundary(),
            Some((rule, groups)) => {
                step.apply_rule(rule, &groups, &line);
                if rule.role == Role::Exit {
                    self.steps.handle_exit();
                }
            }
            None if build_progress.is_some() || is_warning || is_phase_boundary => {}
            None => step.handle_unmatched_line(&line),
        }
    }
}
