//! Computes the effect of each matrix axis on the duration of a job's cells. Only successful cells
//! are included.

use chrono::DateTime;
use gridci_lang::Value;
use gridci_proto::{Conclusion, Job};
use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;
use serde::Serialize;

use super::compute_median;
use crate::status::JobExt;

const MAX_AXES: usize = 6;
/// An axis with more values is an enumeration, such as shards, which the job table displays better.
const MAX_AXIS_VALUES: usize = 32;
/// An outlier deviates from its expected duration by more than all three thresholds: a factor, a
/// multiple of the median absolute residual, and an absolute time.
const MIN_OUTLIER_FACTOR: f64 = 1.5;
const MIN_OUTLIER_DEVIATIONS: f64 = 5.0;
const MIN_OUTLIER_DIFFERENCE_MS: i64 = 1000;

/// The duration analysis of one matrix job.
#[derive(Serialize)]
pub struct MatrixTiming {
    pub job: String,
    pub median_ms: i64,
    /// Sorted by largest effect first.
    pub axes: Vec<Axis>,
    /// One heat map for each pair of axes.
    #[serde(rename = "maps")]
    pub heat_maps: Vec<HeatMap>,
}

#[derive(Serialize)]
pub struct Axis {
    pub name: String,
    pub values: Vec<AxisValueEffect>,
}

#[derive(Serialize)]
pub struct AxisValueEffect {
    pub value: String,
    pub mean_ms: Option<i64>,
    /// The duration relative to the cells with any other value: 0.2 means 20% longer. Outliers are
    /// excluded.
    pub effect: Option<f64>,
}

#[derive(Serialize)]
pub struct HeatMap {
    #[serde(rename = "down")]
    pub row_axis: String,
    #[serde(rename = "across")]
    pub column_axis: String,
    pub rows: Vec<String>,
    pub columns: Vec<String>,
    /// Indexed by row, then by column.
    pub tiles: Vec<Vec<Tile>>,
}

#[derive(Serialize)]
pub struct Tile {
    pub mean_ms: Option<i64>,
    /// From 0 to 1, on a common scale for all heat maps of the job.
    #[serde(rename = "heat")]
    pub intensity: f64,
    #[serde(rename = "failed")]
    pub failed_count: usize,
    #[serde(rename = "outliers")]
    pub outlier_count: usize,
}

#[derive(Clone, Serialize)]
pub struct Outlier {
    pub number: u32,
    pub name: String,
    #[serde(rename = "ms")]
    pub duration_ms: i64,
    pub expected_ms: i64,
}

struct DataPoint<'a> {
    job: &'a Job,
    /// The index of the cell's value on each axis.
    value_indexes: Vec<usize>,
    duration_ms: Option<i64>,
    is_outlier: bool,
}

fn compute_mean_duration<'a>(points: impl IntoIterator<Item = &'a DataPoint<'a>>) -> Option<i64> {
    let durations = points
        .into_iter()
        .filter(|point| !point.is_outlier)
        .filter_map(|point| point.duration_ms)
        .collect_vec();
    durations.iter().sum::<i64>().checked_div(durations.len() as i64)
}

impl MatrixTiming {
    /// Analyzes `jobs`, which must be one or more cells of the same job.
    pub(super) fn from_jobs(jobs: &[&Job]) -> (Self, Vec<Outlier>) {
        let (axis_values, mut points) = collect_data_points(jobs);
        let median_ms = compute_median(points.iter().filter_map(|point| point.duration_ms));
        let outliers = mark_outliers(&mut points, axis_values.len(), median_ms);
        let compute_max_effect = |axis: &Axis| {
            axis.values.iter().filter_map(|value| value.effect).map(f64::abs).fold(0.0, f64::max)
        };
        let axes: IndexMap<usize, Axis> = axis_values
            .into_iter()
            .enumerate()
            .map(|(index, (name, values))| (index, analyze_axis(&points, index, name, values)))
            .sorted_by(|a, b| compute_max_effect(&b.1).total_cmp(&compute_max_effect(&a.1)))
            .collect();
        let heat_maps = build_heat_maps(&points, &axes, median_ms);
        let axes = axes.into_values().collect();
        (Self { job: jobs[0].id.clone(), median_ms, axes, heat_maps }, outliers)
    }
}

/// Returns the name and the distinct values of each analyzed axis, and one data point per job.
fn collect_data_points<'a>(
    jobs: &[&'a Job],
) -> (Vec<(String, IndexSet<String>)>, Vec<DataPoint<'a>>) {
    let matrices: Vec<Value> =
        jobs.iter().map(|job| serde_json::from_str(&job.matrix_json).unwrap_or_default()).collect();
    let list_values = |axis: &str| -> IndexSet<_> {
        matrices.iter().map(|matrix| matrix.get(axis).to_label()).collect()
    };
    let axis_values = matrices
        .iter()
        .flat_map(Value::entries)
        .map(|(axis, _)| axis)
        .unique()
        .map(|axis| (axis.to_owned(), list_values(axis)))
        .filter(|(_, values)| (2..=MAX_AXIS_VALUES).contains(&values.len()))
        .take(MAX_AXES)
        .collect_vec();
    let build_point = |(&job, matrix): (&&'a Job, &Value)| DataPoint {
        job,
        value_indexes: axis_values
            .iter()
            .filter_map(|(axis, values)| values.get_index_of(&matrix.get(axis).to_label()))
            .collect(),
        duration_ms: job
            .compute_run_time(DateTime::UNIX_EPOCH)
            .filter(|_| job.conclusion() == Conclusion::Success)
            .map(|duration| duration.num_milliseconds()),
        is_outlier: false,
    };
    let points = jobs.iter().zip(&matrices).map(build_point).collect();
    (axis_values, points)
}

fn analyze_axis(
    points: &[DataPoint],
    axis_index: usize,
    name: String,
    values: IndexSet<String>,
) -> Axis {
    let compute_effect = |(index, value)| {
        let (matching_points, other_points): (Vec<_>, Vec<_>) =
            points.iter().partition(|point| point.value_indexes[axis_index] == index);
        let mean_ms = compute_mean_duration(matching_points);
        let effect = mean_ms
            .zip(compute_mean_duration(other_points))
            .map(|(mean_ms, other_mean_ms)| mean_ms as f64 / other_mean_ms.max(1) as f64 - 1.0);
        AxisValueEffect { value, mean_ms, effect }
    };
    Axis { name, values: values.into_iter().enumerate().map(compute_effect).collect() }
}

/// Returns one heat map for each pair of `axes`, which are keyed by their index in
/// `DataPoint::value_indexes`.
fn build_heat_maps(
    points: &[DataPoint],
    axes: &IndexMap<usize, Axis>,
    median_ms: i64,
) -> Vec<HeatMap> {
    let durations_ms =
        points.iter().filter(|point| !point.is_outlier).filter_map(|point| point.duration_ms);
    let (min_ms, max_ms) = durations_ms.minmax().into_option().unwrap_or_default();
    // The scale spans at least a quarter of the median duration, so that noise does not appear as a
    // pattern.
    let span_ms = (max_ms - min_ms).max(median_ms / 4).max(1) as f64;
    let build_tile = |points: &[&DataPoint]| {
        let mean_ms = compute_mean_duration(points.iter().copied())
            .or(points.iter().find_map(|point| point.duration_ms));
        Tile {
            mean_ms,
            intensity: mean_ms
                .map_or(0.0, |mean_ms| ((mean_ms - min_ms) as f64 / span_ms).clamp(0.0, 1.0)),
            failed_count: points
                .iter()
                .filter(|point| point.job.conclusion() == Conclusion::Failure)
                .count(),
            outlier_count: points.iter().filter(|point| point.is_outlier).count(),
        }
    };
    let list_value_names =
        |axis: &Axis| axis.values.iter().map(|effect| effect.value.clone()).collect_vec();
    let mut heat_maps = Vec::new();
    for [(&column_axis_index, column_axis), (&row_axis_index, row_axis)] in
        axes.iter().array_combinations()
    {
        let groups = points.iter().into_group_map_by(|point| {
            (point.value_indexes[row_axis_index], point.value_indexes[column_axis_index])
        });
        let build_row = |row| {
            (0..column_axis.values.len())
                .map(|column| build_tile(groups.get(&(row, column)).map_or(&[][..], Vec::as_slice)))
                .collect()
        };
        heat_maps.push(HeatMap {
            row_axis: row_axis.name.clone(),
            column_axis: column_axis.name.clone(),
            rows: list_value_names(row_axis),
            columns: list_value_names(column_axis),
            tiles: (0..row_axis.values.len()).map(build_row).collect(),
        });
    }
    heat_maps
}

/// Marks and returns the outliers. Each cell is compared with the duration predicted by its axis
/// values, so the cells of a uniformly slow CUDA version are not outliers.
fn mark_outliers(points: &mut [DataPoint], axis_count: usize, median_ms: i64) -> Vec<Outlier> {
    let timed_points = points
        .iter()
        .enumerate()
        .filter_map(|(index, point)| Some((index, point.duration_ms?)))
        .collect_vec();
    if timed_points.len() < 4 {
        return Vec::new();
    }
    // Residuals are log ratios multiplied by 1000. For each axis in turn, the median of each value
    // is subtracted.
    let mut residuals = timed_points
        .iter()
        .map(|(_, duration_ms)| {
            (1000.0 * ((*duration_ms).max(1) as f64 / median_ms.max(1) as f64).ln()) as i64
        })
        .collect_vec();
    for axis in 0..axis_count {
        for group in (0..timed_points.len())
            .into_group_map_by(|&point_index| {
                points[timed_points[point_index].0].value_indexes[axis]
            })
            .into_values()
        {
            let shift = compute_median(group.iter().map(|&point_index| residuals[point_index]));
            // If a group has only two cells and they differ, neither can be identified as the
            // outlier.
            let is_reliable =
                group.len() > 2 || (group.len() == 2 && (residuals[group[0]] - shift).abs() < 200);
            group
                .into_iter()
                .filter(|_| is_reliable)
                .for_each(|point_index| residuals[point_index] -= shift);
        }
    }
    let threshold = (1000.0 * MIN_OUTLIER_FACTOR.ln()).max(
        MIN_OUTLIER_DEVIATIONS
            * compute_median(residuals.iter().map(|residual| residual.abs())) as f64,
    );
    let mut outliers = Vec::new();
    for ((index, duration_ms), residual) in timed_points.into_iter().zip(residuals) {
        let (point, expected_ms) = (
            &mut points[index],
            (duration_ms.max(1) as f64 / (residual as f64 / 1000.0).exp()) as i64,
        );
        point.is_outlier = residual.abs() as f64 > threshold
            && (duration_ms - expected_ms).abs() > MIN_OUTLIER_DIFFERENCE_MS;
        outliers.extend(point.is_outlier.then(|| Outlier {
            number: point.job.number,
            name: point.job.name.clone(),
            duration_ms,
            expected_ms,
        }));
    }
    outliers
}
