//! Reports the start and end of a job's steps to the log and to the controller.

use std::collections::BTreeSet;

use gridci_proto::report::Event;
use gridci_proto::{Annotation, Conclusion, Report, Step};

use super::JobLease;
use super::failure::{FailedStep, FailureDetail, StepFailure};
use crate::log::Console;
use crate::steps::ActiveStep;

const MAX_NAME_CHARACTERS: usize = 1000;

/// Numbers and reports a job's top-level steps, and records the first one that fails.
pub(super) struct StepReporter<'a> {
    lease: &'a dyn JobLease,
    console: &'a Console,
    step_count: u32,
    /// The failures logged during the current top-level step, each with its annotation's index.
    logged_failures: Vec<(usize, StepFailure)>,
    pub first_failure: Option<FailedStep>,
    /// The exit codes that were logged as the failure of a step.
    pub logged_exit_codes: BTreeSet<i32>,
}

impl<'a> StepReporter<'a> {
    pub fn new(lease: &'a dyn JobLease, console: &'a Console) -> Self {
        Self {
            lease,
            console,
            step_count: 0,
            logged_failures: Vec::new(),
            first_failure: None,
            logged_exit_codes: BTreeSet::new(),
        }
    }

    /// Returns the initial report of `step`, which may then be skipped or started.
    pub fn create_report(&mut self, step: &ActiveStep) -> Step {
        self.step_count += u32::from(step.is_top_level());
        let masked_name = self.console.mask(&step.name.to_string());
        Step {
            number: self.step_count,
            name: masked_name.chars().take(MAX_NAME_CHARACTERS).collect(),
            log_offset: self.console.get_log_length(),
            ..Step::default()
        }
    }

    /// Logs the header of `step`, and reports its start if it is a top-level step.
    pub async fn report_start(&self, step: &ActiveStep, report: &mut Step) {
        if step.is_top_level() {
            self.console.start_step();
        }
        let marker = if step.is_top_level() { "==>" } else { "-->" };
        self.console.log_line(format!("{marker} {}", step.name));
        report.started_at = Some(self.lease.get_info().clock.now_ms());
        if !step.is_top_level() {
            return;
        }
        let number = self.lease.send_report(Report {
            event: Some(Event::Step(report.clone())),
            exposes_secret: step.exposes_secret,
            ..Report::default()
        });
        // Wait for the acknowledgement before exposing a secret: a disconnected runner cannot
        // detect that the job was reassigned.
        if step.exposes_secret {
            step.stop_token.run_until_cancelled(self.lease.wait_until_committed(number)).await;
        }
    }

    pub fn log_failure(&mut self, failure: StepFailure) {
        if let StepFailure::ExitCode(exit_code) = failure {
            self.logged_exit_codes.insert(exit_code);
        }
        if let Some(index) = self.console.log_error_annotation(failure.to_string()) {
            self.logged_failures.push((index, failure));
        }
    }

    /// Reports the end of a top-level step, with its annotations.
    pub fn report_end(&mut self, report: Step) {
        let has_failed = report.conclusion() == Conclusion::Failure;
        if report.started_at.is_some() {
            self.console.end_step(has_failed);
        }
        let annotations = self.console.take_annotations();
        let logged_failures = std::mem::take(&mut self.logged_failures);
        if has_failed && self.first_failure.is_none() {
            let detail = select_failure_detail(report.exit_code, &annotations, &logged_failures);
            self.first_failure = Some(FailedStep { name: report.name.clone(), detail });
        }
        let event = Some(Event::Step(report));
        self.lease.send_report(Report { event, annotations, ..Report::default() });
    }
}

/// Returns the step's last error annotation, or `exit_code` if that annotation is missing or only
/// states an exit code.
fn select_failure_detail(
    exit_code: Option<i32>,
    annotations: &[Annotation],
    logged_failures: &[(usize, StepFailure)],
) -> FailureDetail {
    let fallback = exit_code.map_or(FailureDetail::Unknown, FailureDetail::ExitCode);
    let Some(index) = annotations.iter().rposition(|annotation| annotation.level == "error") else {
        return fallback;
    };
    let message = annotations[index].message.clone();
    match logged_failures.iter().find(|(failure_index, _)| *failure_index == index) {
        Some((_, StepFailure::ExitCode(_))) => fallback,
        Some((_, failure)) if failure.is_timeout() => FailureDetail::Timeout(message),
        _ => FailureDetail::Annotation(message),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failure_detail_depends_on_source_of_last_error_annotation() {
        let annotations = [("error", "first"), ("error", "last"), ("warning", "ignored")].map(
            |(level, message)| Annotation {
                level: level.into(),
                message: message.into(),
                ..Annotation::default()
            },
        );
        let select_detail = |exit_code, index, failure| {
            select_failure_detail(exit_code, &annotations, &[(index, failure)])
        };
        assert_eq!(select_detail(Some(2), 1, StepFailure::ExitCode(2)), FailureDetail::ExitCode(2));
        assert_eq!(select_detail(None, 1, StepFailure::ExitCode(2)), FailureDetail::Unknown);
        assert_eq!(
            select_detail(None, 1, StepFailure::Timeout),
            FailureDetail::Timeout("last".into())
        );
        assert_eq!(
            select_detail(None, 0, StepFailure::Timeout),
            FailureDetail::Annotation("last".into())
        );
        assert_eq!(select_failure_detail(Some(0), &[], &[]), FailureDetail::ExitCode(0));
    }
}
