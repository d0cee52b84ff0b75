//! Repository patterns, and the repositories that a principal may access.

use gridci_proto::names::is_repository_name;

use super::{AuthError, Principal, Role};

#[derive(Debug, thiserror::Error)]
#[error("'{pattern}' is neither owner/name nor owner/*")]
pub struct PatternError {
    pattern: String,
}

impl Principal {
    pub fn can_access(&self, repository: &str) -> bool {
        match self.role {
            Role::Admin => true,
            Role::User => matches_any_pattern(repository, &self.repositories),
            Role::Runner | Role::Metrics => false,
        }
    }

    pub(crate) fn require_access(&self, repository: &str) -> Result<(), AuthError> {
        match self.can_access(repository) {
            true => Ok(()),
            false => Err(AuthError::RepositoryDenied { repository: repository.to_owned() }),
        }
    }
}

/// Returns true if `repository` matches one of `patterns`, each `owner/name` or `owner/*`.
pub fn matches_any_pattern(repository: &str, patterns: &[String]) -> bool {
    let owner = repository.split('/').next().unwrap_or_default();
    patterns.iter().any(|pattern| match pattern.strip_suffix("/*") {
        Some(pattern_owner) => pattern_owner.eq_ignore_ascii_case(owner),
        None => pattern.eq_ignore_ascii_case(repository),
    })
}

pub fn validate_patterns(patterns: &[String]) -> Result<(), PatternError> {
    match patterns.iter().find(|pattern| !is_repository_name(&pattern.replace("/*", "/all"))) {
        Some(pattern) => Err(PatternError { pattern: pattern.clone() }),
        None => Ok(()),
    }
}
