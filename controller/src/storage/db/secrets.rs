//! The secrets and variables for runs from GitHub. Values are stored encrypted and are never
//! listed.

use gridci_common::now;
use gridci_engine::model::{RunSecrets, TrustPolicy};
use gridci_engine::submission::{SubmissionError, validate_named_value};
use gridci_proto::Secret;
use gridci_proto::names::is_repository_name;

use super::{Connection, Row, audit, execute, params, query_scalar, select};
use crate::storage::Result;
use crate::storage::keys::Keys;

const MAX_ENTRIES_PER_SCOPE: u64 = 2000;
const MAX_NAME_BYTES: usize = 255;

fn build_associated_data(secret: &Secret) -> Vec<u8> {
    let Secret { scope, environment, is_variable, name, .. } = secret;
    format!("{scope}\n{environment}\n{is_variable}\n{name}").into()
}

/// A request to set or delete a secret or a variable is invalid.
#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    #[error(transparent)]
    InvalidEntry(#[from] SubmissionError),
    #[error("'{scope}' is neither an owner nor owner/name")]
    InvalidScope { scope: String },
    #[error("an environment requires a repository scope, but '{scope}' is an owner")]
    EnvironmentWithoutRepository { scope: String },
    #[error("a name is limited to {MAX_NAME_BYTES} bytes")]
    NameTooLong,
    #[error("a {kind}'s name cannot start with GITHUB_")]
    ReservedName { kind: &'static str },
    #[error("there is no such {kind}")]
    NotFound { kind: &'static str },
    #[error("{scope} is limited to {MAX_ENTRIES_PER_SCOPE} secrets and variables")]
    TooManyEntries { scope: String },
}

fn validate_secret(secret: &Secret, kind: &'static str) -> Result<(), SecretError> {
    let Secret { scope, environment, name, value, .. } = secret;
    validate_named_value(kind, name, value.as_deref().unwrap_or_default())?;
    let is_repository = is_repository_name(scope);
    if !is_repository && !is_repository_name(&format!("{scope}/any")) {
        Err(SecretError::InvalidScope { scope: scope.clone() })
    } else if !environment.is_empty() && !is_repository {
        Err(SecretError::EnvironmentWithoutRepository { scope: scope.clone() })
    } else if name.len() > MAX_NAME_BYTES || environment.len() > MAX_NAME_BYTES {
        Err(SecretError::NameTooLong)
    } else if name.starts_with("GITHUB_") {
        Err(SecretError::ReservedName { kind })
    } else {
        Ok(())
    }
}

/// Stores `request`, or deletes the entry if `request.value` is `None`. The inner error reports
/// invalid input.
pub fn set(
    db: &Connection,
    keys: &Keys,
    request: Secret,
    actor: &str,
) -> Result<Result<(), SecretError>> {
    let secret = Secret {
        scope: request.scope.to_lowercase(),
        environment: request.environment.to_lowercase(),
        name: request.name.to_uppercase(),
        ..request
    };
    let (kind, set_action, delete_action) = match secret.is_variable {
        true => ("variable", "variable.set", "variable.delete"),
        false => ("secret", "secret.set", "secret.delete"),
    };
    if let Err(error) = validate_secret(&secret, kind) {
        return Ok(Err(error));
    }
    let Secret { scope, environment, is_variable, name, value, .. } = &secret;
    let sql = "DELETE FROM secrets WHERE scope = ?1 AND environment = ?2 AND is_variable = ?3 AND name = ?4";
    let has_existing_entry = execute(db, sql, (scope, environment, is_variable, name))? > 0;
    let action = match value {
        None if has_existing_entry => delete_action,
        None => return Ok(Err(SecretError::NotFound { kind })),
        Some(value) => {
            let sql = "SELECT COUNT(*) FROM secrets WHERE scope = ?1";
            if query_scalar(db, sql, [scope])? >= MAX_ENTRIES_PER_SCOPE {
                return Ok(Err(SecretError::TooManyEntries { scope: scope.clone() }));
            }
            let ciphertext = keys.seal(&build_associated_data(&secret), value.clone().into())?;
            let values = params![scope, environment, is_variable, name, ciphertext, now()];
            execute(db, "INSERT INTO secrets VALUES (?1, ?2, ?3, ?4, ?5, ?6)", values)?;
            set_action
        }
    };
    let subject = match environment.is_empty() {
        true => format!("{name} of {scope}"),
        false => format!("{name} of {scope} for {environment}"),
    };
    audit::record_entry(db, actor, action, &subject, now()).map(Ok)
}

pub fn list(db: &Connection) -> Result<Vec<Secret>> {
    select(db, "SELECT * FROM secrets ORDER BY scope, environment, name", [], read_secret)
}

/// Loads the secrets and variables that `trust_policy` allows for a run of `repository`. Repository
/// entries override owner entries.
pub fn load_run_secrets(
    db: &Connection,
    keys: &Keys,
    repository: &str,
    trust_policy: &TrustPolicy,
) -> Result<RunSecrets> {
    let repository = repository.to_lowercase();
    let scopes = (repository.split('/').next(), &repository);
    let sql = "SELECT * FROM secrets WHERE scope IN (?1, ?2) ORDER BY scope";
    let mut run_secrets = RunSecrets::default();
    for (secret, ciphertext) in
        select(db, sql, scopes, |row| Ok((read_secret(row)?, row.get::<_, String>("sealed")?)))?
    {
        let is_readable = match secret.is_variable {
            true => trust_policy.can_read_variables,
            false => trust_policy.can_read_secrets,
        };
        if is_readable {
            let value =
                String::from_utf8(keys.open(&build_associated_data(&secret), &ciphertext)?)?;
            let environment = Some(&*secret.environment).filter(|name| !name.is_empty());
            run_secrets.insert(environment, secret.is_variable, &secret.name, value);
        }
    }
    Ok(run_secrets)
}

fn read_secret(row: &Row) -> Result<Secret> {
    Ok(Secret {
        scope: row.get("scope")?,
        environment: row.get("environment")?,
        is_variable: row.get("is_variable")?,
        name: row.get("name")?,
        value: None,
        updated_at: row.get("updated_at")?,
    })
}
