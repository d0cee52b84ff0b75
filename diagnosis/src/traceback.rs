//! Derives the source location and severity of an exception from the stack frames that precede it.

use std::mem::take;

use crate::Cause;
use crate::finding_set::Finding;
use crate::prefixes::Line;
use crate::rules::{CaptureGroups, RuleDefinition};

const TRACEBACK_HEADER: &[u8] = b"Traceback (most recent call last):";
const MAX_PREFIX_BYTES: usize = 200;

#[derive(Default)]
pub struct Traceback {
    /// The location of the selected frame. Only `file` and `line` are used.
    location: Cause,
    /// The indentation of the frames; `None` outside a traceback.
    indent: Option<usize>,
    /// The prefix that a logger or launcher adds to each line.
    line_prefix: Vec<u8>,
    /// Whether the program logged the traceback itself, after a log message.
    is_logged: bool,
    /// Whether the previous line and the current line contain a log level keyword.
    log_level_flags: [bool; 2],
    /// Whether the first frame is the program's entry point, in which case no caller caught the
    /// exception.
    starts_at_entry_point: bool,
}

impl Traceback {
    pub fn add_frame(
        &mut self,
        rule: &RuleDefinition,
        groups: &CaptureGroups<'_>,
        line: &Line<'_>,
        is_logged: bool,
    ) {
        if let Some(file) = groups.get_text("file") {
            if self.location.file.is_none() {
                self.starts_at_entry_point = groups.has_group("entry");
            }
            self.location.update_location(file, groups.get_number("line"));
        } else {
            self.reset();
            self.is_logged = is_logged || self.log_level_flags[0];
            if let Some(line_prefix @ [_, ..]) = line.text.strip_suffix(TRACEBACK_HEADER)
                && line_prefix.len() <= MAX_PREFIX_BYTES
            {
                self.line_prefix = line_prefix.trim_ascii_end().to_vec();
            }
        }
        self.indent = (rule.continues_on_indent && line.indent > 0).then_some(line.indent);
    }

    /// Strips `line_prefix` from `line`. The first line without the prefix resets it.
    pub fn strip_line_prefix(&mut self, line: &mut Line<'_>) {
        if self.line_prefix.is_empty() {
            return;
        }
        match line.text.strip_prefix(&*self.line_prefix) {
            Some(rest) => {
                let rest = rest.strip_prefix(b" ").unwrap_or(rest);
                line.text = rest.trim_ascii_start();
                line.indent = rest.len() - line.text.len();
            }
            None => self.line_prefix.clear(),
        }
    }

    pub fn record_log_level(&mut self, has_level: bool) {
        self.log_level_flags = [self.log_level_flags[1], has_level];
    }

    pub fn is_source_line(&self, line: &Line<'_>) -> bool {
        self.indent.is_some_and(|indent| line.indent > indent)
    }

    pub fn detect_end(&mut self, line: &Line<'_>) -> bool {
        self.indent.take_if(|indent| line.indent < *indent).is_some()
    }

    pub fn apply_location(&mut self, exception: &mut Finding) {
        (exception.cause.file, exception.cause.line) =
            (self.location.file.take(), self.location.line.take());
        exception.is_fatal = take(&mut self.starts_at_entry_point) && !self.is_logged;
    }

    pub fn reset(&mut self) {
        (self.location.file, self.location.line, self.starts_at_entry_point) = (None, None, false);
    }
}

impl Cause {
    /// Updates the location to `file` and `line`, preferring the innermost frame outside installed
    /// libraries.
    pub(crate) fn update_location(&mut self, file: String, line: Option<u32>) {
        let is_library =
            |file: &str| ["-packages/", "/lib/python", "<"].iter().any(|part| file.contains(part));
        if !is_library(&file) || self.file.as_deref().is_none_or(is_library) {
            (self.file, self.line) = (Some(file), line);
        }
    }
}
