//! Access tokens and the principals that they authenticate. Only the SHA-256 of each token is
//! stored.

use std::fmt;

use chrono::{DateTime, Utc};
use gridci_proto::RunnerId;
use gridci_report::format::format_timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Connection, Row, execute, params, query_scalar, read_enum, read_json, select, serialize_enum,
};
use crate::storage::{Result, StorageError};

/// The permission level of a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Admin,
    /// May submit, read and cancel the runs of the repositories that the token lists.
    User,
    /// May only connect as a runner and execute jobs.
    Runner,
    /// May only read `/metrics`.
    Metrics,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Admin => "admin",
            Self::User => "user",
            Self::Runner => "runner",
            Self::Metrics => "metrics",
        }
    }

    /// Returns true if the role may access runs and web pages.
    pub fn is_client(self) -> bool {
        matches!(self, Self::Admin | Self::User)
    }
}

/// The identity and permissions that a token authenticates.
#[derive(Clone, Debug)]
pub struct Principal {
    /// The token's name, which is recorded as the actor of the runs that it submits.
    pub name: String,
    pub role: Role,
    /// The repository patterns that a user token may access: `owner/name` or `owner/*`.
    pub repositories: Vec<String>,
    pub expires_at: Option<DateTime<Utc>>,
    /// For a host credential, the id of the only runner that may authenticate with it.
    pub runner_id: Option<RunnerId>,
    pub github_user: Option<GitHubUser>,
}

/// A user who has signed in to the web interface with GitHub.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GitHubUser {
    pub login: String,
    /// The repositories to which the user had write access at sign-in.
    #[serde(rename = "writable")]
    pub writable_repositories: Vec<String>,
}

impl Principal {
    pub fn new(name: String, role: Role) -> Self {
        Self {
            name,
            role,
            repositories: Vec::new(),
            expires_at: None,
            runner_id: None,
            github_user: None,
        }
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}: {}", self.name, self.role.as_str())?;
        if !self.repositories.is_empty() {
            write!(formatter, " for {}", self.repositories.join(", "))?;
        }
        self.expires_at.map_or(Ok(()), |expires_at| {
            write!(formatter, " until {}", format_timestamp(expires_at))
        })
    }
}

/// Inserts a token. For a host credential, `parent` is the SHA-256 of the token with which the host
/// enrolled.
pub fn insert(
    db: &Connection,
    sha256: &str,
    principal: &Principal,
    parent: Option<&str>,
    now: DateTime<Utc>,
) -> Result<()> {
    let repositories = serde_json::to_string(&principal.repositories)?;
    let values = params![
        sha256,
        principal.name,
        serialize_enum(principal.role)?,
        repositories,
        now,
        principal.expires_at,
        principal.runner_id,
        parent,
        principal.github_user.as_ref().map(serde_json::to_string).transpose()?
    ];
    let inserted_count = execute(
        db,
        "INSERT INTO tokens VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9) ON CONFLICT DO NOTHING",
        values,
    )?;
    if inserted_count != 1 {
        return Err(StorageError::DuplicateToken { name: principal.name.clone() });
    }
    Ok(())
}

pub fn find(db: &Connection, sha256: &str) -> Result<Option<Principal>> {
    Ok(select(db, "SELECT * FROM tokens WHERE sha256 = ?1", [sha256], read_principal)?.pop())
}

pub fn list(db: &Connection) -> Result<Vec<Principal>> {
    select(db, "SELECT * FROM tokens ORDER BY created_at", [], read_principal)
}

/// Deletes the credentials of `runner_id` and returns their count. Also deletes the expired
/// credentials of single-job runners.
pub fn delete_by_runner(
    db: &Connection,
    runner_id: &RunnerId,
    now: DateTime<Utc>,
) -> Result<usize> {
    execute(db, "DELETE FROM tokens WHERE runner_id IS NOT NULL AND expires_at <= ?1", [now])?;
    execute(db, "DELETE FROM tokens WHERE runner_id = ?1", [runner_id])
}

pub fn delete_expired_sessions(db: &Connection, now: DateTime<Utc>) -> Result<()> {
    execute(db, "DELETE FROM tokens WHERE github_user IS NOT NULL AND expires_at <= ?1", [now])
        .map(drop)
}

/// Deletes the token `name` and the credentials of the hosts that enrolled with it.
pub fn delete(db: &Connection, name: &str) -> Result<()> {
    let sql = "INSERT INTO revoked_runners SELECT DISTINCT runner_id FROM tokens WHERE runner_id IS NOT NULL
               AND (name = ?1 OR parent IN (SELECT sha256 FROM tokens WHERE name = ?1)) ON CONFLICT DO NOTHING";
    execute(db, sql, [name])?;
    execute(
        db,
        "DELETE FROM tokens WHERE parent IN (SELECT sha256 FROM tokens WHERE name = ?1)",
        [name],
    )?;
    if execute(db, "DELETE FROM tokens WHERE name = ?1", [name])? != 1 {
        return Err(StorageError::UnknownToken { name: name.to_owned() });
    }
    Ok(())
}

pub fn has_revoked_runners(db: &Connection) -> Result<bool> {
    Ok(query_scalar(db, "SELECT COUNT(*) FROM revoked_runners", [])? > 0)
}

/// Removes and returns the id of each host that [`delete`] has revoked and that has not enrolled
/// again.
pub fn take_revoked_runners(db: &Connection) -> Result<Vec<RunnerId>> {
    let sql = "DELETE FROM revoked_runners WHERE EXISTS (SELECT 1 FROM tokens WHERE runner_id = revoked_runners.runner_id)";
    execute(db, sql, [])?;
    select(db, "DELETE FROM revoked_runners RETURNING runner_id", [], |row| row.get(0))
}

fn read_principal(row: &Row) -> Result<Principal> {
    Ok(Principal {
        name: row.get("name")?,
        role: read_enum(row, "role")?,
        repositories: read_json(row, "repositories")?,
        expires_at: row.get("expires_at")?,
        runner_id: row.get("runner_id")?,
        github_user: row
            .get::<_, Option<String>>("github_user")?
            .map(|_| read_json(row, "github_user"))
            .transpose()?,
    })
}
