//! Errors and warnings with their source positions.

use std::fmt;

use itertools::Itertools;
use serde::Serialize;

/// Number of characters of the source line that are displayed on each side of an error.
const EXCERPT_CONTEXT_CHARS: usize = 100;

/// A 1-based line and column. Columns count characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Position {
    pub line: usize,
    pub column: usize,
}

impl Position {
    pub const START: Self = Self { line: 1, column: 1 };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

/// An error or warning without a file name, which the caller supplies.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[error("line {}, column {}: {message}", .position.line, .position.column)]
pub struct Problem {
    pub position: Position,
    pub severity: Severity,
    pub message: String,
}

impl Problem {
    pub(crate) fn error(position: Position, message: impl fmt::Display) -> Self {
        Self { position, severity: Severity::Error, message: message.to_string() }
    }
}

/// Collects errors and warnings, so that one pass reports all of them.
#[derive(Debug, Default)]
pub(crate) struct Problems(Vec<Problem>);

impl Problems {
    pub fn push(&mut self, problem: Problem) {
        self.0.push(problem);
    }

    pub fn add_error(&mut self, position: Position, message: impl fmt::Display) {
        self.push(Problem::error(position, message));
    }

    pub fn add_warning(&mut self, position: Position, message: impl fmt::Display) {
        self.push(Problem { position, severity: Severity::Warning, message: message.to_string() });
    }

    /// Returns the first error, or `value` if there is none.
    pub fn into_result<T>(self, value: T) -> Result<T, Problem> {
        self.0
            .into_iter()
            .find(|problem| problem.severity == Severity::Error)
            .map_or(Ok(value), Err)
    }

    /// Converts the problems to diagnostics in source order. An error inside a YAML anchor is
    /// reported once, regardless of the number of aliases.
    pub fn into_diagnostics(self, file: &str, source: &str) -> Vec<Diagnostic> {
        if self.0.is_empty() {
            return Vec::new();
        }
        let lines = source.trim_start_matches('\u{feff}').lines().collect_vec();
        let to_diagnostic = |Problem { position, severity, message }| {
            let line = lines.get(position.line - 1).copied().unwrap_or_default();
            let skipped_chars = (position.column - 1).saturating_sub(EXCERPT_CONTEXT_CHARS);
            let excerpt_chars = line.chars().skip(skipped_chars).take(2 * EXCERPT_CONTEXT_CHARS);
            let excerpt = excerpt_chars.map(|c| if c.is_control() { ' ' } else { c }).collect();
            let caret_column = position.column - skipped_chars;
            Diagnostic { file: file.to_owned(), position, severity, message, excerpt, caret_column }
        };
        self.0.into_iter().sorted().dedup().map(to_diagnostic).collect()
    }
}

/// An error or warning with its file name and source line.
#[derive(Clone, Debug, Serialize)]
pub struct Diagnostic {
    pub file: String,
    #[serde(flatten)]
    pub position: Position,
    pub severity: Severity,
    pub message: String,
    #[serde(skip)]
    excerpt: String,
    #[serde(skip)]
    caret_column: usize,
}

impl Diagnostic {
    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            file, position: Position { line, column }, message, excerpt, caret_column, ..
        } = self;
        let label = if self.is_error() { "" } else { "warning: " };
        let gutter_width = line.to_string().len() + 1;
        writeln!(formatter, "{file}:{line}:{column}: {label}{message}")?;
        write!(formatter, " {line} | {excerpt}\n{:gutter_width$} | {:>caret_column$}", "", "^")
    }
}

/// The alternatives to an unknown name. It is displayed as a suffix of the error message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Suggestion {
    Closest(String),
    OneOf(Vec<String>),
    None,
}

impl Suggestion {
    /// Suggests the closest of `known_names`, or else lists them if there are few.
    pub(crate) fn new<'a>(
        unknown_name: &str,
        known_names: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        const MAX_LISTED_NAMES: usize = 20;
        // Comparing every unknown name with every known name would be quadratic.
        const MAX_CANDIDATES: usize = 100;
        let known_names = known_names.into_iter().unique().take(MAX_CANDIDATES).collect_vec();
        let unknown_name = sanitize_text(unknown_name).to_lowercase();
        let distances =
            known_names.iter().map(|&name| (strsim::osa_distance(&unknown_name, name), name));
        match distances.min() {
            Some((distance, name)) if distance <= unknown_name.len().div_ceil(4) => {
                Self::Closest(name.to_owned())
            }
            Some(_) if known_names.len() <= MAX_LISTED_NAMES => {
                Self::OneOf(known_names.into_iter().map(str::to_owned).collect())
            }
            _ => Self::None,
        }
    }
}

impl fmt::Display for Suggestion {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Closest(name) => write!(formatter, "; did you mean '{name}'?"),
            Self::OneOf(names) => write!(formatter, "; expected one of: {}", names.join(", ")),
            Self::None => Ok(()),
        }
    }
}

/// Formats user-supplied `text` for an error message, on one line. Long text is replaced entirely,
/// because a truncated prefix could contain part of a secret, which the runner would not mask.
pub(crate) fn sanitize_text(text: &str) -> String {
    const MAX_CHARS: usize = 120;
    if text.chars().nth(MAX_CHARS).is_some() {
        "…".into()
    } else {
        text.replace(['\n', '\r', '\x1b'], " ")
    }
}
