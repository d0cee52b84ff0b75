//! Starts a run for each workflow that matches a trigger event, or creates a check that reports why
//! the workflow did not start.

use std::sync::Arc;

use gridci_lang::workflow::{EventAttributes, Mismatch};
use gridci_lang::{Bundle, Lookup};
use gridci_proto::RunId;
use tokio::sync::Notify;

use super::kind::EventKind;
use super::run_builder::{Outcome, RunBuilder};
use super::trigger_event::TriggerEvent;
use crate::github::checks::{CheckConclusion, standalone};
use crate::github::error::Result;
use crate::github::mirror::Mirror;
use crate::github::settings::Settings;
use crate::storage::db::github::triggers::{self, Trigger, TriggerDetails};
use crate::storage::db::{Connection, runs};
use crate::storage::writer::Writer;
use crate::storage::{SERVE_OWNER, Storage, StorageError};

const SKIP_MARKERS: [&str; 5] =
    ["[skip ci]", "[ci skip]", "[no ci]", "[skip actions]", "[actions skip]"];

pub struct RunStarter {
    pub builder: RunBuilder,
    pub settings: Arc<Settings>,
    pub storage: Arc<Storage>,
    pub writer: Writer,
    pub trigger_signal: Arc<Notify>,
}

impl RunStarter {
    /// Starts the runs for `event`. Repeated calls for the same event start no duplicates.
    pub(super) async fn start_runs(&self, mirror: &Mirror, event: &TriggerEvent) -> Result<()> {
        let outcomes = self.evaluate_workflows(mirror, event).await?;
        self.store_outcomes(mirror, event, outcomes).await.map(drop)
    }

    /// Returns the file name and the outcome of each workflow that matches `event`.
    pub(super) async fn evaluate_workflows(
        &self,
        mirror: &Mirror,
        event: &TriggerEvent,
    ) -> Result<Vec<(String, Outcome)>> {
        let (kind, target_workflow) = (event.kind(), event.get_target_workflow());
        let is_code_change = matches!(kind, EventKind::Push | EventKind::PullRequest);
        let is_skipped = is_code_change
            && has_skip_marker(&mirror.read_commit_message(event.get_check_commit()).await?);
        let mut changed_files = None;
        let mut outcomes = Vec::new();
        for (name, source) in mirror.read_workflows(&event.commit, &self.settings).await? {
            if target_workflow.is_some_and(|target_workflow| target_workflow != name) {
                continue;
            }
            let path = format!("{}/{name}", self.settings.get_workflows_directory());
            let text = source.as_deref().unwrap_or_default();
            let bundle = Bundle::load(&path, text, &mut |_| Lookup::Skipped);
            let triggers = &bundle.get_root_file().workflow.triggers;
            if let Some(changes) = &event.changes
                && changed_files.is_none()
                && triggers.has_path_filter(&event.name)
            {
                changed_files = Some(mirror.list_changed_files(changes).await);
            }
            let attributes = EventAttributes {
                event: &event.name,
                action: event.get_payload_string("/action"),
                branch: event.branch.as_deref(),
                tag: event.tag.as_deref(),
                changed_files: changed_files.as_ref().and_then(Option::as_deref),
                workflow: event.get_payload_string("/workflow_run/name"),
            };
            // A workflow without a valid `on` could apply to any event, so its error must be
            // reported.
            let is_invalid = triggers.is_empty() && (is_code_change || target_workflow.is_some());
            let outcome = match (triggers.match_event(&attributes), source) {
                (Err(Mismatch::Event | Mismatch::Ref), _) if !is_invalid => continue,
                (Err(Mismatch::Paths), _) => standalone::build_path_mismatch_check().into(),
                _ if is_skipped => {
                    standalone::build_skip_marker_check(kind == EventKind::PullRequest).into()
                }
                _ if event.has_conflicts => standalone::build_conflict_check().into(),
                (_, Err(error)) => {
                    let reason = format!("cannot read {path}: {error}");
                    standalone::build_start_failure_check(&reason).into()
                }
                (_, Ok(source)) => self.builder.build_run(mirror, event, &path, &source).await?,
            };
            outcomes.push((name, outcome));
        }
        Ok(outcomes)
    }

    /// Stores a trigger for each new outcome and submits its run. Returns the IDs of the new runs.
    pub(super) async fn store_outcomes(
        &self,
        mirror: &Mirror,
        event: &TriggerEvent,
        outcomes: Vec<(String, Outcome)>,
    ) -> Result<Vec<RunId>> {
        // A merge queue requires the same check names as its pull requests.
        let suffix = match event.kind() {
            EventKind::PullRequest | EventKind::MergeGroup => String::new(),
            _ => format!(" ({})", event.name),
        };
        let base_trigger = Trigger {
            repository: mirror.repository.key.clone(),
            event_key: format!("{} {}", event.name, event.key),
            sha: event.get_check_commit().clone(),
            details: TriggerDetails {
                standalone_check: None,
                workflow_run: event.build_workflow_run_fields(),
            },
            ..Trigger::default()
        };
        let (settings, storage) = (self.settings.clone(), self.storage.clone());
        let run_ids = self.writer.call(move |transaction| {
            let (db, now) = (transaction.db, transaction.now);
            let mut new_runs = Vec::new();
            for (file_name, outcome) in outcomes {
                let name = settings.format_check_name(&file_name) + &suffix;
                let mut trigger = Trigger { name, ..base_trigger.clone() };
                if triggers::exists(db, &trigger)? {
                    continue;
                }
                match outcome {
                    Outcome::Run(mut run) => {
                        let run_id =
                            runs::store_run(db, &storage.keys, SERVE_OWNER, &mut run, now)?;
                        trigger.run = Some(run_id);
                        new_runs.push((run_id, run));
                    }
                    // `skipped` satisfies a required check, so it must not replace an existing
                    // result.
                    Outcome::StandaloneCheck(check)
                        if check.conclusion == CheckConclusion::Skipped.as_str()
                            && has_existing_result(db, &trigger)? =>
                    {
                        continue;
                    }
                    Outcome::StandaloneCheck(check) => {
                        trigger.details.standalone_check = Some(check)
                    }
                }
                triggers::insert(db, &trigger)?;
            }
            // The engine cannot roll back, so it is modified only after all statements succeeded.
            let run_ids = new_runs.iter().map(|(run_id, _)| *run_id).collect();
            for (run_id, run) in new_runs {
                run.submit(run_id, &mut transaction.engine);
            }
            Ok(run_ids)
        });
        let run_ids = run_ids.await?;
        self.trigger_signal.notify_one();
        Ok(run_ids)
    }
}

/// Returns true if the commit of `trigger` already has a trigger with the same check name.
fn has_existing_result(db: &Connection, trigger: &Trigger) -> Result<bool, StorageError> {
    let commit_triggers = triggers::list_by_commit(db, &trigger.repository, &trigger.sha)?;
    Ok(commit_triggers.iter().any(|existing_trigger| existing_trigger.name == trigger.name))
}

fn has_skip_marker(message: &str) -> bool {
    let message = message.to_lowercase();
    let trailer =
        message.trim_end().rsplit_once('\n').map(|(_, last_line)| last_line.replace(' ', ""));
    SKIP_MARKERS.iter().any(|marker| message.contains(marker))
        || trailer.is_some_and(|last_line| last_line == "skip-checks:true")
}
