//! Computes the constraints that the selected cells of a job impose on a dependency. Each
//! constraint is a group of the dependency's cells, at least one of which must run.

use std::collections::{HashMap, HashSet};
use std::slice;

use itertools::Itertools;

use super::CellSelection;
use crate::expr::Scope;
use crate::pairing::{
    DOWNLOAD_ACTION, UPLOAD_ACTION, compute_pairing_key, evaluate_artifact_names,
};
use crate::{Bundle, Cell, Expansion, File};

pub(super) fn compute_constraints(
    bundle: &Bundle,
    file: &File,
    (dependency, dependency_expansion): (usize, &Expansion),
    (job, dependent_selection): (usize, &CellSelection),
) -> Vec<Vec<usize>> {
    let explicit_pairing = bundle
        .tuning
        .list_pairings(file, job)
        .into_iter()
        .find(|pairing| pairing.dependency == dependency);
    if explicit_pairing.is_none() && calls_matrix_workflow(bundle, file, job) {
        return (0..dependency_expansion.cells.len()).map(|index| vec![index]).collect();
    }
    let list_dependency_axes = || {
        dependency_expansion
            .cells
            .iter()
            .flat_map(|cell| &cell.axes)
            .map(|(axis, _)| axis.to_string())
            .unique()
            .collect()
    };
    let axes = explicit_pairing.map_or_else(list_dependency_axes, |pairing| pairing.axes);
    let mut constraints =
        group_matching_cells(&dependency_expansion.cells, dependent_selection, &axes);

    let evaluate_names = |job: usize, expansion, action| {
        evaluate_artifact_names(
            &file.workflow,
            &file.workflow.jobs[job],
            expansion,
            action,
            &Scope::default(),
        )
    };
    if let Some((uploads, downloads)) = evaluate_names(
        dependency,
        dependency_expansion,
        UPLOAD_ACTION,
    )
    .zip(evaluate_names(job, &dependent_selection.expansion, DOWNLOAD_ACTION))
    {
        let mut sources = uploads
            .iter()
            .enumerate()
            .flat_map(|(index, names)| names.iter().unique().map(move |name| (name, index)))
            .into_group_map();
        let downloaded_names =
            dependent_selection.selected_indices.iter().flat_map(|&index| &downloads[index]);
        constraints.extend(downloaded_names.filter_map(|name| sources.remove(name)));
    }
    constraints.into_iter().unique().collect()
}

/// Groups the `dependency_cells` that match each selected cell on `axes`. An axis such as the host
/// type can have values that occur in only one of the jobs; a cell with such a value is matched on
/// its other axes.
fn group_matching_cells(
    dependency_cells: &[Cell],
    dependent_selection: &CellSelection,
    axes: &[String],
) -> Vec<Vec<usize>> {
    let get_axis_key = |cell: &Cell, axis| compute_pairing_key(&cell.matrix, slice::from_ref(axis));
    let dependency_values: HashSet<_> = axes
        .iter()
        .flat_map(|axis| dependency_cells.iter().map(move |cell| (axis, get_axis_key(cell, axis))))
        .collect();
    let mut groups = HashMap::new();
    let selected_cells = dependent_selection
        .selected_indices
        .iter()
        .map(|&index| &dependent_selection.expansion.cells[index]);
    selected_cells
        .filter_map(|cell| {
            let shared_axes = axes
                .iter()
                .filter(|&axis| dependency_values.contains(&(axis, get_axis_key(cell, axis))));
            let shared_axes = shared_axes.cloned().collect_vec();
            let group_key = compute_pairing_key(&cell.matrix, &shared_axes);
            groups
                .entry(shared_axes)
                .or_insert_with_key(|shared_axes| {
                    (0..dependency_cells.len()).into_group_map_by(|&index| {
                        compute_pairing_key(&dependency_cells[index].matrix, shared_axes)
                    })
                })
                .remove(&group_key)
        })
        .collect()
}

/// Returns true if a job outside `called_file` depends on it and has a matrix, whose cells are not
/// visible from inside that file.
pub(super) fn has_external_matrix_dependent(bundle: &Bundle, called_file: usize) -> bool {
    let (mut stack, mut visited_indices) = (vec![called_file], HashSet::new());
    while let Some(called_file) = stack.pop() {
        for (index, file) in bundle.files.iter().enumerate() {
            for (&caller, _) in file.callees.iter().filter(|(_, callee)| **callee == called_file) {
                if (0..file.workflow.jobs.len()).any(|job| {
                    depends_transitively(file, job, caller)
                        && (has_matrix(file, job) || calls_matrix_workflow(bundle, file, job))
                }) {
                    return true;
                }
                stack.extend(visited_indices.insert(index).then_some(index));
            }
        }
    }
    false
}

pub(super) fn depends_transitively(file: &File, job: usize, dependency: usize) -> bool {
    let (mut stack, mut visited_indices) = (vec![job], HashSet::new());
    while let Some(current_job) = stack.pop() {
        stack.extend(
            file.workflow.jobs[current_job]
                .needs
                .iter()
                .filter(|&&needed_job| visited_indices.insert(needed_job)),
        );
    }
    visited_indices.contains(&dependency)
}

fn has_matrix(file: &File, job: usize) -> bool {
    !file.workflow.jobs[job]
        .expand_matrix(&Scope::default())
        .is_ok_and(|expansion| expansion.cells.len() == 1)
}

/// Returns true if `job` calls a workflow that has a matrix, or one that was not loaded and so may
/// have one.
fn calls_matrix_workflow(bundle: &Bundle, file: &File, job: usize) -> bool {
    let (mut stack, mut visited_indices) = (vec![(file, job)], HashSet::new());
    while let Some((file, job)) = stack.pop() {
        match file.callees.get(&job) {
            Some(&index) if visited_indices.insert(index) => {
                let called_file = &bundle.files[index];
                let jobs = 0..called_file.workflow.jobs.len();
                if jobs.clone().any(|job| has_matrix(called_file, job)) {
                    return true;
                }
                stack.extend(jobs.map(|job| (called_file, job)));
            }
            None if file.workflow.jobs[job].as_call().is_some() => return true,
            _ => {}
        }
    }
    false
}
