//! Restricts a run to selected jobs and cells, and their dependencies.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::diagnostic::{Suggestion, sanitize_text};
use crate::expr::Scope;
use crate::value::{Value, parse_numeric_literal};
use crate::{Cell, Workflow};

/// A job and cell filter. It applies to the root workflow, not to called workflows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Selection {
    /// The selected job ids; empty selects all jobs.
    pub jobs: Vec<String>,
    /// `(axis, value)` filters, where the axis may be a dotted path. Multiple values for one axis
    /// are alternatives.
    pub matrix: Vec<(String, String)>,
}

#[derive(Debug, thiserror::Error)]
pub enum SelectionError {
    #[error("the workflow has no job '{}'{suggestion}", sanitize_text(.id))]
    UnknownJob { id: String, suggestion: Suggestion },
    #[error("no selected job has the matrix axis '{}'{suggestion}", sanitize_text(.axis))]
    UnknownAxis { axis: String, suggestion: Suggestion },
    /// No cell matches the filters. `job_id` is `None` if the cells of all jobs were searched.
    #[error(
        "{}no cell has {filters}; {available_values}",
        .job_id.as_ref().map(|id| format!("job '{id}': ")).unwrap_or_default()
    )]
    NoMatchingCell { job_id: Option<String>, filters: String, available_values: String },
}

impl Selection {
    /// Returns an error if a job, axis or value is statically known to select nothing.
    pub fn validate(&self, workflow: &Workflow, scope: &Scope) -> Result<(), SelectionError> {
        if let Some(id) = self.jobs.iter().find(|id| workflow.find_job_index(id).is_none()) {
            let suggestion = Suggestion::new(id, workflow.jobs.iter().map(|job| job.id.as_str()));
            return Err(SelectionError::UnknownJob { id: id.clone(), suggestion });
        }
        if self.matrix.is_empty() {
            return Ok(());
        }
        let mut cells = Vec::new();
        let mut is_fully_expanded = true;
        for (job, _) in workflow
            .jobs
            .iter()
            .zip(self.compute_included_jobs(workflow))
            .filter(|(_, is_included)| *is_included)
        {
            match job.expand_matrix(scope) {
                Ok(expansion) if !job.has_deferred_matrix() => {
                    self.select_cells(&job.id, &expansion.cells)?;
                    cells.extend(expansion.cells);
                }
                _ => is_fully_expanded = false,
            }
        }
        match self.matrix.iter().find(|(axis, _)| !has_axis(&cells, axis)) {
            _ if !is_fully_expanded => Ok(()),
            Some((axis, _)) => {
                let known_axes =
                    cells.iter().flat_map(|cell| cell.matrix.entries()).map(|entry| entry.0);
                let suggestion = Suggestion::new(axis, known_axes);
                Err(SelectionError::UnknownAxis { axis: axis.clone(), suggestion })
            }
            None if self.jobs.is_empty() && self.find_matching_cells(&cells).is_empty() => {
                Err(self.create_no_match_error(None, &cells))
            }
            None => Ok(()),
        }
    }

    /// Returns, for each job, whether it is selected or is a dependency of a selected job.
    pub fn compute_included_jobs(&self, workflow: &Workflow) -> Vec<bool> {
        let mut is_included = workflow
            .jobs
            .iter()
            .map(|job| self.jobs.is_empty() || self.contains_job(&job.id))
            .collect_vec();
        for &job in workflow.topological_order.iter().rev() {
            for &dependency in &workflow.jobs[job].needs {
                is_included[dependency] |= is_included[job];
            }
        }
        is_included
    }

    /// Returns the indices of the `cells` to run. A job that is only a dependency is filtered on
    /// the axes that it has, except for filters that none of its cells match.
    pub fn select_cells(&self, job_id: &str, cells: &[Cell]) -> Result<Vec<usize>, SelectionError> {
        match self.find_matching_cells(cells) {
            indices if indices.is_empty() && self.contains_job(job_id) => {
                Err(self.create_no_match_error(Some(job_id), cells))
            }
            indices if indices.is_empty() => {
                let has_matching_cell = |(axis, text): &&(String, String)| {
                    cells.iter().any(|cell| matches_text(cell.matrix.get_path(axis), text))
                };
                let matrix = self.matrix.iter().filter(has_matching_cell).cloned().collect();
                let indices = Self { jobs: Vec::new(), matrix }.find_matching_cells(cells);
                Ok(if indices.is_empty() { (0..cells.len()).collect() } else { indices })
            }
            indices => Ok(indices),
        }
    }

    fn contains_job(&self, job_id: &str) -> bool {
        self.jobs.iter().any(|id| id.eq_ignore_ascii_case(job_id))
    }

    fn find_matching_cells(&self, cells: &[Cell]) -> Vec<usize> {
        let applicable_filters = self.matrix.iter().filter(|(axis, _)| has_axis(cells, axis));
        let requested_values =
            applicable_filters.map(|(axis, value)| (axis, value)).into_group_map();
        let is_match = |cell: &Cell| {
            requested_values.iter().all(|(axis, texts)| {
                texts.iter().any(|text| matches_text(cell.matrix.get_path(axis), text))
            })
        };
        cells.iter().positions(is_match).collect()
    }

    fn create_no_match_error(&self, job_id: Option<&str>, cells: &[Cell]) -> SelectionError {
        let filters =
            self.matrix.iter().map(|(axis, value)| format!("{axis}={value}")).join(" and ");
        let format_values = |axis: &String| {
            let values = cells
                .iter()
                .map(|cell| cell.matrix.get_path(axis))
                .filter(|value| !value.is_null());
            format!("{axis} has {}", values.map(Value::to_json).unique().take(20).join(", "))
        };
        let axes = self.matrix.iter().map(|(axis, _)| axis).filter(|axis| has_axis(cells, axis));
        let available_values = axes.unique().map(format_values).join("; ");
        SelectionError::NoMatchingCell {
            job_id: job_id.map(str::to_owned),
            filters,
            available_values,
        }
    }
}

fn has_axis(cells: &[Cell], axis: &str) -> bool {
    cells.iter().any(|cell| !cell.matrix.get_path(axis).is_null())
}

/// Returns true if `text` denotes `value`. An unquoted `3.10` in YAML is the number 3.1, so both
/// `3.10` and `3.1` match it.
fn matches_text(value: &Value, text: &str) -> bool {
    match value {
        Value::Number(number) => parse_numeric_literal(text) == Some(*number),
        other => other.is_primitive() && other.to_text().eq_ignore_ascii_case(text),
    }
}
