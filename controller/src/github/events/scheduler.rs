//! Generates the events for `on: schedule`, for which GitHub sends no webhook.

use std::sync::Arc;

use chrono::{DateTime, SubsecRound, TimeDelta, Utc};
use croner::errors::CronError;
use croner::parser::CronParser;
use gridci_lang::workflow::Schedule;
use gridci_lang::{Bundle, Lookup};
use gridci_proto::decode_timestamp;
use serde_json::json;

use super::time_zone::IanaTimeZone;
use crate::github::clock::Clock;
use crate::github::error::Result;
use crate::github::inbox::Inbox;
use crate::github::mirror::Mirror;
use crate::github::repositories::Repository;
use crate::github::settings::Settings;
use crate::storage::Storage;
use crate::storage::db::github::deliveries::{self, Delivery};
use crate::storage::db::github::{get_state, set_state};
use crate::storage::writer::Writer;

/// The minimum interval between the runs of a schedule, the same as on GitHub.
const MIN_INTERVAL: TimeDelta = TimeDelta::minutes(5);

#[derive(Debug, thiserror::Error)]
pub enum ScheduleError {
    #[error("there is no time zone '{0}'")]
    UnknownTimeZone(String),
    #[error(transparent)]
    Cron(#[from] CronError),
}

pub struct Scheduler {
    pub settings: Arc<Settings>,
    pub inbox: Inbox,
    pub storage: Arc<Storage>,
    pub writer: Writer,
    pub clock: Clock,
}

/// The schedules defined at `commit` of the default branch, each with its workflow's file name.
#[derive(Default)]
pub(super) struct ScheduleCache {
    commit: String,
    entries: Vec<(String, Schedule)>,
}

impl Scheduler {
    /// Enqueues a delivery for each schedule that is due. Multiple missed occurrences, e.g. during
    /// controller downtime, produce a single delivery.
    pub(super) async fn enqueue_due_schedules(
        &self,
        mirror: &Mirror,
        cache: &mut ScheduleCache,
    ) -> Result<()> {
        let Ok((_, commit)) = mirror.get_default_branch() else { return Ok(()) };
        if cache.commit != *commit {
            let entries = self.read_schedules(mirror, commit).await?;
            *cache = ScheduleCache { commit: commit.clone(), entries };
        }
        for (file_name, schedule) in &cache.entries {
            self.enqueue_if_due(&mirror.repository, file_name, schedule).await?;
        }
        Ok(())
    }

    /// Returns the valid schedules at `commit`, and logs a warning for each invalid one.
    async fn read_schedules(
        &self,
        mirror: &Mirror,
        commit: &str,
    ) -> Result<Vec<(String, Schedule)>> {
        let commit = mirror.fetch_commit(commit).await?;
        let mut entries = Vec::new();
        for (name, source) in mirror.read_workflows(&commit, &self.settings).await? {
            let bundle = Bundle::load(&name, &source.unwrap_or_default(), &mut |_| Lookup::Skipped);
            for schedule in &bundle.get_root_file().workflow.triggers.schedules {
                match find_next_occurrence(schedule, (self.clock)()) {
                    Ok(_) => entries.push((name.clone(), schedule.clone())),
                    Err(error) => tracing::warn!(
                        "a schedule of {name} in {} is ignored: {error}",
                        mirror.repository.fields.full_name
                    ),
                }
            }
        }
        Ok(entries)
    }

    async fn enqueue_if_due(
        &self,
        repository: &Repository,
        file_name: &str,
        schedule: &Schedule,
    ) -> Result<()> {
        // The state under `key` is the time, in Unix milliseconds, after which the next occurrence
        // is searched.
        let key = format!("schedule {} {file_name} {}", repository.key, schedule.cron);
        let (state_key, now) = (key.clone(), (self.clock)());
        let Some(cursor_ms) = self.storage.read(move |db| get_state(db, &state_key)).await? else {
            let now_ms = now.timestamp_millis();
            return Ok(self
                .writer
                .call(move |transaction| set_state(transaction.db, &key, now_ms))
                .await?);
        };
        let due_at = find_next_occurrence(schedule, decode_timestamp(cursor_ms))?;
        if due_at > now {
            return Ok(());
        }
        let payload = json!({
            "schedule": schedule.cron,
            "workflow": file_name,
            "repository": repository.json,
            "sender": repository.json["owner"],
        });
        let guid = format!("{key} {}", due_at.timestamp_millis());
        let delivery = Delivery::new(guid, "schedule", payload, now);
        // The search excludes the cursor, so an occurrence after exactly `MIN_INTERVAL` needs one
        // that is a second earlier.
        let cursor = now.max(due_at + MIN_INTERVAL - TimeDelta::seconds(1));
        let update = self.writer.call(move |transaction| {
            deliveries::insert(transaction.db, &delivery)?;
            set_state(transaction.db, &key, cursor.timestamp_millis())
        });
        update.await?;
        self.inbox.notify_worker();
        Ok(())
    }
}

fn find_next_occurrence(
    schedule: &Schedule,
    start_time: DateTime<Utc>,
) -> Result<DateTime<Utc>, ScheduleError> {
    let zone_name = schedule.timezone.as_deref().unwrap_or("UTC");
    let zone = IanaTimeZone::find(zone_name)
        .ok_or_else(|| ScheduleError::UnknownTimeZone(zone_name.to_owned()))?;
    let cron = CronParser::builder().sloppy_ranges(true).build().parse(&schedule.cron)?;
    let start_time = start_time.trunc_subsecs(0).with_timezone(&zone);
    Ok(cron.find_next_occurrence(&start_time, false)?.to_utc())
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOON: &str = "2027-07-01T12:00:00Z";

    fn find_next_time(
        cron: &str,
        zone: Option<&str>,
        start_time: &str,
    ) -> Result<DateTime<Utc>, ScheduleError> {
        let schedule = Schedule { cron: cron.into(), timezone: zone.map(str::to_owned) };
        find_next_occurrence(&schedule, start_time.parse().unwrap())
    }

    #[track_caller]
    fn assert_next_occurrence(cron: &str, zone: Option<&str>, start_time: &str, expected: &str) {
        let expected: DateTime<Utc> = expected.parse().unwrap();
        assert_eq!(find_next_time(cron, zone, start_time).unwrap(), expected);
    }

    #[test]
    fn next_occurrence_respects_time_zone_and_step_values() {
        assert_next_occurrence("20/15 * * * *", None, NOON, "2027-07-01T12:20:00Z");
        assert_next_occurrence(
            "0 9 * * MON",
            Some("America/New_York"),
            NOON,
            "2027-07-05T13:00:00Z",
        );
        assert_next_occurrence(
            "0 9 * * MON",
            Some("america/new_york"),
            NOON,
            "2027-07-05T13:00:00Z",
        );
        let result = find_next_time("0 9 * * *", Some("Mars/Olympus"), NOON);
        assert!(matches!(result, Err(ScheduleError::UnknownTimeZone(_))));
    }

    #[test]
    fn skipped_and_repeated_local_times_occur_once() {
        let zone = Some("America/New_York");
        assert_next_occurrence("30 2 * * *", zone, "2027-03-14T00:00:00Z", "2027-03-14T07:00:00Z");
        assert_next_occurrence("30 1 * * *", zone, "2027-11-07T00:00:00Z", "2027-11-07T05:30:00Z");
        assert_next_occurrence("30 1 * * *", zone, "2027-11-07T05:35:00Z", "2027-11-08T06:30:00Z");
    }

    #[test]
    fn daylight_saving_time_applies_after_the_last_listed_transition() {
        let zone = Some("Europe/Berlin");
        assert_next_occurrence("0 9 * * *", zone, "2100-01-10T00:00:00Z", "2100-01-10T08:00:00Z");
        assert_next_occurrence("0 9 * * *", zone, "2100-07-10T00:00:00Z", "2100-07-10T07:00:00Z");
    }
}
