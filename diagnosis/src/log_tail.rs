//! Keeps the most recent lines that match no rule, which are the only evidence for some failures.

use crate::lines::Position;
use crate::prefixes::Line;
use crate::rules::{Role, classify_last_line};
use crate::text::to_printable_line;

const MAX_LINES: usize = 6;
const MAX_LINE_BYTES: usize = 300;
const ERROR_KEYWORDS: [&str; 12] = [
    "fail",
    "error",
    "cannot",
    "could not",
    "unable",
    "not found",
    "mismatch",
    "denied",
    "invalid",
    "missing",
    "refus",
    "expected",
];

/// The outcome that a line indicates if it is the last line of a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TailOutcome {
    Failure,
    Success,
    Neutral,
}

#[derive(Default)]
pub struct LogTail {
    /// A ring buffer that reuses its line allocations.
    lines: [(Vec<u8>, Position); MAX_LINES],
    line_count: usize,
    /// The offset of the most recent line, whether or not it matched a rule.
    last_offset: u64,
}

impl LogTail {
    pub fn record_offset(&mut self, line: &Line<'_>) {
        self.last_offset = line.position.offset;
    }

    /// Returns the outcome that the most recent line indicates, or `Neutral` if that line is not in
    /// the buffer.
    pub fn infer_outcome(&self) -> TailOutcome {
        let last_line = self.line_count.checked_sub(1).map(|index| &self.lines[index % MAX_LINES]);
        match last_line
            .filter(|(_, position)| position.offset == self.last_offset)
            .and_then(|(text, _)| classify_last_line(text))
        {
            Some(Role::UnexplainedFailure) => TailOutcome::Failure,
            Some(Role::ToolPassed) => TailOutcome::Success,
            _ => TailOutcome::Neutral,
        }
    }

    pub fn push(&mut self, line: &Line<'_>) {
        if line.text.iter().any(u8::is_ascii_alphabetic) {
            let (text, position) = &mut self.lines[self.line_count % MAX_LINES];
            text.clear();
            text.extend_from_slice(&line.text[..line.text.len().min(MAX_LINE_BYTES)]);
            *position = line.position;
            self.line_count += 1;
        }
    }

    pub fn clear(&mut self) {
        self.line_count = 0;
    }

    /// Empties the buffer and returns the last line that contains one of `ERROR_KEYWORDS`, or the
    /// last line if none does.
    pub fn take_error_line(&mut self) -> Option<(String, Position)> {
        let line_count = std::mem::take(&mut self.line_count);
        let lines = (line_count.saturating_sub(MAX_LINES)..line_count)
            .map(|index| &self.lines[index % MAX_LINES]);
        lines.map(|(text, position)| (to_printable_line(text), *position)).max_by_key(
            |(text, _)| {
                let text = text.to_ascii_lowercase();
                ERROR_KEYWORDS.iter().any(|keyword| text.contains(keyword))
            },
        )
    }
}
