//! The workflow language of GitHub Actions. This crate performs no I/O and reads no clock.
//!
//! A file passes through [`yaml`] (nodes with positions), a schema (expression parsing and
//! structural validation) and a typed model such as [`Workflow`]. Values that may contain
//! expressions remain [`Template`]s until the controller or the runner has the contexts to evaluate
//! them.

pub mod action;
mod bundle;
pub mod container_options;
mod diagnostic;
pub mod expr;
pub mod gpu_inference;
mod matrix;
pub mod pairing;
mod pairwise;
pub mod plan;
pub mod request;
mod selection;
mod template;
mod tuning;
mod value;
pub mod workflow;
mod yaml;

#[cfg(test)]
mod tests;

pub use bundle::{Bundle, File, Lookup, Origin};
pub use diagnostic::{Diagnostic, Position, Problem, Severity, Suggestion};
pub use matrix::{Cell, Expansion, Strategy};
pub use pairwise::Pairwise;
pub use selection::{Selection, SelectionError};
pub use template::{Condition, Template};
pub use tuning::{CellTuning, Tuning};
pub use value::{InputValue, Object, Value, parse_internal_json};
pub use workflow::Workflow;
