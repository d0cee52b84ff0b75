//! Records the states of refs and pull requests, to distinguish a new state from one that is
//! reported again by a duplicate webhook, a delayed webhook or a poll.

use std::collections::HashMap;

use super::{get_state, set_state};
use crate::storage::Result;
use crate::storage::db::{Connection, execute, select};

pub struct RefState {
    /// The deduplication key, identical for all reports of the same change.
    pub key: String,
    /// True if a later state has already been recorded.
    pub is_stale: bool,
}

/// Records that `subject` was reported with `value`. `current_value` is its present value on
/// GitHub.
pub fn record_ref_state(
    db: &Connection,
    repository: &str,
    subject: &str,
    value: &str,
    current_value: &str,
) -> Result<RefState> {
    let sql = "SELECT value, serial FROM sightings WHERE repository = ?1 AND subject = ?2 AND (value = ?3 OR
                   serial = (SELECT MAX(serial) FROM sightings WHERE repository = ?1 AND subject = ?2))
               ORDER BY serial DESC";
    let rows: Vec<(String, u64)> =
        select(db, sql, (repository, subject, value), |row| row.try_into())?;
    let (latest_value, max_serial) =
        rows.first().map_or(("", 0), |(value, serial)| (value, *serial));
    let is_stale = value != current_value && latest_value == current_value;
    let serial = match rows.iter().find(|(stored_value, _)| stored_value == value) {
        // Reuses the serial, unless the subject has returned to an earlier value, e.g. by a force
        // push.
        Some((_, serial)) if value != current_value || value == latest_value && *serial > 0 => {
            *serial
        }
        None if is_stale => 0,
        _ => max_serial + 1,
    };
    let sql = "INSERT INTO sightings VALUES (?1, ?2, ?3, ?4) ON CONFLICT (repository, subject, value) DO UPDATE SET serial = ?4";
    execute(db, sql, (repository, subject, value, serial))?;
    Ok(RefState { key: format!("{subject} {value} {serial}"), is_stale })
}

/// Stores `guid` as the reporter of the change `key` if there is none. Returns true if `guid` is
/// the first reporter.
pub fn claim_first_report(
    db: &Connection,
    repository: &str,
    key: &str,
    guid: &str,
) -> Result<bool> {
    let name = format!("reporter {repository} {key}");
    match get_state::<String>(db, &name)? {
        Some(first_guid) => Ok(first_guid == guid),
        None => set_state(db, &name, guid).map(|_| true),
    }
}

/// Returns the latest `(value, serial)` of each subject in `repository`.
pub fn list_latest_states(
    db: &Connection,
    repository: &str,
) -> Result<HashMap<String, (String, u64)>> {
    let sql = "SELECT subject, value, serial FROM sightings AS candidate WHERE repository = ?1 AND serial = (
                   SELECT MAX(serial) FROM sightings WHERE repository = ?1 AND subject = candidate.subject)";
    Ok(select(db, sql, [repository], |row| Ok((row.get(0)?, (row.get(1)?, row.get(2)?))))?
        .into_iter()
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::db::testing::run_on_each_database;

    #[test]
    fn duplicate_and_stale_reports_share_one_key() {
        run_on_each_database(|database| database.write(assert_reports_are_deduplicated));
    }

    fn assert_reports_are_deduplicated(db: &Connection) -> Result<()> {
        let record_state = |value, current_value| {
            record_ref_state(db, "o/r", "main", value, current_value)
                .map(|ref_state| (ref_state.key, ref_state.is_stale))
                .unwrap()
        };

        let (first_state, third_state) = (record_state("a", "a"), record_state("c", "c"));
        let second_state = record_state("b", "c");
        assert_eq!([first_state.1, second_state.1, third_state.1], [false, true, false]);
        assert_eq!(
            [record_state("a", "c").0, record_state("b", "c").0, record_state("c", "c").0],
            [first_state.0.clone(), second_state.0, third_state.0]
        );
        assert_ne!(
            record_state("a", "a").0,
            first_state.0,
            "a force push to an earlier value must get a new key"
        );
        assert_eq!(list_latest_states(db, "o/r")?["main"].0, "a");
        Ok(())
    }
}
