//! Renders the titles and the Markdown summaries of run checks and job checks.

use chrono::TimeDelta;
use gridci_lang::Value;
use gridci_proto::{Cause, Conclusion, Job, Run, Status, decode_timestamp};
use gridci_report::failure_groups;
use gridci_report::format::format_duration;
use gridci_report::prelude::*;
use itertools::Itertools;

use super::markdown::{escape_markdown, format_code_block, truncate_text};

const MAX_COLUMNS: usize = 8;
const MAX_FAILURES: usize = 20;
/// Below GitHub's limit of 65,535 bytes, to reserve space for the truncation message.
const MAX_SUMMARY_BYTES: usize = 64_000;

/// The displayed state of a job. A run's title lists the states in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum JobState {
    Failed,
    Lost,
    Cancelled,
    AwaitingApproval,
    Running,
    Queued,
    Passed,
    Skipped,
}

impl JobState {
    fn from_job(job: &Job) -> Self {
        match job.conclusion() {
            _ if job.awaits_approval => Self::AwaitingApproval,
            _ if job.is_lost => Self::Lost,
            Conclusion::Success => Self::Passed,
            Conclusion::Failure => Self::Failed,
            Conclusion::Cancelled => Self::Cancelled,
            Conclusion::Skipped => Self::Skipped,
            Conclusion::None if job.status() == Status::Running => Self::Running,
            Conclusion::None => Self::Queued,
        }
    }

    fn label(self) -> &'static str {
        match self {
            Self::Failed => "failed",
            Self::Lost => "lost",
            Self::Cancelled => "cancelled",
            Self::AwaitingApproval => "awaiting approval",
            Self::Running => "running",
            Self::Queued => "queued",
            Self::Passed => "passed",
            Self::Skipped => "skipped",
        }
    }

    fn icon(self) -> &'static str {
        match self {
            Self::Passed => "✅",
            Self::Failed | Self::Lost => "❌",
            Self::Running => "🟡",
            Self::Queued | Self::AwaitingApproval => "🕓",
            Self::Cancelled | Self::Skipped => "⚪",
        }
    }
}

pub fn render_run_title(run: &Run) -> String {
    let counts = run.jobs.iter().map(JobState::from_job).sorted().dedup_with_count();
    let counts_text = counts.map(|(count, state)| format!("{count} {}", state.label())).join(", ");
    let counts_text = if run.omitted_cells.is_empty() {
        counts_text
    } else {
        format!("{counts_text}, {} left out", run.omitted_cells.len())
    };
    match run.finished_at.map(decode_timestamp) {
        Some(end) => format!("{counts_text} in {}", format_duration(run.compute_wall_time(end))),
        None => counts_text,
    }
}

pub fn render_run_summary(run: &Run, url: Option<&str>) -> String {
    let total_time = format_duration(run.jobs.iter().filter_map(get_run_time).sum());
    let run_link = match url {
        Some(url) => format!("[Run {} on gridci]({url})", run.id),
        None => format!("`gridci show {}`", run.id),
    };
    let attempt =
        if run.attempt > 1 { format!(" · attempt {}", run.attempt) } else { String::new() };
    let mut lines = vec![format!("**{total_time}** of machine time · {run_link}{attempt}\n")];
    lines.extend(run.reason.iter().map(|reason| format!("{}\n", escape_markdown(reason))));
    for artifact in run
        .jobs
        .iter()
        .flat_map(|job| &job.artifacts)
        .filter(|artifact| artifact.preview_path.is_some())
        .take(MAX_FAILURES)
    {
        lines.extend(url.map(|url| {
            format!(
                "[Preview of {}]({url}/artifacts/{}/preview)\n",
                escape_markdown(&artifact.name),
                artifact.id
            )
        }));
    }
    for failure in run.failures.iter().take(MAX_FAILURES) {
        let cause = failure.cause.clone().unwrap_or_default();
        let log_link = run
            .find_job(failure.jobs[0])
            .filter(|_| url.is_some())
            .map(|job| format!(" · {}", render_job_link("log".into(), job, url)))
            .unwrap_or_default();
        lines.push(format!(
            "### ❌ {}\n\n{}{}{log_link}\n",
            escape_markdown(&run.describe_failure_scope(failure)),
            format_code_block(&cause.format_line()),
            escape_markdown(&cause.format_details())
        ));
        lines.push(format!(
            "To reproduce it at {}:\n\n{}",
            run.commit,
            format_code_block(&failure.command)
        ));
    }
    let undiagnosed_jobs = run
        .jobs
        .iter()
        .filter(|job| job.conclusion() == Conclusion::Failure && job.causes().is_empty());
    lines.extend(undiagnosed_jobs.take(MAX_FAILURES).map(|job| {
        format!(
            "- ❌ {}: {}",
            render_job_link(escape_markdown(&job.name), job, url),
            escape_markdown(&truncate_text(&render_job_title(job), 300))
        )
    }));
    let groups = run.jobs.iter().chunk_by(|job| &job.id);
    let (matrices, single_jobs): (Vec<_>, Vec<_>) =
        groups.into_iter().map(|(_, jobs)| jobs.collect_vec()).partition(|jobs| jobs.len() > 1);
    if !single_jobs.is_empty() {
        lines.push("\n| Job | Result |\n|---|---|".into());
        lines.extend(single_jobs.concat().into_iter().map(|job| {
            format!("| {} | {} |", escape_markdown(&job.name), render_job_result(job, url))
        }));
    }
    lines.extend(matrices.iter().flat_map(|jobs| render_matrix_table(jobs, url)));
    for (heading, items) in run.list_report_sections() {
        lines.push(format!("\n### {heading}\n"));
        lines.extend(items.iter().map(|item| format!("- {}", escape_markdown(item))));
    }
    let mut text = String::new();
    for line in lines {
        if text.len() + line.len() > MAX_SUMMARY_BYTES {
            return text + &format!("\nThe rest does not fit here; see {run_link}.\n");
        }
        text += &(line + "\n");
    }
    text
}

/// Renders the matrix `jobs` as a table. The column axis is the one with the most values, up to
/// `MAX_COLUMNS`. The rows combine the other axes that have more than one value.
fn render_matrix_table(jobs: &[&Job], url: Option<&str>) -> Vec<String> {
    let matrices: Vec<Value> =
        jobs.iter().map(|job| serde_json::from_str(&job.matrix_json).unwrap_or_default()).collect();
    let get_axis_values = |axis: &str| {
        matrices.iter().map(|matrix| matrix.get(axis).to_label()).unique().collect_vec()
    };
    let axes = matrices
        .iter()
        .flat_map(Value::entries)
        .map(|(axis, _)| axis)
        .unique()
        .filter(|axis| get_axis_values(axis).len() > 1)
        .collect_vec();
    let column_axis = axes
        .iter()
        .copied()
        .filter(|axis| axes.len() > 1 && get_axis_values(axis).len() <= MAX_COLUMNS)
        .max_by_key(|axis| get_axis_values(axis).len());
    let row_axes = axes.iter().copied().filter(|axis| Some(*axis) != column_axis).collect_vec();
    let columns = column_axis.map_or(vec![String::new()], get_axis_values);
    let mut rows = indexmap::IndexMap::<_, Vec<Vec<String>>>::new();
    for (job, matrix) in jobs.iter().zip(&matrices) {
        let row = if row_axes.is_empty() {
            job.name.clone()
        } else {
            row_axes.iter().map(|axis| matrix.get(axis).to_label()).join(", ")
        };
        let column = column_axis
            .and_then(|axis| columns.iter().position(|value| *value == matrix.get(axis).to_label()))
            .unwrap_or(0);
        rows.entry(row).or_insert_with(|| vec![Vec::new(); columns.len()])[column]
            .push(render_job_result(job, url));
    }
    let headings = columns.iter().map(|value| {
        column_axis.map_or("Result".into(), |axis| escape_markdown(&format!("{axis} {value}")))
    });
    let header = format!(
        "\n### {}\n\n| {} | {} |\n|---|{}",
        escape_markdown(&jobs[0].id),
        escape_markdown(&row_axes.join(", ")),
        headings.format(" | "),
        "---|".repeat(columns.len())
    );
    let body = rows.iter().map(|(row, cells)| {
        format!(
            "| {} | {} |",
            escape_markdown(row),
            cells.iter().map(|cell| cell.join("<br>")).format(" | ")
        )
    });
    [header].into_iter().chain(body).collect()
}

pub fn render_job_title(job: &Job) -> String {
    let failed_step = job.steps.iter().find(|step| step.conclusion() == Conclusion::Failure);
    let reason = job
        .causes()
        .first()
        .map(Cause::format_line)
        .or(job.reason.clone())
        .or(failed_step.map(|step| format!("the step '{}' failed", step.name)));
    let label = JobState::from_job(job).label();
    match (get_run_time(job), reason.filter(|_| job.conclusion() != Conclusion::Success)) {
        (_, Some(reason)) if job.finished_at.is_some() || job.awaits_approval => reason,
        (Some(time), _) => format!("{label} in {}", format_duration(time)),
        _ => label.into(),
    }
}

/// Renders the summary of the check of `job`. Steps are omitted until the job finishes, so that the
/// check needs no update per step.
pub fn render_job_summary(run: &Run, job: &Job, url: Option<&str>) -> String {
    let runner = job
        .runner
        .as_ref()
        .map(|runner| format!(" on {}", escape_markdown(runner)))
        .unwrap_or_default();
    let log_link = url.map_or(format!("`gridci logs {} {}`", run.id, job.number), |_| {
        render_job_link("Log".into(), job, url)
    });
    let mut text = format!("Attempt {}{runner} · {log_link}\n\n", job.attempt);
    text.extend(
        job.retry_reasons
            .iter()
            .map(|reason| format!("An earlier attempt: {}\n\n", escape_markdown(reason))),
    );
    if job.finished_at.is_none() || job.steps.is_empty() {
        return text;
    }
    text.extend(
        job.annotations.iter().filter(|annotation| annotation.file.is_none()).take(10).map(
            |annotation| {
                format_code_block(&format!("{}: {}", annotation.level, annotation.message))
            },
        ),
    );
    text.extend(job.causes().iter().take(3).map(|cause| {
        format!(
            "{}{}\n\n",
            format_code_block(&cause.format_line()),
            escape_markdown(&cause.format_details())
        )
    }));
    text.extend(
        job.causes()
            .first()
            .map(|_| format_code_block(&failure_groups::build_repro_command(run, job))),
    );
    text += &format!("\n{}\n", job.format_summary_items().join(" · "));
    for tests in job.findings.iter().flat_map(|findings| &findings.tests) {
        text.extend(
            tests.failures.iter().map(|test| format!("- ❌ {}\n", escape_markdown(&test.name))),
        );
        text.extend(tests.slowest_tests.iter().take(3).map(|test| {
            format!("- Slow: {}, {}\n", escape_markdown(&test.name), test.format_duration())
        }));
    }
    text += "\n| Step | Result | Time |\n|---|---|--:|\n";
    for step in &job.steps {
        let time = step
            .started_at
            .zip(step.finished_at)
            .map(|(start, end)| decode_timestamp(end) - decode_timestamp(start))
            .map(|duration| format_duration(duration.max(TimeDelta::zero())))
            .unwrap_or_default();
        text += &format!(
            "| {} | {} | {time} |\n",
            escape_markdown(&step.name),
            step.conclusion().as_str().unwrap_or_default()
        );
    }
    // The content of `GITHUB_STEP_SUMMARY` is Markdown, so it is not escaped.
    text + "\n" + &job.summary
}

fn get_run_time(job: &Job) -> Option<TimeDelta> {
    job.compute_run_time(decode_timestamp(job.finished_at?))
}

fn render_job_result(job: &Job, url: Option<&str>) -> String {
    let state = JobState::from_job(job);
    let text = get_run_time(job)
        .filter(|_| matches!(state, JobState::Passed | JobState::Failed))
        .map_or(state.label().into(), format_duration);
    let icon = state.icon();
    format!(
        "{icon} {}{}",
        render_job_link(text, job, url),
        if job.is_flaky { " flaky" } else { "" }
    )
}

fn render_job_link(text: String, job: &Job, url: Option<&str>) -> String {
    match url.filter(|_| job.started_at.is_some()) {
        Some(url) => format!("[{text}]({url}/{})", job.format_page_path()),
        None => text,
    }
}
