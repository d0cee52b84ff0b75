//! The audit log, which records the actor, action, subject and time of each operation.

use chrono::{DateTime, Utc};
use gridci_report::format::format_timestamp;
use serde::{Deserialize, Serialize};

use super::{Connection, execute, params, select};
use crate::storage::Result;

/// Maximum entries retained per action, so that frequent submissions cannot evict rare entries such
/// as token creation.
const MAX_ENTRIES_PER_ACTION: u64 = 100_000;
const MAX_FIELD_CHARS: usize = 500;
const DEFAULT_LIST_LIMIT: u32 = 100;
const MAX_LIST_LIMIT: u32 = 10_000;

#[derive(Serialize)]
pub struct AuditEntry {
    pub id: u64,
    pub time: String,
    pub actor: String,
    pub action: String,
    pub subject: String,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AuditQuery {
    pub before: Option<u64>,
    /// Selects entries with a greater id, and sorts them oldest first.
    pub after: Option<u64>,
    pub actor: Option<String>,
    /// An action such as `run.submit`, or a prefix such as `run`.
    pub action: Option<String>,
    pub limit: Option<u32>,
}

/// Inserts an entry. Must be called in the transaction that performs `action`.
pub fn record_entry(
    db: &Connection,
    actor: &str,
    action: &'static str,
    subject: &str,
    now: DateTime<Utc>,
) -> Result<()> {
    let sql = "INSERT INTO audit VALUES (
                   (SELECT COALESCE(MAX(id), 0) + 1 FROM audit), ?1,
                   (SELECT COALESCE(MAX(number), 0) + 1 FROM audit WHERE action = ?1), ?2, ?3, ?4)";
    execute(db, sql, params![action, now, sanitize_field(actor), sanitize_field(subject)])?;
    let sql = "DELETE FROM audit WHERE action = ?1
               AND number <= (SELECT MAX(number) FROM audit WHERE action = ?1) - ?2";
    execute(db, sql, params![action, MAX_ENTRIES_PER_ACTION]).map(drop)
}

/// Returns the actor name for a command that accesses the data directory directly, without a token.
pub fn get_shell_user() -> String {
    let name = ["SUDO_USER", "USER"].into_iter().find_map(|name| std::env::var(name).ok());
    format!("shell:{}", name.unwrap_or_else(|| rustix::process::getuid().as_raw().to_string()))
}

fn sanitize_field(text: &str) -> String {
    text.chars()
        .take(MAX_FIELD_CHARS)
        .map(|character| if character.is_control() { ' ' } else { character })
        .collect()
}

#[derive(Debug, thiserror::Error)]
#[error("the limit must be at most {MAX_LIST_LIMIT} entries")]
pub struct LimitError;

impl AuditQuery {
    pub(crate) fn validate(&self) -> Result<(), LimitError> {
        match self.limit {
            Some(limit) if limit > MAX_LIST_LIMIT => Err(LimitError),
            _ => Ok(()),
        }
    }
}

pub fn list(db: &Connection, query: &AuditQuery) -> Result<Vec<AuditEntry>> {
    let sql = format!(
        "SELECT * FROM audit WHERE id > ?1 AND id < ?2 AND (?3 = '' OR actor = ?3)
         AND (?4 = '' OR action = ?4 OR SUBSTR(action, 1, LENGTH(?4) + 1) = ?4 || '.')
         ORDER BY id {} LIMIT ?5",
        if query.after.is_some() { "ASC" } else { "DESC" }
    );
    let clamp_id = |id: u64| id.min(i64::MAX as u64);
    let sanitize_filter =
        |filter: &Option<String>| sanitize_field(filter.as_deref().unwrap_or_default());
    let values = params![
        clamp_id(query.after.unwrap_or(0)),
        clamp_id(query.before.unwrap_or(u64::MAX)),
        sanitize_filter(&query.actor),
        sanitize_filter(&query.action),
        query.limit.unwrap_or(DEFAULT_LIST_LIMIT),
    ];
    select(db, &sql, values, |row| {
        Ok(AuditEntry {
            id: row.get("id")?,
            time: format_timestamp(row.get("happened_at")?),
            actor: row.get("actor")?,
            action: row.get("action")?,
            subject: row.get("subject")?,
        })
    })
}

#[cfg(test)]
mod tests {
    use gridci_proto::decode_timestamp;

    use super::*;
    use crate::storage::db::testing::run_on_each_database;

    #[test]
    fn eviction_is_per_action_and_filters_select_expected_entries() {
        run_on_each_database(|database| {
            database.write(|db| {
                record_entry(db, "ann", "token.create", "a\0\nb", decode_timestamp(1))?;
                record_entry(db, "bob", "run.submit", "", decode_timestamp(2))?;
                record_entry(db, "bob", "run.submit", "", decode_timestamp(3))?;
                execute(db, "UPDATE audit SET number = ?1 WHERE id = 3", [MAX_ENTRIES_PER_ACTION])?;
                record_entry(db, "ann", "run.submit", "", decode_timestamp(4))?;
                record_entry(db, "bob", "runner.drain", "", decode_timestamp(5))
            })?;
            let list_entries = |query: &str| {
                let query = serde_yaml::from_str(query).unwrap();
                database.read(|db| list(db, &query)).unwrap()
            };
            for (query, expected_ids) in [
                ("{}", &[5, 4, 3, 1][..]),
                ("{action: run}", &[4, 3]),
                ("{action: run.submit, actor: ann}", &[4]),
                ("{action: '%'}", &[]),
                ("{after: 1, limit: 2}", &[3, 4]),
                ("{before: 4, limit: 1}", &[3]),
                ("{after: 18446744073709551615}", &[]),
            ] {
                assert_eq!(
                    Vec::from_iter(list_entries(query).iter().map(|entry| entry.id)),
                    expected_ids,
                    "{query}"
                );
            }
            assert_eq!(list_entries("{action: token}")[0].subject, "a  b");
            Ok(())
        });
    }
}
