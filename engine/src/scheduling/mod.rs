//! Decides when and where cells run.

pub mod concurrency;
pub mod fault_detector;
pub mod placement;
pub mod ranking;
