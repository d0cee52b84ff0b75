//! The errors of parsing and evaluating an expression.

use std::ops::RangeInclusive;

use super::function::MAX_TEXT_BYTES;
use super::parser::{MAX_DEPTH, MAX_LENGTH};
use crate::diagnostic::{Suggestion, sanitize_text};

#[derive(Debug, thiserror::Error)]
pub enum ParseError {
    #[error("the expression is longer than the limit of {MAX_LENGTH} characters")]
    TooLong,
    #[error("the expression is nested deeper than the limit of {MAX_DEPTH} levels")]
    TooDeep,
    #[error("the string {} has no closing quote", sanitize_text(.0))]
    UnterminatedString(String),
    #[error("unexpected {}; strings take single quotes", sanitize_text(.0))]
    DoubleQuotedString(String),
    #[error("unexpected '{}'", sanitize_text(.0))]
    UnexpectedToken(String),
    #[error("unexpected end of the expression")]
    UnexpectedEnd,
    #[error("'{}' is not a context that is available here{suggestion}", sanitize_text(.name))]
    UnavailableContext { name: String, suggestion: Suggestion },
    #[error("unknown function '{}'{suggestion}", sanitize_text(.name))]
    UnknownFunction { name: String, suggestion: Suggestion },
    #[error("{0}() is not available here")]
    UnavailableFunction(String),
    #[error("{function}() takes {} arguments, not {actual}", format_arity(.expected))]
    ArgumentCount { function: &'static str, expected: RangeInclusive<usize>, actual: usize },
    #[error("case() takes pairs of a condition and a value, then a default")]
    MissingCaseDefault,
}

fn format_arity(arity: &RangeInclusive<usize>) -> String {
    match (arity.start(), arity.end()) {
        (min_count, max_count) if min_count == max_count => min_count.to_string(),
        (min_count, max_count) => format!("{min_count} to {max_count}"),
    }
}

#[derive(Debug, thiserror::Error)]
pub enum EvaluationError {
    #[error("the result is larger than the limit of {} MiB", MAX_TEXT_BYTES >> 20)]
    ResultTooLarge,
    #[error("fromJSON cannot read '{}': {cause}", sanitize_text(.text))]
    InvalidJson { text: String, cause: json5::Error },
    #[error("each condition of case() must be true or false")]
    NonBooleanCaseCondition,
    #[error(
        "the format string '{}' has a brace that is neither doubled nor around a number",
        sanitize_text(.0)
    )]
    InvalidFormatString(String),
    #[error("the format string '{}' has an argument index that is out of range", sanitize_text(.0))]
    MissingFormatArgument(String),
    #[error("hashFiles() needs a workspace")]
    NoWorkspace,
    #[error("{0}")]
    HashFiles(HashFilesError),
}

/// An error of the [`HashFiles`](super::HashFiles) callback. Its `Display` must include its cause.
pub type HashFilesError = Box<dyn std::error::Error + Send + Sync>;
