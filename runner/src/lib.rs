//! The runner: a [`daemon`] that holds leases, and the engine that runs each [`job`]'s [`steps`].
//!
//! A module imports only those that follow it in this list: `daemon`, `job`, `steps`, `exec`,
//! `host`, `toolkit`, `client`, `log`, `workspace`, `sys`.

mod client;
mod daemon;
mod exec;
mod host;
mod job;
mod log;
mod steps;
mod sys;
mod toolkit;
mod workspace;

pub use daemon::doctor::{Check, CheckStatus, diagnose_host};
pub use daemon::{Credential, Daemon, LocalOptions, Options, RunnerAuth};
pub use exec::supervisor::{SUPERVISOR_COMMAND, run_supervisor};
pub use host::config::{Config, ConfigError};
pub use host::gpu::{Inventory, InventoryError};
pub use steps::files::unpack_artifact;
pub use steps::helper::helper_main;
pub use sys::HELPER_COMMAND;
