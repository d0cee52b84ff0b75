//! Compares a repository's refs and pull requests with their last recorded states, and enqueues a
//! delivery for each change.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::polled_events::{PolledEvent, build_pull_request_event, build_ref_events};
use super::scheduler::{ScheduleCache, Scheduler};
use super::{
    CLOSED_STATE, NULL_SHA, POLL_GUID_PREFIX, format_pull_request_subject, get_pull_request_state,
};
use crate::github::client::{PullRequest, PullRequestCache, WithJson};
use crate::github::clock::Clock;
use crate::github::error::Result;
use crate::github::inbox::Inbox;
use crate::github::mirror::{Mirror, Mirrors};
use crate::storage::Storage;
use crate::storage::db::github::deliveries::Delivery;
use crate::storage::db::github::{get_state, ref_states, set_state};
use crate::storage::writer::Writer;

/// GitHub sends no events if more than this many tags are pushed at once.
const MAX_TAGS: usize = 3;

/// The latest `(value, serial)` of each subject.
type RecordedStates = HashMap<String, (String, u64)>;

pub struct RepositoryPoller {
    pub has_webhook: bool,
    pub mirrors: Mirrors,
    pub scheduler: Scheduler,
    pub inbox: Inbox,
    pub storage: Arc<Storage>,
    pub writer: Writer,
    pub clock: Clock,
}

/// Per-repository state that is retained between polls.
#[derive(Default)]
pub(super) struct PollState {
    pull_request_cache: PullRequestCache,
    /// The GUIDs of the changes that the previous poll detected.
    detected_guids: HashSet<String>,
    schedule_cache: ScheduleCache,
}

/// A ref or a pull request whose state differs from the recorded one.
struct Change<'a> {
    subject: String,
    old_value: &'a str,
    new_value: &'a str,
    /// The serial number of `old_value`.
    serial: u64,
    pull_request: Option<&'a WithJson<PullRequest>>,
}

impl Change<'_> {
    fn is_tag(&self) -> bool {
        self.subject.starts_with("refs/tags/")
    }
}

impl RepositoryPoller {
    pub(super) async fn poll_repository(&self, name: &str, state: &mut PollState) -> Result<()> {
        // Reads the database before GitHub, so that a concurrent webhook can cause a duplicate
        // change but never a reverted one.
        let key = name.to_owned();
        let stored_state = self.storage.read(move |db| {
            let baseline = get_state::<bool>(db, &format_baseline_key(&key))?;
            Ok((ref_states::list_latest_states(db, &key)?, baseline.is_some()))
        });
        let (recorded_states, has_baseline) = stored_state.await?;
        let mirror = &self.mirrors.open(name).await?;
        self.scheduler.enqueue_due_schedules(mirror, &mut state.schedule_cache).await?;
        if !has_baseline {
            return self.record_baseline(mirror).await;
        }
        mirror.repository.client.refresh_pull_requests(&mut state.pull_request_cache).await?;

        let changes = find_changes(mirror, &state.pull_request_cache, &recorded_states);
        let is_tag_limit_exceeded =
            changes.iter().filter(|change| change.is_tag()).count() > MAX_TAGS;
        let mut detected_guids = HashSet::new();
        for change in &changes {
            let Change { subject, old_value, new_value, serial, pull_request } = change;
            let guid = format!("{POLL_GUID_PREFIX}{name} {subject} {new_value} {serial}");
            detected_guids.insert(guid.clone());
            // A webhook has a more complete payload, so the change is deferred by one poll to let
            // it arrive.
            if self.has_webhook && !state.detected_guids.contains(&guid) {
                continue;
            }
            let events = match pull_request {
                Some(pull_request) => build_pull_request_event(mirror, pull_request, old_value)
                    .await
                    .map(|event| vec![event]),
                None if is_tag_limit_exceeded && change.is_tag() => Ok(Vec::new()),
                None => build_ref_events(mirror, subject, old_value, new_value).await,
            };
            match events {
                Ok(events) if events.is_empty() => self.record_change(name, change).await?,
                Ok(events) => self.enqueue_events(mirror, &guid, events).await?,
                // The next poll detects this change again. The other changes must not be blocked.
                Err(error) => tracing::warn!("cannot poll {subject} of {name}: {error}"),
            }
        }
        state.detected_guids = detected_guids;
        Ok(())
    }

    async fn enqueue_events(
        &self,
        mirror: &Mirror,
        guid: &str,
        events: Vec<PolledEvent>,
    ) -> Result<()> {
        for PolledEvent { name, mut payload } in events {
            payload["repository"] = mirror.repository.json.clone();
            let delivery = Delivery::new(format!("{guid} {name}"), name, payload, (self.clock)());
            self.inbox.enqueue(delivery).await?;
        }
        Ok(())
    }

    /// Records a change that has no events, so that the next poll does not detect it again.
    async fn record_change(&self, repository: &str, change: &Change<'_>) -> Result<()> {
        let [repository, subject, value] =
            [repository, &change.subject, change.new_value].map(str::to_owned);
        let update = self.writer.call(move |transaction| {
            ref_states::record_ref_state(transaction.db, &repository, &subject, &value, &value)
        });
        update.await?;
        Ok(())
    }

    /// Records the current refs and open pull requests on the first poll, so that they start no
    /// runs.
    async fn record_baseline(&self, mirror: &Mirror) -> Result<()> {
        let mut current_states = mirror.refs.ids.clone();
        for pull_request in mirror.repository.client.list_open_pull_requests().await? {
            let state = get_pull_request_state(&pull_request).to_owned();
            current_states.insert(format_pull_request_subject(&pull_request), state);
        }
        let repository = mirror.repository.key.clone();
        let update = self.writer.call(move |transaction| {
            let recorded_states = ref_states::list_latest_states(transaction.db, &repository)?;
            for (subject, value) in &current_states {
                if !recorded_states.contains_key(subject) {
                    ref_states::record_ref_state(
                        transaction.db,
                        &repository,
                        subject,
                        value,
                        value,
                    )?;
                }
            }
            set_state(transaction.db, &format_baseline_key(&repository), true)
        });
        update.await?;
        tracing::info!("watching {}", mirror.repository.fields.full_name);
        Ok(())
    }
}

/// Returns the state key that is set after the first poll of `repository`.
fn format_baseline_key(repository: &str) -> String {
    format!("baseline {repository}")
}

/// Returns the changed refs, the deleted refs, and the changed pull requests in the order of their
/// updates.
fn find_changes<'a>(
    mirror: &'a Mirror,
    cache: &'a PullRequestCache,
    recorded_states: &'a RecordedStates,
) -> Vec<Change<'a>> {
    let ref_ids = &mirror.refs.ids;
    let refs = ref_ids.iter().map(|(name, id)| (name.clone(), id.as_str(), None));
    let deleted_refs = recorded_states
        .keys()
        .filter(|name| name.starts_with("refs/") && !ref_ids.contains_key(*name))
        .map(|name| (name.clone(), NULL_SHA, None));
    let pull_requests = cache.pull_requests.iter().rev().map(|pull_request| {
        let fields = &pull_request.fields;
        (format_pull_request_subject(fields), get_pull_request_state(fields), Some(pull_request))
    });
    let current_states = refs.chain(deleted_refs).chain(pull_requests);
    let changes = current_states.filter_map(|(subject, new_value, pull_request)| {
        let (old_value, serial) = match recorded_states.get(&subject) {
            Some((value, serial)) => (value.as_str(), *serial),
            None if new_value == CLOSED_STATE => return None,
            None => (NULL_SHA, 0),
        };
        (old_value != new_value).then_some(Change {
            subject,
            old_value,
            new_value,
            serial,
            pull_request,
        })
    });
    changes.collect()
}
