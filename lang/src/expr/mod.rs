//! Parses and evaluates the expressions inside `${{ }}`.

mod error;
mod evaluate;
mod function;
mod lexer;
mod parser;

use std::cmp::Ordering;

use crate::Value;
pub use error::{EvaluationError, HashFilesError, ParseError};
pub use evaluate::{HashFiles, Scope, Status};
pub use function::Function;
pub use parser::{MAX_LENGTH, parse};

#[derive(Clone, Debug)]
pub enum Expr {
    Literal(Value),
    /// A context name such as `matrix`, in lower case.
    Context(String),
    Index(Box<Expr>, Box<Expr>),
    /// The object filter `base.*`.
    Wildcard(Box<Expr>),
    Not(Box<Expr>),
    Compare(Comparison, Box<Expr>, Box<Expr>),
    And(Vec<Expr>),
    Or(Vec<Expr>),
    Call(Function, Vec<Expr>),
    /// A string with interpolated expressions.
    Concatenation(Vec<Expr>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

impl Comparison {
    fn evaluate(self, left: &Value, right: &Value) -> bool {
        let ordering = left.compare(right);
        match self {
            Self::Equal => ordering == Some(Ordering::Equal),
            Self::NotEqual => ordering != Some(Ordering::Equal),
            Self::Less => ordering == Some(Ordering::Less),
            Self::LessOrEqual => ordering.is_some_and(Ordering::is_le),
            Self::Greater => ordering == Some(Ordering::Greater),
            Self::GreaterOrEqual => ordering.is_some_and(Ordering::is_ge),
        }
    }
}

/// The way in which an expression accesses a context.
#[derive(Debug, PartialEq, Eq)]
pub enum ContextAccess<'a> {
    Property(&'a str),
    /// The expression reads the entire context, or uses a computed key.
    EntireContext,
}

impl Expr {
    fn list_operands(&self) -> Vec<&Expr> {
        match self {
            Self::Literal(_) | Self::Context(_) => Vec::new(),
            Self::Wildcard(operand) | Self::Not(operand) => vec![operand],
            Self::Index(left, right) | Self::Compare(_, left, right) => vec![left, right],
            Self::And(operands)
            | Self::Or(operands)
            | Self::Call(_, operands)
            | Self::Concatenation(operands) => operands.iter().collect(),
        }
    }

    pub(crate) fn calls_status_function(&self) -> bool {
        matches!(self, Self::Call(function, _) if function.is_status_function())
            || self.list_operands().into_iter().any(Self::calls_status_function)
    }

    pub(crate) fn collect_accesses<'a>(
        &'a self,
        context: &str,
        accesses: &mut Vec<ContextAccess<'a>>,
    ) {
        if let Self::Index(base, key) = self
            && let (Self::Context(name), Self::Literal(Value::String(key))) = (&**base, &**key)
        {
            accesses.extend((name == context).then_some(ContextAccess::Property(key)));
        } else if matches!(self, Self::Context(name) if name == context) {
            accesses.push(ContextAccess::EntireContext);
        } else {
            self.list_operands()
                .into_iter()
                .for_each(|operand| operand.collect_accesses(context, accesses));
        }
    }
}
