//! Classifies each command in a shell trace (`set -x`) relative to the failure that precedes it.

use crate::text::get_file_name;

/// Programs for which a second invocation after a failure counts as a retry, even with different
/// arguments.
const RETRYABLE_TOOLS: [&str; 14] = [
    "make",
    "ninja",
    "cmake",
    "configure",
    "cargo",
    "pip",
    "pip3",
    "uv",
    "conda",
    "mamba",
    "micromamba",
    "apt-get",
    "curl",
    "wget",
];

/// The relation between a traced command and the preceding failure.
pub enum FollowUpCommand {
    /// The failed command runs again, possibly with different arguments.
    Retry,
    /// The script ignores the failure with `|| true`.
    IgnoreFailure,
    /// The script logs the failure with `|| echo ...` and may then continue or exit.
    LogFailure,
    Unrelated,
}

#[derive(Default)]
pub struct CommandTracker {
    current_command: String,
    /// The most recent failed command, and whether it ran tests.
    failed_command: Option<(String, bool)>,
    has_current_failed: bool,
}

impl CommandTracker {
    pub fn record_failure(&mut self, is_test_command: bool) {
        let has_earlier_test_failure = self
            .failed_command
            .as_ref()
            .is_some_and(|(_, was_test_command)| self.has_current_failed && *was_test_command);
        self.failed_command =
            Some((self.current_command.clone(), is_test_command || has_earlier_test_failure));
        self.has_current_failed = true;
    }

    /// Returns true if the current command is Sphinx with warnings as errors. With `-q`, Sphinx
    /// does not report that warnings caused its failure.
    pub fn treats_warnings_as_errors(&self) -> bool {
        let mut words = self.current_command.split(' ');
        words.any(|word| matches!(get_file_name(word), "sphinx-build" | "sphinx"))
            && words.any(|word| matches!(word, "-W" | "-qW" | "-nW" | "--fail-on-warning"))
    }

    pub fn start_command(&mut self, trace_line: &str) -> FollowUpCommand {
        self.current_command = trace_line.trim_start_matches(['+', ' ']).to_owned();
        let has_previous_failed = std::mem::take(&mut self.has_current_failed);
        // A test command such as `make check` with different arguments is more likely another suite
        // than a retry.
        let is_retry =
            self.failed_command.as_ref().is_some_and(|(failed_command, is_test_command)| {
                *failed_command == self.current_command
                    || (!is_test_command && is_same_tool(failed_command, &self.current_command))
            });
        match get_program_name(&self.current_command) {
            "true" | ":" => FollowUpCommand::IgnoreFailure,
            "echo" if has_previous_failed => FollowUpCommand::LogFailure,
            _ if is_retry => {
                self.failed_command = None;
                FollowUpCommand::Retry
            }
            _ => FollowUpCommand::Unrelated,
        }
    }
}

fn get_program_name(command: &str) -> &str {
    command.split(' ').next().unwrap_or(command)
}

fn is_same_tool(first_command: &str, second_command: &str) -> bool {
    get_program_name(first_command) == get_program_name(second_command)
        && RETRYABLE_TOOLS.contains(&get_file_name(get_program_name(first_command)))
}
