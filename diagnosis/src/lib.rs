//! Finds the causes of a failure in a job's log, and the matrix axes that they depend on.
//!
//! This crate depends on no other gridci crate, performs no I/O and reads no clock.
//!
//! [`Reader`] passes a log through `lines` (line splitting), `rules` (line classification),
//! `interpreter` (multi-line messages and context), `finding_set` (confirmation and recovery),
//! `failure_detection` (whether the step failed) and `ranking` (root cause selection).

pub mod attribution;
mod cause;
mod command_tracker;
mod compilation;
mod failure_detection;
mod finding_set;
mod interpreter;
pub mod junit;
mod lines;
mod log_tail;
mod pending_finding;
mod phases;
mod prefixes;
mod progress;
mod ranking;
mod reader;
mod rules;
mod steps;
mod text;
mod traceback;
mod warnings;

pub use cause::{Cause, Key, Kind};
pub use phases::Phase;
pub use progress::Progress;
pub use reader::{Diagnosis, Reader};
pub use rules::{MAX_PATTERN_BYTES, MAX_RULES, Rule, RuleError};
pub use warnings::Warning;
