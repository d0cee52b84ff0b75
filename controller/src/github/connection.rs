//! Reads and modifies the list of repositories that the deployment is connected to.

use serde::Serialize;

use super::credentials::Credentials;
use super::error::SetupError;
use crate::auth::{matches_any_pattern, validate_patterns};
use crate::storage::Storage;

/// The stored connection settings, excluding secrets.
#[derive(Serialize)]
pub struct GitHubConnection {
    pub server: String,
    /// The App's slug, or `None` for a personal access token.
    pub app: Option<String>,
    pub public_url: Option<String>,
    pub repositories: Vec<String>,
}

impl GitHubConnection {
    /// Returns `None` if the deployment is not connected to GitHub.
    pub fn load(storage: &Storage) -> Result<Option<Self>, SetupError> {
        Ok(Credentials::load(storage)?.map(|credentials| Self {
            server: credentials.server,
            app: credentials.app.map(|app| app.slug),
            public_url: credentials.public_url,
            repositories: credentials.repositories,
        }))
    }

    pub fn add_repositories(storage: &Storage, patterns: Vec<String>) -> Result<(), SetupError> {
        validate_patterns(&patterns)?;
        let mut credentials = Credentials::load(storage)?.ok_or(SetupError::NotConnected)?;
        credentials.add_repositories(patterns);
        Ok(credentials.save(storage, "github.add")?)
    }

    /// Removes `patterns` from the connected repositories. Fails without a change if a pattern is
    /// not in the list, or is covered by a remaining pattern.
    pub fn remove_repositories(storage: &Storage, patterns: &[String]) -> Result<(), SetupError> {
        let mut credentials = Credentials::load(storage)?.ok_or(SetupError::NotConnected)?;
        let contains_pattern = |entries: &[String], pattern: &str| {
            entries.iter().any(|entry| entry.eq_ignore_ascii_case(pattern))
        };
        let connected_patterns = credentials.repositories.clone();
        credentials.repositories.retain(|pattern| !contains_pattern(patterns, pattern));
        for pattern in patterns.iter().cloned() {
            if matches_any_pattern(&pattern, &credentials.repositories) {
                let owner = pattern.split('/').next().unwrap_or_default().to_owned();
                return Err(SetupError::PatternCovered { pattern, owner });
            }
            if !contains_pattern(&connected_patterns, &pattern) {
                return Err(SetupError::PatternNotConnected { pattern, connected_patterns });
            }
        }
        Ok(credentials.save(storage, "github.remove")?)
    }
}
