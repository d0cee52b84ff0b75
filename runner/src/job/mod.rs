//! Executes one job on a runner.
//!
//! [`run_job`] is the entry point. In call order, [`lifecycle`] handles the job's GPUs, its
//! timeout and its final report; [`execution`] runs its phases from [`setup`] to cleanup; and the
//! [`sequencer`] runs each step.

mod contexts;
mod execution;
mod failure;
mod findings;
mod guard;
mod host;
mod lease;
mod lifecycle;
mod plan;
mod reporter;
mod resources;
mod sequencer;
mod setup;
mod slots;
mod token;

pub use host::JobHost;
pub use lease::{Cancellation, JobLease, LeaseInfo, LossCause, StopMode, StopReason};
pub use lifecycle::run_job;
pub use slots::{SupervisorPool, WorkspaceSlots};
