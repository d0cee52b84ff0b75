//! The state machine that executes runs: `(state, event, now) -> (writes, effects)`.
//!
//! The engine has no I/O, clock or lock. Each mutating method applies one event;
//! [`Engine::drain_output`] then schedules the ready cells and returns the writes to commit and the
//! effects to perform after the commit.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `submission`, `simulation` | Validate a new run; replay a run on a simulated fleet |
//! | `engine` | The entry points for events and queries, and the deadlines |
//! | `lifecycle` | The transitions of a run's cells, from expansion to re-run |
//! | `state` | The state that all runs share |
//! | `scheduling` | The order in which cells start, and the runners that they start on |
//! | `graph` | One run's jobs and cells, and pure queries on them |
//! | `model` | The stored types |

mod config;
mod engine;
mod graph;
mod lifecycle;
pub mod model;
mod output;
mod scheduling;
pub mod simulation;
mod state;
pub mod submission;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

pub use config::EngineConfig;
pub use engine::{
    Demand, Engine, Fleet, FleetMut, LaunchRequirements, MAX_LAUNCHED_RUNNERS, ManageRunnerError,
    QueuedGroup, RunnerStatus, RunningJob, StoredRun, WaitReason,
};
pub use lifecycle::approval::ApprovalError;
pub use lifecycle::rerun::{RerunError, RerunSelection};
pub use output::{Effect, Output, Write};
pub use scheduling::placement::{LaunchMismatch, LaunchStatus, RunnerState, SchedulerStats};
pub use scheduling::ranking::{RankingMode, ScheduleSnapshot, history};

fn compute_hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
