//! Executes a single step: a script, an action or a built-in action.
//!
//! Each kind of step is a function that takes a [`StepContext`]. Conditions, timeouts, reports and
//! the order of steps are the responsibility of the `job` module.

pub mod actions;
pub mod builtins;
mod context;
mod env_files;
mod environment;
pub mod files;
pub mod helper;
pub mod helper_client;
pub mod hooks;
mod process;
mod script;
mod setup;
mod step;
mod token;

pub use context::{JobInfo, JobState, ProcessRuntime, SharedResources, StepContext};
pub use environment::JobEnvironment;
pub use script::run_script;
pub use setup::SetupStep;
pub use step::{ActiveStep, StepError, StepName, StepResult, join_step_path};
pub use token::JobToken;
