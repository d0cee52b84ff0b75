//! Builds the checks that have no run. They report why a workflow did not start.

use gridci_lang::Diagnostic;
use gridci_proto::Annotation;
use itertools::Itertools;

use super::annotations::convert_annotation;
use super::markdown::{escape_markdown, format_code_block};
use super::model::CheckConclusion;
use crate::storage::db::github::triggers::StandaloneCheck;

fn build_check(conclusion: CheckConclusion, title: &str, summary: &str) -> StandaloneCheck {
    StandaloneCheck {
        conclusion: conclusion.as_str().into(),
        title: title.into(),
        summary: summary.into(),
        ..StandaloneCheck::default()
    }
}

pub fn build_path_mismatch_check() -> StandaloneCheck {
    build_check(
        CheckConclusion::Skipped,
        "No changed file matches",
        "The workflow's `paths` filter lets none of the changed files through.",
    )
}

/// Builds the check for a commit with a skip marker. If `is_pull_request`, it must not satisfy a
/// required check, or any author could bypass CI.
pub fn build_skip_marker_check(is_pull_request: bool) -> StandaloneCheck {
    let conclusion =
        if is_pull_request { CheckConclusion::ActionRequired } else { CheckConclusion::Skipped };
    build_check(
        conclusion,
        "The commit message asks to skip CI",
        "Push a commit without the marker to run the workflow.",
    )
}

pub fn build_conflict_check() -> StandaloneCheck {
    build_check(
        CheckConclusion::ActionRequired,
        "The pull request has conflicts",
        "There is no merge commit to test until they are resolved.",
    )
}

pub fn build_start_failure_check(reason: &str) -> StandaloneCheck {
    build_check(
        CheckConclusion::Failure,
        &format!("Cannot start: {}", reason.lines().next().unwrap_or_default()),
        &format_code_block(reason),
    )
}

pub fn build_invalid_workflow_check(diagnostics: &[Diagnostic]) -> StandaloneCheck {
    let errors = diagnostics.iter().filter(|diagnostic| diagnostic.is_error()).collect_vec();
    let build_annotation = |error: &&Diagnostic| {
        let (line, column) = (Some(error.position.line as u32), Some(error.position.column as u32));
        convert_annotation(&Annotation {
            level: "error".into(),
            message: error.message.clone(),
            file: Some(error.file.clone()),
            line,
            column,
            ..Annotation::default()
        })
    };
    StandaloneCheck {
        annotations: errors.iter().filter_map(build_annotation).collect(),
        ..build_start_failure_check(&errors.iter().take(100).join("\n"))
    }
}

pub fn build_approval_request_check(repository: &str, sha: &str) -> StandaloneCheck {
    let summary = format!(
        "This commit comes from a fork, and would run on your machines. Read it first. Then someone \
         with write access can press **Approve**, or run:\n\n{}",
        format_code_block(&format!("gridci approve --repo {repository} {sha}"))
    );
    StandaloneCheck {
        is_approval_request: true,
        ..build_check(
            CheckConclusion::ActionRequired,
            "This commit needs a maintainer's approval",
            &summary,
        )
    }
}

pub fn build_approved_check(actor: &str) -> StandaloneCheck {
    build_check(
        CheckConclusion::Success,
        &format!("Approved by {actor}"),
        &format!(
            "{} has approved this commit. A later one needs its own approval.",
            escape_markdown(actor)
        ),
    )
}

/// Returns the summary of `check` as plain text, for a synchronous caller that gets no check.
pub fn to_plain_text(check: &StandaloneCheck) -> String {
    check.summary.trim().trim_matches('`').trim().to_owned()
}
