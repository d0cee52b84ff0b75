//! The `if` condition of a job or step.

use std::sync::Arc;

use super::{Kind, Template};
use crate::diagnostic::{Position, Problem};
use crate::expr::{ContextAccess, Expr, Function, Scope};

/// A condition with an implicit `success() &&`, unless its expression calls a status function.
#[derive(Clone, Debug)]
pub struct Condition {
    position: Position,
    expr: Option<Arc<Expr>>,
    requires_success: bool,
}

impl Condition {
    pub(crate) fn new(node: Option<&Template>) -> Self {
        let expr = match node.map(|node| &node.kind) {
            Some(Kind::Expression(expr, _)) => Some(expr.clone()),
            _ => None,
        };
        Self {
            position: node.map_or(Position::START, |node| node.position),
            requires_success: !expr.as_ref().is_some_and(|expr| expr.calls_status_function()),
            expr,
        }
    }

    pub fn success() -> Self {
        Self::new(None)
    }

    pub fn always() -> Self {
        let expr = Some(Expr::Call(Function::Always, Vec::new()).into());
        Self { position: Position::START, expr, requires_success: false }
    }

    pub(crate) fn find_accesses(&self, context: &str) -> Vec<ContextAccess<'_>> {
        let mut accesses = Vec::new();
        self.expr.iter().for_each(|expr| expr.collect_accesses(context, &mut accesses));
        accesses
    }

    pub fn evaluate(&self, scope: &Scope) -> Result<bool, Problem> {
        if self.requires_success && !scope.status.success {
            return Ok(false);
        }
        let Some(expr) = &self.expr else { return Ok(true) };
        let value = expr.evaluate(scope).map_err(|error| Problem::error(self.position, error))?;
        Ok(value.is_truthy())
    }
}
