//! The typed inputs of `workflow_dispatch` and `workflow_call`.

use crate::diagnostic::{Problem, Suggestion, sanitize_text};
use crate::expr::Scope;
use crate::template::Template;
use crate::template::schema::Schema;
use crate::value::{Object, Value, parse_numeric_literal};

#[derive(Debug, thiserror::Error)]
pub enum InputError {
    #[error("the workflow has no input '{}'{suggestion}", sanitize_text(.name))]
    Unknown { name: String, suggestion: Suggestion },
    #[error("the input '{name}' is required")]
    Missing { name: String },
    #[error("the input '{name}' must be {expected}, not '{}'", sanitize_text(.value))]
    InvalidValue { name: String, expected: String, value: String },
    #[error(transparent)]
    InvalidDefault(Problem),
}

#[derive(Debug, Default)]
pub struct Inputs(Vec<Input>);

#[derive(Debug)]
pub(super) struct Input {
    pub name: String,
    pub is_required: bool,
    pub default: Template,
    kind: InputKind,
}

#[derive(Debug)]
enum InputKind {
    Text,
    Bool,
    Number,
    Choice(Vec<String>),
}

impl Inputs {
    pub(super) fn read(trigger: &Template) -> Self {
        let parse_input = |(name, _, node): (&str, _, &Template)| {
            let settings = node.to_value();
            let kind = match &*settings.get("type").to_text() {
                "boolean" => InputKind::Bool,
                "number" => InputKind::Number,
                "choice" => InputKind::Choice(
                    settings.get("options").items().iter().map(Value::to_string).collect(),
                ),
                _ => InputKind::Text,
            };
            let is_required = settings.get("required").is_truthy();
            Input {
                name: name.to_owned(),
                is_required,
                default: node.get_or_absent("default"),
                kind,
            }
        };
        Self(
            trigger
                .get("inputs")
                .into_iter()
                .flat_map(Template::entries)
                .map(parse_input)
                .collect(),
        )
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Input> {
        self.0.iter()
    }

    /// Returns an error if no input is called `name`.
    pub(super) fn check_name(&self, name: &str) -> Result<(), InputError> {
        if self.iter().any(|input| input.name.eq_ignore_ascii_case(name)) {
            return Ok(());
        }
        let suggestion = Suggestion::new(name, self.iter().map(|input| input.name.as_str()));
        Err(InputError::Unknown { name: name.to_owned(), suggestion })
    }

    /// Builds the `inputs` context from the user-supplied `provided_values`.
    pub fn parse(&self, provided_values: &Object, scope: &Scope) -> Result<Value, InputError> {
        provided_values.iter().try_for_each(|(name, _)| self.check_name(name))?;
        let resolve_input = |input: &Input| {
            let value = provided_values.get(&input.name).map_or_else(
                || input.evaluate_default(scope),
                |value| input.parse(&value.to_text()),
            );
            Ok((input.name.clone(), value?))
        };
        Ok(self.iter().map(resolve_input).collect::<Result<Object, InputError>>()?.into())
    }

    /// Builds the `inputs` context from default values only. A required input without a default is
    /// null.
    pub(crate) fn evaluate_defaults(&self, scope: &Scope) -> Value {
        Value::object(
            self.iter()
                .map(|input| (&input.name, input.evaluate_default(scope).unwrap_or_default())),
        )
    }
}

impl Input {
    fn evaluate_default(&self, scope: &Scope) -> Result<Value, InputError> {
        match &self.kind {
            _ if !self.default.is_absent() => self.parse(
                &self.default.evaluate(scope).map_err(InputError::InvalidDefault)?.to_text(),
            ),
            // GitHub's dispatch form preselects these values.
            InputKind::Choice(options) => Ok(options.first().map_or("", String::as_str).into()),
            InputKind::Bool => Ok(false.into()),
            _ if self.is_required => Err(InputError::Missing { name: self.name.clone() }),
            _ => Ok("".into()),
        }
    }

    fn parse(&self, text: &str) -> Result<Value, InputError> {
        let create_error = |expected: &str| InputError::InvalidValue {
            name: self.name.clone(),
            expected: expected.to_owned(),
            value: text.to_owned(),
        };
        match &self.kind {
            InputKind::Bool if text.is_empty() => Ok(false.into()),
            InputKind::Bool => text
                .to_lowercase()
                .parse::<bool>()
                .map(Value::from)
                .map_err(|_| create_error("true or false")),
            InputKind::Number if !text.is_empty() => {
                parse_numeric_literal(text).map(Value::from).ok_or_else(|| create_error("a number"))
            }
            InputKind::Choice(options)
                if !text.is_empty() && !options.iter().any(|option| option == text) =>
            {
                Err(create_error(&format!("one of {}", options.join(", "))))
            }
            _ => Ok(text.into()),
        }
    }

    /// Evaluates `value`, a caller's argument or the default, and checks it against the declared
    /// type.
    pub fn evaluate(&self, value: &Template, scope: &Scope) -> Result<Value, Problem> {
        let (schema, zero_value) = match self.kind {
            InputKind::Bool => (&Schema::Bool, false.into()),
            InputKind::Number => (&Schema::Number, 0.0.into()),
            _ => (&Schema::Text, "".into()),
        };
        if value.is_absent() {
            return Ok(zero_value);
        }
        value.resolve_with_schema(schema, scope).map(|template| template.to_value()).map_err(
            |problem| Problem {
                message: format!("input '{}': {}", self.name, problem.message),
                ..problem
            },
        )
    }
}
