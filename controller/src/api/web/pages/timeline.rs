//! The geometry of the timeline on a run's page: its bars, its ticks and its queue chart.

use chrono::{DateTime, Utc};
use gridci_proto::Job;
use gridci_report::prelude::*;
use gridci_report::timing::{Bar, Timeline};
use itertools::Itertools;

use super::format::{format_css_percent, format_duration_ms};

pub const MAX_TIMELINE_ROWS: usize = 200;
/// The width of the queue chart's SVG view box, whose height is 100.
const CHART_WIDTH: i64 = 1000;
const MAX_TICK_COUNT: i64 = 7;
const TICK_STEPS_MS: [i64; 17] = [
    10, 50, 100, 500, 1000, 2000, 5000, 15_000, 30_000, 60_000, 120_000, 300_000, 900_000,
    1_800_000, 3_600_000, 7_200_000, 21_600_000,
];

pub fn format_bar_style(timeline: &Timeline, bar: &Bar) -> String {
    format!(
        "left: {}; width: {}",
        format_css_percent(bar.start_ms, timeline.duration_ms),
        format_css_percent(bar.end_ms - bar.start_ms, timeline.duration_ms)
    )
}

/// Returns the SVG path of the number of queued `jobs` over time, and the maximum of that number.
pub fn build_queue_chart<'a>(
    timeline: &Timeline,
    jobs: impl Iterator<Item = &'a Job>,
    now: DateTime<Utc>,
) -> (String, i64) {
    let to_x = |offset_ms: i64| (offset_ms * CHART_WIDTH / timeline.duration_ms).min(CHART_WIDTH);
    let deltas = jobs
        .filter_map(|job| {
            let offset_ms = job.queued_at? - timeline.started_at;
            Some((offset_ms, job.compute_queue_time(now)?.num_milliseconds()))
        })
        .filter(|(offset_ms, queue_ms)| {
            *offset_ms >= 0 && queue_ms * CHART_WIDTH > timeline.duration_ms
        })
        .flat_map(|(offset_ms, queue_ms)| [(to_x(offset_ms), 1), (to_x(offset_ms + queue_ms), -1)]);
    let deltas = deltas.into_grouping_map().sum().into_iter().sorted();
    let points = deltas
        .scan(0, |queue_length, (x, delta)| {
            *queue_length += delta;
            Some((x, *queue_length))
        })
        .collect_vec();
    let max_length = points.iter().map(|(_, queue_length)| *queue_length).max().unwrap_or(0);
    let mut segments = points
        .iter()
        .map(|(x, queue_length)| format!("H{x}V{}", 100 - 100 * queue_length / max_length.max(1)));
    (format!("M0 100{}V100z", segments.join("")), max_length)
}

/// Returns the label and the CSS offset of each tick on the time axis.
pub fn build_ticks(timeline: &Timeline) -> Vec<(String, String)> {
    let step_ms = TICK_STEPS_MS
        .into_iter()
        .find(|step_ms| timeline.duration_ms / step_ms < MAX_TICK_COUNT)
        .unwrap_or(timeline.duration_ms / 4);
    let format_label = |time_ms: i64| match time_ms {
        0 => "0".into(),
        _ => format_duration_ms(time_ms).replace(" 0s", "").replace(" 0m", ""),
    };
    (0..timeline.duration_ms * 19 / 20)
        .step_by(step_ms as usize)
        .map(|time_ms| (format_label(time_ms), format_css_percent(time_ms, timeline.duration_ms)))
        .collect()
}
