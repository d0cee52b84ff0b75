//! The typed ids of runs, cells and runners. Messages carry them as plain numbers and strings.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::JobKey;

macro_rules! define_numeric_id {
    ($(#[$attribute:meta])* $name:ident($integer:ty)) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $integer);

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }

        impl FromStr for $name {
            type Err = ParseIntError;

            fn from_str(text: &str) -> Result<Self, ParseIntError> {
                text.parse().map(Self)
            }
        }
    };
}

define_numeric_id! {
    /// Identifies a run within a deployment.
    RunId(u64)
}

define_numeric_id! {
    /// Identifies a cell (one attempt of one matrix combination of a job) within its run.
    CellNumber(u32)
}

impl CellNumber {
    /// The cell that represents the run itself, as the caller of the run's workflow.
    pub const ROOT: Self = Self(0);
}

/// Identifies a runner across restarts and renames. The runner generates it on its first start.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RunnerId(pub String);

impl RunnerId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&str> for RunnerId {
    fn from(id: &str) -> Self {
        Self(id.to_owned())
    }
}

impl fmt::Display for RunnerId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// Identifies a cell within a deployment. [`JobKey`] is its wire form.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CellKey {
    pub run: RunId,
    pub cell: CellNumber,
}

impl From<JobKey> for CellKey {
    fn from(key: JobKey) -> Self {
        Self { run: RunId(key.run), cell: CellNumber(key.job) }
    }
}

impl From<CellKey> for JobKey {
    fn from(key: CellKey) -> Self {
        Self { run: key.run.0, job: key.cell.0 }
    }
}

/// Writes `RUN-CELL`. Job tokens and file names contain this form, so it must not change.
impl fmt::Display for CellKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}-{}", self.run, self.cell)
    }
}
