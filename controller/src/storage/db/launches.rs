//! The single-job runners that launchers have requested, and their tokens.

use chrono::{DateTime, Utc};
use gridci_proto::RunnerId;

use super::tokens::{self, Principal, Role};
use super::{Connection, Row, execute, params, select};
use crate::storage::Result;

/// Name prefix of a launch's token, and of the credential for which its runner exchanges the token.
const TOKEN_PREFIX: &str = "launch:";
const CREDENTIAL_SUFFIX: &str = ":runner";

#[derive(Clone, Debug, Default)]
pub struct Launch {
    /// The launch's name, which is also the name of its cluster job and of its runner.
    pub name: String,
    pub launcher: String,
    /// The key of the launch's [`LaunchRequirements`](gridci_engine::LaunchRequirements).
    pub requirements_key: String,
    pub created_at: DateTime<Utc>,
    pub runner_id: Option<RunnerId>,
    pub has_joined: bool,
    pub mismatch_reason: Option<String>,
    /// `None` once the token is deleted.
    pub token_expires_at: Option<DateTime<Utc>>,
}

fn format_token_name(launch: &str) -> String {
    format!("{TOKEN_PREFIX}{launch}")
}

pub fn format_credential_name(launch: &str) -> String {
    format_token_name(launch) + CREDENTIAL_SUFFIX
}

/// Returns the name of the launch to which the token or credential of `principal` belongs.
pub fn get_launch_name(principal: &Principal) -> Option<&str> {
    principal.name.strip_prefix(TOKEN_PREFIX).map(|name| name.trim_end_matches(CREDENTIAL_SUFFIX))
}

/// Inserts `launch` and its token, whose SHA-256 is `digest`.
pub fn insert(db: &Connection, launch: &Launch, digest: &str) -> Result<()> {
    let values = params![launch.name, launch.launcher, launch.requirements_key, launch.created_at];
    execute(db, "INSERT INTO launches VALUES (?1, ?2, ?3, ?4, NULL, FALSE, NULL)", values)?;
    let principal = Principal {
        expires_at: launch.token_expires_at,
        ..Principal::new(format_token_name(&launch.name), Role::Runner)
    };
    tokens::insert(db, digest, &principal, None, launch.created_at)
}

/// Returns all launches, oldest first.
pub fn list_all(db: &Connection) -> Result<Vec<Launch>> {
    let sql = "SELECT launches.*, tokens.expires_at FROM launches
        LEFT JOIN tokens ON tokens.name = ?1 || launches.name
        ORDER BY launches.created_at, launches.name";
    select(db, sql, params![TOKEN_PREFIX], read_launch)
}

/// Returns the requirements key of the launch `name`, and whether its runner has joined.
pub fn find(db: &Connection, name: &str) -> Result<Option<(String, bool)>> {
    let sql = "SELECT need, has_joined FROM launches WHERE name = ?1";
    let read_row = |row: &Row| Ok((row.get("need")?, row.get("has_joined")?));
    Ok(select(db, sql, params![name], read_row)?.pop())
}

pub fn extend_token(db: &Connection, name: &str, expires_at: DateTime<Utc>) -> Result<()> {
    let sql = "UPDATE tokens SET expires_at = ?2 WHERE name = ?1";
    execute(db, sql, params![format_token_name(name), expires_at]).map(drop)
}

/// Binds the launch's token to `runner_id`. Returns false if another runner has used it. The same
/// runner may retry until it joins, because a response can be lost.
pub fn claim_token(db: &Connection, name: &str, runner_id: &RunnerId) -> Result<bool> {
    let sql = "UPDATE launches SET runner_id = ?2
        WHERE name = ?1 AND NOT has_joined AND (runner_id IS NULL OR runner_id = ?2)";
    Ok(execute(db, sql, params![name, runner_id])? == 1)
}

/// Records that the runner has connected with its credential, and deletes the launch's token.
pub fn mark_joined(db: &Connection, name: &str, mismatch_reason: Option<String>) -> Result<()> {
    let sql = "UPDATE launches SET has_joined = TRUE, misfit = ?2 WHERE name = ?1";
    execute(db, sql, params![name, mismatch_reason])?;
    execute(db, "DELETE FROM tokens WHERE name = ?1", params![format_token_name(name)]).map(drop)
}

pub fn delete(db: &Connection, name: &str) -> Result<()> {
    let names = (format_token_name(name), format_credential_name(name));
    execute(db, "DELETE FROM tokens WHERE name IN (?1, ?2)", names)?;
    execute(db, "DELETE FROM launches WHERE name = ?1", params![name]).map(drop)
}

fn read_launch(row: &Row) -> Result<Launch> {
    Ok(Launch {
        name: row.get("name")?,
        launcher: row.get("launcher")?,
        requirements_key: row.get("need")?,
        created_at: row.get("created_at")?,
        runner_id: row.get("runner_id")?,
        has_joined: row.get("has_joined")?,
        mismatch_reason: row.get("misfit")?,
        token_expires_at: row.get("expires_at")?,
    })
}

#[cfg(test)]
mod tests {
    use gridci_proto::decode_timestamp;

    use super::*;
    use crate::storage::db::testing::run_on_each_database;

    #[test]
    fn token_is_valid_only_for_first_runner_until_it_joins() {
        run_on_each_database(|database| {
            database.write(|db| {
                let launch = Launch {
                    name: "a".into(),
                    requirements_key: "n".into(),
                    token_expires_at: Some(decode_timestamp(5)),
                    ..Launch::default()
                };
                insert(db, &launch, "digest")?;
                assert_eq!(
                    tokens::find(db, "digest")?.as_ref().and_then(get_launch_name),
                    Some("a")
                );
                extend_token(db, "a", decode_timestamp(9))?;
                assert_eq!(list_all(db)?[0].token_expires_at, Some(decode_timestamp(9)));

                let [first_runner, second_runner] = ["first", "second"].map(RunnerId::from);
                assert!(
                    claim_token(db, "a", &first_runner)? && claim_token(db, "a", &first_runner)?
                );
                assert!(
                    !claim_token(db, "a", &second_runner)?
                        && !claim_token(db, "other", &first_runner)?
                );
                let credential = Principal::new(format_credential_name("a"), Role::Runner);
                tokens::insert(db, "credential", &credential, Some("digest"), decode_timestamp(0))?;
                mark_joined(db, "a", None)?;
                assert!(
                    !claim_token(db, "a", &first_runner)? && tokens::find(db, "digest")?.is_none()
                );
                assert_eq!(find(db, "a")?, Some(("n".into(), true)));
                assert_eq!(
                    tokens::find(db, "credential")?.as_ref().and_then(get_launch_name),
                    Some("a")
                );

                delete(db, "a")?;
                assert!(list_all(db)?.is_empty() && tokens::list(db)?.is_empty());
                Ok(())
            })
        });
    }
}
