//! The progress display for terminals: one line per running cell, and the log tail of each failed
//! cell.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use gridci_proto::update::Update;
use gridci_proto::{Conclusion, Job, Status};
use gridci_report::prelude::*;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use itertools::Itertools;

use super::format_job_result;
use crate::output::{get_state_style, sanitize_for_terminal};

const TAIL_BYTES: usize = 8192;
const TAIL_LINES: usize = 20;
const REFRESH_INTERVAL: Duration = Duration::from_millis(200);

/// The state of the progress display.
pub struct ProgressView {
    progress_bars: MultiProgress,
    style: ProgressStyle,
    summary: ProgressBar,
    cells: HashMap<u32, Cell>,
    /// The number of cells in each [`Status`].
    status_counts: [usize; 3],
    /// The number of rows that can still be added without scrolling the summary off the screen.
    free_rows: usize,
}

#[derive(Default)]
struct Cell {
    job: Job,
    row: Option<ProgressBar>,
    tail: Vec<u8>,
}

impl ProgressView {
    pub fn new() -> Result<Self> {
        let progress_bars = MultiProgress::new();
        let summary = progress_bars.add(
            ProgressBar::no_length()
                .with_style(ProgressStyle::with_template("{elapsed:>4} {wide_msg:.bold}")?),
        );
        summary.enable_steady_tick(REFRESH_INTERVAL);
        let style = ProgressStyle::with_template(
            "{spinner:.yellow} {prefix} {elapsed:.dim} {wide_msg:.dim}",
        )?;
        let free_rows = usize::from(console::Term::stderr().size().0).saturating_sub(3);
        Ok(Self {
            progress_bars,
            style,
            summary,
            cells: HashMap::new(),
            status_counts: [0; 3],
            free_rows,
        })
    }

    pub fn apply_update(&mut self, update: Update) {
        match update {
            Update::Log(log_chunk) => {
                let Some(cell) = self.cells.get_mut(&log_chunk.job) else { return };
                cell.job.progress = log_chunk.progress;
                cell.tail.extend_from_slice(
                    &log_chunk.data[log_chunk.data.len().saturating_sub(TAIL_BYTES)..],
                );
                cell.tail.drain(..cell.tail.len().saturating_sub(TAIL_BYTES));
                cell.redraw();
            }
            Update::RemovedJob(number) => {
                self.remove_cell(number)
                    .into_iter()
                    .for_each(|mut cell| self.remove_row(&mut cell));
            }
            Update::Job(job) => {
                let mut cell = self.remove_cell(job.number).unwrap_or_default();
                let previous_status = std::mem::replace(&mut cell.job, *job).status();
                match cell.job.status() {
                    Status::Running if cell.row.is_none() && self.free_rows > 0 => {
                        let row = ProgressBar::no_length()
                            .with_style(self.style.clone())
                            .with_prefix(sanitize_for_terminal(&cell.job.name));
                        cell.row
                            .insert(self.progress_bars.insert_before(&self.summary, row))
                            .enable_steady_tick(REFRESH_INTERVAL);
                        self.free_rows -= 1;
                    }
                    Status::Completed if previous_status != Status::Completed => {
                        self.print_cell_result(&mut cell)
                    }
                    _ => {}
                }
                cell.redraw();
                self.status_counts[cell.job.status() as usize] += 1;
                self.cells.insert(cell.job.number, cell);
            }
        }
        let [waiting_count, running_count, completed_count] = self.status_counts;
        self.summary.set_message(format!(
            "{completed_count} of {} done, {running_count} running, {waiting_count} waiting",
            self.cells.len()
        ));
    }

    fn remove_cell(&mut self, number: u32) -> Option<Cell> {
        self.cells
            .remove(&number)
            .inspect(|cell| self.status_counts[cell.job.status() as usize] -= 1)
    }

    fn remove_row(&mut self, cell: &mut Cell) {
        if let Some(row) = cell.row.take() {
            row.finish_and_clear();
            self.progress_bars.remove(&row);
            self.free_rows += 1;
        }
    }

    fn print_cell_result(&mut self, cell: &mut Cell) {
        self.remove_row(cell);
        let style = get_state_style(cell.job.state_name()).for_stderr();
        let mut lines = vec![format!(
            "{} {}",
            sanitize_for_terminal(&cell.job.name),
            style.apply_to(format_job_result(&cell.job))
        )];
        let tail = String::from_utf8_lossy(&std::mem::take(&mut cell.tail)).into_owned();
        if cell.job.conclusion() == Conclusion::Failure {
            lines.extend(
                tail.lines().tail(TAIL_LINES).map(|line| {
                    format!("  {} {}", style.apply_to("│"), sanitize_for_terminal(line))
                }),
            );
        }
        let _ = self.progress_bars.println(lines.join("\n"));
    }
}

impl Cell {
    fn redraw(&self) {
        let Some(row) = &self.row else { return };
        let tail = String::from_utf8_lossy(&self.tail);
        let last_line = tail
            .lines()
            .next_back()
            .filter(|line| !line.starts_with("==> ") && !line.starts_with("$ "));
        row.set_message(sanitize_for_terminal(
            &self.job.format_current_step().as_deref().into_iter().chain(last_line).join(" · "),
        ));
    }
}

impl Drop for ProgressView {
    fn drop(&mut self) {
        self.summary.finish_and_clear();
        let _ = self.progress_bars.clear();
    }
}
