//! The settings of an engine.

use std::collections::BTreeMap;

use chrono::TimeDelta;
use gridci_lang::request::LabelMap;

use crate::RankingMode;

/// Settings that are fixed for the lifetime of an `Engine`.
#[derive(Clone, Default)]
pub struct EngineConfig {
    pub labels: LabelMap,
    pub lease_timeout: TimeDelta,
    pub queue_timeout: TimeDelta,
    /// No more runners will connect, so a job that no runner can serve fails immediately.
    pub is_fleet_fixed: bool,
    /// If set and no job of a run requests GPUs, the run's jobs use all GPUs of the runner without
    /// a lease.
    pub shares_gpus: bool,
    pub ranking_mode: RankingMode,
    /// In a simulation, maps each label of the simulated fleet to its plain name. Other labels are
    /// ignored.
    pub simulated_labels: Option<BTreeMap<String, String>>,
}
