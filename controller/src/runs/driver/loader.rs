//! Builds the engine from the database, at startup and after a failed commit.

use std::sync::Arc;

use gridci_common::now;
use gridci_engine::{Engine, EngineConfig};

use crate::storage::db::{Connection, runners, runs};
use crate::storage::{Result, Storage};

pub struct EngineLoader {
    pub storage: Arc<Storage>,
    /// The name of the process lock whose runs the engine executes.
    pub owner: String,
    pub config: EngineConfig,
}

impl EngineLoader {
    /// Loads the owner's unfinished runs, and abandons those that cannot be resumed.
    pub(super) fn load_engine(&self, connection: &mut Connection) -> Result<Engine> {
        let transaction = self.storage.database.begin_write(connection)?;
        let abandon_run = |run, reason: &str| {
            runs::abandon(
                &transaction,
                run,
                &format!("the controller could not resume it: {reason}"),
            )
        };
        let (mut stored_runs, mut histories) = (Vec::new(), Default::default());
        let unfinished_runs = runs::list_unfinished_runs(&transaction)?;
        for (run, _) in unfinished_runs.into_iter().filter(|(_, owner)| *owner == self.owner) {
            match runs::load_with_cache(&transaction, &self.storage.keys, run, &mut histories) {
                Ok(stored_run) => stored_runs.push(stored_run),
                Err(error) if error.is_database_error() => return Err(error),
                Err(error) => abandon_run(run, &error.to_string())?,
            }
        }
        let runners =
            if self.config.is_fleet_fixed { Vec::new() } else { runners::list_all(&transaction)? };
        let (engine, corrupt_runs) = Engine::new(self.config.clone(), stored_runs, runners, now());
        for run in corrupt_runs {
            abandon_run(run, "its stored jobs do not match its workflow")?;
        }
        transaction.commit()?;
        Ok(engine)
    }
}
