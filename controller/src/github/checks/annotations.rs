//! Converts annotations and failure causes to the annotations of a check run.

use gridci_proto::{Annotation, Cause, Job};
use gridci_report::prelude::*;
use octocrab::params::checks::{CheckRunOutputAnnotation, CheckRunOutputAnnotationLevel as Level};
use serde_json::Value;

use super::markdown::truncate_text;

const MAX_CAUSE_ANNOTATIONS: usize = 5;
const MAX_MESSAGE_BYTES: usize = 60_000;
const MAX_TITLE_BYTES: usize = 255;

/// Returns the annotations for the failure causes of `job`, followed by `job.annotations`.
pub fn build_job_annotations(job: &Job) -> Vec<Value> {
    // Skips causes that a problem matcher has already annotated, and files outside the repository.
    let needs_annotation = |cause: &&Cause| {
        cause.file.as_ref().is_some_and(|file| !file.starts_with(['/', '.']))
            && !job
                .annotations
                .iter()
                .any(|annotation| (&annotation.file, annotation.line) == (&cause.file, cause.line))
    };
    let causes = job.causes().iter().filter(needs_annotation).take(MAX_CAUSE_ANNOTATIONS);
    let cause_annotations = causes.filter_map(|cause| {
        convert_annotation(&Annotation {
            level: "error".into(),
            message: cause.message.clone(),
            file: cause.file.clone(),
            line: cause.line,
            ..Annotation::default()
        })
    });
    cause_annotations.chain(job.annotations.iter().filter_map(convert_annotation)).collect()
}

/// Converts `input` to GitHub's annotation format. Returns `None` if it has no file; the check's
/// summary shows those annotations instead.
pub fn convert_annotation(input: &Annotation) -> Option<Value> {
    let path = input.file.as_deref()?.trim_start_matches("./");
    if path.is_empty() {
        return None;
    }
    let clamp_position = |position: u32| position.clamp(1, i32::MAX as u32);
    let start_line = clamp_position(input.line.unwrap_or(1));
    let end_line = input.end_line.map_or(start_line, clamp_position).max(start_line);
    // GitHub rejects columns in an annotation that spans several lines.
    let start_column = input.column.filter(|_| start_line == end_line).map(clamp_position);
    let annotation = CheckRunOutputAnnotation {
        path: path.to_owned(),
        start_line,
        end_line,
        start_column,
        end_column: start_column
            .map(|start| input.end_column.map_or(start, clamp_position).max(start)),
        annotation_level: match &*input.level {
            "error" => Level::Failure,
            "warning" => Level::Warning,
            _ => Level::Notice,
        },
        message: if input.message.trim().is_empty() {
            input.level.clone()
        } else {
            truncate_text(&input.message, MAX_MESSAGE_BYTES)
        },
        title: input.title.as_ref().map(|title| truncate_text(title, MAX_TITLE_BYTES)),
        raw_details: None,
    };
    serde_json::to_value(annotation).ok()
}
