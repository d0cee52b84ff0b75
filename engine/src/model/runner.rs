//! The runner state that persists across sessions.

use std::collections::BTreeMap;

use gridci_proto::RunnerId;
use serde::{Deserialize, Serialize};

/// The drain and quarantine state of a runner. It persists across the runner's sessions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunnerRestrictions {
    /// The reason why the runner is drained, or `None` if it is not.
    #[serde(rename = "drained")]
    pub drain_reason: Option<String>,
    /// The reason why the entire host is quarantined, or `None` if it is not.
    #[serde(rename = "quarantined")]
    pub quarantine_reason: Option<String>,
    /// The quarantine reason of each quarantined GPU, by GPU id.
    #[serde(rename = "quarantines")]
    pub quarantined_gpus: BTreeMap<String, String>,
}

impl RunnerRestrictions {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug)]
pub struct StoredRunner {
    pub id: RunnerId,
    pub name: String,
    pub restrictions: RunnerRestrictions,
}
