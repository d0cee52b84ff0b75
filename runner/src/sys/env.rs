//! Environment variables, and the lookup of programs in `PATH`.

use std::path::PathBuf;

use itertools::Itertools;

/// A map of variables, inputs or outputs, in insertion order.
pub type Env = indexmap::IndexMap<String, String>;

/// Returns this process's environment variables, except those that are not valid UTF-8.
pub fn get_process_env() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
}

/// Returns the environment for the operator's commands and the container engine, which excludes
/// `GRIDCI_*`.
pub fn get_tool_env() -> Env {
    get_process_env().filter(|(name, _)| !name.starts_with("GRIDCI_")).collect()
}

/// Returns all files called `name` in the directories of the runner's `PATH`.
pub fn find_programs(name: &str) -> impl Iterator<Item = PathBuf> {
    let directories =
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect_vec();
    directories
        .into_iter()
        .map(move |directory| directory.join(name))
        .filter(|program| program.is_file())
}
