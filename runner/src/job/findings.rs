//! Adds the failure causes and test results to a job's final report.

use std::collections::BTreeSet;

use anyhow::Result;
use gridci_diagnosis::junit::TestSummary;
use gridci_diagnosis::{Cause, Diagnosis, Kind};
use gridci_proto::{Conclusion, JobEnd};
use serde_json::Value;

use super::failure::StepFailure;
use crate::log::Console;
use crate::steps::StepContext;
use crate::steps::files::Search;
use crate::steps::helper::Task;
use crate::steps::helper_client::run_helper;

/// The JUnit parser may truncate a longer message inside a secret, which exact matching would then
/// not mask.
const MAX_UNTRUNCATED_BYTES: usize = 200;

/// The inputs to a job's diagnosis other than its log.
#[derive(Default)]
pub(super) struct DiagnosisInput {
    pub test_summary: Option<TestSummary>,
    /// The exit codes that the runner logged as the failure of a step.
    pub logged_exit_codes: BTreeSet<i32>,
    /// True if the job's reason is a timeout of the job or of a step.
    pub has_timed_out: bool,
}

/// Reads the masked test results from the JUnit files that match `patterns`. Logs a warning if they
/// cannot be read.
pub(super) async fn read_tests(
    context: &mut StepContext<'_>,
    patterns: &str,
) -> Option<TestSummary> {
    let StepContext { step, console, workspace, .. } = *context;
    let task = Task::ReadTests(Search::new(patterns.to_owned(), workspace));
    let output = step.stop_token.run_until_cancelled(run_helper(context, &task)).await?;
    output
        .and_then(|json| parse_test_summary(&json, console))
        .inspect_err(|error| {
            console.log_warning(format!("cannot read the test reports: {error:#}"))
        })
        .ok()
}

fn parse_test_summary(json: &str, console: &Console) -> Result<TestSummary> {
    Ok(serde_json::from_value(mask_json(serde_json::from_str(json)?, console))?)
}

fn mask_json(value: Value, console: &Console) -> Value {
    match value {
        Value::String(text) if text.len() <= MAX_UNTRUNCATED_BYTES => console.mask(&text).into(),
        Value::String(text) => console.mask_excerpt(&text).into(),
        Value::Array(items) => items.into_iter().map(|item| mask_json(item, console)).collect(),
        Value::Object(fields) => fields
            .into_iter()
            .map(
                |(key, item)| {
                    if key == "outcome" { (key, item) } else { (key, mask_json(item, console)) }
                },
            )
            .collect(),
        scalar => scalar,
    }
}

/// Adds the diagnosis and the test summary to `job_end`. A failed job always has a cause, and a
/// successful job never has one.
pub(super) fn add_findings(
    job_end: &mut JobEnd,
    diagnosis_input: DiagnosisInput,
    console: &Console,
) {
    let mut diagnosis = console.finish_diagnosis();
    if job_end.conclusion() == Conclusion::Failure || diagnosis_input.has_timed_out {
        let reason = job_end.reason.clone().unwrap_or_default();
        set_primary_cause(&mut diagnosis.causes, reason, &diagnosis_input, console);
    } else {
        diagnosis.causes.clear();
    }
    job_end.is_deterministic = diagnosis.causes.first().is_some_and(|cause| {
        matches!(cause.kind, Kind::Compile | Kind::Link | Kind::Configure | Kind::Docs)
    });
    if diagnosis != Diagnosis::default() {
        job_end.diagnosis_json = serde_json::to_string(&diagnosis).unwrap_or_default();
    }
    job_end.tests_json = diagnosis_input
        .test_summary
        .and_then(|test_summary| serde_json::to_string(&test_summary).ok())
        .unwrap_or_default();
}

/// Changes the first of `causes` if `diagnosis_input` or `reason` explains the failure better than
/// the log does.
fn set_primary_cause(
    causes: &mut Vec<Cause>,
    reason: String,
    diagnosis_input: &DiagnosisInput,
    console: &Console,
) {
    let first_cause = causes.first();
    let failed_test =
        diagnosis_input.test_summary.as_ref().and_then(|summary| summary.failures.first());
    // A cause is an excerpt of the log, so it may be the runner's exit code message.
    let is_exit_code_line = |cause: &Cause| {
        let mut failures =
            diagnosis_input.logged_exit_codes.iter().copied().map(StepFailure::ExitCode);
        failures.any(|failure| console.mask(&failure.to_string()) == cause.message)
    };
    let default_cause = Cause { count: 1, ..Cause::default() };
    if diagnosis_input.has_timed_out && first_cause.is_none_or(|cause| cause.kind != Kind::Timeout)
    {
        causes.insert(0, Cause { kind: Kind::Timeout, message: reason, ..default_cause });
    } else if first_cause.is_none_or(|cause| cause.kind == Kind::Other)
        && let Some(test) = failed_test
    {
        let message = format!("{}: {}", test.name, test.message.as_deref().unwrap_or("failed"));
        let (file, line) = (test.file.clone(), test.line);
        causes.insert(0, Cause { kind: Kind::Test, message, file, line, ..default_cause });
    } else if first_cause.is_none_or(is_exit_code_line) {
        // Use `reason`, which includes the name of the failed step.
        let cause = first_cause.cloned().unwrap_or_default();
        *causes = vec![Cause { message: reason, count: 1, ..cause }];
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::log::LogAnalyzer;

    const REASON: &str = "'Build' failed";

    /// Returns the first cause of a job whose only step ends with `failure`.
    fn diagnose_failure(failure: StepFailure, diagnosis_input: DiagnosisInput) -> (Kind, String) {
        let log = tempfile::tempfile().unwrap();
        let console = Console::new(log, Default::default(), LogAnalyzer::default());
        console.start_step();
        console.log_line("==> Build");
        console.log_error(failure.to_string());
        console.end_step(true);
        let mut job_end = JobEnd { reason: Some(REASON.into()), ..JobEnd::default() };
        job_end.set_conclusion(Conclusion::Failure);
        add_findings(&mut job_end, diagnosis_input, &console);
        let diagnosis: Diagnosis = serde_json::from_str(&job_end.diagnosis_json).unwrap();
        (diagnosis.causes[0].kind, diagnosis.causes[0].message.clone())
    }

    #[tokio::test]
    async fn reason_replaces_cause_that_only_states_exit_code() {
        for (exit_code, expected_kind) in
            [(1, Kind::Other), (124, Kind::Timeout), (137, Kind::OutOfMemory), (139, Kind::Crash)]
        {
            let diagnosis_input =
                DiagnosisInput { logged_exit_codes: [exit_code].into(), ..Default::default() };
            let cause = diagnose_failure(StepFailure::ExitCode(exit_code), diagnosis_input);
            assert_eq!(cause, (expected_kind, REASON.to_owned()));
        }
    }

    #[tokio::test]
    async fn timeout_is_first_cause() {
        let diagnosis_input = DiagnosisInput { has_timed_out: true, ..Default::default() };
        assert_eq!(diagnose_failure(StepFailure::Timeout, diagnosis_input).0, Kind::Timeout);
    }
}
