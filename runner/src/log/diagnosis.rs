//! Analyzes the log for failure causes, phases and progress while it is written.

use std::sync::{Arc, Mutex};

use gridci_common::lock_mutex;
use gridci_diagnosis::{Diagnosis, Reader, Rule};
use gridci_proto::Progress;

use super::{Console, JobClock};

/// The progress of the current step, shared with the task that uploads the log.
pub type SharedProgress = Arc<Mutex<Option<Progress>>>;

/// Passes log output to the diagnosis reader and publishes the step's progress.
#[derive(Default)]
pub struct LogAnalyzer {
    reader: Reader,
    progress: SharedProgress,
    clock: JobClock,
}

impl LogAnalyzer {
    pub fn new(rules_json: &str, progress: SharedProgress, clock: JobClock) -> Self {
        // The controller has already validated the rules.
        let rules: Vec<Rule> = serde_json::from_str(rules_json).unwrap_or_default();
        Self { reader: Reader::with_rules(&rules).unwrap_or_default(), progress, clock }
    }

    fn now_ms(&self) -> u64 {
        self.clock.now_ms() as u64
    }

    pub(super) fn analyze_output(&mut self, output: &[u8]) {
        self.reader.process_chunk(output, self.now_ms());
        *lock_mutex(&self.progress) = self.reader.progress().map(|progress| Progress {
            completed_count: progress.completed,
            total: progress.total,
        });
    }

    /// Counts the lines and bytes of `output` without analyzing them, because an echoed script may
    /// contain any error text.
    pub(super) fn skip_output(&mut self, output: &[u8]) {
        self.analyze_output(&Vec::from_iter(
            output.iter().map(|&byte| if byte == b'\n' { byte } else { b' ' }),
        ));
    }
}

impl Console {
    pub fn start_step(&self) {
        self.with_state(|state| state.analyzer.reader.start_step(state.analyzer.now_ms()));
    }

    pub fn end_step(&self, has_failed: bool) {
        self.with_state(|state| {
            state.analyzer.reader.end_step(!has_failed, state.analyzer.now_ms())
        });
    }

    /// Finishes and returns the diagnosis. Paths inside the job's checkout are made relative to the
    /// repository root.
    pub fn finish_diagnosis(&self) -> Diagnosis {
        self.with_state(|state| {
            let mut diagnosis =
                std::mem::take(&mut state.analyzer.reader).finish(state.analyzer.now_ms());
            let root = state
                .workspace
                .as_ref()
                .map(|workspace| format!("{}/", workspace.get_repository_path().step_path))
                .unwrap_or_default();
            let files = diagnosis
                .causes
                .iter_mut()
                .map(|cause| &mut cause.file)
                .chain(diagnosis.distinct_warnings.iter_mut().map(|warning| &mut warning.file));
            for file in files.flatten() {
                *file = file.strip_prefix(&root).unwrap_or(file).to_owned();
            }
            diagnosis
        })
    }
}
