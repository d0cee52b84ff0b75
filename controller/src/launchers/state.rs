//! The in-memory state of one launcher between reconciliations, and the evaluation of its launches.
//! None of this state needs to survive a restart.

use std::collections::{HashMap, HashSet};

use chrono::{DateTime, TimeDelta, Utc};
use gridci_engine::{Demand, RunnerStatus};
use gridci_lang::request::Request;
use gridci_report::format::format_duration;
use itertools::Itertools;

use super::backend::{ClusterJobState, ClusterJobStatus, ClusterJobStatuses};
use super::error::BackendError;
use super::settings::Settings;
use crate::storage::db::launches::Launch;

/// Time allowed for a runner without a job to clean up and exit.
const SHUTDOWN_TIMEOUT: TimeDelta = TimeDelta::minutes(2);
const INITIAL_BACKOFF: TimeDelta = TimeDelta::seconds(5);
const MAX_BACKOFF: TimeDelta = TimeDelta::minutes(10);
/// Maximum length, in characters, of a message from the cluster.
const MAX_MESSAGE_LENGTH: usize = 500;

pub struct LauncherState {
    pub settings: Settings,
    capabilities: Request,
    /// The last job listing, or the error that the cluster returned.
    job_statuses: Result<ClusterJobStatuses, BackendError>,
    /// True if `job_statuses` was fetched for the current reconciliation, and therefore after every
    /// start.
    is_listing_current: bool,
    /// The backoff for each requirements key, so that failures for one kind of job do not delay the others.
    backoffs: HashMap<String, FailureBackoff>,
    /// The time at which each runner was first observed without a job, by launch name.
    idle_since: HashMap<String, DateTime<Utc>>,
    /// The launches whose start returned an error, but may have succeeded.
    unconfirmed_launches: HashSet<String>,
}

struct FailureBackoff {
    reason: String,
    delay: TimeDelta,
    failed_at: DateTime<Utc>,
}

impl FailureBackoff {
    fn has_expired(&self, now: DateTime<Utc>) -> bool {
        self.failed_at + self.delay <= now
    }
}

impl LauncherState {
    pub fn new(settings: Settings) -> Self {
        Self {
            capabilities: settings.parse_capabilities(),
            settings,
            job_statuses: Ok(ClusterJobStatuses::new()),
            is_listing_current: false,
            backoffs: HashMap::new(),
            idle_since: HashMap::new(),
            unconfirmed_launches: HashSet::new(),
        }
    }

    pub fn can_serve(&self, request: &Request) -> bool {
        self.settings.can_serve(&self.capabilities, request)
    }

    pub fn should_serve(&self, demand: &Demand, now: DateTime<Utc>) -> bool {
        let burst_delay = TimeDelta::from_std(self.settings.burst_after).unwrap_or(TimeDelta::MAX);
        self.can_serve(&demand.requirements.request)
            && demand.hosts_busy_since.is_none_or(|busy_since| now - busy_since >= burst_delay)
    }

    pub fn record_listing(&mut self, listing: Result<ClusterJobStatuses, BackendError>) {
        if let (Err(error), Ok(_)) = (&listing, &self.job_statuses) {
            let reason = truncate_message(&error.to_string());
            tracing::warn!("launcher {}: {reason}", self.settings.name);
        }
        (self.is_listing_current, self.job_statuses) = (listing.is_ok(), listing);
    }

    pub fn record_failed_start(
        &mut self,
        name: &str,
        requirements_key: &str,
        reason: &str,
        now: DateTime<Utc>,
    ) {
        self.unconfirmed_launches.insert(name.into());
        self.record_failure(requirements_key, reason, now);
    }

    /// Records a failure and doubles the backoff. Failures within one backoff period count as one.
    fn record_failure(&mut self, requirements_key: &str, reason: &str, now: DateTime<Utc>) {
        let reason = truncate_message(reason);
        tracing::warn!("launcher {}: {reason}", self.settings.name);
        let (delay, failed_at) = match self.backoffs.get(requirements_key) {
            Some(backoff) if !backoff.has_expired(now) => (backoff.delay, backoff.failed_at),
            Some(backoff) => (MAX_BACKOFF.min(backoff.delay * 2), now),
            None => (INITIAL_BACKOFF, now),
        };
        self.backoffs.insert(requirements_key.into(), FailureBackoff { reason, delay, failed_at });
    }

    fn get_job_status(&self, name: &str) -> Option<&ClusterJobStatus> {
        self.job_statuses.as_ref().ok()?.get(name)
    }

    pub fn get_job_state(&self, name: &str) -> Option<ClusterJobState> {
        self.get_job_status(name).map(|job_status| job_status.state)
    }

    pub fn is_queued_now(&self, name: &str) -> bool {
        self.is_listing_current && self.get_job_state(name) == Some(ClusterJobState::Queued)
    }

    pub fn has_ended(&self, name: &str) -> bool {
        self.is_listing_current
            && self.get_job_state(name).is_none_or(|state| state == ClusterJobState::Ended)
    }

    /// Returns the names of the unfinished jobs in the current reconciliation's listing.
    pub fn iter_active_jobs(&self) -> impl Iterator<Item = &String> {
        let job_names = self.job_statuses.iter().flatten().map(|(name, _)| name);
        job_names.filter(|name| self.is_listing_current && !self.has_ended(name))
    }

    /// Returns the reason if `launch` has ended or failed, and `None` if it is still active.
    pub fn evaluate_launch(
        &mut self,
        launch: &Launch,
        runner_status: RunnerStatus,
        now: DateTime<Utc>,
    ) -> Option<String> {
        let Launch { name, requirements_key, .. } = launch;
        let job_status = self.get_job_status(name);
        let detail =
            job_status.map_or("is not in the cluster", |job_status| &job_status.detail).to_owned();
        let has_expired =
            |expires_at| expires_at <= now && self.is_listing_current && !self.is_queued_now(name);
        let failure = if let Some(mismatch_reason) = &launch.mismatch_reason {
            mismatch_reason.clone()
        } else if launch.has_joined {
            return self.check_launch_finished(launch, runner_status, now).then_some(detail);
        } else if self.has_ended(name)
            && job_status.is_none()
            && self.unconfirmed_launches.contains(name)
        {
            return Some(detail);
        } else if self.has_ended(name) {
            format!("never connected, and {detail}")
        } else if launch.token_expires_at.is_none_or(has_expired) {
            format!("did not connect before its token expired, and {detail}")
        } else {
            return None;
        };
        self.record_failure(requirements_key, &format!("its runner {failure}"), now);
        Some(failure)
    }

    /// Returns true if `launch`, whose runner has joined, is finished. Also clears a backoff that
    /// predates the launch.
    fn check_launch_finished(
        &mut self,
        launch: &Launch,
        runner_status: RunnerStatus,
        now: DateTime<Utc>,
    ) -> bool {
        let Launch { name, requirements_key, created_at, .. } = launch;
        if self.unconfirmed_launches.remove(name)
            || self
                .backoffs
                .get(requirements_key)
                .is_some_and(|backoff| backoff.failed_at < *created_at)
        {
            self.backoffs.remove(requirements_key);
        }
        if runner_status.has_job {
            return self.has_ended(name) && !runner_status.is_connected;
        }
        let idle_since = *self.idle_since.entry(name.clone()).or_insert(now);
        self.has_ended(name) || now - idle_since >= SHUTDOWN_TIMEOUT
    }

    /// Returns true if another launch may start. After a failure, launches start one at a time
    /// until one succeeds.
    pub fn can_start(
        &self,
        requirements_key: &str,
        pending_count: usize,
        now: DateTime<Utc>,
    ) -> bool {
        let can_retry = |backoff: &FailureBackoff| pending_count == 0 && backoff.has_expired(now);
        self.job_statuses.is_ok() && self.backoffs.get(requirements_key).is_none_or(can_retry)
    }

    /// Returns the wait reason for a job if the cluster or the last launch for it has failed.
    pub fn explain_failure(&self, requirements_key: &str, now: DateTime<Utc>) -> Option<String> {
        let name = &self.settings.name;
        if let Err(error) = &self.job_statuses {
            let reason = truncate_message(&error.to_string());
            return Some(format!("the launcher {name} is failing: {reason}"));
        }
        let backoff = self.backoffs.get(requirements_key)?;
        let retry_status = if backoff.has_expired(now) {
            "is retrying".into()
        } else {
            format!("pauses for {}", format_duration(backoff.delay))
        };
        Some(format!("the launcher {name} has failed, and {retry_status}: {}", backoff.reason))
    }

    /// Returns the wait reason for a job. `launch` is the launch that is closest to joining.
    pub fn explain_progress(&self, launch: Option<&String>) -> String {
        let prefix = format!("waiting for the launcher {}", self.settings.name);
        match launch.and_then(|name| self.get_job_status(name)) {
            Some(job_status) => {
                truncate_message(&format!("{prefix}, whose runner {}", job_status.detail))
            }
            None => format!("{prefix} to start a runner"),
        }
    }

    /// Discards the state for everything except `requirements_keys` and `launches`, and marks the
    /// listing as stale.
    pub fn finish_reconciliation(
        &mut self,
        requirements_keys: &HashSet<&String>,
        launches: &HashSet<String>,
    ) {
        self.backoffs.retain(|requirements_key, _| requirements_keys.contains(requirements_key));
        self.idle_since.retain(|name, _| launches.contains(name));
        self.unconfirmed_launches.retain(|name| launches.contains(name));
        self.is_listing_current = false;
    }
}

fn truncate_message(text: &str) -> String {
    text.split_whitespace().join(" ").chars().take(MAX_MESSAGE_LENGTH).collect()
}
