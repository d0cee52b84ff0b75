//! End-to-end tests of the `gridci` binary. They form one test program so that they are linked only
//! once.

// Test helpers report failures by panicking, as tests do.
#![allow(clippy::unwrap_used)]

mod access_control;
mod actions;
mod architecture;
mod browser;
mod causes;
mod checkout;
mod containers;
mod discovery;
mod faults;
mod fbgemm;
mod fleet;
mod github;
mod gpu_inference;
mod health;
mod isolation;
mod job_results;
mod language;
mod launchers;
mod leases;
mod local;
mod operations;
mod pages;
mod recovery;
mod runner_identity;
mod scheduling;
mod signals;
mod snapshots;
mod storage;
mod support;
mod toolkit;
