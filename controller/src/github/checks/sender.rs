//! Sends one write to a check run or a commit status.
//!
//! Creating a check and adding annotations are not idempotent. Each write is therefore stored as
//! unconfirmed before it is sent. If no response arrives, the check's state is read back from
//! GitHub.

use std::sync::Arc;

use chrono::{DateTime, SecondsFormat, Utc};
use octocrab::models::StatusState;

use super::markdown::truncate_text;
use super::model::{CheckConclusion, DesiredCheck, SUMMARY_SLOT, format_external_id};
use super::rate_limiter::WriteRateLimiter;
use crate::github::client::check_runs::{self, CheckRunOutput, CheckRunRequest};
use crate::github::client::{ApiError, CommitStatus, RepositoryClient};
use crate::github::clock::Clock;
use crate::github::error::Result;
use crate::github::repositories::Repository;
use crate::storage::Storage;
use crate::storage::db::github::checks::{self, SentCheck};
use crate::storage::db::github::triggers::{self, Trigger};
use crate::storage::writer::Writer;

const MAX_ANNOTATIONS_PER_WRITE: usize = 50;
const MAX_TITLE_BYTES: usize = 255;
const MAX_SUMMARY_BYTES: usize = 65_535;
const MAX_DESCRIPTION_BYTES: usize = 140;

pub struct CheckSender {
    /// If false, the checks are sent as commit statuses.
    pub has_check_runs: bool,
    pub storage: Arc<Storage>,
    pub writer: Writer,
    pub clock: Clock,
}

/// A check whose last sent state differs from its desired state.
pub(super) struct PendingWrite {
    pub desired_check: DesiredCheck,
    pub sent_check: SentCheck,
}

impl CheckSender {
    /// Sends one request that brings the check closer to its desired state, and stores the result.
    pub(super) async fn send_check(
        &self,
        repository: &Repository,
        trigger: &Trigger,
        write: &mut PendingWrite,
        limiter: &mut WriteRateLimiter,
    ) -> Result<()> {
        let client = &repository.client;
        let result = match (write.sent_check.is_unconfirmed, self.has_check_runs) {
            (false, _) => self.write_check(repository, trigger, write, limiter).await,
            (true, true) => write.confirm_check_run(client, trigger).await.map_err(Into::into),
            (true, false) => write.confirm_status(client, trigger).await.map_err(Into::into),
        };
        match result {
            Err(error) if error.is_permanent() => {
                let (name, repository) = (&write.desired_check.name, &trigger.repository);
                tracing::error!("the check '{name}' of {repository} is discarded: {error}");
                write.mark_as_sent();
            }
            result => result?,
        }
        let (trigger_id, slot, sent_check) =
            (trigger.id, write.desired_check.slot.clone(), write.sent_check.clone());
        let update = self
            .writer
            .call(move |transaction| checks::save(transaction.db, trigger_id, &slot, &sent_check));
        Ok(update.await?)
    }

    async fn write_check(
        &self,
        repository: &Repository,
        trigger: &Trigger,
        write: &mut PendingWrite,
        limiter: &mut WriteRateLimiter,
    ) -> Result<()> {
        write.start_new_generation_if_needed();
        if write.sent_check.id.is_none() {
            let Some(name) = self.choose_check_name(trigger, write).await? else {
                write.mark_as_sent();
                return Ok(());
            };
            write.sent_check.name = name;
        }
        // Gets the token first, so that an outage does not consume the rate limit.
        repository.client.get_token().await?;
        let now = (self.clock)();
        write.sent_check.is_unconfirmed = true;
        (write.sent_check.attempt, write.sent_check.written_at) =
            (write.desired_check.attempt, now);
        let (trigger_id, account) = (trigger.id, repository.account);
        let (slot, sent_check) = (write.desired_check.slot.clone(), write.sent_check.clone());
        let update = self.writer.call(move |transaction| {
            checks::record_write(transaction.db, account, now)?;
            checks::save(transaction.db, trigger_id, &slot, &sent_check)
        });
        update.await?;
        limiter.record_write(now);

        let check_run_id = if self.has_check_runs {
            let request = write.build_check_run(trigger);
            check_runs::write_check_run(&repository.client, write.sent_check.id, &request).await?.id
        } else {
            repository.client.create_status(&trigger.sha, write.build_status()).await?;
            None
        };
        write.record_success(check_run_id);
        Ok(())
    }

    /// Returns the name for a new check, or `None` if a newer trigger supersedes `trigger`. GitHub
    /// shows only the latest check with each name, so the new check would hide the newer trigger's.
    async fn choose_check_name(
        &self,
        trigger: &Trigger,
        write: &PendingWrite,
    ) -> Result<Option<String>> {
        let (trigger, is_summary) = (trigger.clone(), write.desired_check.slot == SUMMARY_SLOT);
        let (name, previous_name) =
            (write.desired_check.name.clone(), write.sent_check.name.clone());
        let query = self.storage.read(move |db| {
            let latest_triggers = triggers::list_by_commit(db, &trigger.repository, &trigger.sha)?;
            Ok(if !latest_triggers.iter().any(|latest_trigger| latest_trigger.id == trigger.id) {
                None
            } else if !previous_name.is_empty() {
                Some(previous_name)
            } else if !is_summary && checks::is_name_in_use(db, &trigger, &name)? {
                let (_, workflow) = trigger.name.split_once(" / ").unwrap_or_default();
                Some(format!("{name} [{workflow}]"))
            } else {
                Some(name)
            })
        });
        Ok(query.await?)
    }
}

impl PendingWrite {
    pub fn is_pending(&self) -> bool {
        self.desired_check.needs_update(&self.sent_check)
    }

    /// Replaces a completed check with a new one for a re-run, because GitHub cannot reopen it.
    fn start_new_generation_if_needed(&mut self) {
        let Self { desired_check, sent_check } = self;
        if sent_check.is_completed()
            && (desired_check.status.conclusion().is_none()
                || desired_check.attempt != sent_check.attempt)
        {
            let (name, generation) = (sent_check.name.clone(), sent_check.generation + 1);
            *sent_check = SentCheck { name, generation, ..SentCheck::default() };
        }
    }

    fn record_success(&mut self, check_run_id: Option<u64>) {
        let Self { desired_check, sent_check } = self;
        sent_check.id = check_run_id;
        sent_check.annotation_count = desired_check
            .annotations
            .len()
            .min(sent_check.annotation_count + MAX_ANNOTATIONS_PER_WRITE);
        sent_check.digest = desired_check.digest.clone();
        sent_check.status = desired_check.status.as_str().into();
        sent_check.is_unconfirmed = false;
    }

    /// Marks the desired state as sent without sending it.
    fn mark_as_sent(&mut self) {
        self.sent_check.digest = self.desired_check.digest.clone();
        self.sent_check.annotation_count = self.desired_check.annotations.len();
        self.sent_check.is_unconfirmed = false;
    }

    /// Reads the check run back after an unconfirmed write. The check is then sent again, without
    /// the annotations that GitHub already has.
    async fn confirm_check_run(
        &mut self,
        client: &RepositoryClient,
        trigger: &Trigger,
    ) -> Result<(), ApiError> {
        let sent_check = &mut self.sent_check;
        let external_id = format_external_id(trigger, &self.desired_check.slot, sent_check);
        let check_run =
            check_runs::find_check_run(client, &trigger.sha, &sent_check.name, &external_id);
        let check_run = check_run.await?.unwrap_or_default();
        sent_check.id = check_run.id;
        sent_check.annotation_count = check_run.count_annotations();
        sent_check.digest.clear();
        sent_check.status = check_run.status.unwrap_or_default();
        sent_check.is_unconfirmed = false;
        Ok(())
    }

    /// Reads the commit status back after an unconfirmed write.
    async fn confirm_status(
        &mut self,
        client: &RepositoryClient,
        trigger: &Trigger,
    ) -> Result<(), ApiError> {
        let CommitStatus { context, state, description, .. } = self.build_status();
        let statuses = client.list_statuses(&trigger.sha).await?;
        let is_delivered = statuses
            .into_iter()
            .find(|status| status.context == context)
            .is_some_and(|status| status.state == state && status.description == description);
        (self.sent_check.digest, self.sent_check.status) = match is_delivered {
            true => (self.desired_check.digest.clone(), self.desired_check.status.as_str().into()),
            false => Default::default(),
        };
        self.sent_check.is_unconfirmed = false;
        Ok(())
    }

    fn build_check_run<'a>(&'a self, trigger: &'a Trigger) -> CheckRunRequest<'a> {
        let Self { desired_check, sent_check } = self;
        let format_time = |time: DateTime<Utc>| time.to_rfc3339_opts(SecondsFormat::Secs, true);
        let new_annotations = desired_check.annotations.iter().skip(sent_check.annotation_count);
        CheckRunRequest {
            name: &sent_check.name,
            head_sha: sent_check.id.is_none().then_some(&trigger.sha),
            external_id: format_external_id(trigger, &desired_check.slot, sent_check),
            status: desired_check.status.as_str(),
            conclusion: desired_check.status.conclusion().map(CheckConclusion::as_str),
            details_url: desired_check.url.as_deref(),
            started_at: desired_check.started_at.map(format_time),
            completed_at: desired_check.finished_at.map(format_time),
            output: CheckRunOutput {
                title: truncate_text(&desired_check.title, MAX_TITLE_BYTES),
                summary: truncate_text(&desired_check.summary, MAX_SUMMARY_BYTES),
                annotations: new_annotations.take(MAX_ANNOTATIONS_PER_WRITE).collect(),
            },
            actions: desired_check.actions.iter().map(|action| action.to_button()).collect(),
        }
    }

    fn build_status(&self) -> CommitStatus {
        // GitHub rejects a status that contains a 4-byte UTF-8 character, such as most emoji.
        let [context, title] = [&self.sent_check.name, &self.desired_check.title]
            .map(|text| text.replace(|character| character > '\u{FFFF}', ""));
        CommitStatus {
            context: context.trim().to_owned(),
            state: Some(match self.desired_check.status.conclusion() {
                None | Some(CheckConclusion::ActionRequired) => StatusState::Pending,
                Some(CheckConclusion::Success | CheckConclusion::Skipped) => StatusState::Success,
                Some(CheckConclusion::Failure) => StatusState::Failure,
                Some(CheckConclusion::Cancelled) => StatusState::Error,
            }),
            description: Some(truncate_text(title.trim(), MAX_DESCRIPTION_BYTES)),
            target_url: self.desired_check.url.clone(),
        }
    }
}
