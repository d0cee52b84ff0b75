//! Loads the job durations and failures of a workflow's previous runs. The history of a run from
//! GitHub excludes submitted runs.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use chrono::TimeDelta;
use gridci_engine::history::{CellIdentity, History};
use gridci_engine::model::Spec;
use gridci_engine::submission::ValidatedRun;
use itertools::Itertools;

use super::{Connection, Row, select};
use crate::storage::Result;

/// Caches each workflow's job durations, for loading many runs in one transaction.
#[derive(Default)]
pub struct HistoryCache(HashMap<(String, String, bool), History>);

impl HistoryCache {
    pub fn load_history(&mut self, db: &Connection, spec: &Spec) -> Result<History> {
        let (repository, path) = (&spec.source.repository, &spec.workflows[0].0);
        let should_include_submitted = !spec.source.is_published;
        let history =
            match self.0.entry((repository.clone(), path.clone(), should_include_submitted)) {
                Entry::Occupied(occupied_entry) => occupied_entry.into_mut(),
                Entry::Vacant(vacant_entry) => vacant_entry.insert(History::new(
                    list_durations(db, repository, path, should_include_submitted)?,
                    HashSet::new(),
                )),
            };
        let failed_cells = list_failed_cells(
            db,
            repository,
            path,
            &spec.github.get("ref").to_text(),
            should_include_submitted,
        )?;
        Ok(history.clone().with_failed_cells(failed_cells))
    }
}

/// Adds the workflow's history to `run`. Call it before the run is submitted, so that the query
/// does not delay job dispatch.
pub fn attach_history(db: &Connection, mut run: ValidatedRun) -> Result<ValidatedRun> {
    run.history = HistoryCache::default().load_history(db, &run.spec)?;
    Ok(run)
}

fn read_identity(row: &Row) -> Result<CellIdentity> {
    Ok(CellIdentity { job_id: row.get(0)?, name: row.get(1)?, matrix: row.get(2)? })
}

fn list_durations(
    db: &Connection,
    repository: &str,
    path: &str,
    should_include_submitted: bool,
) -> Result<Vec<(CellIdentity, TimeDelta)>> {
    // Only the newest unfinished runs are included, because a long queue would otherwise be scanned
    // cell by cell.
    let sql = "SELECT job_id, name, matrix, finished_at - started_at FROM cells
               WHERE run IN (SELECT id FROM runs WHERE repository = ?1 AND path = ?2 AND (?3 OR NOT is_submitted) AND CASE
                                 WHEN runs.number + 8 <= (SELECT MAX(number) FROM runs WHERE repository = ?1 AND path = ?2)
                                  AND id IN (SELECT run FROM cells WHERE number = 0 AND phase <> 'done') THEN FALSE
                                 ELSE EXISTS (SELECT 1 FROM cells WHERE run = id AND conclusion = 'success' AND runner IS NOT NULL) END
                             ORDER BY runs.number DESC LIMIT 8)
                 AND conclusion = 'success' AND runner IS NOT NULL
               ORDER BY run DESC LIMIT 20000";
    select(db, sql, (repository, path, should_include_submitted), |row| {
        Ok((read_identity(row)?, row.get::<_, TimeDelta>(3)?.max(TimeDelta::zero())))
    })
}

fn list_failed_cells(
    db: &Connection,
    repository: &str,
    path: &str,
    git_ref: &str,
    should_include_submitted: bool,
) -> Result<HashSet<CellIdentity>> {
    // Read three runs, because a run cancelled by a newer push may have completed few of its cells.
    let sql = "SELECT job_id, name, matrix, conclusion = 'failure' FROM cells
               WHERE run IN (SELECT id FROM runs WHERE repository = ?1 AND path = ?2 AND git_ref = ?3 AND (?4 OR NOT is_submitted) ORDER BY id DESC LIMIT 3)
                 AND conclusion IN ('success', 'failure') AND runner IS NOT NULL AND NOT lost
               ORDER BY run DESC, number DESC LIMIT 20000";
    let results = select(db, sql, (repository, path, git_ref, should_include_submitted), |row| {
        Ok((read_identity(row)?, row.get::<_, bool>(3)?))
    })?;
    let latest_results = results.into_iter().unique_by(|(identity, _)| identity.clone());
    Ok(latest_results.filter_map(|(identity, has_failed)| has_failed.then_some(identity)).collect())
}
