//! The built-in functions of the expression language.

use std::ops::RangeInclusive;

use super::{EvaluationError, Expr, ParseError, Scope};
use crate::value::{Value, fold_case};

pub(super) const MAX_TEXT_BYTES: usize = 10 * 1024 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    Case,
    Contains,
    EndsWith,
    Format,
    FromJson,
    Join,
    StartsWith,
    ToJson,
    HashFiles,
    Always,
    Cancelled,
    Failure,
    Success,
}

const SIGNATURES: [(Function, &str, RangeInclusive<usize>); 13] = [
    (Function::Case, "case", 3..=255),
    (Function::Contains, "contains", 2..=2),
    (Function::EndsWith, "endsWith", 2..=2),
    (Function::Format, "format", 1..=255),
    (Function::FromJson, "fromJSON", 1..=1),
    (Function::Join, "join", 1..=2),
    (Function::StartsWith, "startsWith", 2..=2),
    (Function::ToJson, "toJSON", 1..=1),
    (Function::HashFiles, "hashFiles", 1..=255),
    (Function::Always, "always", 0..=0),
    (Function::Cancelled, "cancelled", 0..=0),
    (Function::Failure, "failure", 0..=0),
    (Function::Success, "success", 0..=0),
];

impl Function {
    pub(super) fn from_name(name: &str) -> Option<Self> {
        SIGNATURES.iter().find(|entry| entry.1.eq_ignore_ascii_case(name)).map(|entry| entry.0)
    }

    pub(super) fn iter_names() -> impl Iterator<Item = &'static str> {
        SIGNATURES.into_iter().map(|entry| entry.1)
    }

    pub(super) fn is_status_function(self) -> bool {
        matches!(self, Self::Always | Self::Cancelled | Self::Failure | Self::Success)
    }

    pub(super) fn is_restricted(self) -> bool {
        self.is_status_function() || self == Self::HashFiles
    }

    pub(super) fn check_arity(
        self,
        argument_count: usize,
        allows_job_arguments: bool,
    ) -> Result<(), ParseError> {
        let (_, name, arity) = &SIGNATURES[self as usize];
        if self == Self::Case && argument_count.is_multiple_of(2) {
            return Err(ParseError::MissingCaseDefault);
        }
        if arity.contains(&argument_count)
            || (allows_job_arguments && matches!(self, Self::Success | Self::Failure))
        {
            return Ok(());
        }
        Err(ParseError::ArgumentCount {
            function: name,
            expected: arity.clone(),
            actual: argument_count,
        })
    }

    /// Calls the function. The parser has already validated the number of `arguments`.
    pub(super) fn call(self, arguments: &[Expr], scope: &Scope) -> Result<Value, EvaluationError> {
        let evaluate_argument = |index: usize| arguments[index].evaluate(scope);
        let evaluate_as_strings = || -> Result<Vec<String>, EvaluationError> {
            arguments.iter().map(|argument| Ok(argument.evaluate(scope)?.to_string())).collect()
        };
        Ok(match self {
            Self::Case => evaluate_case(arguments, scope)?,
            Self::Contains => match (evaluate_argument(0)?, evaluate_argument(1)?) {
                (Value::Array(items), needle) => {
                    items.iter().any(|item| item.loosely_equals(&needle)).into()
                }
                (text, needle) => {
                    match_ignoring_case(&text, &needle, |text, needle| text.contains(needle))
                }
            },
            Self::StartsWith => match_ignoring_case(
                &evaluate_argument(0)?,
                &evaluate_argument(1)?,
                |text, needle| text.starts_with(needle),
            ),
            Self::EndsWith => match_ignoring_case(
                &evaluate_argument(0)?,
                &evaluate_argument(1)?,
                |text, needle| text.ends_with(needle),
            ),
            Self::Format => {
                evaluate_format(&evaluate_argument(0)?.to_text(), &arguments[1..], scope)?.into()
            }
            Self::Join => {
                let separator = arguments.get(1).map(|separator| separator.evaluate(scope));
                evaluate_join(&evaluate_argument(0)?, separator.transpose()?)?.into()
            }
            Self::ToJson => {
                let mut json = String::new();
                append_with_limit(&mut json, &evaluate_argument(0)?.to_pretty_json())?;
                json.into()
            }
            // GitHub's JSON parser also accepts single quotes, comments and trailing commas.
            Self::FromJson => {
                let text = evaluate_argument(0)?.to_string();
                let crate::InputValue(value) = json5::from_str(&text)
                    .map_err(|cause| EvaluationError::InvalidJson { text, cause })?;
                value
            }
            Self::HashFiles => {
                let hash_files = scope.hash_files.as_ref().ok_or(EvaluationError::NoWorkspace)?;
                hash_files(&evaluate_as_strings()?).map_err(EvaluationError::HashFiles)?.into()
            }
            Self::Always => true.into(),
            Self::Cancelled => scope.status.cancelled.into(),
            Self::Success if arguments.is_empty() => scope.status.success.into(),
            Self::Failure if arguments.is_empty() => scope.status.failure.into(),
            Self::Success => evaluate_as_strings()?
                .iter()
                .all(|job| get_job_result(job, scope) == "success")
                .into(),
            Self::Failure => evaluate_as_strings()?
                .iter()
                .any(|job| get_job_result(job, scope) == "failure")
                .into(),
        })
    }
}

pub(super) fn append_with_limit(text: &mut String, suffix: &str) -> Result<(), EvaluationError> {
    if text.len() + suffix.len() > MAX_TEXT_BYTES {
        return Err(EvaluationError::ResultTooLarge);
    }
    text.push_str(suffix);
    Ok(())
}

fn get_job_result(job: &str, scope: &Scope) -> String {
    scope.contexts.get("needs").get(job).get("result").to_string()
}

fn evaluate_case(arguments: &[Expr], scope: &Scope) -> Result<Value, EvaluationError> {
    for pair in arguments.chunks_exact(2) {
        match pair[0].evaluate(scope)? {
            Value::Bool(true) => return pair[1].evaluate(scope),
            Value::Bool(false) => {}
            _ => return Err(EvaluationError::NonBooleanCaseCondition),
        }
    }
    arguments[arguments.len() - 1].evaluate(scope)
}

fn match_ignoring_case(text: &Value, needle: &Value, predicate: fn(&str, &str) -> bool) -> Value {
    let normalize_case = |value: &Value| fold_case(&value.to_text()).collect::<String>();
    (text.is_primitive()
        && needle.is_primitive()
        && predicate(&normalize_case(text), &normalize_case(needle)))
    .into()
}

fn evaluate_join(items: &Value, separator: Option<Value>) -> Result<String, EvaluationError> {
    let separator = separator.filter(Value::is_primitive).unwrap_or_else(|| ",".into());
    let mut result = String::new();
    if !matches!(items, Value::Object(_)) {
        for item in itertools::intersperse(items.items(), &separator) {
            append_with_limit(&mut result, &item.to_text())?;
        }
    }
    Ok(result)
}

fn evaluate_format(
    pattern: &str,
    arguments: &[Expr],
    scope: &Scope,
) -> Result<String, EvaluationError> {
    let mut values = vec![None; arguments.len()];
    let mut result = String::new();
    let mut rest = pattern;
    while let Some(brace_index) = rest.find(['{', '}']) {
        let (text, tail) = rest.split_at(brace_index);
        append_with_limit(&mut result, text)?;
        if tail.starts_with("{{") || tail.starts_with("}}") {
            append_with_limit(&mut result, &tail[..1])?;
            rest = &tail[2..];
            continue;
        }
        let (index, remainder) = tail
            .strip_prefix('{')
            .and_then(|tail| tail.split_once('}'))
            .filter(|(digits, _)| !digits.starts_with('+'))
            .and_then(|(digits, remainder)| Some((digits.parse::<usize>().ok()?, remainder)))
            .ok_or_else(|| EvaluationError::InvalidFormatString(pattern.to_owned()))?;
        let value = match values.get_mut(index) {
            Some(Some(value)) => value,
            Some(empty_slot) => empty_slot.insert(arguments[index].evaluate(scope)?),
            None => return Err(EvaluationError::MissingFormatArgument(pattern.to_owned())),
        };
        append_with_limit(&mut result, &value.to_text())?;
        rest = remainder;
    }
    append_with_limit(&mut result, rest)?;
    Ok(result)
}
