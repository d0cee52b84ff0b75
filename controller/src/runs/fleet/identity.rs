//! Assigns a unique name to each runner, and terminates the session and the leases of a revoked
//! runner.

use std::collections::HashMap;

use gridci_proto::{Hello, RunnerId};

use super::error::{SessionError, UnsupportedRunner};
use super::registry::SessionRegistry;
use crate::storage::Result;
use crate::storage::db::runner_names;
use crate::storage::writer::EngineTransaction;

const MAX_NAME_BYTES: usize = 255;

pub fn validate_identity(id: &str, name: &str) -> Result<(), UnsupportedRunner> {
    if id.len().max(name.len()) > MAX_NAME_BYTES {
        return Err(UnsupportedRunner::NameTooLong { max_bytes: MAX_NAME_BYTES });
    }
    Ok(())
}

/// Returns the runner's stored name, or else the first available name among `NAME`, `NAME-2` and so
/// on, which is stored if `is_persistent`. Another host's name becomes available once that host has
/// been disconnected for longer than the lease timeout, so that a reinstalled host can reuse its
/// name.
pub fn assign_name(
    transaction: &EngineTransaction,
    hello: &Hello,
    is_persistent: bool,
) -> Result<String> {
    let runner_id = RunnerId::from(hello.runner_id.as_str());
    let owners = runner_names::list_by_base_name(transaction.db, &hello.name)?;
    if let Some(stored_owner) = owners.iter().find(|owner| owner.runner_id == runner_id) {
        return Ok(stored_owner.name.clone());
    }
    let owners = HashMap::<_, _>::from_iter(owners.iter().map(|owner| (&*owner.name, owner)));
    let fleet = transaction.engine.fleet();
    let name = fleet.choose_runner_name(hello, |name| {
        owners.get(name).is_some_and(|owner| !fleet.has_disconnect_timed_out(owner.disconnected_at))
    });
    if let Some(previous_owner) = owners.get(&*name) {
        runner_names::delete(transaction.db, &previous_owner.runner_id)?;
    }
    if is_persistent {
        runner_names::insert(transaction.db, &runner_id, &name, transaction.now)?;
    }
    Ok(name)
}

/// Closes the runner's session, releases its name and retries its jobs on other runners. `reason`
/// is a phrase that can follow the runner's name in a message.
pub fn revoke_runner(
    transaction: &mut EngineTransaction,
    registry: &SessionRegistry,
    runner_id: &RunnerId,
    reason: &str,
) -> Result<()> {
    runner_names::delete(transaction.db, runner_id)?;
    transaction.engine.fleet_mut().revoke_runner(runner_id, reason);
    registry.close(runner_id, SessionError::Revoked { reason: reason.to_owned() });
    Ok(())
}
