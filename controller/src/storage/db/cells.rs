//! Persists the engine's output, and loads cells.

use gridci_engine::model::Cell;
use gridci_engine::{Output, Write};
use gridci_proto::report::Event;
use gridci_proto::{CellKey, JobEnd, Report, RunId};

use super::{
    Connection, Row, execute, params, read_conclusion, read_enum, read_json, select, serialize_enum,
};
use crate::storage::Result;

pub fn commit_output(db: &Connection, output: &Output) -> Result<()> {
    for (key, cell) in &output.cells {
        match cell {
            Some(cell) => save(db, key.run, cell)?,
            None => execute(
                db,
                "DELETE FROM cells WHERE run = ?1 AND number = ?2",
                (key.run, key.cell),
            )?,
        };
    }
    for write in &output.writes {
        match write {
            Write::Report(report) => save_report(db, report)?,
            Write::AbortSteps(key, now) => {
                let sql = "UPDATE steps SET conclusion = 'cancelled', outcome = 'cancelled', finished_at = ?3
                           WHERE run = ?1 AND cell = ?2 AND conclusion IS NULL";
                execute(db, sql, (key.run, key.cell, now))?;
            }
            Write::DeleteSecrets(run) => clear_secrets(db, *run)?,
            Write::Runner(runner) => super::runners::save(db, runner)?,
        }
    }
    Ok(())
}

pub(super) fn clear_secrets(db: &Connection, run: RunId) -> Result<()> {
    execute(db, "UPDATE run_specs SET secrets = NULL WHERE run = ?1 AND secrets IS NOT NULL", [run])
        .map(drop)
}

pub(super) fn save(db: &Connection, run: RunId, cell: &Cell) -> Result<usize> {
    let sql = "INSERT INTO cells
               VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16, ?17, ?18, ?19, ?20)
               ON CONFLICT (run, number) DO UPDATE
               SET (position, attempt, listing, name, matrix, phase, conclusion, reason, lost, runner,
                    current_step, outputs, queued_at, started_at, finished_at, state, gpus)
                 = (?3, ?4, ?5, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16, ?17, ?18, ?19, ?20)";
    let values = params![
        run,
        cell.number,
        cell.position,
        cell.attempt,
        serialize_enum(cell.kind)?,
        cell.job_id,
        cell.name,
        cell.matrix.to_json(),
        serialize_enum(cell.phase)?,
        cell.conclusion.as_str(),
        cell.reason,
        cell.is_lost,
        cell.runner,
        cell.current_step,
        cell.outputs.to_json(),
        cell.queued_at,
        cell.started_at,
        cell.finished_at,
        serde_json::to_string(&cell.state)?,
        cell.state.gpus.len(),
    ];
    execute(db, sql, values)
}

/// Returns every attempt of every cell of `run`, ordered by position.
pub(super) fn list_by_run(db: &Connection, run: RunId) -> Result<Vec<Cell>> {
    select(db, "SELECT * FROM cells WHERE run = ?1 ORDER BY position, attempt", [run], read_cell)
}

pub(super) fn read_cell(row: &Row) -> Result<Cell> {
    Ok(Cell {
        number: row.get("number")?,
        position: row.get("position")?,
        attempt: row.get("attempt")?,
        kind: read_enum(row, "listing")?,
        job_id: row.get("job_id")?,
        name: row.get("name")?,
        matrix: read_json(row, "matrix")?,
        phase: read_enum(row, "phase")?,
        conclusion: read_conclusion(row, "conclusion")?,
        reason: row.get("reason")?,
        is_lost: row.get("lost")?,
        runner: row.get("runner")?,
        current_step: row.get("current_step")?,
        outputs: read_json(row, "outputs")?,
        queued_at: row.get("queued_at")?,
        started_at: row.get("started_at")?,
        finished_at: row.get("finished_at")?,
        state: read_json(row, "state")?,
    })
}

fn save_report(db: &Connection, report: &Report) -> Result<()> {
    let key = CellKey::from(report.key.unwrap_or_default());
    let CellKey { run, cell } = key;
    if let Some(Event::Step(step)) = &report.event {
        let sql = "INSERT INTO steps VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11)
                   ON CONFLICT (run, cell, number) DO UPDATE
                   SET (name, conclusion, outcome, exit_code, finished_at, summary) = (?4, ?5, ?6, ?7, ?9, ?11)";
        let values = params![
            run,
            cell,
            step.number,
            step.name,
            step.conclusion().as_str(),
            step.outcome().as_str(),
            step.exit_code,
            step.started_at,
            step.finished_at,
            step.log_offset,
            step.summary,
        ];
        execute(db, sql, values)?;
    }
    if let Some(Event::End(JobEnd { usage: Some(usage), .. })) = &report.event {
        let values = (run, cell, serde_json::to_string(usage)?);
        execute(db, "INSERT INTO usage VALUES (?1, ?2, ?3) ON CONFLICT DO NOTHING", values)?;
    }
    if let Some(Event::End(job_end)) = &report.event
        && !job_end.is_lost
    {
        super::findings::save(db, key, job_end)?;
    }
    for (number, annotation) in report.annotations.iter().enumerate() {
        let values = params![
            run,
            cell,
            report.number,
            number,
            annotation.level,
            annotation.message,
            annotation.title,
            annotation.file,
            annotation.line,
            annotation.end_line,
            annotation.column,
            annotation.end_column,
        ];
        execute(
            db,
            "INSERT INTO annotations VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12)",
            values,
        )?;
    }
    Ok(())
}
