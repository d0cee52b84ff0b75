//! Estimates the duration of each cell of a workflow from its past runs or from cells with the same
//! axis values.

use std::collections::{HashMap, HashSet};

use chrono::TimeDelta;
use gridci_lang::Value;
use gridci_proto::decode_duration;
use gridci_report::timing::compute_median;
use itertools::Itertools;

use crate::compute_hash;
use crate::model::Cell;

/// The number of recent durations per cell: enough for the median to ignore one outlier, and few
/// enough to track a change.
const MAX_SAMPLES: usize = 5;

/// Identifies a cell across the runs of its workflow.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct CellIdentity {
    pub job_id: String,
    pub name: String,
    /// The cell's matrix values as JSON.
    pub matrix: String,
}

/// Duration estimates and recent failures from the past runs of a workflow. The private
/// durations are in milliseconds.
#[derive(Clone, Default)]
pub struct History {
    /// Median durations, keyed by a hash of the `CellIdentity` to save memory, because every active
    /// run has a separate `History`.
    cell_durations: HashMap<u64, i64>,
    job_stats: HashMap<String, JobStats>,
    /// The duration of the longest job in each reusable workflow call, by the name of the calling
    /// cell.
    call_durations: HashMap<String, i64>,
    /// The median duration over all cells, used for a job without history.
    median_ms: Option<i64>,
    /// Hashes of the cells that failed in their last run on the same branch or pull request.
    failed_cells: HashSet<u64>,
}

#[derive(Clone)]
struct JobStats {
    median_ms: i64,
    /// For each `(axis, value)`, the ratio of its cells' median duration to the job's median
    /// duration.
    axis_factors: HashMap<(String, String), f64>,
}

impl CellIdentity {
    pub fn from_cell(cell: &Cell) -> Self {
        Self { job_id: cell.job_id.clone(), name: cell.name.clone(), matrix: cell.matrix.to_json() }
    }
}

impl History {
    /// Builds the history from `durations` of successful cells, newest first.
    pub fn new(
        durations: Vec<(CellIdentity, TimeDelta)>,
        failed_cells: HashSet<CellIdentity>,
    ) -> Self {
        let compute_recent_median = |(identity, durations): (_, Vec<TimeDelta>)| {
            let recent_durations = durations.iter().take(MAX_SAMPLES);
            (identity, compute_median(recent_durations.map(TimeDelta::num_milliseconds)))
        };
        let cells: HashMap<_, _> =
            durations.into_iter().into_group_map().into_iter().map(compute_recent_median).collect();
        let jobs = cells
            .iter()
            .into_group_map_by(|(identity, _)| identity.job_id.clone())
            .into_iter()
            .map(|(job, cells)| {
                let duration_ms =
                    compute_median(cells.iter().map(|(_, duration_ms)| **duration_ms)).max(1);
                let durations_by_value = cells.into_iter().flat_map(|(identity, duration_ms)| {
                    list_axis_values(&serde_json::from_str(&identity.matrix).unwrap_or_default())
                        .into_iter()
                        .map(|value| (value, *duration_ms))
                });
                let factors =
                    durations_by_value.into_group_map().into_iter().map(|(value, durations)| {
                        (value, compute_median(durations) as f64 / duration_ms as f64)
                    });
                (job, JobStats { median_ms: duration_ms, axis_factors: factors.collect() })
            });
        let calls = cells.iter().flat_map(|(CellIdentity { job_id, name, .. }, &duration_ms)| {
            let separators = name.match_indices(" / ").filter(|_| job_id.contains('/'));
            separators.map(move |(end, _)| (name[..end].to_owned(), duration_ms))
        });
        Self {
            call_durations: calls.into_grouping_map().max(),
            job_stats: jobs.collect(),
            median_ms: (!cells.is_empty()).then(|| compute_median(cells.values().copied())),
            cell_durations: cells
                .iter()
                .map(|(identity, &duration_ms)| (compute_hash(identity), duration_ms))
                .collect(),
            failed_cells: HashSet::new(),
        }
        .with_failed_cells(failed_cells)
    }

    pub fn with_failed_cells(self, failed_cells: HashSet<CellIdentity>) -> Self {
        Self { failed_cells: failed_cells.iter().map(compute_hash).collect(), ..self }
    }

    /// Returns the estimated duration of `cell`, or `None` if its job has never succeeded.
    pub fn estimate_duration(&self, cell: &Cell) -> Option<TimeDelta> {
        let Some(job) = self.job_stats.get(&cell.job_id) else {
            return self.call_durations.get(&cell.name).copied().map(decode_duration);
        };
        let estimate_from_axes = || {
            // Deduplicates equal factors, because axis values that always occur together would
            // apply the same factor several times.
            let factors = list_axis_values(&cell.matrix)
                .into_iter()
                .filter_map(|value| job.axis_factors.get(&value).copied());
            (job.median_ms as f64 * factors.unique_by(|factor| factor.to_bits()).product::<f64>())
                as i64
        };
        let recorded_ms = self.cell_durations.get(&compute_hash(CellIdentity::from_cell(cell)));
        Some(decode_duration(recorded_ms.copied().unwrap_or_else(estimate_from_axes)))
    }

    /// Returns the median duration over all cells, or `None` if there is no history.
    pub fn get_median_duration(&self) -> Option<TimeDelta> {
        self.median_ms.map(decode_duration)
    }

    pub fn has_failed(&self, cell: &Cell) -> bool {
        !self.failed_cells.is_empty()
            && self.failed_cells.contains(&compute_hash(CellIdentity::from_cell(cell)))
    }

    /// Returns true if `cell` has an axis value with which its job has never succeeded.
    pub fn has_new_axis_value(&self, cell: &Cell) -> bool {
        self.job_stats.get(&cell.job_id).is_some_and(|job| {
            list_axis_values(&cell.matrix).iter().any(|value| !job.axis_factors.contains_key(value))
        })
    }
}

pub fn list_axis_values(matrix: &Value) -> Vec<(String, String)> {
    matrix.entries().map(|(axis, value)| (axis.to_owned(), value.to_label())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimate_uses_axis_factors_and_ignores_outlier() {
        let create_cell = |python: &str, cuda: &str| Cell {
            job_id: "build".into(),
            matrix: Value::object([("python", python), ("cuda", cuda)]),
            ..Cell::default()
        };
        let mut durations =
            itertools::iproduct!(["3.11", "3.12"], [("11", 100), ("12", 100), ("13", 300)])
                .map(|(python, (cuda, duration_ms))| {
                    (
                        CellIdentity::from_cell(&create_cell(python, cuda)),
                        decode_duration(duration_ms),
                    )
                })
                .collect_vec();
        durations.extend([4, 100].map(|duration_ms| {
            (CellIdentity::from_cell(&create_cell("3.11", "11")), decode_duration(duration_ms))
        }));
        let history = History::new(durations, HashSet::new());
        assert_eq!(
            [create_cell("3.11", "11"), create_cell("3.13", "12"), create_cell("3.13", "13")]
                .map(|cell| history.estimate_duration(&cell)),
            [100, 100, 300].map(decode_duration).map(Some)
        );
        assert!(
            history.has_new_axis_value(&create_cell("3.13", "12"))
                && !history.has_new_axis_value(&create_cell("3.12", "12"))
        );
    }
}
