//! Drives the engine like the controller does, with an optional crash after any commit.

mod expansion;
mod fixture;
mod invariants;
mod leases;
mod reruns;
mod workflow;
