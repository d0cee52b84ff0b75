//! Selects the runner's environment variables that its jobs inherit.

use super::config::Config;
use super::gpu::Visibility;
use crate::sys::{Env, get_process_env};

/// Environment variables that a daemon's jobs inherit, in addition to those in `inherit-env`.
const INHERITED_VARIABLES: &str = "\
    PATH LANG LC_ALL TZ USER LOGNAME SHELL LD_LIBRARY_PATH CUDA_HOME CUDA_PATH ROCM_PATH \
    CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES SSL_CERT_FILE SSL_CERT_DIR \
    NODE_EXTRA_CA_CERTS HTTP_PROXY HTTPS_PROXY NO_PROXY http_proxy https_proxy no_proxy";

/// Prefixes of gridci's settings, and of the variables of an enclosing CI job that runs gridci.
const EXCLUDED_VARIABLE_PREFIXES: [&str; 6] =
    ["GRIDCI_", "GITHUB_", "RUNNER_", "ACTIONS_", "INPUT_", "STATE_"];

/// Returns the variables that jobs inherit. `local_secret_names` is set for the runner of
/// `gridci run`, whose jobs inherit all of the user's variables except those secrets.
pub fn collect_inherited_env(
    config: &Config,
    local_secret_names: Option<&[String]>,
    should_assign_gpus: bool,
) -> Env {
    let is_inherited_by_default = |name: &str| match local_secret_names {
        Some(secret_names) => {
            !secret_names.iter().any(|secret_name| secret_name == name)
                && !EXCLUDED_VARIABLE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
                && !gridci_git::LOCATION_VARIABLES.contains(&name)
        }
        None => INHERITED_VARIABLES.split_whitespace().any(|listed_name| listed_name == name),
    };
    let is_set_by_runner = |name: &str| should_assign_gpus && Visibility::VARIABLES.contains(&name);
    get_process_env()
        .filter(|(name, _)| config.inherit_env.contains(name) || is_inherited_by_default(name))
        .filter(|(name, _)| !is_set_by_runner(name))
        .collect()
}
