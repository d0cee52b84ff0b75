//! The measurements of a benchmark, with their targets.

use itertools::Itertools;
use serde::Serialize;

#[derive(Default)]
pub struct Report(Vec<Measurement>);

#[derive(Serialize)]
pub struct Measurement {
    name: String,
    value: f64,
    unit: &'static str,
    target: Option<String>,
    #[serde(rename = "met")]
    is_met: bool,
}

impl Report {
    pub fn add(
        &mut self,
        name: impl Into<String>,
        value: f64,
        unit: &'static str,
    ) -> &mut Measurement {
        self.0.push_mut(Measurement { name: name.into(), value, unit, target: None, is_met: true })
    }

    pub fn are_targets_met(&self) -> bool {
        self.0.iter().all(|measurement| measurement.is_met)
    }

    pub fn render_json(&self) -> String {
        format!("{:#}", serde_json::json!(self.0))
    }

    pub fn render_table(&self) -> String {
        let rows = self.0.iter().map(|measurement| {
            let (name, value) = (&measurement.name, measurement.format_value(measurement.value));
            let status_suffix = if measurement.is_met { "" } else { ": MISSED" };
            format!(
                "| {name} | {value} | {}{status_suffix} |",
                measurement.target.as_deref().unwrap_or("")
            )
        });
        format!("| Measure | Value | Target |\n|---|---|---|\n{}", rows.format("\n"))
    }
}

impl Measurement {
    pub fn set_upper_bound(&mut self, limit: f64) {
        (self.target, self.is_met) =
            (Some(format!("at most {}", self.format_value(limit))), self.value <= limit);
    }

    pub fn set_lower_bound(&mut self, limit: f64) {
        (self.target, self.is_met) =
            (Some(format!("at least {}", self.format_value(limit))), self.value >= limit);
    }

    fn format_value(&self, value: f64) -> String {
        let decimals = match value {
            _ if value.fract() == 0.0 => 0,
            ..1.0 => 2,
            ..1000.0 => 1,
            _ => 0,
        };
        format!("{value:.decimals$} {}", self.unit).trim_end().to_owned()
    }
}

pub fn compute_median(values: impl IntoIterator<Item = f64>) -> f64 {
    compute_percentile(values, 50)
}

pub fn compute_percentile(values: impl IntoIterator<Item = f64>, percent: usize) -> f64 {
    let sorted_values = values.into_iter().sorted_by(f64::total_cmp).collect_vec();
    sorted_values.get(sorted_values.len() * percent / 100).copied().unwrap_or(f64::NAN)
}
