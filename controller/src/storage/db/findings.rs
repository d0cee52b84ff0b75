//! Stores the findings from each job's log and test reports, and compares them with those of other
//! runs.

use gridci_diagnosis::junit::TestSummary;
use gridci_diagnosis::{Diagnosis, Key};
use gridci_proto::{CellKey, CellNumber, Findings, JobEnd, RunId, Tests};
use gridci_report::conversion::{convert_diagnosis, convert_test_summary, convert_warning};
use itertools::Itertools;

use super::{Connection, execute, read_json, select};
use crate::storage::Result;

const MAX_NEW_WARNINGS: usize = 20;

/// Selects the latest runs of the same workflow on the base branch of run `?1`. These are runs from
/// GitHub; if there are none and `?1` is a submitted run, they are its actor's complete
/// submissions.
const BASE_RUNS_SQL: &str = "SELECT base.id FROM runs AS current_run JOIN runs AS base
    ON (base.repository, base.path, base.git_ref) = (current_run.repository, current_run.path, current_run.base_ref)
    WHERE current_run.id = ?1 AND NOT base.is_deleted AND (base.is_published OR (
        current_run.is_submitted AND base.is_submitted AND NOT base.is_partial AND base.actor = current_run.actor AND NOT EXISTS (
            SELECT 1 FROM runs WHERE is_published AND (repository, path, git_ref) = (current_run.repository, current_run.path, current_run.base_ref))))
      AND NOT EXISTS (SELECT 1 FROM deleted_logs WHERE run = base.id)
    ORDER BY base.id DESC LIMIT 5";

pub(super) fn save(db: &Connection, key: CellKey, job_end: &JobEnd) -> Result<()> {
    let diagnosis: Diagnosis = serde_json::from_str(&job_end.diagnosis_json).unwrap_or_default();
    let test_summary: Option<TestSummary> =
        serde_json::from_str(&job_end.tests_json).unwrap_or_default();
    if diagnosis == Diagnosis::default() && test_summary.is_none() {
        return Ok(());
    }
    let mut findings = convert_diagnosis(&diagnosis);
    if diagnosis.warning_count > 0
        && let Some(base_keys) = find_base_warning_keys(db, key)?
    {
        let new_warnings = diagnosis.find_new_warnings(base_keys);
        (findings.new_warning_count, findings.new_warnings) = (
            Some(new_warnings.len() as u32),
            new_warnings.into_iter().take(MAX_NEW_WARNINGS).map(convert_warning).collect(),
        );
    }
    if let Some(test_summary) = &test_summary {
        let other_summaries = list_commit_test_summaries(db, key)?;
        let flaky_tests = other_summaries
            .iter()
            .flat_map(|other_summary| test_summary.find_flaky_tests(other_summary))
            .chain(&test_summary.flaky_tests)
            .map(|test| test.name.clone());
        findings.tests = Some(Tests {
            flaky_tests: flaky_tests.unique().collect(),
            ..convert_test_summary(test_summary)
        });
    }
    // Store no keys if the list is truncated, because later runs would report the omitted warnings
    // as new.
    let warning_keys = (!diagnosis.has_omitted_warnings)
        .then(|| diagnosis.distinct_warnings.iter().map(|warning| warning.key).collect_vec());
    let values = (
        key.run,
        key.cell,
        serde_json::to_string(&findings)?,
        serde_json::to_string(&warning_keys)?,
        serde_json::to_string(&test_summary)?,
    );
    execute(db, "INSERT INTO findings VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO NOTHING", values)
        .map(drop)
}

/// Returns the warning keys of the same cell's last successful attempt on the base branch. A failed
/// attempt may have stopped before some warnings.
fn find_base_warning_keys(db: &Connection, key: CellKey) -> Result<Option<Vec<Key>>> {
    let sql = format!(
        "SELECT COALESCE(warning_keys, '[]') AS base_keys FROM cells LEFT JOIN findings ON (findings.run, cell) = (cells.run, number)
         WHERE cells.run IN ({BASE_RUNS_SQL}) AND conclusion = 'success' AND (job_id, name, matrix) = (SELECT job_id, name, matrix FROM cells WHERE run = ?1 AND number = ?2)
         ORDER BY cells.run DESC, number DESC LIMIT 1"
    );
    Ok(select(db, &sql, (key.run, key.cell), |row| read_json(row, "base_keys"))?.pop().flatten())
}

/// Returns the test summaries of the same cell's other attempts, in any run of the commit.
/// Submitted runs are not compared with runs from GitHub.
fn list_commit_test_summaries(db: &Connection, key: CellKey) -> Result<Vec<TestSummary>> {
    let sql = "SELECT tests FROM findings JOIN cells ON (findings.run, cell) = (cells.run, number)
               WHERE findings.run IN (SELECT id FROM runs WHERE (git_commit, repository, path, is_submitted) = (SELECT git_commit, repository, path, is_submitted FROM runs WHERE id = ?1))
                 AND (job_id, name, matrix) = (SELECT job_id, name, matrix FROM cells WHERE run = ?1 AND number = ?2) AND tests <> 'null'
               ORDER BY findings.run DESC, cell DESC LIMIT 5";
    select(db, sql, (key.run, key.cell), |row| read_json(row, "tests"))
}

/// Returns `(cell_number, findings)` for each cell of `run` that has findings.
pub(super) fn list_by_run(db: &Connection, run: RunId) -> Result<Vec<(CellNumber, Findings)>> {
    select(db, "SELECT cell, findings FROM findings WHERE run = ?1", [run], |row| {
        Ok((row.get("cell")?, read_json(row, "findings")?))
    })
}

/// Returns the id of the last successful or failed run on the base branch, and the findings of its
/// failed cells.
pub(super) fn find_base_findings(
    db: &Connection,
    run: RunId,
) -> Result<Option<(RunId, Vec<Findings>)>> {
    let sql = format!(
        "SELECT run FROM cells WHERE run IN ({BASE_RUNS_SQL}) AND number = 0 AND conclusion IN ('success', 'failure') ORDER BY run DESC LIMIT 1"
    );
    let Some(base_run) = select(db, &sql, [run], |row| row.get(0))?.pop() else { return Ok(None) };
    let sql =
        "SELECT findings FROM findings JOIN cells ON (findings.run, cell) = (cells.run, number)
               WHERE cells.run = ?1 AND listing = 'shown' AND conclusion <> 'success'";
    Ok(Some((base_run, select(db, sql, [base_run], |row| read_json(row, "findings"))?)))
}
