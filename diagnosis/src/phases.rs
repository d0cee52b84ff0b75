//! Measures the duration of the phases of a step: Portage phases and `::group::` sections.

use serde::{Deserialize, Serialize};

use crate::text::{to_printable_line, truncate_with_ellipsis};

const MAX_PHASES: usize = 200;
const MAX_NAME_BYTES: usize = 120;

/// `(name, start marker, end marker)` of each Portage phase. The markers follow `>>> `.
const PORTAGE_PHASES: [(&str, &str, &str); 6] = [
    ("unpack", "Unpacking source", "Source unpacked"),
    ("prepare", "Preparing source", "Source prepared"),
    ("configure", "Configuring source", "Source configured"),
    ("compile", "Compiling source", "Source compiled"),
    ("test", "Test phase:", "Completed testing"),
    ("install", "Install ", "Completed installing"),
];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Phase {
    pub name: String,
    /// The 0-based index of the step that contains the phase.
    pub step: u32,
    pub log_line: u64,
    pub started_ms: u64,
    /// A phase without an end marker ends with its step.
    pub ended_ms: u64,
}

/// The source of a phase. A group may contain Portage phases, but phases of the same source do not
/// nest.
#[derive(Clone, Copy)]
enum PhaseSource {
    Group,
    Portage,
}

#[derive(Default)]
pub struct PhaseTracker {
    phases: Vec<Phase>,
    open_indices: [Option<usize>; 2],
    started_step_count: u32,
}

impl PhaseTracker {
    /// Returns true if `text` starts or ends a phase.
    pub fn process_line(&mut self, text: &[u8], log_line: u64, now_ms: u64) -> bool {
        let Some((source, name)) = parse_boundary(text) else { return false };
        self.close_phase(source, now_ms);
        if let Some(name) = name.filter(|_| self.phases.len() < MAX_PHASES) {
            let mut name = to_printable_line(name);
            truncate_with_ellipsis(&mut name, MAX_NAME_BYTES);
            self.open_indices[source as usize] = Some(self.phases.len());
            let step = self.started_step_count.saturating_sub(1);
            self.phases.push(Phase { name, step, log_line, started_ms: now_ms, ended_ms: now_ms });
        }
        true
    }

    pub fn start_step(&mut self) {
        self.started_step_count = self.started_step_count.saturating_add(1);
    }

    pub fn close_all(&mut self, now_ms: u64) {
        self.close_phase(PhaseSource::Group, now_ms);
        self.close_phase(PhaseSource::Portage, now_ms);
    }

    fn close_phase(&mut self, source: PhaseSource, now_ms: u64) {
        if let Some(index) = self.open_indices[source as usize].take() {
            self.phases[index].ended_ms = now_ms;
        }
    }

    pub fn into_phases(self) -> Vec<Phase> {
        self.phases
    }
}

/// Returns the source whose open phase ends at `text`, and the name of the phase that starts there,
/// if any.
fn parse_boundary(text: &[u8]) -> Option<(PhaseSource, Option<&[u8]>)> {
    if let Some(name) = text.strip_prefix(b"::group::").or_else(|| text.strip_prefix(b"##[group]"))
    {
        return Some((PhaseSource::Group, Some(name)));
    }
    if text.starts_with(b"::endgroup::") || text.starts_with(b"##[endgroup]") {
        return Some((PhaseSource::Group, None));
    }
    let text = text.strip_prefix(b">>> ")?;
    PORTAGE_PHASES.iter().find_map(|(name, start_marker, end_marker)| {
        let is_start = text.starts_with(start_marker.as_bytes());
        (is_start || text.starts_with(end_marker.as_bytes()))
            .then_some((PhaseSource::Portage, is_start.then_some(name.as_bytes())))
    })
}
