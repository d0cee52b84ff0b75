//! Expands a job's `strategy` into cells, with the same order and names as on GitHub.

use std::sync::Arc;

use indexmap::IndexMap;
use itertools::Itertools;

use crate::diagnostic::{Position, Problem, Problems, Suggestion};
use crate::expr::Scope;
use crate::template::{Kind, Template};
use crate::value::{Object, Value};
use crate::workflow::Job;

const MAX_CELLS: usize = 10_000;
const GITHUB_MAX_CELLS: usize = 256;
/// Maximum number of combinations before `exclude` is applied.
const MAX_COMBINATIONS: usize = 100_000;
/// Maximum product of the combination count and the estimated size of the `include` and `exclude`
/// filters.
const MAX_COMPARED_BYTES: usize = 1 << 30;
const MAX_BYTES: usize = 48 << 20;
const MAX_NAME_LENGTH: usize = 100;
const MAX_COMPUTED_NAME_LENGTH: usize = 1000;

/// The cells and scheduling settings of an expanded `strategy`.
#[derive(Debug)]
pub struct Expansion {
    pub fail_fast: bool,
    pub max_parallel: usize,
    /// Never empty: a job without a matrix has one cell.
    pub cells: Vec<Cell>,
}

#[derive(Clone, Debug, Default)]
pub struct Cell {
    /// The `matrix` context; null for a job without a matrix.
    pub matrix: Value,
    /// The values in parentheses in the cell's name, excluding those that `include` added.
    name_suffix: String,
    /// The name and value index of each axis. Empty for a cell that `include` created.
    pub(crate) axes: Vec<(Arc<str>, usize)>,
    /// The indices of the `include` entries that created or extended the cell.
    pub(crate) include_indices: Vec<usize>,
}

/// The `strategy` context of one cell. It uses about a tenth of the memory of the equivalent
/// `Value`.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Strategy {
    pub fail_fast: bool,
    job_index: usize,
    job_total: usize,
    pub max_parallel: usize,
}

impl From<Strategy> for Value {
    fn from(strategy: Strategy) -> Self {
        Self::object([
            ("fail-fast", Self::from(strategy.fail_fast)),
            ("job-index", strategy.job_index.into()),
            ("job-total", strategy.job_total.into()),
            ("max-parallel", strategy.max_parallel.into()),
        ])
    }
}

impl Expansion {
    pub fn get_strategy(&self, job_index: usize) -> Strategy {
        let Self { fail_fast, max_parallel, .. } = *self;
        Strategy { fail_fast, job_index, job_total: self.cells.len(), max_parallel }
    }

    /// Returns `scope` with the `matrix` and `strategy` contexts of the cell at `index`.
    pub fn build_scope(&self, index: usize, scope: &Scope) -> Scope {
        scope
            .clone()
            .with_context("matrix", &self.cells[index].matrix)
            .with_context("strategy", self.get_strategy(index))
    }
}

impl Job {
    pub fn expand_matrix(&self, scope: &Scope) -> Result<Expansion, Problem> {
        let strategy = self.strategy.resolve(scope)?;
        let mut problems = Problems::default();
        let cells = match strategy.get("matrix") {
            Some(matrix) => expand_cells(matrix, &mut problems),
            None => vec![Cell::default()],
        };
        if cells.is_empty() {
            problems.add_error(strategy.position, "exclude removes every cell of the matrix");
        }
        let get_setting = |key| strategy.get_or_absent(key).to_value();
        let max_parallel = match get_setting("max-parallel").to_number() as usize {
            0 => cells.len(),
            limit => limit,
        };
        let fail_fast = !matches!(get_setting("fail-fast"), Value::Bool(false));
        problems.into_result(Expansion { fail_fast, max_parallel, cells })
    }

    /// Returns true if the matrix reads `needs`, and so can be expanded only after those jobs
    /// finish.
    pub fn has_deferred_matrix(&self) -> bool {
        !self.strategy.find_accesses("needs").is_empty()
    }

    /// Evaluates `name` in a cell's `scope`. Returns `None` if `name` has no expression or the
    /// result is empty.
    pub fn evaluate_name(&self, scope: &Scope) -> Result<Option<String>, Problem> {
        if !self.name.is_expression() {
            return Ok(None);
        }
        let name: String = self
            .name
            .evaluate(scope)?
            .to_text()
            .trim()
            .chars()
            .take(MAX_COMPUTED_NAME_LENGTH)
            .collect();
        Ok(Some(name).filter(|name| !name.is_empty()))
    }

    /// Returns the display name of `cell`. `scope` must be the scope of that cell.
    pub fn format_cell_name(&self, cell: &Cell, scope: &Scope) -> Result<String, Problem> {
        let name = match (self.evaluate_name(scope)?, &*cell.name_suffix) {
            (Some(evaluated_name), _) => return Ok(evaluated_name),
            (None, "") => self.get_base_name().to_owned(),
            (None, suffix) => format!("{} ({suffix})", self.get_base_name()),
        };
        if name.encode_utf16().count() <= MAX_NAME_LENGTH {
            return Ok(name);
        }
        let name_prefix = name.encode_utf16().take(MAX_NAME_LENGTH - 3).collect_vec();
        Ok(String::from_utf16_lossy(&name_prefix) + "...")
    }
}

/// Reports the errors that are detectable without evaluation. Returns the number of cells, or 1 if
/// the matrix is not literal.
pub(crate) fn check_strategy(strategy: &Template, problems: &mut Problems) -> usize {
    let Some(matrix) = strategy.get("matrix").filter(|node| matches!(node.kind, Kind::Mapping(_)))
    else {
        return 1;
    };
    if !matrix.is_literal() {
        check_structure(matrix, problems);
        return 1;
    }
    let cell_count = expand_cells(matrix, problems).len();
    if cell_count > GITHUB_MAX_CELLS {
        let message =
            format!("this matrix has {cell_count} cells; GitHub's limit is {GITHUB_MAX_CELLS}");
        problems.add_warning(matrix.position, message);
    }
    // A rejected matrix counts as `MAX_CELLS`, because expanding it may have been as expensive.
    if cell_count == 0 { MAX_CELLS } else { cell_count }
}

fn iter_axes(matrix: &Template) -> impl Iterator<Item = (&str, Position, &Template)> {
    matrix.entries().filter(|(name, ..)| !matches!(*name, "include" | "exclude"))
}

/// Returns every key that a cell can have, or `None` if the keys depend on an expression.
pub(crate) fn list_keys(strategy: &Template) -> Option<Vec<&str>> {
    let Some(matrix) = strategy.get("matrix") else { return strategy.is_literal().then(Vec::new) };
    let is_static =
        !matrix.is_expression() && matrix.get("include").is_none_or(Template::is_literal);
    let included_entries = get_filters(matrix, "include").iter().flat_map(Template::entries);
    is_static.then(|| iter_axes(matrix).chain(included_entries).map(|entry| entry.0).collect())
}

fn get_filters<'a>(matrix: &'a Template, key: &str) -> &'a [Template] {
    matrix.get(key).map(Template::items).unwrap_or_default()
}

fn check_structure(matrix: &Template, problems: &mut Problems) {
    let is_empty = |node: &Template| node.is_literal() && node.children().next().is_none();
    for (name, _, values) in iter_axes(matrix).filter(|axis| is_empty(axis.2)) {
        problems.add_error(values.position, format!("the matrix axis '{name}' has no values"));
    }
    if matrix.children().count() > 2 * matrix.entries().count() {
        // A computed key can evaluate to any axis name.
        return;
    }
    if iter_axes(matrix).next().is_none() && matrix.get("include").is_none_or(is_empty) {
        problems.add_error(matrix.position, "a matrix needs an axis or an include entry");
    }
    for entry in get_filters(matrix, "include").iter().chain(get_filters(matrix, "exclude")) {
        if is_empty(entry) {
            problems.add_error(entry.position, "this entry of the matrix is empty");
        }
    }
    if !matrix.is_literal() {
        // GitHub validates the keys of `exclude` only after all values are evaluated.
        return;
    }
    for (key, position, _) in get_filters(matrix, "exclude").iter().flat_map(Template::entries) {
        if !iter_axes(matrix).any(|axis| axis.0.eq_ignore_ascii_case(key)) {
            let suggestion = Suggestion::new(key, iter_axes(matrix).map(|axis| axis.0));
            problems.add_error(
                position,
                format!("the exclude key '{key}' is not a matrix axis{suggestion}"),
            );
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum LimitError {
    #[error("this matrix has {0} combinations; the limit is {MAX_CELLS} cells")]
    Combinations(usize),
    #[error("this matrix has too many include and exclude entries for its combinations")]
    Filters,
    #[error("the total size of this matrix's cells exceeds the limit of {} MiB", MAX_BYTES >> 20)]
    Bytes,
    #[error("this matrix has more than the limit of {MAX_CELLS} cells")]
    Cells,
}

/// An `include` entry: the axis values that select cells, and the properties that it adds to them.
struct Include {
    filter: Value,
    extra_properties: Value,
    has_matched: bool,
}

fn expand_cells(matrix: &Template, problems: &mut Problems) -> Vec<Cell> {
    check_structure(matrix, problems);
    compute_combinations(matrix)
        .map_err(|error| problems.add_error(matrix.position, error))
        .unwrap_or_default()
}

/// Computes the cells of `matrix`. Checks the limits early, so an oversized matrix fails before it
/// uses much time or memory.
fn compute_combinations(matrix: &Template) -> Result<Vec<Cell>, LimitError> {
    let axes: Object =
        iter_axes(matrix).map(|(name, _, values)| (name, values.to_value())).collect();
    let excludes = get_filters(matrix, "exclude").iter().map(Template::to_value).collect_vec();
    let parse_include = |entry: &Template| {
        let (filter, extra_properties): (Vec<_>, Vec<_>) = entry
            .entries()
            .map(|(key, _, value)| (key, value.to_value()))
            .partition(|(key, _)| axes.get(key).is_some());
        Include {
            filter: Value::object(filter),
            extra_properties: Value::object(extra_properties),
            has_matched: false,
        }
    };
    let mut includes = get_filters(matrix, "include").iter().map(parse_include).collect_vec();

    let combination_count =
        axes.iter().fold(1_usize, |count, axis| count.saturating_mul(axis.1.items().len()));
    if combination_count > MAX_COMBINATIONS {
        return Err(LimitError::Combinations(combination_count));
    }
    let filter_bytes: usize = excludes
        .iter()
        .chain(includes.iter().map(|include| &include.filter))
        .map(estimate_size_bytes)
        .sum();
    let axis_bytes: usize = axes
        .iter()
        .map(|(name, values)| {
            name.len() + estimate_size_bytes(values) / values.items().len().max(1)
        })
        .sum();
    if combination_count * filter_bytes > MAX_COMPARED_BYTES {
        return Err(LimitError::Filters);
    }
    let mut remaining_bytes =
        MAX_BYTES.checked_sub(combination_count * axis_bytes).ok_or(LimitError::Bytes)?;

    let names = axes.iter().map(|(name, _)| Arc::<str>::from(name)).collect_vec();
    let build_matrix_value = |indices: &[usize]| {
        Value::object(
            axes.iter().zip(indices).map(|((name, values), &index)| (name, &values.items()[index])),
        )
    };
    let product = axes
        .iter()
        .map(|(_, values)| 0..values.items().len())
        .multi_cartesian_product()
        .filter(|_| !axes.is_empty());
    let remaining_cells = product
        .map(|indices| (build_matrix_value(&indices), indices))
        .filter(|(cell, _)| !excludes.iter().any(|filter| matches_filter(filter, cell)));
    let mut cells = remaining_cells
        .take(MAX_CELLS + 1)
        .map(|(matrix, indices)| Cell {
            axes: names.iter().cloned().zip(indices).collect(),
            ..Cell::new(matrix)
        })
        .collect_vec();
    for cell in &mut cells {
        // Keyed by the lowercase name, because a later entry overrides a value case-insensitively.
        let mut included_entries = IndexMap::new();
        for (index, include) in includes
            .iter_mut()
            .enumerate()
            .filter(|(_, include)| matches_filter(&include.filter, &cell.matrix))
        {
            remaining_bytes = remaining_bytes
                .checked_sub(estimate_size_bytes(&include.extra_properties))
                .ok_or(LimitError::Bytes)?;
            include.has_matched = true;
            cell.include_indices.push(index);
            included_entries.extend(
                include
                    .extra_properties
                    .entries()
                    .map(|(key, value)| (key.to_lowercase(), (key, value))),
            );
        }
        if !included_entries.is_empty() {
            cell.matrix =
                Value::object(cell.matrix.entries().chain(included_entries.into_values()));
        }
    }
    let unmatched_includes =
        includes.iter().enumerate().filter(|(_, include)| !include.has_matched);
    cells.extend(unmatched_includes.map(|(index, include)| Cell {
        include_indices: vec![index],
        ..Cell::new(Value::object(
            include.filter.entries().chain(include.extra_properties.entries()),
        ))
    }));
    if cells.len() > MAX_CELLS {
        return Err(LimitError::Cells);
    }
    Ok(cells)
}

/// Estimates the memory that a copy of `value` uses, in bytes.
fn estimate_size_bytes(value: &Value) -> usize {
    const VALUE_OVERHEAD_BYTES: usize = 64;
    VALUE_OVERHEAD_BYTES
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(estimate_size_bytes).sum(),
            other => {
                other.entries().map(|(key, value)| key.len() + estimate_size_bytes(value)).sum()
            }
        }
}

/// Compares `filter` with `value` leaf by leaf, so a filter can match a subset of an object.
fn matches_filter(filter: &Value, value: &Value) -> bool {
    match filter {
        Value::Object(filter) => {
            filter.iter().all(|(key, filter)| matches_filter(filter, value.get(key)))
        }
        Value::Array(filters) => filters.iter().enumerate().all(|(index, filter)| {
            let item = if let Value::Array(items) = value { items.get(index) } else { None };
            matches_filter(filter, item.unwrap_or(&Value::Null))
        }),
        leaf => leaf.loosely_equals(value),
    }
}

impl Cell {
    fn new(matrix: Value) -> Self {
        Self { name_suffix: matrix.to_label(), matrix, ..Self::default() }
    }
}
