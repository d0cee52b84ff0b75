//! The errors of validating one YAML node against its schema.

use super::schema::Schema;
use crate::diagnostic::{Suggestion, sanitize_text};
use crate::expr::{MAX_LENGTH, ParseError};

#[derive(Debug, thiserror::Error)]
pub(super) enum NodeError {
    #[error(transparent)]
    InvalidExpression(#[from] ParseError),
    #[error("this ${{{{ has no closing }}}}")]
    UnterminatedExpression,
    #[error("${{{{ }}}} needs an expression")]
    EmptyExpression,
    #[error("an expression is not allowed here")]
    ExpressionNotAllowed,
    #[error("text that contains an expression is limited to {MAX_LENGTH} characters")]
    InterpolationTooLong,
    #[error("${{{{ insert }}}} must be a whole key, not part of a string")]
    InsertInString,
    #[error("${{{{ insert }}}} is allowed only as a key")]
    InsertAsValue,
    #[error("expected {}, found {actual}", .expected.describe())]
    TypeMismatch { expected: &'static Schema, actual: String },
    #[error("a key must be text, not a list or a mapping")]
    NonScalarKey,
    #[error("'{}' is already defined", sanitize_text(.0))]
    DuplicateKey(String),
    #[error("unexpected key '{}'{suggestion}", sanitize_text(.name))]
    UnknownKey { name: String, suggestion: Suggestion },
    #[error("GitHub does not support the merge key '<<'; use an alias for the whole value")]
    MergeKey,
}
