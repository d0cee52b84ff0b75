//! The operating system interface: this process's executable and environment, file locks, the job
//! user and unsafe calls.

mod env;
pub mod ffi;
mod lock;
mod user;

pub use env::{Env, find_programs, get_process_env, get_tool_env};
pub use lock::lock_file;
pub use user::JobUser;

/// Path of the running executable. It remains valid after an upgrade has replaced the file.
pub const CURRENT_EXECUTABLE: &str = "/proc/self/exe";

/// The hidden subcommand for which the binary must call `helper_main`.
pub const HELPER_COMMAND: &str = "__help";
