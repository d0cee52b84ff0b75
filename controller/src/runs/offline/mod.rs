//! Blocking operations on stored runs that need no running engine. The command line calls them
//! directly on a data directory.

mod import;
mod scenarios;

pub use self::import::{import_run, save_simulation};
pub use self::scenarios::{find_last_scenario, load_scenario, suggest_tuning};
