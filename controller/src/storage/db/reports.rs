//! Loads runs in the form that clients and web pages display.

use std::collections::HashMap;

use chrono::DateTime;
use gridci_engine::model::{Cell, CellKind};
use gridci_proto::{Annotation, CellNumber, Job, Run, RunId, Step};
use gridci_report::failure_groups;
use gridci_report::prelude::*;

use super::{Connection, Row, artifacts, cells, findings, read_conclusion, read_json, select};
use crate::storage::Result;

pub(super) const SELECT_RUNS: &str =
    "SELECT cells.*, id, repository, path, workflow, title, event, git_ref, git_commit, actor, created_at,
            is_untimed, is_submitted, is_partial
                    FROM runs JOIN cells ON run = id AND cells.number = 0";

pub(super) fn read_run(row: &Row) -> Result<Run> {
    let root = cells::read_cell(row)?;
    Ok(Run {
        id: row.get("id")?,
        repository: row.get("repository")?,
        workflow: row.get("workflow")?,
        title: row.get("title")?,
        event: row.get("event")?,
        git_ref: row.get("git_ref")?,
        commit: row.get("git_commit")?,
        actor: row.get("actor")?,
        status: root.get_status().into(),
        conclusion: root.conclusion.into(),
        reason: root.reason,
        created_at: row.get("created_at")?,
        finished_at: root.finished_at.map(|time| time.timestamp_millis()),
        attempt: root.attempt,
        started_at: root.queued_at.unwrap_or(row.get("created_at")?).timestamp_millis(),
        omitted_cells: root.state.omitted_cells.into_values().flatten().collect(),
        estimated_finish_at: None,
        path: row.get("path")?,
        failures: Vec::new(),
        is_untimed: row.get("is_untimed")?,
        is_submitted: row.get("is_submitted")?,
        is_partial: row.get("is_partial")?,
        jobs: Vec::new(),
        earlier_attempts: Vec::new(),
    })
}

/// Returns the newest runs whose repository satisfies `is_visible`, without their jobs.
pub fn list_runs(
    db: &Connection,
    before_id: Option<RunId>,
    limit: usize,
    is_visible: impl Fn(&str) -> bool,
) -> Result<Vec<Run>> {
    let sql = format!("{SELECT_RUNS} WHERE id < ?1 AND NOT is_deleted ORDER BY id DESC LIMIT ?2");
    let mut before_id = before_id.and_then(|id| i64::try_from(id.0).ok()).unwrap_or(i64::MAX);
    let (mut runs, mut page_size) = (Vec::new(), limit);
    while runs.len() < limit {
        let page_rows = select(db, &sql, (before_id, page_size), |row| {
            before_id = row.get("id")?;
            is_visible(&row.get::<_, String>("repository")?).then(|| read_run(row)).transpose()
        })?;
        let is_last_page = page_rows.len() < page_size;
        runs.extend(page_rows.into_iter().flatten().take(limit - runs.len()));
        if is_last_page {
            break;
        }
        page_size = page_size.max(1000);
    }
    Ok(runs)
}

pub fn list_cells(db: &Connection, run: RunId) -> Result<Vec<Cell>> {
    cells::list_by_run(db, run)
}

/// Loads the run `id` with all details of every attempt of every cell.
pub fn load_run(db: &Connection, id: RunId) -> Result<Option<Run>> {
    let Some(mut run) = select(db, &format!("{SELECT_RUNS} WHERE id = ?1"), [id], read_run)?.pop()
    else {
        return Ok(None);
    };
    for cell in cells::list_by_run(db, id)? {
        match cell.kind {
            CellKind::Current => run.jobs.push(cell.to_job()),
            CellKind::Superseded if cell.runner.is_some() => {
                run.earlier_attempts.push(cell.to_job())
            }
            _ => {}
        }
    }
    for job in run.jobs.iter_mut().filter(|_| run.is_untimed) {
        job.imported_ms =
            job.compute_run_time(DateTime::UNIX_EPOCH).map(|time| time.num_milliseconds());
        (job.queued_at, job.started_at, job.finished_at, job.runner) = Default::default();
    }
    let mut jobs: HashMap<CellNumber, &mut Job> = run
        .jobs
        .iter_mut()
        .chain(&mut run.earlier_attempts)
        .map(|job| (CellNumber(job.number), job))
        .collect();

    for (cell, mut step) in
        select(db, "SELECT * FROM steps WHERE run = ?1 ORDER BY cell, number", [id], read_step)?
    {
        let Some(job) = jobs.get_mut(&cell) else { continue };
        let summary = std::mem::take(&mut step.summary);
        if !summary.is_empty() && !job.summary.is_empty() && !job.summary.ends_with('\n') {
            job.summary.push('\n');
        }
        job.summary += &summary;
        job.steps.push(step);
    }
    let sql = "SELECT * FROM annotations WHERE run = ?1 ORDER BY cell, report, number";
    for (cell, annotation) in select(db, sql, [id], read_annotation)? {
        jobs.entry(cell).and_modify(|job| job.annotations.push(annotation));
    }
    let read_usage = |row: &Row| Ok((row.get::<_, CellNumber>("cell")?, read_json(row, "usage")?));
    for (cell, usage) in select(db, "SELECT * FROM usage WHERE run = ?1", [id], read_usage)? {
        jobs.entry(cell).and_modify(|job| job.usage = Some(usage));
    }
    for stored_artifact in artifacts::list_for_all_attempts(db, id)? {
        jobs.entry(CellNumber(stored_artifact.artifact.job))
            .and_modify(|job| job.artifacts.push(stored_artifact.artifact));
    }
    for (cell, cell_findings) in findings::list_by_run(db, id)? {
        jobs.entry(cell).and_modify(|job| job.findings = Some(cell_findings));
    }
    if run.jobs.iter().any(|job| !job.causes().is_empty()) {
        run.failures = failure_groups::group_failures(&run, findings::find_base_findings(db, id)?);
    }
    Ok(Some(run))
}

fn read_step(row: &Row) -> Result<(CellNumber, Step)> {
    let step = Step {
        number: row.get("number")?,
        name: row.get("name")?,
        conclusion: read_conclusion(row, "conclusion")?.into(),
        outcome: read_conclusion(row, "outcome")?.into(),
        exit_code: row.get("exit_code")?,
        started_at: row.get("started_at")?,
        finished_at: row.get("finished_at")?,
        log_offset: row.get("log_offset")?,
        summary: row.get("summary")?,
    };
    Ok((row.get("cell")?, step))
}

fn read_annotation(row: &Row) -> Result<(CellNumber, Annotation)> {
    let annotation = Annotation {
        level: row.get("level")?,
        message: row.get("message")?,
        title: row.get("title")?,
        file: row.get("file")?,
        line: row.get("start_line")?,
        end_line: row.get("end_line")?,
        column: row.get("start_column")?,
        end_column: row.get("end_column")?,
    };
    Ok((row.get("cell")?, annotation))
}
