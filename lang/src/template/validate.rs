//! Validates a node against a schema, parses its expressions and coerces scalars to strings.

use std::collections::HashSet;

use itertools::Itertools;

use super::error::NodeError;
use super::schema::{Mapping, Schema};
use super::{Kind, Template, interpolation};
use crate::diagnostic::{Position, Problems, Suggestion, sanitize_text};
use crate::expr::{self, Expr};
use crate::value::{Value, fold_case};

pub(super) struct Validator<'a> {
    problems: &'a mut Problems,
    /// False when validating the results of expressions, so that text from an event is never
    /// evaluated.
    should_parse_expressions: bool,
}

impl<'a> Validator<'a> {
    pub fn for_source(problems: &'a mut Problems) -> Self {
        Self { problems, should_parse_expressions: true }
    }

    pub fn for_values(problems: &'a mut Problems) -> Self {
        Self { problems, should_parse_expressions: false }
    }

    pub fn validate_node(
        &mut self,
        node: Template,
        schema: &'static Schema,
        allowed_names: &[&str],
    ) -> Template {
        if let Schema::WithContexts(names, inner_schema) = schema {
            let additional_names = names.iter().filter(|name| !allowed_names.contains(name));
            return self.validate_node(
                node,
                inner_schema,
                &allowed_names.iter().chain(additional_names).copied().collect_vec(),
            );
        }
        let position = node.position;
        let kind = match node.kind {
            Kind::Scalar(value) => self.validate_scalar(value, schema, allowed_names, position),
            Kind::Sequence(items) => self.validate_sequence(items, schema, allowed_names),
            Kind::Mapping(pairs) => self.validate_mapping(pairs, schema, allowed_names, position),
            other => Ok(other),
        };
        let kind = kind.unwrap_or_else(|error| {
            self.problems.add_error(position, error);
            Kind::Invalid
        });
        Template { position, kind, schema }
    }

    fn parse_interpolation(&self, value: Value, allowed_names: &[&str]) -> Result<Kind, NodeError> {
        let Value::String(text) = &value else { return Ok(Kind::Scalar(value)) };
        if !self.should_parse_expressions {
            return Ok(Kind::Scalar(value));
        }
        match interpolation::parse(text, allowed_names) {
            literal @ Ok(Kind::Scalar(_)) => literal,
            _ if allowed_names.is_empty() => Err(NodeError::ExpressionNotAllowed),
            other => other,
        }
    }

    fn validate_scalar(
        &mut self,
        value: Value,
        schema: &'static Schema,
        allowed_names: &[&str],
        position: Position,
    ) -> Result<Kind, NodeError> {
        let is_condition = matches!(schema, Schema::Condition);
        match self.parse_interpolation(value, allowed_names)? {
            Kind::Insert => Err(NodeError::InsertAsValue),
            Kind::Scalar(value) if is_condition => match value.to_text().trim() {
                "" => Ok(Kind::Scalar(Value::Null)),
                source => {
                    Ok(Kind::Expression(expr::parse(source, allowed_names)?.into(), source.into()))
                }
            },
            Kind::Scalar(value) => coerce_scalar(value, schema).map(Kind::Scalar),
            expression => {
                if let Kind::Expression(expr, _) = &expression
                    && is_condition
                    && matches!(**expr, Expr::Concatenation(_))
                {
                    let message =
                        "this condition is always true: text outside ${{ }} makes it a string";
                    self.problems.add_warning(position, message);
                }
                Ok(expression)
            }
        }
    }

    fn validate_sequence(
        &mut self,
        items: Vec<Template>,
        schema: &'static Schema,
        allowed_names: &[&str],
    ) -> Result<Kind, NodeError> {
        let item_schema =
            schema.list_alternatives().into_iter().find_map(|alternative| match alternative {
                Schema::Sequence(item) => Some(*item),
                Schema::Any => Some(alternative),
                _ => None,
            });
        let item_schema = item_schema.ok_or_else(|| create_type_error(schema, "a list"))?;
        Ok(Kind::Sequence(
            items
                .into_iter()
                .map(|item| self.validate_node(item, item_schema, allowed_names))
                .collect(),
        ))
    }

    fn validate_mapping(
        &mut self,
        pairs: Vec<(Template, Template)>,
        schema: &'static Schema,
        allowed_names: &[&str],
        position: Position,
    ) -> Result<Kind, NodeError> {
        const ANY: Mapping =
            Mapping { keys: &[], required_keys: &[], additional_values: Some(&Schema::Any) };
        let alternatives =
            schema.list_alternatives().into_iter().filter_map(|alternative| match alternative {
                Schema::Mapping(mapping) => Some(mapping),
                Schema::Any => Some(&ANY),
                _ => None,
            });
        // A key that only some alternatives define eliminates the other alternatives.
        let mut alternatives = alternatives.collect_vec();
        let additional_values = alternatives
            .first()
            .ok_or_else(|| create_type_error(schema, "a mapping"))?
            .additional_values;
        let mut seen_keys = HashSet::new();
        let mut has_computed_key = false;
        let mut validated_pairs = Vec::with_capacity(pairs.len());
        for (key, value) in pairs {
            let key_position = key.position;
            let entry = self.validate_key(key, allowed_names).and_then(|key| {
                let Kind::Scalar(name) = &key else {
                    has_computed_key = true;
                    return Ok((key, &Schema::Any));
                };
                let name = name.to_text();
                if !seen_keys.insert(fold_case(&name).collect::<String>()) {
                    return Err(NodeError::DuplicateKey(name.into_owned()));
                }
                let value_schema = narrow_alternatives(&mut alternatives, &name)
                    .or(additional_values.filter(|additional_values| {
                        !name.is_empty() || matches!(additional_values, Schema::Any)
                    }))
                    .ok_or_else(|| create_unknown_key_error(&name, &alternatives))?;
                Ok((Kind::Scalar((*name).into()), value_schema))
            });
            match entry {
                Ok((key, schema)) => validated_pairs.push((
                    Template::new(key_position, key),
                    self.validate_node(value, schema, allowed_names),
                )),
                Err(error) => self.problems.add_error(key_position, error),
            }
        }
        let missing_keys = alternatives.iter().flat_map(|alternative| alternative.required_keys);
        let missing_keys = missing_keys
            .filter(|key| !seen_keys.contains(&key.to_uppercase()))
            .unique()
            .collect_vec();
        if !missing_keys.is_empty() && !has_computed_key {
            let keys =
                missing_keys.iter().join(if alternatives.len() > 1 { "' or '" } else { "' and '" });
            self.problems.add_error(position, format!("the required key '{keys}' is missing"));
        }
        Ok(Kind::Mapping(validated_pairs))
    }

    fn validate_key(&self, key: Template, allowed_names: &[&str]) -> Result<Kind, NodeError> {
        match key.kind {
            Kind::Scalar(name) => self.parse_interpolation(name, allowed_names),
            _ => Err(NodeError::NonScalarKey),
        }
    }
}

fn narrow_alternatives(
    alternatives: &mut Vec<&'static Mapping>,
    key: &str,
) -> Option<&'static Schema> {
    let schema = alternatives.iter().find_map(|alternative| alternative.get_value_schema(key))?;
    alternatives.retain(|alternative| alternative.get_value_schema(key).is_some());
    Some(schema)
}

fn create_unknown_key_error(name: &str, alternatives: &[&Mapping]) -> NodeError {
    if name == "<<" {
        return NodeError::MergeKey;
    }
    let known_keys =
        alternatives.iter().flat_map(|alternative| alternative.keys).map(|entry| entry.0);
    NodeError::UnknownKey { name: name.to_owned(), suggestion: Suggestion::new(name, known_keys) }
}

fn create_type_error(expected: &'static Schema, actual: &str) -> NodeError {
    NodeError::TypeMismatch { expected, actual: actual.to_owned() }
}

/// Returns `value` if `schema` accepts it, or else its string form if `schema` accepts that.
fn coerce_scalar(value: Value, schema: &'static Schema) -> Result<Value, NodeError> {
    let alternatives = schema.list_alternatives();
    let is_accepted = |value: &Value| {
        alternatives.iter().any(|alternative| match (alternative, value) {
            (Schema::Any, _)
            | (Schema::Null, Value::Null)
            | (Schema::Bool, Value::Bool(_))
            | (Schema::Number, Value::Number(_))
            | (Schema::Text, Value::String(_)) => true,
            (Schema::NonEmpty, Value::String(text)) => !text.is_empty(),
            (Schema::Keyword(keywords), Value::String(text)) => keywords.contains(&&**text),
            _ => false,
        })
    };
    if is_accepted(&value) {
        return Ok(value);
    }
    let text = Value::from(value.to_string());
    match &value {
        _ if is_accepted(&text) => Ok(text),
        Value::Null => Err(create_type_error(schema, "nothing")),
        Value::String(text) => {
            Err(create_type_error(schema, &format!("the text '{}'", sanitize_text(text))))
        }
        other => Err(create_type_error(schema, &other.to_text())),
    }
}
