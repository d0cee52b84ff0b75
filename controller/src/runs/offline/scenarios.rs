//! Builds simulation scenarios and tuning suggestions from stored runs.

use std::path::PathBuf;

use gridci_engine::RankingMode;
use gridci_engine::simulation::{Scenario, TuningSuggestion};
use gridci_lang::Bundle;
use gridci_proto::{Run, RunId};

use crate::storage::db::{reports, runs};
use crate::storage::{self, Storage, StorageError};

#[derive(Debug, thiserror::Error)]
pub enum ScenarioError {
    #[error("{} has no run {run}", directory.display())]
    RunNotFound { directory: PathBuf, run: RunId },
    #[error(transparent)]
    Storage(#[from] StorageError),
}

/// Returns the scenario that reproduces `run`. Its fleet is empty if the run has no timestamps.
pub fn load_scenario(storage: &Storage, run: RunId) -> Result<Scenario, ScenarioError> {
    let scenario = storage.database.read(|db| {
        let Some(spec) = runs::load_spec(db, run)? else { return Ok(None) };
        let mut scenario = Scenario::from_run(spec, reports::list_cells(db, run)?);
        if runs::is_untimed(db, run)? {
            scenario.fleet.clear();
        }
        Ok(Some(scenario))
    })?;
    scenario.ok_or_else(|| ScenarioError::RunNotFound { directory: storage.root.clone(), run })
}

/// Returns the scenario of the last successful run whose workflow source equals that of `bundle`.
pub fn find_last_scenario(storage: &Storage, bundle: &Bundle) -> storage::Result<Option<Scenario>> {
    let root_file = bundle.get_root_file();
    let runs = storage
        .database
        .read(|db| runs::list_successful_runs(db, &root_file.origin.to_string()))?;
    let mut scenarios = runs.into_iter().filter_map(|run| load_scenario(storage, run).ok());
    Ok(scenarios.find(|scenario| {
        !scenario.fleet.is_empty()
            && scenario.load_bundle().get_root_file().source == root_file.source
    }))
}

/// Returns a tuning suggestion for `run` if it has ended. Errors are ignored, because an optional
/// suggestion must not fail a page.
pub fn suggest_tuning(storage: &Storage, run: &Run) -> Option<TuningSuggestion> {
    run.finished_at?;
    let mut scenario = load_scenario(storage, RunId(run.id)).ok()?;
    scenario.ranking_mode = RankingMode::Approximate;
    let mut suggestion = TuningSuggestion::new(&scenario.load_bundle(), &run.event)?;
    // If the simulation fails, the suggestion has no simulated effect.
    let _ = suggestion.simulate_effect(scenario);
    Some(suggestion)
}
