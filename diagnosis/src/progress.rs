//! Parses the progress indicators of build and test tools.

use memchr::memrchr;
use serde::{Deserialize, Serialize};

use crate::text::parse_leading_number;

const SPHINX_STAGES: [&[u8]; 2] = [b"reading sources... ", b"writing output... "];

/// Invariant: `completed <= total` and `total > 0`. A percentage has a `total` of 100.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    #[serde(rename = "done")]
    pub completed: u32,
    pub total: u32,
}

impl Progress {
    /// Parses ninja's `[3/40]` or make's `[ 7%]`.
    pub(crate) fn parse_build_progress(text: &[u8]) -> Option<Self> {
        let (completed, rest) = parse_leading_number(text.strip_prefix(b"[")?.trim_ascii_start())?;
        let total = match rest {
            [b'%', b']', ..] => 100,
            [b'/', rest @ ..] => {
                parse_leading_number(rest).filter(|(_, suffix)| suffix.starts_with(b"]"))?.0
            }
            _ => return None,
        };
        (total > 0 && completed <= total).then_some(Self { completed, total })
    }

    /// Returns true for ninja's first target. Percentages are excluded, because they can stay at 1
    /// for many lines.
    pub(crate) fn is_first_target(self) -> bool {
        self.completed == 1 && self.total != 100
    }

    /// Parses the percentage of Sphinx, pytest or pytest-xdist, which prints it after `[gw0]`.
    pub(crate) fn parse_tool_percentage(text: &[u8]) -> Option<Self> {
        Self::parse_build_progress(if text.ends_with(b"%]") {
            &text[memrchr(b'[', text)?..]
        } else if let Some(worker) = text.strip_prefix(b"[gw") {
            parse_leading_number(worker)?.1.strip_prefix(b"] ")?
        } else {
            SPHINX_STAGES.iter().find_map(|stage| text.strip_prefix(*stage))?
        })
    }
}
