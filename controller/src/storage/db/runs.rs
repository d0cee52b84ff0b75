//! Inserts, loads and queries runs.

use anyhow::Context;
use chrono::{DateTime, Utc};
use gridci_engine::StoredRun;
use gridci_engine::model::{RunSecrets, Spec};
use gridci_engine::submission::ValidatedRun;
use gridci_proto::{RunId, Source};

use super::{
    Connection, Row, audit, cells, execute, history, metadata, params, query_scalar, read_json,
    select,
};
use crate::storage::Result;
use crate::storage::keys::Keys;

/// The owner of an imported run, which no gridci process has executed.
pub const IMPORT_OWNER: &str = "import";

/// Returns the id of the next run, and its run number within the workflow of `spec`.
pub fn get_next_id_and_number(db: &Connection, spec: &Spec) -> Result<(RunId, u64)> {
    let number_sql =
        "SELECT COALESCE(MAX(number), 0) + 1 FROM runs WHERE repository = ?1 AND path = ?2";
    Ok((
        get_next_id(db)?,
        query_scalar(db, number_sql, (&spec.source.repository, &spec.workflows[0].0))?,
    ))
}

pub fn get_next_id(db: &Connection) -> Result<RunId> {
    let min_id = metadata::get(db, metadata::MIN_RUN_ID)?.map_or(Ok(1), |id| id.parse())?;
    Ok(RunId(query_scalar(db, "SELECT COALESCE(MAX(id), 0) + 1 FROM runs", [])?.max(min_id)))
}

pub struct NewRun<'a> {
    pub id: RunId,
    pub number: u64,
    pub title: &'a str,
    pub owner: &'a str,
    pub spec: &'a Spec,
    pub now: DateTime<Utc>,
    pub is_untimed: bool,
}

pub fn insert(db: &Connection, run: NewRun) -> Result<()> {
    let get_github_field = |key| run.spec.github.get(key).to_string();
    let values = params![
        run.id,
        run.spec.source.repository,
        run.spec.workflows[0].0,
        run.number,
        get_github_field("workflow"),
        run.title,
        get_github_field("event_name"),
        get_github_field("ref"),
        get_github_field("sha"),
        get_github_field("actor"),
        run.owner,
        run.now,
        compute_base_ref(run.spec),
        run.spec.source.is_published,
        run.is_untimed,
        !run.spec.source.is_published && run.owner != IMPORT_OWNER,
        !(run.spec.selection.jobs.is_empty() && run.spec.selection.matrix.is_empty()),
    ];
    execute(
        db,
        "INSERT INTO runs VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16, ?17, FALSE, 'stored')",
        values,
    )?;
    let spec = serde_json::to_string(run.spec)?;
    execute(db, "INSERT INTO run_specs VALUES (?1, ?2, NULL)", (run.id, spec)).map(drop)
}

/// Assigns an id to `run`, and inserts it with its secrets and its audit entry.
/// [`ValidatedRun::submit`] must follow in the same request.
pub fn store_run(
    db: &Connection,
    keys: &Keys,
    owner: &str,
    run: &mut ValidatedRun,
    now: DateTime<Utc>,
) -> Result<RunId> {
    let (id, number) = get_next_id_and_number(db, &run.spec)?;
    let title = run.assign_identity(id, number);
    let spec = &run.spec;
    insert(db, NewRun { id, number, title: &title, owner, spec, now, is_untimed: false })?;
    save_secrets(db, keys, id, &run.secrets)?;
    // Runs that GitHub events trigger are not audited, except for manual dispatches.
    let action = match (&spec.trust_policy, &*spec.github.get("event_name").to_text()) {
        (None, _) => "run.submit",
        (_, "workflow_dispatch") => "run.dispatch",
        _ => return Ok(id),
    };
    let Source { repository, commit, .. } = &spec.source;
    let path = spec.workflows.first().map_or("", |(path, _)| path);
    let subject = format!("run {id}: {path} of {repository} at {commit}");
    audit::record_entry(db, &spec.github.get("actor").to_text(), action, &subject, now)?;
    Ok(id)
}

pub fn replace_spec(db: &Connection, run: RunId, spec: &Spec) -> Result<()> {
    let spec = serde_json::to_string(spec)?;
    execute(db, "UPDATE run_specs SET spec = ?2 WHERE run = ?1", (run, spec)).map(drop)
}

fn compute_base_ref(spec: &Spec) -> Option<String> {
    let branches =
        [spec.github.get("base_ref"), spec.github.get_path("event.repository.default_branch")];
    let base_ref =
        format!("refs/heads/{}", branches.into_iter().find(|branch| branch.is_truthy())?);
    Some(base_ref).filter(|base_ref| *base_ref != spec.github.get("ref").to_text())
}

/// Stores the encrypted `secrets` of `run`. They are cleared when the run ends.
pub fn save_secrets(db: &Connection, keys: &Keys, run: RunId, secrets: &RunSecrets) -> Result<()> {
    if secrets.as_value().entries().next().is_some() {
        let ciphertext = keys.seal(&run.0.to_be_bytes(), serde_json::to_vec(secrets)?)?;
        execute(db, "UPDATE run_specs SET secrets = ?2 WHERE run = ?1", (run, ciphertext))?;
    }
    Ok(())
}

/// Returns the repository and the owner of `run`.
pub fn find(db: &Connection, run: RunId) -> Result<Option<(String, String)>> {
    let sql = "SELECT repository, owner FROM runs WHERE id = ?1 AND NOT is_deleted";
    Ok(select(db, sql, [run], |row| row.try_into())?.pop())
}

/// Returns `(id, owner)` for each unfinished run.
pub fn list_unfinished_runs(db: &Connection) -> Result<Vec<(RunId, String)>> {
    let sql = "SELECT id, owner FROM cells JOIN runs ON id = run WHERE cells.number = 0 AND phase <> 'done' ORDER BY id";
    select(db, sql, [], |row| row.try_into())
}

pub fn load_spec(db: &Connection, run: RunId) -> Result<Option<Spec>> {
    Ok(select(db, "SELECT spec FROM run_specs WHERE run = ?1", [run], |row| {
        read_json(row, "spec")
    })?
    .pop())
}

/// Returns the ids of the newest successful runs of the workflow file `path`, in any repository.
pub fn list_successful_runs(db: &Connection, path: &str) -> Result<Vec<RunId>> {
    let sql = "SELECT id FROM runs JOIN cells ON run = id AND cells.number = 0 WHERE path = ?1 AND conclusion = 'success' ORDER BY id DESC LIMIT 20";
    select(db, sql, [path], |row| row.get(0))
}

pub fn is_untimed(db: &Connection, run: RunId) -> Result<bool> {
    Ok(query_scalar(db, "SELECT is_untimed FROM runs WHERE id = ?1", [run])? > 0)
}

pub fn load(db: &Connection, keys: &Keys, id: RunId) -> Result<StoredRun> {
    load_with_cache(db, keys, id, &mut history::HistoryCache::default())
}

/// Like [`load`], but reuses `history_cache` across runs.
pub fn load_with_cache(
    db: &Connection,
    keys: &Keys,
    id: RunId,
    history_cache: &mut history::HistoryCache,
) -> Result<StoredRun> {
    let read_row =
        |row: &Row| Ok((read_json(row, "spec")?, row.get::<_, Option<String>>("secrets")?));
    let (spec, ciphertext) = select(db, "SELECT * FROM run_specs WHERE run = ?1", [id], read_row)?
        .pop()
        .context("the run's specification is missing")?;
    let secrets = match ciphertext {
        Some(ciphertext) => serde_json::from_slice(&keys.open(&id.0.to_be_bytes(), &ciphertext)?)?,
        None => RunSecrets::default(),
    };
    Ok(StoredRun {
        id,
        history: history_cache.load_history(db, &spec)?,
        spec,
        secrets,
        cells: cells::list_by_run(db, id)?,
    })
}

/// Cancels a run that no engine can resume, and records `reason`.
pub fn abandon(db: &Connection, run: RunId, reason: &str) -> Result<()> {
    // End the run at its last recorded activity, so that its duration excludes the time until the
    // failure was detected.
    let sql = "SELECT COALESCE(MAX(COALESCE(finished_at, started_at)), (SELECT created_at FROM runs WHERE id = ?1))
               FROM (SELECT started_at, finished_at FROM steps WHERE run = ?1
                     UNION ALL SELECT started_at, finished_at FROM cells WHERE run = ?1) AS times";
    let finished_at = query_scalar(db, sql, [run])?;
    let sql = "UPDATE cells SET phase = 'done', conclusion = 'cancelled', current_step = NULL, reason = ?2, finished_at = ?3
               WHERE run = ?1 AND phase <> 'done'";
    execute(db, sql, (run, reason, finished_at))?;
    let sql = "UPDATE steps SET conclusion = 'cancelled', outcome = 'cancelled', finished_at = ?2
               WHERE run = ?1 AND conclusion IS NULL";
    execute(db, sql, (run, finished_at))?;
    cells::clear_secrets(db, run)
}
