//! The engine's data model for runs, cells and runners, which is exactly what the store persists.

mod cell;
mod milliseconds;
mod runner;
mod secrets;
mod spec;

#[cfg(test)]
mod tests;

pub use cell::{CancelRequest, Cell, CellKind, CellState, NodeId, Phase, Priority, UpstreamStatus};
pub use runner::{RunnerRestrictions, StoredRunner};
pub use secrets::RunSecrets;
pub use spec::{EnvironmentProtection, Spec, TrustPolicy, load_bundle};
