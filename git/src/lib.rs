//! Git plumbing for the three components that transfer commits: the client creates a [`Snapshot`],
//! and the controller and each runner keep a [`Store`]. All operations run the `git` command.

mod command;
mod error;
mod garbage_collection;
mod known_objects;
mod lfs;
mod nested_repository;
mod partial_clone;
mod remote;
mod snapshot;
mod status;
mod store;

pub use command::{Git, LOCATION_VARIABLES};
pub use error::{CommandError, GitError, PackError};
pub use garbage_collection::{GarbageCollector, TipsByBoundary};
pub use remote::{Refs, Remote};
pub use snapshot::{Snapshot, SnapshotOptions, WorkTree};
pub use store::Store;

/// Quotes `value` for a git config file. Unlike `{:?}`, this does not escape non-ASCII characters.
pub fn quote_config_value(value: &str) -> String {
    format!("\"{}\"", value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}
