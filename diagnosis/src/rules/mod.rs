//! Classifies log lines by matching them against rules. The built-in rules are in `rules/*.yml`.

mod custom;
mod literals;
mod prefilter;

use std::sync::{LazyLock, OnceLock};

use regex::bytes::{Captures, Regex, RegexBuilder};
use serde::Deserialize;

pub use self::custom::{MAX_PATTERN_BYTES, MAX_RULES, Rule, RuleError};
use self::prefilter::{Hit, Prefilter};
use crate::Kind;
use crate::text::to_printable_line;

const MAX_COMPILED_BYTES: usize = 256 << 10;
/// A pattern is matched against this many bytes on each side of its literal, which bounds the cost
/// of long lines.
const MATCH_WINDOW_BYTES: usize = 1200;

static BUILTIN_RULES: LazyLock<RuleSet> = LazyLock::new(|| {
    let rules = serde_json::from_str(include_str!(concat!(env!("OUT_DIR"), "/rules.json")));
    RuleSet::new(rules.expect("the built-in rules.json is valid"))
});

/// The classification of a line that matches a rule.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// A line of an error report that adds no information.
    #[default]
    Ignore,
    /// A report that resembles an error but is not one, including its continuation lines.
    FalsePositive,
    /// Ordinary output that a later rule would otherwise match.
    Plain,
    /// A compiler command line.
    CompilerCommand,
    /// A program reports that it continues despite an error.
    Recovered,
    /// A tool's report of the cause of its failure.
    Error,
    /// An error from which programs often recover, such as an exception.
    RecoverableError,
    /// A phrase that determines the kind of the enclosing message. On its own line, it is a
    /// `RecoverableError`.
    Symptom,
    /// A phrase which shows that the enclosing message only propagates another failure.
    Wrapper,
    /// A line that resembles an error.
    PossibleError,
    /// A warning that becomes an error if a `PropagatedFailure` of the same kind follows.
    PromotableWarning,
    /// A failure whose cause may be reported elsewhere, such as a signal.
    UnexplainedFailure,
    /// A failure whose cause was reported earlier.
    PropagatedFailure,
    /// A failure whose cause is reported in the following lines.
    FailureHeader,
    /// A `PropagatedFailure` that reports the exit status of the whole step.
    Exit,
    /// A possible warning, which `warnings.rs` parses and validates.
    Warning,
    /// A stack frame in a traceback.
    Frame,
    /// Chains the preceding exception to the following one.
    ExceptionChain,
    /// Names the GPU target of the preceding compiler errors.
    GpuTarget,
    /// The start of a test case or of a report section.
    Section,
    /// The start of a report section that contains no causes. It extends to the next section.
    SuppressedSection,
    /// A test case or a feature probe passed.
    CasePassed,
    /// A tool completed successfully.
    ToolPassed,
    /// The failed operation is about to be retried.
    Retry,
    /// A command in a shell trace.
    Command,
    /// The start of a step in a GitHub log.
    Step,
}

/// A regular expression that is compiled on first use.
#[derive(Default, Deserialize)]
#[serde(from = "String")]
pub struct Pattern {
    source: String,
    regex: OnceLock<Option<Regex>>,
}

impl From<String> for Pattern {
    fn from(source: String) -> Self {
        Self { source, regex: OnceLock::new() }
    }
}

impl Pattern {
    fn get_or_compile(&self) -> Option<&Regex> {
        self.regex.get_or_init(|| compile_regex(&self.source).ok()).as_ref()
    }

    pub fn find<'l>(&self, line: &'l [u8]) -> Option<CaptureGroups<'l>> {
        self.find_in_window(line, 0)
    }

    fn find_in_window<'l>(&self, line: &'l [u8], offset: usize) -> Option<CaptureGroups<'l>> {
        let (start, line) = (
            offset.saturating_sub(MATCH_WINDOW_BYTES),
            &line[..line.len().min(offset + MATCH_WINDOW_BYTES)],
        );
        let regex = self.get_or_compile()?;
        // Most attempts fail, and only a capture search allocates, so test for a match first.
        // `is_match` is not used because it falls back to the slowest engine for some of these
        // patterns.
        regex.shortest_match_at(line, start)?;
        let captures = if regex.captures_len() > 1 { regex.captures_at(line, start) } else { None };
        Some(CaptureGroups { captures, line: &line[if start == 0 { 0 } else { offset }..] })
    }
}

fn compile_regex(pattern: &str) -> Result<Regex, regex::Error> {
    RegexBuilder::new(pattern)
        .unicode(false)
        .size_limit(MAX_COMPILED_BYTES)
        .dfa_size_limit(MAX_COMPILED_BYTES)
        .build()
}

/// The capture groups of a match.
pub struct CaptureGroups<'l> {
    captures: Option<Captures<'l>>,
    line: &'l [u8],
}

impl CaptureGroups<'_> {
    pub fn get_text(&self, name: &str) -> Option<String> {
        Some(to_printable_line(self.captures.as_ref()?.name(name)?.as_bytes()))
    }

    pub fn has_group(&self, name: &str) -> bool {
        self.captures.as_ref().is_some_and(|captures| captures.name(name).is_some())
    }

    pub fn get_number(&self, name: &str) -> Option<u32> {
        self.get_text(name)?.parse().ok()
    }

    /// Returns the `message` group, or the line if there is no such group.
    pub fn get_message(&self) -> String {
        self.get_text("message").unwrap_or_else(|| to_printable_line(self.line))
    }
}

/// A rule, in the format of `rules/*.yml`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct RuleDefinition {
    pub role: Role,
    pub kind: Kind,
    pattern: Pattern,
    literals: Vec<String>,
    /// For a pattern too short to have a literal: the rule is tried only on lines with this prefix.
    prefix: String,
    /// Lines with greater indentation continue the message.
    pub continues_on_indent: bool,
    /// Lines that match this pattern continue the report and contribute their groups.
    pub continuation: Option<Pattern>,
    /// The message continues up to a line that matches this pattern.
    pub terminator: Option<Pattern>,
    /// If `continuation` captures a source location, the finding becomes an error of this kind.
    pub kind_if_located: Option<Kind>,
    /// The source location comes from the most recent stack frame.
    pub uses_frame_location: bool,
    /// A source listing follows this header; matches inside the listing are ignored.
    pub has_source_listing: bool,
    /// The rule is tried only on the first line after the frames of a traceback.
    ends_traceback: bool,
    /// The rule is tried only on the last line of a log without an exit status, if no other rule
    /// matched it.
    ends_log: bool,
    /// The rule ends a suppressed section.
    pub ends_suppression: bool,
    /// This symptom also applies to compiler messages, where most symptoms would match identifiers
    /// from the source code.
    applies_to_compilers: bool,
    /// Symptoms do not change the kind.
    pub keeps_kind: bool,
    /// A program usually exits after this `PossibleError`.
    pub is_fatal: bool,
    /// This `PropagatedFailure` always follows another report of the same failure.
    pub is_duplicate_report: bool,
}

struct RuleSet {
    rules: Vec<RuleDefinition>,
    prefilter: Prefilter,
    unindexed_rules: Vec<usize>,
}

impl RuleSet {
    fn new(rules: Vec<RuleDefinition>) -> Self {
        let literals = rules.iter().enumerate().flat_map(|(index, rule)| {
            rule.literals.iter().map(move |literal| (index, literal.as_str()))
        });
        let prefilter = Prefilter::new(literals);
        let unindexed_rules = (0..rules.len())
            .filter(|&i| rules[i].literals.is_empty() && !rules[i].ends_log)
            .collect();
        Self { rules, prefilter, unindexed_rules }
    }

    /// Fills `hits` with the rules that may match `line`, in order of precedence.
    fn collect_candidates(&self, line: &[u8], ends_traceback: bool, hits: &mut Vec<Hit>) {
        hits.clear();
        self.prefilter.scan_line(line, hits);
        for &rule_index in &self.unindexed_rules {
            let RuleDefinition { prefix, ends_traceback: requires_traceback_end, .. } =
                &self.rules[rule_index];
            let has_prefix =
                prefix.len() <= line.len() && prefix.bytes().zip(line).all(|(a, &b)| a == b);
            if has_prefix && (ends_traceback || !requires_traceback_end) {
                hits.push(Hit { rule_index, offset: 0 });
            }
        }
        hits.sort_unstable();
    }

    fn find_first_match<'l>(
        &self,
        line: &'l [u8],
        hits: &[Hit],
        is_eligible: impl Fn(&RuleDefinition) -> bool,
    ) -> Option<(&RuleDefinition, CaptureGroups<'l>)> {
        hits.iter().find_map(|hit| {
            let rule = self.rules.get(hit.rule_index).filter(|rule| is_eligible(rule))?;
            Some((rule, rule.pattern.find_in_window(line, hit.offset)?))
        })
    }
}

/// Matches lines against a repository's custom rules and the built-in rules.
#[derive(Default)]
pub struct Matcher {
    custom_rules: Option<RuleSet>,
    hits: Vec<Hit>,
}

impl Matcher {
    pub fn new(custom_rules: &[Rule]) -> Result<Self, RuleError> {
        if custom_rules.len() > MAX_RULES {
            return Err(RuleError::TooManyRules);
        }
        let rules = custom_rules.iter().map(Rule::to_definition).collect::<Result<Vec<_>, _>>()?;
        Ok(Self {
            custom_rules: (!rules.is_empty()).then(|| RuleSet::new(rules)),
            hits: Vec::new(),
        })
    }

    pub fn match_custom<'l>(
        &mut self,
        line: &'l [u8],
    ) -> Option<(&RuleDefinition, CaptureGroups<'l>)> {
        let rule_set = self.custom_rules.as_ref()?;
        rule_set.collect_candidates(line, false, &mut self.hits);
        rule_set.find_first_match(line, &self.hits, |_| true)
    }

    /// Collects the candidate rules for `match_builtin`. Returns the offset of a warning keyword in
    /// `line`, if there is one.
    pub fn scan_line(&mut self, line: &[u8], ends_traceback: bool) -> Option<usize> {
        BUILTIN_RULES.collect_candidates(line, ends_traceback, &mut self.hits);
        let warning =
            self.hits.iter().find(|hit| BUILTIN_RULES.rules[hit.rule_index].role == Role::Warning);
        warning.map(|hit| hit.offset)
    }

    /// Returns the first built-in rule that matches `line`, which must be the line last passed to
    /// `scan_line`.
    pub fn match_builtin<'l>(
        &self,
        line: &'l [u8],
        is_warning: bool,
    ) -> Option<(&'static RuleDefinition, CaptureGroups<'l>)> {
        // An error that a warning quotes or predicts has not occurred.
        BUILTIN_RULES.find_first_match(line, &self.hits, |rule| match rule.role {
            Role::Warning => false,
            Role::PromotableWarning | Role::RecoverableError | Role::ToolPassed => true,
            _ => !is_warning,
        })
    }
}

/// Returns the first symptom or wrapper rule that matches `message` and applies to `kind`.
pub fn find_symptom(message: &str, kind: Kind) -> Option<&'static RuleDefinition> {
    let (line, mut hits) = (message.as_bytes(), Vec::new());
    BUILTIN_RULES.collect_candidates(line, false, &mut hits);
    let is_eligible = |rule: &RuleDefinition| {
        matches!(rule.role, Role::Symptom | Role::Wrapper)
            && (rule.applies_to_compilers || !matches!(kind, Kind::Compile | Kind::Link))
    };
    BUILTIN_RULES.find_first_match(line, &hits, is_eligible).map(|(rule, _)| rule)
}

/// Returns the role of `line` as the last line of a log.
pub fn classify_last_line(line: &[u8]) -> Option<Role> {
    let mut last_line_rules = BUILTIN_RULES.rules.iter().filter(|rule| rule.ends_log);
    last_line_rules.find(|rule| rule.pattern.find(line).is_some()).map(|rule| rule.role)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn builtin_patterns_compile() {
        for rule in &BUILTIN_RULES.rules {
            for pattern in
                [&rule.pattern].into_iter().chain(&rule.continuation).chain(&rule.terminator)
            {
                assert_eq!(compile_regex(&pattern.source).err(), None, "{}", pattern.source);
            }
        }
    }

    #[test]
    fn extracted_literals_occur_in_every_match() {
        let extract_literals = |pattern| literals::extract_literals(pattern).unwrap();
        assert_eq!(extract_literals(r"^(?:optional text )?\d+ errors"), [" errors"]);
        assert_eq!(extract_literals(r"(?:first|second)\d+"), ["first", "second"]);
        assert_eq!(extract_literals(r"\d+ [Ee]rror"), [" Error", " error"]);
        assert!(extract_literals(r"first|\d+").is_empty());
    }
}
