//! The caller's and the callee's side of a reusable workflow call.

use super::{Inputs, Uses};
use crate::diagnostic::{Position, Problem, Problems, sanitize_text};
use crate::expr::Scope;
use crate::template::Template;
use crate::value::{Object, Value};

/// A job that calls a reusable workflow with `uses`.
#[derive(Debug)]
pub struct Call {
    /// The called workflow; `None` only if the file has errors.
    pub target: Option<Uses>,
    pub position: Position,
    with: Template,
    secrets: Template,
}

/// The inputs, secrets and outputs that `on.workflow_call` declares.
#[derive(Debug)]
pub struct CallInterface {
    pub inputs: Inputs,
    secrets: Value,
    outputs: Template,
}

impl Call {
    pub(super) fn read(uses: &Template, job: &Template, problems: &mut Problems) -> Self {
        let target = uses.as_str().and_then(|text| {
            let target = Uses::parse(text).ok().filter(|target| !matches!(target, Uses::Image(_)));
            if target.is_none() {
                let expected_formats =
                    "./.github/workflows/FILE or owner/repository/.github/workflows/FILE@ref";
                problems.add_error(
                    uses.position,
                    format!("expected {expected_formats}, found '{}'", sanitize_text(text)),
                );
            }
            target
        });
        Self {
            target,
            position: uses.position,
            with: job.get_or_absent("with"),
            secrets: job.get_or_absent("secrets"),
        }
    }

    fn inherits_secrets(&self) -> bool {
        self.secrets.as_str().is_some()
    }

    pub(crate) fn reads_needs(&self) -> bool {
        !self.with.find_accesses("needs").is_empty()
    }

    /// Reports inputs and secrets that are missing, unknown or of the wrong type.
    pub(crate) fn check_arguments(&self, callee: &CallInterface, problems: &mut Problems) {
        for (name, _, value) in self.with.entries() {
            if let Err(error) = callee.inputs.check_name(name) {
                problems.add_error(value.position, error);
            }
        }
        for input in callee.inputs.iter() {
            match get_ignoring_case(&self.with, &input.name) {
                Some(value) if value.is_literal() => {
                    if let Err(problem) = input.evaluate(value, &Scope::default()) {
                        problems.push(problem);
                    }
                }
                None if input.is_required => {
                    problems.add_error(
                        self.position,
                        format!("the workflow requires the input '{}'", input.name),
                    );
                }
                _ => {}
            }
        }
        for (name, _, value) in self.secrets.entries() {
            if !callee
                .secrets
                .entries()
                .any(|(declared_name, _)| declared_name.eq_ignore_ascii_case(name))
            {
                problems.add_error(
                    value.position,
                    format!("the workflow has no secret '{}'", sanitize_text(name)),
                );
            }
        }
        for (name, settings) in callee.secrets.entries() {
            let is_provided =
                self.inherits_secrets() || get_ignoring_case(&self.secrets, name).is_some();
            if settings.get("required").is_truthy() && !is_provided {
                problems
                    .add_error(self.position, format!("the workflow requires the secret '{name}'"));
            }
        }
    }

    /// Returns the callee's `inputs` context. `scope` is the scope of the calling cell.
    pub fn evaluate_inputs(&self, callee: &CallInterface, scope: &Scope) -> Result<Value, Problem> {
        let mut inputs = Object::default();
        for input in callee.inputs.iter() {
            let value = get_ignoring_case(&self.with, &input.name).unwrap_or(&input.default);
            inputs.set(&input.name, input.evaluate(value, scope)?);
        }
        Ok(inputs.into())
    }

    /// Returns the callee's `secrets` context. `scope` is the scope of the calling cell.
    pub fn evaluate_secrets(&self, scope: &Scope) -> Result<Value, Problem> {
        let caller_secrets = scope.contexts.get("secrets");
        if self.inherits_secrets() {
            return Ok(caller_secrets.clone());
        }
        let mut callee_secrets = self.secrets.evaluate(scope)?;
        if !caller_secrets.get("GITHUB_TOKEN").is_null() {
            callee_secrets.set("GITHUB_TOKEN", caller_secrets.get("GITHUB_TOKEN"));
        }
        Ok(callee_secrets)
    }
}

impl CallInterface {
    pub(super) fn read(trigger: &Template) -> Self {
        Self {
            inputs: Inputs::read(trigger),
            secrets: trigger.get_or_absent("secrets").to_value(),
            outputs: trigger.get_or_absent("outputs"),
        }
    }

    /// Reports default values that do not match the type of their input.
    pub(crate) fn check_defaults(&self, problems: &mut Problems) {
        for input in self.inputs.iter().filter(|input| input.default.is_literal()) {
            if let Err(problem) = input.evaluate(&input.default, &Scope::default()) {
                problems.push(problem);
            }
        }
    }

    /// Returns the outputs for the caller. `scope` must contain the `jobs` context.
    pub fn evaluate_outputs(&self, scope: &Scope) -> Result<Value, Problem> {
        let outputs = self.outputs.evaluate(scope)?;
        Ok(Value::object(outputs.entries().map(|(name, output)| (name, output.get("value")))))
    }
}

fn get_ignoring_case<'a>(mapping: &'a Template, name: &str) -> Option<&'a Template> {
    mapping.entries().find(|entry| entry.0.eq_ignore_ascii_case(name)).map(|entry| entry.2)
}
