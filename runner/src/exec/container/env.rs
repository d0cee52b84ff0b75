//! Passes variables and arguments to a new container without putting a secret on the engine's
//! command line, which every user of the host can read.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;
use gridci_lang::Value;

use super::Engine;
use crate::exec::Invocation;
use crate::log::Console;
use crate::sys::Env;

/// Slightly less than the engines' maximum line length in an `--env-file`.
const MAX_ENV_FILE_VALUE_BYTES: usize = 60_000;

/// A container's environment variables, grouped by the mechanism that passes them.
#[derive(Default)]
pub(super) struct ContainerEnv {
    pub arguments: Vec<String>,
    /// Variables for the environment of the engine's client, from which `--env=NAME` reads them.
    pub engine_env: Env,
    /// Secrets that can be passed neither in an `--env-file` nor in the client's environment. The
    /// gridci helper sets them inside the container.
    pub deferred_env: Env,
}

/// The command of a new container. An unset `entrypoint` or empty `arguments` defaults to the
/// image's.
pub(super) struct ContainerCommand {
    pub entrypoint: Option<String>,
    pub arguments: Vec<String>,
}

impl ContainerEnv {
    /// Chooses a mechanism for each variable of `env`, and writes the `--env-file` to `path`.
    pub fn prepare(env: &Env, path: &Path, console: &Console) -> Result<Self> {
        let (mut lines, mut container_env) = (String::new(), Self::default());
        container_env.arguments.push(format!("--env-file={}", path.display()));
        for (name, value) in env {
            if fits_env_file(name, value) {
                lines += &format!("{name}={value}\n");
            } else if is_ignored_by_engine(name) {
                container_env.arguments.push(format!("--env={name}"));
                container_env.engine_env.insert(name.clone(), value.clone());
            } else if console.contains_secret(value) {
                container_env.deferred_env.insert(name.clone(), value.clone());
            } else {
                container_env.arguments.push(format!("--env={name}={value}"));
            }
        }
        fs::write(path, lines)?;
        Ok(container_env)
    }
}

impl ContainerCommand {
    pub fn contains_secret(&self, console: &Console) -> bool {
        self.entrypoint.iter().chain(&self.arguments).any(|text| console.contains_secret(text))
    }

    /// Returns the last arguments of the engine's `run`, which start this command in `image`.
    pub fn into_run_arguments(self, image: &str) -> Vec<String> {
        let option = self.entrypoint.map(|program| format!("--entrypoint={program}"));
        option.into_iter().chain([image.to_owned()]).chain(self.arguments).collect()
    }

    /// Writes this command, completed with the defaults of `image`, and `env` to `path` as an
    /// [`Invocation`] for the gridci helper.
    pub async fn write_invocation(
        self,
        engine: &Engine,
        image: &str,
        env: Env,
        path: &Path,
    ) -> Result<()> {
        let inspect_arguments = ["image", "inspect", "--format={{json .Config}}", "--", image];
        let config: Value = serde_json::from_str(&engine.run(&inspect_arguments).await?)?;
        let Self { entrypoint, arguments } = self;
        let get_config_list =
            |key| Vec::from_iter(config.get(key).items().iter().map(Value::to_string));
        let argv = match entrypoint {
            Some(program) => [Vec::from_iter((!program.is_empty()).then_some(program)), arguments],
            None if arguments.is_empty() => [get_config_list("Entrypoint"), get_config_list("Cmd")],
            None => [get_config_list("Entrypoint"), arguments],
        };
        let invocation =
            Invocation { argv: argv.concat(), env, path: Vec::new(), directory: ".".into() };
        fs::write(path, serde_json::to_vec(&invocation)?)?;
        // The container may run as any user. The parent directory excludes the host's other users.
        Ok(fs::set_permissions(path, Permissions::from_mode(0o644))?)
    }
}

fn fits_env_file(name: &str, value: &str) -> bool {
    !value.contains(['\n', '\r'])
        && value.len() < MAX_ENV_FILE_VALUE_BYTES
        && !name.contains(['#', '*', ' ', '\t', '\n'])
}

/// Returns true if neither the engine's command nor a program that it starts reads the variable
/// `name`.
fn is_ignored_by_engine(name: &str) -> bool {
    let suffixes = ["_KEY", "_TOKEN", "_PASSWORD", "_SECRET", "_CERT", "_CREDENTIALS"];
    name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-')
        && (name.starts_with("INPUT_")
            || name.starts_with("STATE_")
            || suffixes.iter().any(|suffix| name.ends_with(suffix)))
}
