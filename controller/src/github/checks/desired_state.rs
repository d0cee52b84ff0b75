//! Computes the desired state of each check of a trigger.

use std::collections::HashMap;
use std::sync::Arc;

use gridci_common::compute_sha256;
use gridci_proto::{Conclusion, Job, Run, decode_timestamp};
use gridci_report::prelude::*;
use serde_json::json;

use super::annotations::build_job_annotations;
use super::markdown::{escape_markdown, truncate_text};
use super::model::{CheckAction, CheckConclusion, CheckStatus, DesiredCheck, SUMMARY_SLOT};
use super::summary;
use crate::github::settings::Settings;
use crate::storage::db::github::checks::SentCheck;
use crate::storage::db::github::triggers::Trigger;

/// Limits a job to four writes of 50 annotations each.
const MAX_ANNOTATIONS: usize = 200;
const MAX_NAME_BYTES: usize = 200;

pub struct DesiredCheckBuilder {
    pub settings: Arc<Settings>,
    pub public_url: Option<String>,
    /// If false, the checks are commit statuses, which have only a state and a description.
    pub has_check_runs: bool,
}

impl DesiredCheckBuilder {
    /// Returns the checks of `trigger`. `sent_checks` is keyed by slot.
    pub(super) fn build_checks(
        &self,
        trigger: &Trigger,
        run: Option<&Run>,
        sent_checks: &HashMap<String, SentCheck>,
    ) -> Vec<DesiredCheck> {
        let mut checks = Vec::new();
        match run {
            Some(run) => {
                let url = self.public_url.as_ref().map(|url| format!("{url}/runs/{}", run.id));
                checks.push(build_summary_check(trigger, run, url.as_deref()));
                checks.extend(self.build_job_checks(run, url.as_deref()));
                checks.extend(build_removed_job_checks(run, sent_checks));
            }
            None => checks.extend(build_standalone_check(trigger)),
        }
        for check in &mut checks {
            check.annotations.truncate(if self.has_check_runs { MAX_ANNOTATIONS } else { 0 });
            check.digest = self.compute_digest(check);
        }
        checks
    }

    fn build_job_checks(&self, run: &Run, url: Option<&str>) -> Vec<DesiredCheck> {
        let mut checks = Vec::new();
        let mut name_counts = HashMap::<&str, u32>::new();
        for job in &run.jobs {
            // Truncated names can collide, and GitHub shows only one check per name.
            let count = *name_counts.entry(&job.name).and_modify(|count| *count += 1).or_insert(1);
            let suffix = if count > 1 { format!(" #{count}") } else { String::new() };
            // A job that is still blocked on `needs` gets no check: it may expand into other cells,
            // or none.
            if job.queued_at.is_some() || job.finished_at.is_some() || job.awaits_approval {
                let name = if self.settings.is_shadow_mode {
                    self.settings.format_check_name(&job.name)
                } else {
                    job.name.clone()
                };
                let name = truncate_text(&name, MAX_NAME_BYTES) + &suffix;
                checks.push(build_job_check(name, run, job, url));
            }
        }
        checks
    }

    /// The digest is stored, so a change of its input makes every open check be sent again.
    fn compute_digest(&self, check: &DesiredCheck) -> String {
        let fields = json!([
            check.attempt,
            check.status.as_str(),
            check.status.conclusion().map(CheckConclusion::as_str),
            check.title,
            self.has_check_runs.then_some(&check.summary),
        ]);
        compute_sha256(fields.to_string().as_bytes())
    }
}

fn build_standalone_check(trigger: &Trigger) -> Option<DesiredCheck> {
    let check = trigger.details.standalone_check.clone()?;
    Some(DesiredCheck {
        slot: SUMMARY_SLOT.into(),
        name: trigger.name.clone(),
        status: CheckStatus::Completed(CheckConclusion::from_name(&check.conclusion)?),
        title: check.title,
        summary: check.summary,
        annotations: check.annotations,
        actions: Vec::from_iter(check.is_approval_request.then_some(CheckAction::Approve)),
        ..DesiredCheck::default()
    })
}

fn build_summary_check(trigger: &Trigger, run: &Run, url: Option<&str>) -> DesiredCheck {
    let has_failures = run
        .jobs
        .iter()
        .any(|job| matches!(job.conclusion(), Conclusion::Failure | Conclusion::Cancelled));
    DesiredCheck {
        slot: SUMMARY_SLOT.into(),
        name: trigger.name.clone(),
        attempt: run.attempt,
        status: CheckStatus::new(run.status(), run.conclusion()),
        title: summary::render_run_title(run),
        summary: summary::render_run_summary(run, url),
        url: url.map(str::to_owned),
        started_at: Some(decode_timestamp(run.started_at)),
        finished_at: run.finished_at.map(decode_timestamp),
        actions: match has_failures {
            true => vec![CheckAction::RerunFailed, CheckAction::RerunAll],
            false => vec![CheckAction::RerunAll],
        },
        ..DesiredCheck::default()
    }
}

fn build_job_check(name: String, run: &Run, job: &Job, url: Option<&str>) -> DesiredCheck {
    let (status, action) = if job.awaits_approval {
        // GitHub shows actions only on a completed check.
        (CheckStatus::Completed(CheckConclusion::ActionRequired), CheckAction::Approve)
    } else {
        (CheckStatus::new(job.status(), job.conclusion()), CheckAction::RerunJob)
    };
    DesiredCheck {
        slot: job.position.clone(),
        name,
        attempt: job.attempt,
        status,
        title: summary::render_job_title(job),
        summary: summary::render_job_summary(run, job, url),
        url: url.map(|url| format!("{url}/{}", job.format_page_path())),
        started_at: job.started_at.map(decode_timestamp),
        finished_at: job.finished_at.map(decode_timestamp),
        annotations: job.finished_at.map(|_| build_job_annotations(job)).unwrap_or_default(),
        actions: vec![action],
        ..DesiredCheck::default()
    }
}

/// Completes the checks of jobs that a finished `run` had only in an earlier attempt.
fn build_removed_job_checks(
    run: &Run,
    sent_checks: &HashMap<String, SentCheck>,
) -> impl Iterator<Item = DesiredCheck> {
    const TITLE: &str = "A later attempt of the run no longer has this job";
    let is_removed = |(slot, sent_check): &(&String, &SentCheck)| {
        run.finished_at.is_some()
            && !sent_check.is_completed()
            && *slot != SUMMARY_SLOT
            && !run.jobs.iter().any(|job| job.position == **slot)
    };
    sent_checks.iter().filter(is_removed).map(|(slot, sent_check)| DesiredCheck {
        slot: slot.clone(),
        name: sent_check.name.clone(),
        attempt: sent_check.attempt,
        status: CheckStatus::Completed(CheckConclusion::Cancelled),
        title: TITLE.into(),
        summary: escape_markdown(TITLE),
        ..DesiredCheck::default()
    })
}
