//! Analyzes the durations within a run and across a workflow's runs. The web pages and the API
//! display these results.

mod matrix;
mod timeline;
pub mod trend;

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use gridci_proto::{Job, Run};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::status::{JobExt, RunExt, sum_durations};

pub use matrix::{MatrixTiming, Outlier};
pub use timeline::{Bar, Timeline};

const HOUR_MS: f64 = 3_600_000.0;

/// Hourly prices.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Prices {
    pub currency: String,
    /// The price per leased GPU.
    pub gpu: f64,
    /// The price per job, by label or runner name. The highest matching price applies.
    pub jobs: BTreeMap<String, f64>,
}

/// The time and cost breakdown of one run.
#[derive(Serialize)]
pub struct Timing {
    pub machine_ms: i64,
    /// This field and `queue_ms` are `None` for a run that was imported from durations only.
    pub wall_ms: Option<i64>,
    pub queue_ms: Option<i64>,
    pub gpu_hours: f64,
    pub cost: Option<f64>,
    pub currency: String,
    pub matrices: Vec<MatrixTiming>,
    pub outliers: Vec<Outlier>,
    pub timeline: Option<Timeline>,
}

impl Timing {
    pub fn from_run(run: &Run, prices: &Prices, now: DateTime<Utc>) -> Self {
        // Includes earlier attempts, because they also consumed machine time.
        let sum_weighted_hours = |get_rate: &dyn Fn(&Job) -> f64| {
            run.jobs.iter().chain(&run.earlier_attempts).fold(0.0, |sum, job| {
                let run_time = job.compute_run_time(now).unwrap_or_default();
                sum + get_rate(job) * run_time.num_milliseconds() as f64 / HOUR_MS
            })
        };
        let cells_by_job = run
            .jobs
            .iter()
            .into_group_map_by(|job| &job.id)
            .into_values()
            .filter(|jobs| jobs.len() > 1)
            .sorted_by_key(|jobs| &jobs[0].position);
        let (matrices, outliers): (Vec<_>, Vec<_>) =
            cells_by_job.map(|jobs| MatrixTiming::from_jobs(&jobs)).unzip();
        let queue_times = run.jobs.iter().filter_map(|job| job.compute_queue_time(now));
        Self {
            machine_ms: run.compute_total_time(now).num_milliseconds(),
            wall_ms: (!run.is_untimed).then(|| run.compute_wall_time(now).num_milliseconds()),
            queue_ms: (!run.is_untimed).then(|| sum_durations(queue_times).num_milliseconds()),
            gpu_hours: sum_weighted_hours(&|job| job.gpus.len() as f64),
            cost: Some(sum_weighted_hours(&|job| prices.compute_hourly_price(job)))
                .filter(|cost| *cost > 0.0),
            currency: prices.currency.clone(),
            matrices: matrices
                .into_iter()
                .filter(|matrix| !matrix.axes.is_empty() && matrix.median_ms > 0)
                .collect(),
            outliers: outliers.concat(),
            timeline: Timeline::from_run(run, now),
        }
    }
}

impl Prices {
    fn compute_hourly_price(&self, job: &Job) -> f64 {
        let matches_job = |name: &str| {
            job.labels.iter().chain(&job.runner).any(|label| label.eq_ignore_ascii_case(name))
        };
        self.jobs
            .iter()
            .filter(|(name, _)| matches_job(name))
            .map(|(_, price)| *price)
            .fold(0.0, f64::max)
            + self.gpu * job.gpus.len() as f64
    }
}

/// Returns the median of `values`, or zero if there are none.
pub fn compute_median(values: impl IntoIterator<Item = i64>) -> i64 {
    let sorted_values = values.into_iter().sorted().collect_vec();
    sorted_values.get(sorted_values.len() / 2).map_or(0, |upper_middle| {
        upper_middle.midpoint(sorted_values[(sorted_values.len() - 1) / 2])
    })
}
