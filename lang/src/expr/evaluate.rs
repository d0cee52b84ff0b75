//! Evaluates expressions.

use std::sync::Arc;

use super::function::append_with_limit;
use super::{EvaluationError, Expr, HashFilesError};
use crate::Value;

/// The results of `success()`, `failure()` and `cancelled()`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub success: bool,
    pub failure: bool,
    pub cancelled: bool,
}

impl Default for Status {
    fn default() -> Self {
        Self { success: true, failure: false, cancelled: false }
    }
}

pub type HashFiles = Arc<dyn Fn(&[String]) -> Result<String, HashFilesError> + Send + Sync>;

/// The contexts, status and functions that are available to an expression.
#[derive(Clone, Default)]
pub struct Scope {
    /// An object with one property per context.
    pub contexts: Value,
    pub status: Status,
    pub hash_files: Option<HashFiles>,
}

impl Scope {
    pub fn new(contexts: Value) -> Self {
        Self { contexts, ..Self::default() }
    }

    pub fn with_context(mut self, context: &str, value: impl Into<Value>) -> Self {
        self.contexts.set(context, value);
        self
    }
}

/// An intermediate result. After `.*` it is `Filtered`, and subsequent accessors apply to every
/// item.
enum Operand {
    Single(Value),
    Filtered(Vec<Value>),
}

impl Expr {
    pub fn evaluate(&self, scope: &Scope) -> Result<Value, EvaluationError> {
        Ok(self.evaluate_operand(scope)?.into())
    }

    fn evaluate_operand(&self, scope: &Scope) -> Result<Operand, EvaluationError> {
        let value = match self {
            Self::Literal(value) => value.clone(),
            Self::Context(name) => scope.contexts.get(name).clone(),
            Self::Index(base, key) => match (base.evaluate_operand(scope)?, key.evaluate(scope)?) {
                (Operand::Single(base), key) => get_element(&base, &key).unwrap_or_default(),
                (Operand::Filtered(items), key) => {
                    let elements = items.iter().filter_map(|item| get_element(item, &key));
                    return Ok(Operand::Filtered(elements.collect()));
                }
            },
            Self::Wildcard(base) => {
                return Ok(Operand::Filtered(match base.evaluate_operand(scope)? {
                    Operand::Single(base) => collect_elements(&base),
                    Operand::Filtered(items) => items.iter().flat_map(collect_elements).collect(),
                }));
            }
            Self::Not(operand) => (!operand.evaluate(scope)?.is_truthy()).into(),
            Self::Compare(comparison, left, right) => {
                comparison.evaluate(&left.evaluate(scope)?, &right.evaluate(scope)?).into()
            }
            Self::And(operands) => return evaluate_short_circuit(false, operands, scope),
            Self::Or(operands) => return evaluate_short_circuit(true, operands, scope),
            Self::Call(function, arguments) => function.call(arguments, scope)?,
            Self::Concatenation(parts) => {
                let mut text = String::new();
                for part in parts {
                    append_with_limit(&mut text, &part.evaluate(scope)?.to_text())?;
                }
                text.into()
            }
        };
        Ok(Operand::Single(value))
    }
}

impl From<Operand> for Value {
    fn from(operand: Operand) -> Self {
        match operand {
            Operand::Single(value) => value,
            Operand::Filtered(items) => items.into(),
        }
    }
}

/// Returns the first of `operands` whose truthiness equals `stop_value`, or else the last operand.
fn evaluate_short_circuit(
    stop_value: bool,
    operands: &[Expr],
    scope: &Scope,
) -> Result<Operand, EvaluationError> {
    let mut result = Operand::Single(Value::Null);
    for operand in operands {
        result = operand.evaluate_operand(scope)?;
        if !matches!(&result, Operand::Single(value) if !value.is_truthy()) == stop_value {
            break;
        }
    }
    Ok(result)
}

fn get_element(base: &Value, key: &Value) -> Option<Value> {
    match base {
        Value::Object(object) if key.is_primitive() => object.get(&key.to_text()).cloned(),
        Value::Array(items) if key.to_number() >= 0.0 => {
            items.get(key.to_number() as usize).cloned()
        }
        _ => None,
    }
}

fn collect_elements(collection: &Value) -> Vec<Value> {
    match collection {
        Value::Array(items) => items.to_vec(),
        other => other.entries().map(|(_, value)| value.clone()).collect(),
    }
}
