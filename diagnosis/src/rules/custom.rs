//! Custom rules that a repository defines.

use serde::{Deserialize, Serialize};

use super::{Pattern, Role, RuleDefinition, compile_regex, literals};
use crate::Kind;

pub const MAX_RULES: usize = 100;
pub const MAX_PATTERN_BYTES: usize = 1000;
const ALLOWED_GROUP_NAMES: [&str; 3] = ["message", "file", "line"];

/// A custom rule. Custom rules take precedence over built-in rules.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// The kind of cause that a matching line reports. With `None`, matching lines are ignored.
    pub kind: Option<Kind>,
    /// A regular expression with the optional named groups `message`, `file` and `line`.
    pub pattern: String,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RuleError {
    #[error("there are more than {MAX_RULES} rules")]
    TooManyRules,
    #[error("the pattern is longer than {MAX_PATTERN_BYTES} bytes")]
    PatternTooLong,
    #[error("the pattern is too large; use smaller repeat counts")]
    PatternTooComplex,
    #[error("the pattern is not a regular expression: {0}")]
    Syntax(String),
    #[error("unknown group `{0}`; a pattern may name {names}", names = ALLOWED_GROUP_NAMES.join(", "))]
    UnknownGroup(String),
    #[error("the pattern matches an empty line")]
    MatchesEmptyLine,
}

impl Rule {
    /// Returns an error if the rule is invalid.
    pub fn validate(&self) -> Result<(), RuleError> {
        self.to_definition().map(drop)
    }

    pub(super) fn to_definition(&self) -> Result<RuleDefinition, RuleError> {
        if self.pattern.len() > MAX_PATTERN_BYTES {
            return Err(RuleError::PatternTooLong);
        }
        let literals = literals::extract_literals(&self.pattern).map_err(|error| {
            RuleError::Syntax(match *error {
                regex_syntax::Error::Parse(error) => error.kind().to_string(),
                regex_syntax::Error::Translate(error) => error.kind().to_string(),
                other => other.to_string(),
            })
        })?;
        // The syntax is valid, so compilation can fail only on the size limit.
        let regex = compile_regex(&self.pattern).map_err(|_| RuleError::PatternTooComplex)?;
        if let Some(name) =
            regex.capture_names().flatten().find(|name| !ALLOWED_GROUP_NAMES.contains(name))
        {
            return Err(RuleError::UnknownGroup(name.to_owned()));
        }
        if regex.is_match(b"") {
            return Err(RuleError::MatchesEmptyLine);
        }
        Ok(RuleDefinition {
            role: if self.kind.is_some() { Role::Error } else { Role::Ignore },
            kind: self.kind.unwrap_or_default(),
            pattern: Pattern { source: self.pattern.clone(), regex: Some(regex).into() },
            literals,
            keeps_kind: true,
            ..RuleDefinition::default()
        })
    }
}
