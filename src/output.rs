//! Terminal output. Results are written to standard output, and all other messages to standard
//! error.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use chrono::TimeDelta;
use console::{Alignment, Style, measure_text_width, pad_str};
use gridci_common::now;
use gridci_proto::decode_timestamp;
use gridci_proto::{Conclusion, Run, Usage};
use gridci_report::format::{format_duration, format_duration_ms, format_size};
use gridci_report::prelude::*;
use itertools::Itertools;

/// The reader of standard output closed the pipe, as `head` does.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct StdoutClosed;

pub fn write_stdout(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(StdoutClosed.into()),
        result => Ok(result?),
    }
}

pub fn print_line(text: impl Display) -> Result<()> {
    write_stdout(format!("{text}\n").as_bytes())
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print_line(serde_json::to_string_pretty(value)?)
}

pub fn print_stderr(text: impl Display) {
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

pub fn to_exit_code(has_succeeded: bool) -> ExitCode {
    if has_succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Removes ANSI escape sequences from `text`, and replaces newlines and other control characters
/// with spaces.
pub fn sanitize_for_terminal(text: &str) -> String {
    console::strip_ansi_codes(text).chars().map(|c| if c.is_control() { ' ' } else { c }).collect()
}

pub fn get_state_style(state: &str) -> Style {
    match state {
        "success" | "ok" => Style::new().green(),
        "failure" | "lost" => Style::new().red(),
        "running" | "warning" => Style::new().yellow(),
        "cancelled" | "skipped" => Style::new().dim(),
        _ => Style::new(),
    }
}

/// Prints a table. A column is right-aligned if its heading starts with `>`. Empty columns are
/// omitted.
pub fn print_table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    let rows =
        rows.into_iter().map(|row| row.map(|cell| sanitize_for_terminal(&cell))).collect_vec();
    let widths = (0..N)
        .map(|column| rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(1))
        .collect_vec();
    let format_row = |row: [&str; N]| {
        let cells = (0..N).filter(|&column| widths[column] > 0).map(|column| {
            let heading = headings[column].trim_start_matches('>');
            let alignment =
                if heading == headings[column] { Alignment::Left } else { Alignment::Right };
            let style =
                if heading == "RESULT" { get_state_style(row[column]) } else { Style::new() };
            style.apply_to(pad_str(row[column], widths[column].max(heading.len()), alignment, None))
        });
        cells.format("  ").to_string().trim_end().to_owned()
    };
    let body = rows.iter().map(|row| format_row(row.each_ref().map(String::as_str)));
    print_line(
        [format_row(headings.map(|heading| heading.trim_start_matches('>')))]
            .into_iter()
            .chain(body)
            .join("\n"),
    )
}

/// Prints the report of `run`, and returns the exit code for its conclusion.
pub fn print_report(run: &Run, is_json: bool) -> Result<ExitCode> {
    let exit_code =
        to_exit_code(matches!(run.conclusion(), Conclusion::Success | Conclusion::None));
    let print_result =
        if is_json { print_json(&run.to_json(now())) } else { print_text_report(run) };
    print_result.or_else(|error| if error.is::<StdoutClosed>() { Ok(()) } else { Err(error) })?;
    Ok(exit_code)
}

fn print_text_report(run: &Run) -> Result<()> {
    let now = now();
    let has_remote_runners = run
        .jobs
        .iter()
        .filter_map(|job| job.runner.as_deref())
        .any(|runner| runner != crate::commands::local::RUNNER_NAME);
    let jobs = run.jobs.iter().map(|job| {
        let retry_suffix = job
            .retry_reasons
            .last()
            .map(|reason| format!(", after an attempt was {reason}"))
            .unwrap_or_default();
        let attempt = (job.attempt > 1).then(|| format!("attempt {}{retry_suffix}", job.attempt));
        let note = attempt
            .into_iter()
            .chain(job.reason.clone().or(job.format_current_step()))
            .chain(job.format_summary_items())
            .join("; ");
        let format_usage = |format_metric: fn(&Usage) -> Option<String>| {
            job.usage.as_ref().and_then(format_metric).unwrap_or_default()
        };
        let runner = job.runner.clone().filter(|_| has_remote_runners).unwrap_or_default();
        [
            job.name.clone(),
            job.state_name().into(),
            job.compute_run_time(now).map(format_duration).unwrap_or_default(),
            runner,
            if job.gpus.is_empty() { String::new() } else { job.gpus.len().to_string() },
            format_usage(|usage| Some(format!("{}%", usage.compute_gpu_utilization()?))),
            format_usage(|usage| usage.find_peak_gpu_memory().map(format_size)),
            format_usage(|usage| Some(format_duration_ms(usage.cpu_ms as i64))),
            format_usage(|usage| Some(format_size(usage.peak_memory_bytes))),
            note,
        ]
    });
    let mut total_row: [String; 10] = Default::default();
    (total_row[0], total_row[2]) = ("Total".into(), format_duration(run.compute_total_time(now)));
    let headings = [
        "JOB",
        "RESULT",
        ">TIME",
        "RUNNER",
        ">GPUS",
        ">GPU USE",
        ">GPU MEMORY",
        ">CPU",
        ">MEMORY",
        "NOTE",
    ];
    print_table(headings, jobs.chain([total_row]))?;
    for (heading, items) in run.list_report_sections() {
        print_line(format!(
            "\n{heading}:\n  {}",
            items.iter().map(|item| sanitize_for_terminal(item)).join("\n  ")
        ))?;
    }
    for job in &run.earlier_attempts {
        let (name, state) = (sanitize_for_terminal(&job.name), job.state_name());
        print_line(format!(
            "Attempt {} of {name}: {state}; its log is `gridci logs {} {}`",
            job.attempt, run.id, job.number
        ))?;
    }
    for failure in &run.failures {
        let cause = failure.cause.clone().unwrap_or_default();
        let log_location = if cause.log_line > 0 {
            format!(", at line {} of the log of job {}", cause.log_line, failure.jobs[0])
        } else {
            String::new()
        };
        let [scope, message, details, command] = [
            run.describe_failure_scope(failure),
            cause.format_line(),
            cause.format_details(),
            failure.command.clone(),
        ]
        .map(|text| sanitize_for_terminal(&text));
        print_line(format!(
            "\n{}\n  {message}\n  {details}{log_location}\n  To reproduce: {command}",
            get_state_style("failure").apply_to(scope)
        ))?;
    }
    let reason = run
        .reason
        .as_ref()
        .map(|reason| format!(" ({})", sanitize_for_terminal(reason)))
        .unwrap_or_default();
    let (workflow, state) = (
        sanitize_for_terminal(&run.workflow),
        get_state_style(run.state_name()).apply_to(run.state_name()),
    );
    if run.is_untimed {
        return print_line(format!("\nRun {} of {workflow}: imported run times", run.id));
    }
    print_line(format!(
        "\nRun {} of {workflow}: {state}{reason}, {} of wall time{}",
        run.id,
        format_duration(run.compute_wall_time(now)),
        run.estimated_finish_at
            .map(|expected_end| format!(
                ", and about {} remaining",
                format_duration((decode_timestamp(expected_end) - now).max(TimeDelta::zero()))
            ))
            .unwrap_or_default()
    ))
}
