//! Interprets a line of step output as a workflow command, a problem matcher result or plain text.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use gridci_proto::Annotation;

use super::ConsoleState;
use super::command::Command;
use super::matcher::{Matcher, strip_colors};

/// The maximum number of annotations per level in one step.
const MAX_ANNOTATIONS: usize = 10;
const MAX_MESSAGE_CHARACTERS: usize = 4096;
const MAX_MASK_BYTES: usize = 1 << 20;

const COMMANDS: [&str; 15] = [
    "add-mask",
    "add-matcher",
    "add-path",
    "debug",
    "echo",
    "endgroup",
    "error",
    "group",
    "notice",
    "remove-matcher",
    "save-state",
    "set-env",
    "set-output",
    "stop-commands",
    "warning",
];

impl ConsoleState {
    /// Logs `line` or executes its workflow command. If `is_current` is false, the line comes from
    /// an earlier process, which may only use `add-mask`.
    pub(super) fn interpret_line(&mut self, line: &str, is_current: bool) {
        let command = Command::parse(line);
        if let Some(token) = &self.resume_token {
            if command.is_some_and(|command| command.name == *token) {
                self.resume_token = None;
            }
        } else if let Some(command) = command.filter(|command| {
            COMMANDS.contains(&&*command.name) && (is_current || command.name == "add-mask")
        }) {
            let name = command.name.clone();
            if let Err(error) = self.execute_command(command) {
                self.fail_step(format!("cannot execute ::{name}: {error:#}"));
            }
            if self.should_echo_commands {
                self.log_line(line);
            }
            return;
        }
        self.log_line(line);
        if is_current && !self.matchers.is_empty() {
            self.match_problems(&strip_colors(line));
        }
    }

    fn execute_command(&mut self, command: Command) -> Result<()> {
        let get_name = || {
            command
                .get_property("name")
                .map(str::to_owned)
                .context("the property `name` is required")
        };
        let data = &command.data;
        match &*command.name {
            "add-mask" => {
                ensure!(
                    data.len() <= MAX_MASK_BYTES,
                    "a value is limited to {} MiB",
                    MAX_MASK_BYTES >> 20
                );
                self.masker.add_secrets([data.as_str()]);
            }
            "set-output" => drop(self.command_results.outputs.insert(get_name()?, command.data)),
            "save-state" => drop(self.command_results.state.insert(get_name()?, command.data)),
            "set-env" | "add-path" if !self.should_allow_unsecure_commands => {
                bail!(
                    "the command is disabled; write to $GITHUB_ENV or $GITHUB_PATH, or set \
                     ACTIONS_ALLOW_UNSECURE_COMMANDS to true"
                );
            }
            "set-env" => drop(self.command_results.env.insert(get_name()?, command.data)),
            "add-path" => self.command_results.path.push(command.data),
            "group" | "endgroup" => self.log_line(&format!("##[{}]{data}", command.name)),
            "debug" if self.is_debug_enabled => self.log_line(&format!("##[debug]{data}")),
            "debug" => {}
            "echo" => {
                let setting = data.trim().to_lowercase();
                ensure!(setting == "on" || setting == "off", "expected on or off");
                self.should_echo_commands = setting == "on";
            }
            "stop-commands" => {
                let token = data.to_lowercase();
                ensure!(
                    !token.is_empty() && token != "pause-logging" && !COMMANDS.contains(&&*token),
                    "the token must not be empty or the name of a workflow command"
                );
                if data.len() > 6 {
                    self.masker.add_secrets([data.as_str()]);
                }
                self.resume_token = Some(token);
            }
            "add-matcher" => {
                for matcher in self.read_matchers(data)? {
                    self.matchers.retain(|existing_matcher| {
                        !existing_matcher.owner.eq_ignore_ascii_case(&matcher.owner)
                    });
                    self.matchers.insert(0, matcher);
                }
            }
            "remove-matcher" => {
                let owners = match command.get_property("owner") {
                    Some(owner) => vec![owner.to_owned()],
                    None => {
                        self.read_matchers(data)?.into_iter().map(|matcher| matcher.owner).collect()
                    }
                };
                self.matchers.retain(|matcher| {
                    !owners.iter().any(|owner| owner.eq_ignore_ascii_case(&matcher.owner))
                });
            }
            level => {
                let parse_number =
                    |key| command.get_property(key).and_then(|text| text.trim().parse().ok());
                self.log_line(&format!("##[{level}]{data}"));
                self.add_annotation(Annotation {
                    level: level.to_owned(),
                    message: data.clone(),
                    title: command.get_property("title").map(str::to_owned),
                    file: command.get_property("file").map(|file| {
                        self.to_repository_path(file).unwrap_or_else(|| file.to_owned())
                    }),
                    line: parse_number("line").or(parse_number("endLine")),
                    end_line: parse_number("endLine"),
                    column: parse_number("col"),
                    end_column: parse_number("endColumn"),
                });
            }
        }
        Ok(())
    }

    fn read_matchers(&self, file: &str) -> Result<Vec<Matcher>> {
        let text = self
            .workspace
            .as_ref()
            .context("the workspace does not exist yet")?
            .read_step_file(Path::new(file.trim()));
        Matcher::parse_all(&text?).with_context(|| format!("{file} is not a problem matcher"))
    }

    fn to_repository_path(&self, file: &str) -> Option<String> {
        Some(
            self.workspace
                .as_ref()?
                .to_repository_path(Path::new(file))?
                .to_string_lossy()
                .into_owned(),
        )
    }

    fn match_problems(&mut self, line: &str) {
        let mut matchers = self.matchers.iter_mut().enumerate();
        let Some((matcher_index, mut annotation)) =
            matchers.find_map(|(index, matcher)| Some((index, matcher.match_line(line)?)))
        else {
            return;
        };
        self.matchers
            .iter_mut()
            .enumerate()
            .filter(|(index, _)| *index != matcher_index)
            .for_each(|(_, matcher)| matcher.reset());
        // As on GitHub, a matcher's annotation references only files that exist in the repository.
        let is_existing_file = |file: &String| {
            self.workspace.as_ref().is_some_and(|workspace| {
                workspace.get_repository_path().host_path.join(file).is_file()
            })
        };
        annotation.file = annotation
            .file
            .and_then(|file| self.to_repository_path(&file))
            .filter(is_existing_file);
        self.add_annotation(annotation);
    }

    fn add_annotation(&mut self, mut annotation: Annotation) {
        let same_level_annotations = self
            .annotations
            .iter()
            .filter(|existing_annotation| existing_annotation.level == annotation.level);
        if same_level_annotations.count() < MAX_ANNOTATIONS && !annotation.message.is_empty() {
            for text in [&mut annotation.message]
                .into_iter()
                .chain(&mut annotation.title)
                .chain(&mut annotation.file)
            {
                *text = self.masker.mask_text(text).chars().take(MAX_MESSAGE_CHARACTERS).collect();
            }
            self.annotations.push(annotation);
        }
    }

    pub(super) fn log_annotation(&mut self, level: &str, message: String) {
        self.log_line(&format!("##[{level}]{message}"));
        self.add_annotation(Annotation {
            level: level.to_owned(),
            message,
            ..Annotation::default()
        });
    }

    pub(super) fn fail_step(&mut self, message: String) {
        self.log_annotation("error", message);
        self.command_results.has_failed = true;
    }
}
