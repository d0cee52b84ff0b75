//! Groups the failed cells of a matrix by cause and finds the axis values that each cause depends
//! on.

mod conditions;
mod display;
mod hitting_set;

use std::collections::HashMap;

use serde::Serialize;

use crate::text::get_file_name;
use crate::{Cause, Key, Kind};
use conditions::Grid;

/// The name of the pseudo-axis whose value is the runner. It cannot collide with a matrix key.
pub const RUNNER_AXIS: &str = "(runner)";

/// A cell that ran to completion. Callers must omit cancelled and skipped cells, which provide no
/// evidence.
#[derive(Clone, Debug)]
pub struct Cell<'a> {
    pub axes: Vec<(String, String)>,
    pub outcome: Outcome<'a>,
}

#[derive(Clone, Copy, Debug)]
pub enum Outcome<'a> {
    Passed,
    /// The cell failed with this root cause.
    Failed(&'a Cause),
}

/// Failed cells that share a root cause.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct FailureGroup {
    /// The cause of the first cell in `cells`.
    pub cause: Cause,
    /// Indices into the `cells` argument of [`attribute_failures`].
    pub cells: Vec<usize>,
    #[serde(rename = "verdict")]
    pub attribution: Attribution,
}

/// Describes which cells fail with a cause. `Display` renders a sentence such as "fails only with
/// compiler=clang".
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Attribution {
    EveryCell,
    /// No cell passed: the cells outside the group failed with other causes.
    NoCellPassed,
    /// Each condition matches every cell of the group and no passed cell. The list is not empty and
    /// starts with the most likely condition.
    #[serde(rename = "only")]
    Conditional(Vec<Condition>),
    /// Every condition that matches the whole group also matches a passed cell.
    NoCondition,
}

/// A conjunction: matches a cell if all of its terms match.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Condition(pub Vec<Term>);

/// Matches a cell whose value on `axis` is one of `values`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Term {
    pub axis: String,
    pub values: Vec<String>,
}

/// Groups the failed `cells` by cause and computes the attribution of each group. Returns the
/// groups in descending order of size.
pub fn attribute_failures(cells: &[Cell<'_>]) -> Vec<FailureGroup> {
    let grid = Grid::new(cells);
    let mut groups: Vec<FailureGroup> = group_by_cause(cells)
        .into_iter()
        .map(|(cause, cells)| FailureGroup {
            cause: cause.clone(),
            attribution: grid.compute_attribution(&cells),
            cells,
        })
        .collect();
    groups.sort_by_key(|group| std::cmp::Reverse(group.cells.len()));
    groups
}

#[derive(PartialEq, Eq, Hash)]
enum GroupKey<'a> {
    Key(Key),
    /// File name and line of a compile error. Compilers use different messages for the same error,
    /// but its line is constant within a commit.
    CompileErrorLocation(&'a str, u32),
}

fn group_by_cause<'a>(cells: &[Cell<'a>]) -> Vec<(&'a Cause, Vec<usize>)> {
    let mut groups: Vec<(&Cause, Vec<usize>)> = Vec::new();
    let mut group_indices = HashMap::new();
    for (index, cell) in cells.iter().enumerate() {
        let Outcome::Failed(cause) = cell.outcome else { continue };
        let mut group_keys = vec![GroupKey::Key(cause.compute_key())];
        if let (Kind::Compile, Some(file), Some(line)) = (cause.kind, &cause.file, cause.line) {
            group_keys.push(GroupKey::CompileErrorLocation(get_file_name(file), line));
        }
        let group_index = group_keys
            .iter()
            .find_map(|key| group_indices.get(key).copied())
            .unwrap_or(groups.len());
        if group_index == groups.len() {
            groups.push((cause, Vec::new()));
        }
        groups[group_index].1.push(index);
        for group_key in group_keys {
            group_indices.entry(group_key).or_insert(group_index);
        }
    }
    groups
}
