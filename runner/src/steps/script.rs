//! Executes a `run` step.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use gridci_lang::{Problem, Template};

use super::process::{Process, run_process};
use super::{StepContext, StepError, StepResult};
use crate::sys::Env;

const POWERSHELL_EXTENSION: &str = ".ps1";

/// A built-in value of `shell`.
struct Shell {
    name: &'static str,
    /// The command line, in which `{0}` represents the script's path.
    command: &'static str,
    script_extension: &'static str,
}

const SHELLS: [Shell; 4] = [
    Shell {
        name: "bash",
        command: "bash --noprofile --norc -e -o pipefail {0}",
        script_extension: ".sh",
    },
    Shell { name: "sh", command: "sh -e {0}", script_extension: ".sh" },
    Shell { name: "python", command: "python {0}", script_extension: ".py" },
    Shell {
        name: "pwsh",
        command: r#"pwsh -command ". '{0}'""#,
        script_extension: POWERSHELL_EXTENSION,
    },
];

pub async fn run_script(
    context: &mut StepContext<'_>,
    script: &Template,
    shell: &Template,
    working_directory: &Template,
) -> Result<StepResult, StepError> {
    let shell = resolve_setting(context, shell, "shell")?;
    let working_directory = resolve_setting(context, working_directory, "working-directory")?;
    let mut script = script.evaluate(&context.step.scope)?.to_string();
    if !context.step.name.displays_script(script.trim()) {
        let echoed_lines = script.lines().map(|line| format!("$ {line}"));
        context.console.log_line(itertools::join(echoed_lines, "\n"));
    }

    let has_bash =
        context.runtime.executor.get_container().is_none() && context.shared_resources.has_bash;
    let arguments = parse_shell_command(&shell, has_bash)?;
    let extension = arguments
        .first()
        .and_then(|program| find_shell(program))
        .map_or("", |shell| shell.script_extension);
    if extension == POWERSHELL_EXTENSION {
        script = format!(
            "$ErrorActionPreference = 'stop'\n{script}\nif (Test-Path variable:LASTEXITCODE) {{ exit $LASTEXITCODE }}"
        );
    }
    let name = context.environment.generate_file_name("_script") + extension;
    let file = context.workspace.write_temp_file(&name, script)?;
    let argv = arguments.iter().map(|argument| argument.replace("{0}", &file.step_path)).collect();
    let directory = Path::new(&context.workspace.get_repository_path().step_path)
        .join(working_directory)
        .components()
        .as_path()
        .to_string_lossy()
        .into_owned();
    run_process(context, Process::Direct { argv, directory }, Env::new()).await
}

/// Evaluates the step's `setting`. If it is empty, returns the value of `key` in `defaults.run`,
/// which does not apply to the steps of a composite action.
fn resolve_setting(
    context: &StepContext,
    setting: &Template,
    key: &str,
) -> Result<String, Problem> {
    let value = setting.evaluate(&context.step.scope)?.to_string();
    Ok(if value.is_empty() && context.step.is_top_level() {
        context.environment.run_defaults.get(key).to_string()
    } else {
        value
    })
}

fn find_shell(name: &str) -> Option<&'static Shell> {
    SHELLS.iter().find(|shell| shell.name.eq_ignore_ascii_case(name))
}

/// Returns the arguments for the `shell` setting, in which `{0}` represents the script's path.
fn parse_shell_command(shell: &str, has_bash: bool) -> Result<Vec<String>> {
    let command = match find_shell(shell.trim()) {
        Some(built_in_shell) => built_in_shell.command,
        None if shell.is_empty() && has_bash => "bash -e {0}",
        None if shell.is_empty() => "sh -e {0}",
        None => shell,
    };
    ensure!(
        command.contains("{0}"),
        "the shell '{shell}' is not bash, sh, python or pwsh, so it needs {{0}} as a placeholder for the script's path"
    );
    shlex::split(command).with_context(|| format!("the shell '{shell}' has an unclosed quote"))
}
