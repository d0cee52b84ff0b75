//! Synchronizes GitHub's checks with the state of the runs. A check is a check run if the
//! deployment has an App, and otherwise a commit status.

mod annotations;
mod changed_runs;
mod desired_state;
mod markdown;
mod model;
mod publisher;
mod rate_limiter;
mod sender;
pub mod standalone;
mod summary;

pub use changed_runs::ChangedRuns;
pub use desired_state::DesiredCheckBuilder;
pub use model::{CheckAction, CheckConclusion, SUMMARY_SLOT, parse_external_id};
pub use publisher::Publisher;
pub use sender::CheckSender;
