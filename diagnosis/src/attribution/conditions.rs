//! Finds the conditions that match every cell of a group and no passed cell.
//!
//! On each of its axes, a condition must allow every value that occurs in the group, and additional
//! values never help. The search therefore selects only axes: for each passed cell, at least one
//! axis on which it differs from the group.

use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;

use super::hitting_set::{Axes, find_min_cost_covers, iter_axes};
use super::{Attribution, Cell, Condition, Outcome, RUNNER_AXIS, Term};

const MAX_CONDITIONS: usize = 4;

struct Axis<'a> {
    values: IndexSet<&'a str>,
    /// For each cell, an index into `values`, or `None` if the cell lacks the axis, as a cell from
    /// `include:` may.
    cell_values: Vec<Option<usize>>,
}

/// The axis values of all cells, indexed by axis.
pub struct Grid<'a> {
    axes: IndexMap<&'a str, Axis<'a>>,
    passed_cells: Vec<usize>,
    cell_count: usize,
}

impl<'a> Grid<'a> {
    pub fn new(cells: &'a [Cell<'_>]) -> Self {
        let mut axes = IndexMap::new();
        for (index, cell) in cells.iter().enumerate() {
            for (name, value) in &cell.axes {
                if axes.len() < Axes::BITS as usize || axes.contains_key(name.as_str()) {
                    let create_axis =
                        || Axis { values: IndexSet::new(), cell_values: vec![None; cells.len()] };
                    let axis = axes.entry(name.as_str()).or_insert_with(create_axis);
                    axis.cell_values[index] = Some(axis.values.insert_full(value.as_str()).0);
                }
            }
        }
        let passed_cells = cells.iter().positions(|cell| matches!(cell.outcome, Outcome::Passed));
        Self { axes, passed_cells: passed_cells.collect(), cell_count: cells.len() }
    }

    pub fn compute_attribution(&self, group: &[usize]) -> Attribution {
        if self.passed_cells.is_empty() {
            return if group.len() == self.cell_count {
                Attribution::EveryCell
            } else {
                Attribution::NoCellPassed
            };
        }
        let values = self.axes.values().map(|axis| axis.collect_values(group)).collect_vec();
        let costs = values.iter().map(Vec::len).collect_vec();
        let differences = self.find_differing_axes(&values);
        let runner_mask: Axes = self.axes.get_index_of(RUNNER_AXIS).map_or(0, |axis| 1 << axis);

        // Search without the runner axis first: a condition on matrix axes is useful even if a
        // condition on the runner is shorter.
        let mut covers = find_min_cost_covers(&differences, &costs, !runner_mask);
        if runner_mask != 0 {
            covers.extend(find_min_cost_covers(&differences, &costs, Axes::MAX));
        }
        // A cover with a distinct value for each cell only enumerates the cells and explains
        // nothing.
        let is_enumeration = |cover: Axes| {
            group.len() > 1 && iter_axes(cover).any(|axis| costs[axis] == group.len())
        };
        if covers.iter().any(|&cover| !is_enumeration(cover)) {
            covers.retain(|&cover| !is_enumeration(cover));
        }
        // A single failure is weak evidence against a runner, so such covers sort last.
        let has_weak_evidence = |cover: Axes| group.len() == 1 && cover & runner_mask != 0;
        covers.sort_by_key(|&cover| {
            (
                has_weak_evidence(cover),
                iter_axes(cover).map(|axis| costs[axis]).sum::<usize>(),
                cover & runner_mask,
                cover,
            )
        });
        let conditions = covers.into_iter().dedup().take(MAX_CONDITIONS);
        let conditions = conditions.map(|cover| self.build_condition(cover, &values)).collect_vec();
        if conditions.is_empty() {
            Attribution::NoCondition
        } else {
            Attribution::Conditional(conditions)
        }
    }

    /// Returns, for each passed cell, the axes on which its value is not in `values`.
    fn find_differing_axes(&self, values: &[Vec<usize>]) -> Vec<Axes> {
        let mut differences = vec![0; self.passed_cells.len()];
        for (index, (axis, values)) in self.axes.values().zip(values).enumerate() {
            if values.is_empty() {
                continue;
            }
            for (axes, &cell) in differences.iter_mut().zip(&self.passed_cells) {
                let has_group_value = axis.cell_values[cell]
                    .is_some_and(|value| values.binary_search(&value).is_ok());
                *axes |= Axes::from(!has_group_value) << index;
            }
        }
        differences
    }

    fn build_condition(&self, cover: Axes, values: &[Vec<usize>]) -> Condition {
        let build_term = |index: usize| {
            let (name, axis) = self.axes.get_index(index)?;
            let values = values[index].iter().map(|&value| axis.values[value].to_owned());
            Some(Term { axis: (*name).to_owned(), values: values.collect() })
        };
        Condition(iter_axes(cover).filter_map(build_term).collect())
    }
}

impl Axis<'_> {
    /// Returns the sorted value indices of `cells`. The result is empty if a cell lacks this axis,
    /// because the axis then cannot describe all of them.
    fn collect_values(&self, cells: &[usize]) -> Vec<usize> {
        let values: Option<Vec<_>> = cells.iter().map(|&cell| self.cell_values[cell]).collect();
        values.unwrap_or_default().into_iter().sorted_unstable().dedup().collect()
    }
}
