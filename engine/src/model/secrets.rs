//! The secrets and stored variables of a run. They are encrypted at rest and deleted when the run
//! finishes.

use gridci_lang::Value;
use serde::{Deserialize, Serialize};

/// A flat object with keys of the form `[ENVIRONMENT/][var:]NAME`, where `var:` marks a variable.
/// Names cannot contain `:` or `/`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RunSecrets(Value);

impl RunSecrets {
    pub fn from_secrets(secrets: Value) -> Self {
        Self(secrets)
    }

    /// Adds a secret or a variable, replacing any existing entry with the same key.
    pub fn insert(
        &mut self,
        environment: Option<&str>,
        is_variable: bool,
        name: &str,
        value: String,
    ) {
        self.0.set(&format!("{}{name}", build_key_prefix(environment, is_variable)), value);
    }

    pub fn as_value(&self) -> &Value {
        &self.0
    }

    /// Returns the secrets of `environment` only, or the secrets without an environment if it is
    /// `None`.
    pub fn iter_secrets(&self, environment: Option<&str>) -> impl Iterator<Item = (&str, &Value)> {
        self.iter_with_prefix(build_key_prefix(environment, false))
    }

    /// Returns the `vars` context: `base_variables`, overridden by the stored variables and then by
    /// those of `environment`.
    pub fn build_vars_context(&self, base_variables: &Value, environment: Option<&str>) -> Value {
        let environment_variables = environment
            .into_iter()
            .flat_map(|name| self.iter_with_prefix(build_key_prefix(Some(name), true)));
        Value::object(
            base_variables
                .entries()
                .chain(self.iter_with_prefix(build_key_prefix(None, true)))
                .chain(environment_variables),
        )
    }

    fn iter_with_prefix(&self, prefix: String) -> impl Iterator<Item = (&str, &Value)> {
        self.0.entries().filter_map(move |(key, value)| {
            Some((key.strip_prefix(&prefix).filter(|name| !name.contains([':', '/']))?, value))
        })
    }
}

fn build_key_prefix(environment: Option<&str>, is_variable: bool) -> String {
    environment.map(|name| format!("{name}/")).unwrap_or_default()
        + if is_variable { "var:" } else { "" }
}
