//! Text formatting of causes, warnings and test results, shared by the terminal, check runs and web
//! pages.

use gridci_proto::{Cause, Failure, Job, Progress, Run, Test, Warning};
use itertools::Itertools;

use crate::format::format_duration_ms;

fn format_with_location(file: &Option<String>, line: Option<u32>, message: &str) -> String {
    match (file, line) {
        (Some(file), Some(line)) => format!("{file}:{line}: {message}"),
        (Some(file), None) => format!("{file}: {message}"),
        (None, _) => message.to_owned(),
    }
}

/// Formats a message as one line of text.
pub trait FormatLine {
    fn format_line(&self) -> String;
}

impl FormatLine for Cause {
    fn format_line(&self) -> String {
        format_with_location(&self.file, self.line, &self.message)
    }
}

impl FormatLine for Warning {
    fn format_line(&self) -> String {
        format_with_location(&self.file, self.line, &self.message)
    }
}

impl FormatLine for Progress {
    fn format_line(&self) -> String {
        match self.total {
            100 => format!("{}%", self.completed_count),
            total => format!("{}/{total}", self.completed_count),
        }
    }
}

pub trait CauseExt {
    /// Formats the cause's kind, count and GPU target, such as `compile, 19 times, for gfx1030`.
    fn format_details(&self) -> String;
}

impl CauseExt for Cause {
    fn format_details(&self) -> String {
        let count = if self.count > 1 { format!(", {} times", self.count) } else { String::new() };
        format!(
            "{}{count}{}",
            self.kind,
            self.gpu_target.as_ref().map(|target| format!(", for {target}")).unwrap_or_default()
        )
    }
}

pub trait TestExt {
    fn format_duration(&self) -> String;
}

impl TestExt for Test {
    fn format_duration(&self) -> String {
        format_duration_ms((self.seconds * 1000.0).min(1e15) as i64)
    }
}

pub trait JobFindingsExt {
    fn causes(&self) -> &[Cause];

    /// Returns the path of the job's page relative to the run's page, with an anchor at its first
    /// cause.
    fn format_page_path(&self) -> String;

    /// Formats the current step with its progress, if any.
    fn format_current_step(&self) -> Option<String>;

    /// Returns short summaries of the job's results, such as `3 of 120 tests failed` and `44
    /// warnings (2 new)`.
    fn format_summary_items(&self) -> Vec<String>;
}

impl JobFindingsExt for Job {
    fn causes(&self) -> &[Cause] {
        self.findings.as_ref().map_or(&[], |findings| &findings.causes)
    }

    fn format_page_path(&self) -> String {
        let line = self
            .causes()
            .first()
            .filter(|cause| cause.log_line > 0)
            .map(|cause| format!("#L{}", cause.log_line));
        format!("jobs/{}{}", self.number, line.unwrap_or_default())
    }

    fn format_current_step(&self) -> Option<String> {
        let step = self.current_step.as_ref()?;
        Some(match self.progress {
            Some(progress) => format!("{step} [{}]", progress.format_line()),
            None => step.clone(),
        })
    }

    fn format_summary_items(&self) -> Vec<String> {
        let mut summary_items = Vec::from_iter(self.is_flaky.then(|| "flaky".to_owned()));
        let Some(findings) = &self.findings else { return summary_items };
        summary_items.extend(findings.tests.iter().map(|tests| match tests.failed {
            0 => format!("{} passed", format_count(tests.passed, "test")),
            failed_count => format!(
                "{failed_count} of {} failed",
                format_count(failed_count + tests.passed, "test")
            ),
        }));
        if findings.warning_count > 0 {
            let new_count = findings
                .new_warning_count
                .filter(|new_count| *new_count > 0)
                .map(|new_count| format!(" ({new_count} new)"))
                .unwrap_or_default();
            summary_items.push(format_count(findings.warning_count, "warning") + &new_count);
        }
        summary_items
    }
}

pub trait RunFindingsExt {
    fn find_job(&self, number: u32) -> Option<&Job>;

    /// Describes which cells `failure` affects, such as `5 cells of test; fails only with
    /// compiler=clang`, and whether the base branch has the same failure.
    fn describe_failure_scope(&self, failure: &Failure) -> String;

    /// Returns `(heading, items)` for the new warnings, flaky tests and omitted cells. Empty lists
    /// are skipped.
    fn list_report_sections(&self) -> Vec<(&'static str, Vec<String>)>;
}

impl RunFindingsExt for Run {
    fn find_job(&self, number: u32) -> Option<&Job> {
        self.jobs.iter().chain(&self.earlier_attempts).find(|job| job.number == number)
    }

    fn describe_failure_scope(&self, failure: &Failure) -> String {
        let first_job = failure.jobs.first().and_then(|&number| self.find_job(number));
        let cells = first_job.map(|job| {
            if failure.jobs.len() > 1 {
                format!("{} cells of {}", failure.jobs.len(), job.id)
            } else {
                job.name.clone()
            }
        });
        let base_note = failure
            .base_run
            .map(|run| format!("the base branch already fails in the same way, in run {run}"));
        [cells, failure.condition.clone(), base_note].into_iter().flatten().join("; ")
    }

    fn list_report_sections(&self) -> Vec<(&'static str, Vec<String>)> {
        let iter_findings = || self.jobs.iter().flat_map(|job| &job.findings);
        let sections = [
            (
                "New warnings",
                collect_distinct(
                    iter_findings()
                        .flat_map(|findings| &findings.new_warnings)
                        .map(Warning::format_line),
                ),
            ),
            (
                "Tests that have both failed and passed on this commit",
                collect_distinct(
                    iter_findings()
                        .flat_map(|findings| &findings.tests)
                        .flat_map(|tests| tests.flaky_tests.clone()),
                ),
            ),
            ("Omitted by pairwise reduction, and not run", self.omitted_cells.clone()),
        ];
        sections.into_iter().filter(|(_, items)| !items.is_empty()).collect()
    }
}

fn collect_distinct(texts: impl Iterator<Item = String>) -> Vec<String> {
    const MAX_ITEMS: usize = 30;
    texts.unique().take(MAX_ITEMS).collect()
}

fn format_count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
