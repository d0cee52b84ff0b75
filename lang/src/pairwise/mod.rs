//! Implements `pull-request-matrix: pairwise`: selects a minimal set of cells that contains every
//! pair of axis values in the full matrix.
//!
//! The selection for a job depends on the selections for its dependents, so that each test cell has
//! its build cell.

mod constraints;
mod set_cover;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use itertools::Itertools;

use crate::{Bundle, Cell, Expansion, File};

/// Maximum number of axes with multiple values. Beyond it, enumerating pairs is too expensive and
/// all cells run.
const MAX_AXES: usize = 16;

/// The pairwise cell selections for one invocation of a workflow.
#[derive(Default)]
pub struct Pairwise {
    seed: u64,
    /// Keyed by job index.
    selections: HashMap<usize, Arc<CellSelection>>,
}

struct CellSelection {
    expansion: Expansion,
    selected_indices: Vec<usize>,
}

impl Pairwise {
    /// Returns `None` if the workflow at index `file` of `bundle` runs its full matrices.
    pub fn for_workflow(bundle: &Bundle, file: usize, event: &str, commit: &str) -> Option<Self> {
        let is_reduced = bundle.tuning.is_pairwise(&bundle.files[file].origin, event)
            && !constraints::has_external_matrix_dependent(bundle, file);
        is_reduced.then(|| Self::new(commit))
    }

    /// Derives the seed from `commit`, so the same commit always gives the same selection.
    fn new(commit: &str) -> Self {
        let seed = commit
            .bytes()
            .fold(0_u64, |seed, byte| (seed ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3));
        Self { seed, ..Self::default() }
    }

    /// Returns the indices of the cells of `job` to run. `expand_job` returns `None` for a matrix
    /// that cannot be expanded yet; its dependencies then run in full, because it may need any of
    /// their cells.
    pub fn select_cells(
        &mut self,
        bundle: &Bundle,
        file: &File,
        job: usize,
        expand_job: &dyn Fn(usize) -> Option<Expansion>,
    ) -> Option<Vec<usize>> {
        let jobs = &file.workflow.jobs;
        let mut downstream_jobs = HashSet::from([job]);
        for &other_job in &file.workflow.topological_order {
            if jobs[other_job].needs.iter().any(|dependency| downstream_jobs.contains(dependency)) {
                downstream_jobs.insert(other_job);
            }
        }
        let mut processed_jobs = Vec::new();
        for &current_job in file
            .workflow
            .topological_order
            .iter()
            .rev()
            .filter(|other_job| downstream_jobs.contains(other_job))
        {
            if !self.selections.contains_key(&current_job) {
                let expansion = expand_job(current_job)?;
                let constraints = processed_jobs
                    .iter()
                    .filter(|&&other_job| {
                        expansion.cells.len() > 1
                            && constraints::depends_transitively(file, other_job, current_job)
                    })
                    .flat_map(|&other_job| {
                        constraints::compute_constraints(
                            bundle,
                            file,
                            (current_job, &expansion),
                            (other_job, &self.selections[&other_job]),
                        )
                    });
                let selected_indices =
                    select_covering_cells(&expansion.cells, constraints.collect(), self.seed);
                self.selections
                    .insert(current_job, CellSelection { expansion, selected_indices }.into());
            }
            processed_jobs.push(current_job);
        }
        Some(self.selections[&job].selected_indices.clone())
    }

    /// Clears the cached selections. Call this when the matrices may have changed.
    pub fn clear_selections(&mut self) {
        self.selections.clear();
    }
}

/// Selects the cells that cover all pairs, and at least one cell of each of `constraints`.
fn select_covering_cells(
    cells: &[Cell],
    mut constraints: Vec<Vec<usize>>,
    seed: u64,
) -> Vec<usize> {
    // Keep at least one cell for each `include` entry, whether it creates a cell or extends
    // existing ones.
    let cells_by_include = cells
        .iter()
        .enumerate()
        .flat_map(|(index, cell)| cell.include_indices.iter().map(move |entry| (entry, index)))
        .into_group_map();
    constraints.extend(cells_by_include.into_iter().sorted().map(|(_, cells)| cells));
    let iter_product_cells = || cells.iter().filter(|cell| !cell.axes.is_empty());
    let axis_count = iter_product_cells().map(|cell| cell.axes.len()).max().unwrap_or(0);
    let axes = (0..axis_count)
        .filter(|&axis| !iter_product_cells().map(|cell| cell.axes[axis].1).all_equal())
        .collect_vec();
    if !(3..=MAX_AXES).contains(&axes.len()) {
        return (0..cells.len()).collect();
    }

    let mut pairs = HashMap::new();
    let mut sets = vec![Vec::new(); cells.len()];
    for (set, cell) in sets.iter_mut().zip(cells).filter(|(_, cell)| !cell.axes.is_empty()) {
        for [&first_axis, &second_axis] in axes.iter().array_combinations() {
            let next_id = pairs.len();
            set.push(
                *pairs
                    .entry((
                        (first_axis, second_axis),
                        cell.axes[first_axis].1,
                        cell.axes[second_axis].1,
                    ))
                    .or_insert(next_id),
            );
        }
    }
    let required_cells = constraints
        .iter()
        .filter_map(|constraint| constraint.iter().copied().exactly_one().ok())
        .unique()
        .collect_vec();
    for (element, constraint) in (pairs.len()..).zip(&constraints) {
        constraint.iter().for_each(|&index| sets[index].push(element));
    }
    // Lower bound: a cell covers only one value pair for each pair of axes.
    let lower_bound = pairs.keys().map(|(axes, ..)| axes).counts().into_values().max().unwrap_or(0)
        + cells.len()
        - iter_product_cells().count();
    set_cover::find_min_cover(&sets, &required_cells, lower_bound, seed)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::expr::Scope;
    use crate::pairing::compute_pairing_key;
    use crate::{Lookup, Value};

    /// Returns `(all cells, selected cells)` for the jobs `build` and `test`.
    fn reduce_matrices(build: &str, test: &str, commit: &str) -> [(Vec<Value>, Vec<Value>); 2] {
        let source = format!(
            "on: push\njobs:\n  build: {{runs-on: x, strategy: {{matrix: {{{build}}}}}}}\n  test: {{needs: build, runs-on: x, strategy: {{matrix: {{{test}}}}}}}"
        );
        let bundle = Bundle::load("ci.yml", &source, &mut |_| Lookup::Skipped);
        let expand_job = |job: usize| {
            bundle.get_root_file().workflow.jobs[job].expand_matrix(&Scope::default()).ok()
        };
        [0, 1].map(|job| {
            let all_cells =
                expand_job(job).unwrap().cells.into_iter().map(|cell| cell.matrix).collect_vec();
            let selected_cells = Pairwise::new(commit)
                .select_cells(&bundle, bundle.get_root_file(), job, &expand_job)
                .unwrap();
            (
                all_cells.clone(),
                selected_cells.into_iter().map(|index| all_cells[index].clone()).collect(),
            )
        })
    }

    fn format_axes(sizes: &[usize]) -> String {
        sizes
            .iter()
            .enumerate()
            .map(|(axis, &size)| format!("a{axis}: [{}]", (0..size).join(", ")))
            .join(", ")
    }

    #[test]
    fn selection_reaches_known_minima_and_varies_by_commit() {
        let minima: [(&[usize], usize); 7] = [
            (&[5, 3, 2], 15),
            (&[3; 4], 9),
            (&[4; 3], 16),
            (&[2; 10], 6),
            (&[6, 5, 4], 30),
            (&[5; 3], 25),
            (&[4, 3], 12),
        ];
        for ((sizes, minimum), commit) in itertools::iproduct!(minima, ["a", "b", "c"]) {
            let [build, test] = reduce_matrices(&format_axes(sizes), &format_axes(sizes), commit);
            assert_eq!((build.1.len(), test.1.len()), (minimum, minimum), "{sizes:?}");
        }
        let render_selection = |commit: usize| {
            Value::from(
                reduce_matrices("n: [1]", &format_axes(&[5, 3, 2]), &commit.to_string())[1]
                    .1
                    .clone(),
            )
            .to_json()
        };
        assert_eq!(render_selection(1), render_selection(1));
        assert!((0..10).map(render_selection).unique().count() > 5);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::with_cases(24) })]

        #[test]
        fn selection_covers_pairs_includes_and_dependencies(sizes in prop::collection::vec(2..5_usize, 3..5), commit in "[0-9a-f]{8}") {
            let build = format!("{}, exclude: [{{a0: 1, a1: 1}}], include: [{{a0: 9}}, {{a0: 0, a1: 1, a2: 0, special: true}}]", format_axes(&sizes));
            let [builds, tests] = reduce_matrices(&build, &format!("gpu: [a, b], {build}"), &commit);
            let collect_pairs = |cells: &[Value]| -> HashSet<_> {
                let list_values = |cell: &Value| cell.text_entries().filter(|(axis, _)| axis != "special").collect_vec();
                cells.iter().flat_map(|cell| list_values(cell).into_iter().array_combinations::<2>()).collect()
            };
            for (all_cells, selected_cells) in [&builds, &tests] {
                prop_assert!(collect_pairs(all_cells) == collect_pairs(selected_cells) && selected_cells.len() <= all_cells.len());
                prop_assert!(selected_cells.iter().any(|cell| cell.get("special").is_truthy()) && selected_cells.iter().any(|cell| cell.get("a0").to_text() == "9"));
            }
            let shared_axes = (0..sizes.len()).map(|axis| format!("a{axis}")).collect_vec();
            prop_assert!(tests.1.iter().all(|test| builds.1.iter().any(|build| compute_pairing_key(build, &shared_axes) == compute_pairing_key(test, &shared_axes))));
        }
    }
}
