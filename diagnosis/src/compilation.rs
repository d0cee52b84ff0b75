//! Tracks the progress of a build and updates earlier compiler errors accordingly.

use std::mem::replace;

use crate::finding_set::{Finding, FindingSet, RecoveryConfidence};
use crate::{Kind, Progress};

#[derive(Default)]
pub struct Compilation {
    /// The log offset at which the current compiler's output starts. Earlier errors belong to other
    /// compiler invocations.
    pub start_offset: u64,
    pub progress: Option<Progress>,
    /// Whether the current tool has started to compile.
    pub has_started: bool,
}

impl Compilation {
    /// Records `progress`. Returns true if it marks the start of a new build.
    pub fn update_progress(&mut self, progress: Progress) -> bool {
        // On a terminal, ninja repeats the same count when it starts another command.
        self.progress.replace(progress) != Some(progress) && progress.is_first_target()
    }

    /// Records that the build starts a target at `offset`.
    pub fn start_target(&mut self, findings: &mut FindingSet, offset: u64) {
        // A Makefile runs its feature probes while it is parsed, so unconfirmed errors before the
        // first recipe come from probes.
        if !replace(&mut self.has_started, true) {
            findings.mark_recovered(RecoveryConfidence::Definite, |finding| {
                matches!(finding.cause.kind, Kind::Compile | Kind::Link) && !finding.is_confirmed()
            });
        }
        findings.last_target_offset = offset;
    }

    /// Records that a compiler exits at `offset`, and sets `target` as the GPU target of its
    /// errors.
    pub fn finish_compiler(
        &mut self,
        findings: &mut FindingSet,
        offset: u64,
        target: Option<String>,
    ) {
        let start_offset = replace(&mut self.start_offset, offset);
        for Finding { cause, .. } in findings.iter_active_mut() {
            if cause.kind == Kind::Compile && cause.offset >= start_offset {
                cause.gpu_target.clone_from(&target);
            }
        }
    }
}
