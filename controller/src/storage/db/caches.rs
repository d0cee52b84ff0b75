//! Cache entries, with GitHub's lookup and eviction rules.
//!
//! A key that contains a secret is stored encrypted. Its `cache_key` column contains a comma, which
//! is invalid in a key, followed by the key's HMAC.

use chrono::{DateTime, TimeDelta, Utc};
use gridci_proto::{CacheEntry, CacheHeader, ListedCache};

use super::{Connection, Row, execute, params, query_scalar, select};
use crate::storage::Result;
use crate::storage::keys::Keys;

const KEY_PURPOSE: &str = "cache key";

/// The cache entries that one run can access.
pub struct CacheScope<'a> {
    pub repository: String,
    /// The scopes in search order. New entries are written to the first.
    pub scopes: &'a [String],
    /// The time after its last use at which an entry expires.
    pub idle_ttl: TimeDelta,
    pub keys: &'a Keys,
}

#[derive(Clone)]
pub struct StoredCache {
    pub entry: CacheEntry,
    pub blob: String,
}

impl CacheScope<'_> {
    /// Searches each scope in order, and within it each of `keys` in order. Returns an exact match,
    /// or else the newest entry with the key as a prefix.
    pub fn find(
        &self,
        db: &Connection,
        keys: &[String],
        version: &str,
        now: DateTime<Utc>,
    ) -> Result<Option<StoredCache>> {
        let scope_sql = "SELECT * FROM caches WHERE repository = ?1 AND scope = ?2 AND version = ?3 AND used_at > ?4";
        let sealed_sql = format!("{scope_sql} AND cache_key > ',' AND cache_key < '-'");
        let plain_sql = format!(
            "{scope_sql} AND substr(cache_key, 1, length(?5)) = ?5 ORDER BY cache_key = ?5 DESC, id DESC LIMIT 1"
        );
        let (cutoff, read_row) = (now - self.idle_ttl, |row: &Row| self.read_entry(row));
        for scope in self.scopes {
            let sealed_entries =
                select(db, &sealed_sql, (&self.repository, scope, version, cutoff), read_row)?;
            for key in keys {
                let plain_entries = select(
                    db,
                    &plain_sql,
                    (&self.repository, scope, version, cutoff, key),
                    read_row,
                )?;
                let matches = sealed_entries
                    .iter()
                    .chain(&plain_entries)
                    .filter(|candidate| candidate.entry.key.starts_with(key));
                if let Some(best_match) = matches
                    .max_by_key(|candidate| (candidate.entry.key == *key, candidate.entry.id))
                {
                    execute(
                        db,
                        "UPDATE caches SET used_at = ?2 WHERE id = ?1",
                        (best_match.entry.id, now),
                    )?;
                    return Ok(Some(best_match.clone()));
                }
            }
        }
        Ok(None)
    }

    /// Returns the entry in the writable scope with which saving `key` would conflict.
    pub fn find_conflicting_entry(
        &self,
        db: &Connection,
        key: &str,
        version: &str,
        now: DateTime<Utc>,
    ) -> Result<Option<StoredCache>> {
        let sql = "SELECT * FROM caches
                   WHERE repository = ?1 AND scope = ?2 AND version = ?3 AND cache_key IN (?4, ?5) AND used_at > ?6";
        let (hashed_key, cutoff) = (hash_key(self.keys, key), now - self.idle_ttl);
        let values =
            params![self.repository, self.scopes.first(), version, key, hashed_key, cutoff];
        Ok(select(db, sql, values, |row| self.read_entry(row))?.pop())
    }

    pub fn find_by_id(&self, db: &Connection, id: u64) -> Result<Option<StoredCache>> {
        let sql = "SELECT * FROM caches WHERE id = ?1 AND repository = ?2";
        let read_visible_entry = |row: &Row| {
            self.scopes.contains(&row.get("scope")?).then(|| self.read_entry(row)).transpose()
        };
        Ok(select(db, sql, (id, &self.repository), read_visible_entry)?.pop().flatten())
    }

    /// Evicts expired entries, then the least recently used until the repository's total including
    /// `entry` is within `max_bytes`, and inserts `entry`. Returns it with its new id, and the
    /// blobs of the evicted entries.
    pub fn insert(
        &self,
        db: &Connection,
        entry: CacheEntry,
        (header, blob): (&CacheHeader, &str),
        max_bytes: u64,
        now: DateTime<Utc>,
    ) -> Result<(CacheEntry, Vec<String>)> {
        let id = query_scalar(db, "SELECT COALESCE(MAX(id), 0) + 1 FROM caches", [])?;
        let sql = "DELETE FROM caches WHERE id IN (
                       SELECT id FROM (
                           SELECT id, used_at, SUM(bytes) OVER (ORDER BY used_at DESC, id DESC) AS cumulative_bytes
                           FROM caches WHERE repository = ?1
                       ) AS ranked WHERE cumulative_bytes > ?2 OR used_at <= ?3
                   ) RETURNING blob";
        let remaining_bytes = max_bytes.saturating_sub(entry.bytes).min(i64::MAX as u64);
        let evicted_blobs =
            select(db, sql, (&self.repository, remaining_bytes, now - self.idle_ttl), |row| {
                row.get(0)
            })?;
        let CacheEntry { key, bytes, sha256, .. } = &entry;
        let (stored_key, sealed_key) = match header.masked_key {
            Some(_) => (
                hash_key(self.keys, key),
                Some(self.keys.seal(KEY_PURPOSE.as_bytes(), key.clone().into())?),
            ),
            None => (key.clone(), None),
        };
        let values = params![
            id,
            self.repository,
            self.scopes.first(),
            header.version,
            stored_key,
            blob,
            bytes,
            sha256,
            now,
            sealed_key,
            header.masked_key,
        ];
        execute(
            db,
            "INSERT INTO caches VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?9, ?10, ?11)",
            values,
        )?;
        Ok((CacheEntry { id, ..entry }, evicted_blobs))
    }

    fn read_entry(&self, row: &Row) -> Result<StoredCache> {
        let key = match row.get::<_, Option<String>>("sealed_key")? {
            Some(ciphertext) => {
                String::from_utf8(self.keys.open(KEY_PURPOSE.as_bytes(), &ciphertext)?)?
            }
            None => row.get("cache_key")?,
        };
        let entry = CacheEntry {
            id: row.get("id")?,
            key,
            bytes: row.get("bytes")?,
            sha256: row.get("sha256")?,
        };
        Ok(StoredCache { entry, blob: row.get("blob")? })
    }
}

fn hash_key(keys: &Keys, key: &str) -> String {
    format!(",{}", keys.compute_hmac(KEY_PURPOSE, key))
}

pub fn list(db: &Connection, repository: &str) -> Result<Vec<ListedCache>> {
    let sql = "SELECT * FROM caches WHERE repository = ?1 ORDER BY used_at DESC, id DESC";
    select(db, sql, [repository.to_lowercase()], read_listed_cache)
}

/// Deletes the entries whose key or masked key is `key`, or all entries of `repository` if `key` is
/// `None`. Returns each entry with its blob name.
pub fn delete(
    db: &Connection,
    keys: &Keys,
    repository: &str,
    key: Option<&str>,
) -> Result<Vec<(ListedCache, String)>> {
    let sql = "DELETE FROM caches WHERE repository = ?1 AND (?2 OR cache_key IN (?3, ?4) OR masked_key = ?3) RETURNING *";
    let values =
        (repository.to_lowercase(), key.is_none(), key, key.map(|key| hash_key(keys, key)));
    select(db, sql, values, |row| Ok((read_listed_cache(row)?, row.get("blob")?)))
}

fn read_listed_cache(row: &Row) -> Result<ListedCache> {
    Ok(ListedCache {
        key: row.get::<_, Option<String>>("masked_key")?.unwrap_or(row.get("cache_key")?),
        scope: row.get("scope")?,
        version: row.get("version")?,
        bytes: row.get("bytes")?,
        created_at: row.get("created_at")?,
        used_at: row.get("used_at")?,
    })
}

#[cfg(test)]
mod tests {
    use gridci_proto::decode_timestamp;

    use super::*;
    use crate::storage::db::testing::run_on_each_database;

    const IDLE_TTL_MS: i64 = 1000;

    static KEYS: std::sync::LazyLock<Keys> = std::sync::LazyLock::new(|| {
        Keys::load(&tempfile::tempdir().unwrap().path().join("secret.key")).unwrap()
    });

    fn run_in_transaction(test: impl Fn(&Connection) -> Result<()>) {
        run_on_each_database(|database| database.write(&test));
    }

    fn save_entry(db: &Connection, scope: &str, key: &str, bytes: u64, now_ms: i64) -> Vec<String> {
        let cache_scope = CacheScope {
            repository: "o/r".into(),
            scopes: &[scope.to_owned()],
            idle_ttl: TimeDelta::milliseconds(IDLE_TTL_MS),
            keys: &KEYS,
        };
        let entry = CacheEntry { key: key.into(), bytes, ..CacheEntry::default() };
        let masked_key = key.contains("secret").then(|| key.replace("secret", "***"));
        let header = CacheHeader { key: key.into(), version: "v".into(), masked_key };
        cache_scope.insert(db, entry, (&header, key), 100, decode_timestamp(now_ms)).unwrap().1
    }

    fn find_key(db: &Connection, scopes: &[&str], keys: &[&str], now_ms: i64) -> Option<String> {
        let to_strings =
            |texts: &[&str]| texts.iter().map(|text| text.to_string()).collect::<Vec<_>>();
        let cache_scope = CacheScope {
            repository: "o/r".into(),
            scopes: &to_strings(scopes),
            idle_ttl: TimeDelta::milliseconds(IDLE_TTL_MS),
            keys: &KEYS,
        };
        cache_scope
            .find(db, &to_strings(keys), "v", decode_timestamp(now_ms))
            .unwrap()
            .map(|candidate| candidate.entry.key)
    }

    #[test]
    fn lookup_searches_branch_then_default_branch_but_not_siblings() {
        run_in_transaction(|db| {
            save_entry(db, "main", "deps-1", 1, 1);
            save_entry(db, "main", "deps-10", 1, 2);
            save_entry(db, "feature", "deps-2", 1, 3);
            assert_eq!(
                find_key(db, &["feature", "main"], &["deps-1", "deps-"], 4).unwrap(),
                "deps-2"
            );
            assert_eq!(
                find_key(db, &["other", "main"], &["deps-1", "deps-"], 4).unwrap(),
                "deps-1"
            );
            assert_eq!(
                find_key(db, &["other", "main"], &["deps-2", "deps-"], 4).unwrap(),
                "deps-10"
            );
            assert_eq!(find_key(db, &["main"], &["deps-2", "d%", "d_ps"], 4), None);
            Ok(())
        });
    }

    #[test]
    fn encrypted_keys_match_like_plain_keys_and_are_listed_masked() {
        run_in_transaction(|db| {
            for (now_ms, key) in
                (1..).zip(["deps-1", "deps-secret-1", "deps-secret-10", "tools-secret"])
            {
                save_entry(db, "main", key, 1, now_ms);
            }
            for (key, expected_key) in [
                ("deps-secret-1", "deps-secret-1"),
                ("deps-sec", "deps-secret-10"),
                ("deps-", "deps-secret-10"),
                ("deps-1", "deps-1"),
            ] {
                assert_eq!(find_key(db, &["main"], &[key], 5).unwrap(), expected_key);
            }
            assert_eq!(delete(db, &KEYS, "O/R", Some("tools-secret"))?.len(), 1);
            assert_eq!(delete(db, &KEYS, "o/r", Some("deps-***-1"))?.len(), 1);
            let listed_keys = Vec::from_iter(list(db, "o/r")?.into_iter().map(|entry| entry.key));
            assert_eq!(listed_keys, ["deps-***-10", "deps-1"]);
            assert_eq!(delete(db, &KEYS, "o/r", None)?.len(), 2);
            Ok(())
        });
    }

    #[test]
    fn insert_evicts_least_recently_used_and_expired_entries() {
        run_in_transaction(|db| {
            save_entry(db, "main", "a", 40, 1);
            save_entry(db, "main", "b", 40, 2);
            find_key(db, &["main"], &["a"], 3);
            assert_eq!(save_entry(db, "main", "c", 40, 4), ["b"]);
            assert_eq!(find_key(db, &["main"], &["a"], IDLE_TTL_MS + 3), None);
            assert_eq!(save_entry(db, "main", "d", 1, IDLE_TTL_MS + 3), ["a"]);
            Ok(())
        });
    }
}
