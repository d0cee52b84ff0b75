//! Turns the report of a run into timing analyses, failure groups, text and JSON. It has no I/O and
//! no clock: callers pass the current time.

pub mod conversion;
pub mod failure_groups;
mod findings;
pub mod format;
mod json;
mod status;
pub mod timing;
mod usage;

/// The extension traits that add formatting methods to the messages of `gridci_proto`.
pub mod prelude {
    pub use crate::findings::{CauseExt, FormatLine, JobFindingsExt, RunFindingsExt, TestExt};
    pub use crate::json::{JobJsonExt, RunJsonExt, ToJson};
    pub use crate::status::{JobExt, RunExt};
    pub use crate::usage::UsageExt;
}
