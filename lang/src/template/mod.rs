//! A YAML node that may contain expressions, with its source position and schema.

mod condition;
mod error;
mod interpolation;
pub(crate) mod schema;
mod validate;

use std::sync::Arc;

use crate::diagnostic::{Position, Problem, Problems};
use crate::expr::{ContextAccess, Expr, Scope};
use crate::{Value, yaml};
pub use condition::Condition;
use schema::Schema;
use validate::Validator;

#[derive(Clone, Debug)]
pub struct Template {
    pub position: Position,
    pub(crate) kind: Kind,
    schema: &'static Schema,
}

#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Scalar(Value),
    /// A parsed expression and its source text.
    Expression(Arc<Expr>, Arc<str>),
    /// The key `${{ insert }}`, which merges its value into the enclosing mapping.
    Insert,
    Sequence(Vec<Template>),
    Mapping(Vec<(Template, Template)>),
    /// A placeholder for a node whose error was already reported, so that validation can continue.
    Invalid,
}

impl Template {
    pub(crate) fn new(position: Position, kind: Kind) -> Self {
        Self { position, kind, schema: &Schema::Any }
    }

    /// Returns the template for a missing key, which evaluates to null.
    pub(crate) fn absent() -> Self {
        Self::new(Position::START, Kind::Scalar(Value::Null))
    }

    /// Parses the YAML document `source` and validates it against `schema`.
    pub(crate) fn read(source: &str, schema: &'static Schema, problems: &mut Problems) -> Self {
        match yaml::parse(source) {
            Ok(root) => Validator::for_source(problems).validate_node(root, schema, &[]),
            Err(problem) => {
                problems.push(problem);
                Self::new(Position::START, Kind::Invalid)
            }
        }
    }

    pub fn evaluate(&self, scope: &Scope) -> Result<Value, Problem> {
        Ok(self.resolve(scope)?.to_value())
    }

    /// Replaces each expression with its value and validates the result against the schema.
    pub(crate) fn resolve(&self, scope: &Scope) -> Result<Self, Problem> {
        self.resolve_with_schema(self.schema, scope)
    }

    pub(crate) fn resolve_with_schema(
        &self,
        schema: &'static Schema,
        scope: &Scope,
    ) -> Result<Self, Problem> {
        let mut problems = Problems::default();
        let resolved_template = Validator::for_values(&mut problems).validate_node(
            self.substitute_expressions(scope)?,
            schema,
            &[],
        );
        problems.into_result(resolved_template)
    }

    fn substitute_expressions(&self, scope: &Scope) -> Result<Self, Problem> {
        let kind = match &self.kind {
            Kind::Expression(expr, _) => {
                let value =
                    expr.evaluate(scope).map_err(|error| Problem::error(self.position, error))?;
                return Ok(Self::from_value(&value, self.position));
            }
            Kind::Sequence(items) => {
                let mut flattened_items = Vec::with_capacity(items.len());
                for item in items {
                    match item.substitute_expressions(scope)? {
                        Self { kind: Kind::Sequence(nested_items), .. } if item.is_expression() => {
                            flattened_items.extend(nested_items);
                        }
                        resolved_item => flattened_items.push(resolved_item),
                    }
                }
                Kind::Sequence(flattened_items)
            }
            Kind::Mapping(entries) => {
                let mut merged_entries = Vec::with_capacity(entries.len());
                for (key, value) in entries {
                    match (&key.kind, value.substitute_expressions(scope)?) {
                        (Kind::Insert, Self { kind: Kind::Mapping(nested_entries), .. }) => {
                            merged_entries.extend(nested_entries)
                        }
                        (Kind::Insert, _) => {
                            return Err(Problem::error(
                                value.position,
                                "the value of ${{ insert }} must be a mapping",
                            ));
                        }
                        (_, value) => {
                            merged_entries.push((key.substitute_expressions(scope)?, value))
                        }
                    }
                }
                Kind::Mapping(merged_entries)
            }
            other => other.clone(),
        };
        Ok(Self::new(self.position, kind))
    }

    fn from_value(value: &Value, position: Position) -> Self {
        let to_node = |value: &Value| Self::from_value(value, position);
        let kind = match value {
            Value::Array(items) => Kind::Sequence(items.iter().map(to_node).collect()),
            Value::Object(object) => Kind::Mapping(
                object.iter().map(|(key, value)| (to_node(&key.into()), to_node(value))).collect(),
            ),
            scalar => Kind::Scalar(scalar.clone()),
        };
        Self::new(position, kind)
    }

    /// Converts the literal parts to a value. Expressions become null.
    pub(crate) fn to_value(&self) -> Value {
        match &self.kind {
            Kind::Scalar(value) => value.clone(),
            Kind::Sequence(items) => items.iter().map(Self::to_value).collect::<Vec<_>>().into(),
            Kind::Mapping(_) => {
                Value::object(self.entries().map(|(key, _, value)| (key, value.to_value())))
            }
            Kind::Expression(..) | Kind::Insert | Kind::Invalid => Value::Null,
        }
    }

    pub(crate) fn as_str(&self) -> Option<&str> {
        if let Kind::Scalar(Value::String(text)) = &self.kind { Some(text) } else { None }
    }

    /// Returns the source text of a scalar, with its expressions unevaluated.
    pub fn to_source_text(&self) -> String {
        match &self.kind {
            Kind::Expression(_, source) => source.to_string(),
            _ => self.to_value().to_string(),
        }
    }

    pub fn is_absent(&self) -> bool {
        matches!(self.kind, Kind::Scalar(Value::Null))
    }

    pub(crate) fn is_expression(&self) -> bool {
        matches!(self.kind, Kind::Expression(..))
    }

    /// Returns true if the node is valid and contains no expression at any depth.
    pub(crate) fn is_literal(&self) -> bool {
        !matches!(self.kind, Kind::Expression(..) | Kind::Insert | Kind::Invalid)
            && self.children().all(Self::is_literal)
    }

    fn as_pairs(&self) -> &[(Template, Template)] {
        if let Kind::Mapping(pairs) = &self.kind { pairs } else { &[] }
    }

    /// Returns each literal key of a mapping, with its position and value.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (&str, Position, &Template)> {
        self.as_pairs().iter().filter_map(|(key, value)| Some((key.as_str()?, key.position, value)))
    }

    pub(crate) fn get(&self, key: &str) -> Option<&Template> {
        self.entries().find(|entry| entry.0 == key).map(|entry| entry.2)
    }

    pub fn has_key(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    /// Returns a copy of the value at `key`, or [`absent`](Self::absent) if the key is missing.
    pub(crate) fn get_or_absent(&self, key: &str) -> Template {
        self.get(key).cloned().unwrap_or_else(Self::absent)
    }

    pub(crate) fn get_string(&self, key: &str) -> Option<String> {
        self.get(key).and_then(Self::as_str).map(str::to_owned)
    }

    /// Returns the items of a sequence. A string is treated as a sequence of one item.
    pub(crate) fn items(&self) -> &[Template] {
        match &self.kind {
            Kind::Sequence(items) => items,
            Kind::Scalar(Value::String(_)) => std::slice::from_ref(self),
            _ => &[],
        }
    }

    pub(crate) fn children(&self) -> impl Iterator<Item = &Template> {
        let items = if let Kind::Sequence(items) = &self.kind { &items[..] } else { &[] };
        items.iter().chain(self.as_pairs().iter().flat_map(|(key, value)| [key, value]))
    }

    /// Returns every access to `context` in the template's expressions.
    pub fn find_accesses(&self, context: &str) -> Vec<ContextAccess<'_>> {
        let mut accesses = Vec::new();
        let mut stack = vec![self];
        while let Some(node) = stack.pop() {
            match &node.kind {
                Kind::Expression(expr, _) => expr.collect_accesses(context, &mut accesses),
                _ => stack.extend(node.children()),
            }
        }
        accesses
    }
}
