//! Implements `needs-cell`, which maps the cells of a job to the matching cells of a dependency.

use std::collections::HashMap;

use itertools::Itertools;

use crate::expr::Scope;
use crate::workflow::{Job, StepKind, Uses};
use crate::{Bundle, Expansion, Object, Template, Value, Workflow};

pub(crate) const UPLOAD_ACTION: &str = "actions/upload-artifact";
pub(crate) const DOWNLOAD_ACTION: &str = "actions/download-artifact";

/// A cell of `job` waits only for the cells of `dependency` that have the same values on `axes`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pairing {
    pub job: usize,
    pub dependency: usize,
    pub axes: Vec<String>,
}

/// Returns a key that is equal for cells with the same values on `axes`.
pub fn compute_pairing_key(matrix: &Value, axes: &[String]) -> String {
    axes.iter().map(|axis| matrix.get(axis).to_label().to_lowercase()).join("\n")
}

/// Returns the pairings that artifact names imply and that are not yet in the tuning file.
pub fn suggest_pairings(bundle: &Bundle, scope: &Scope) -> Vec<Pairing> {
    let file = bundle.get_root_file();
    let jobs = &file.workflow.jobs;
    let edges = jobs.iter().enumerate().flat_map(|(job, definition)| {
        definition.needs.iter().map(move |&dependency| (job, dependency))
    });
    let is_new = |&(job, dependency): &(usize, usize)| {
        !bundle
            .tuning
            .list_pairings(file, job)
            .iter()
            .any(|pairing| pairing.dependency == dependency)
    };
    let suggestions = edges.filter(is_new).filter_map(|(job, dependency)| {
        Some(Pairing {
            job,
            dependency,
            axes: infer_axes(&file.workflow, &jobs[job], &jobs[dependency], scope)?,
        })
    });
    suggestions.collect()
}

/// Renders `pairings` in the format of the tuning file.
pub fn to_yaml(bundle: &Bundle, pairings: &[Pairing]) -> String {
    let file = bundle.get_root_file();
    let quote_name =
        |name: &str| match name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) {
            true => name.to_owned(),
            false => Value::from(name).to_json(),
        };
    let mut text =
        format!("workflows:\n  {}:\n    jobs:\n", quote_name(file.origin.get_file_name()));
    for (job, pairings) in &pairings.iter().chunk_by(|pairing| pairing.job) {
        text += &format!("      {}:\n        needs-cell:\n", file.workflow.jobs[job].id);
        for Pairing { dependency, axes, .. } in pairings {
            text += &format!(
                "          {}: [{}]\n",
                file.workflow.jobs[*dependency].id,
                axes.iter().map(|axis| quote_name(axis)).join(", ")
            );
        }
    }
    text
}

/// Returns the axes on which each cell of `job` equals every cell of `dependency` whose artifact it
/// downloads.
fn infer_axes(
    workflow: &Workflow,
    job: &Job,
    dependency: &Job,
    scope: &Scope,
) -> Option<Vec<String>> {
    let list_cell_artifacts = |job: &Job, action| {
        let expansion = job.expand_matrix(scope).ok().filter(|_| !job.has_deferred_matrix())?;
        let names = evaluate_artifact_names(workflow, job, &expansion, action, scope)?;
        Some(expansion.cells.into_iter().zip(names).collect_vec())
    };
    let (downloads, uploads) = (
        list_cell_artifacts(job, DOWNLOAD_ACTION)?,
        list_cell_artifacts(dependency, UPLOAD_ACTION)?,
    );
    let cells_by_artifact = uploads
        .iter()
        .flat_map(|(cell, names)| names.iter().map(move |name| (name, cell)))
        .into_group_map();
    let has_multiple_values =
        |axis: &&str| !uploads.iter().map(|(cell, _)| cell.matrix.get(axis).to_label()).all_equal();
    let mut axes = uploads
        .iter()
        .flat_map(|(cell, _)| &cell.axes)
        .map(|(axis, _)| &**axis)
        .unique()
        .filter(has_multiple_values)
        .map(str::to_owned)
        .collect_vec();
    for (cell, names) in &downloads {
        // A step without `name` downloads all artifacts. If several cells upload to one name, the
        // downloading cell depends on all of them.
        let sources = names.iter().filter_map(|name| cells_by_artifact.get(name)).collect_vec();
        if names.iter().any(String::is_empty) || sources.is_empty() {
            return None;
        }
        for source in sources.into_iter().flatten() {
            axes.retain(|axis| {
                !cell.matrix.get(axis).is_null()
                    && compute_pairing_key(&cell.matrix, std::slice::from_ref(axis))
                        == compute_pairing_key(&source.matrix, std::slice::from_ref(axis))
            });
            if axes.is_empty() {
                return None;
            }
        }
    }
    Some(axes)
}

/// Returns, for each cell, the `name` input of each step that uses `action`, or `None` if there is
/// no such step.
pub(crate) fn evaluate_artifact_names(
    workflow: &Workflow,
    job: &Job,
    expansion: &Expansion,
    action: &str,
    scope: &Scope,
) -> Option<Vec<Vec<String>>> {
    let steps = job.as_steps()?;
    let names = steps.steps.iter().filter_map(|step| match &step.kind {
        StepKind::Uses { action: Uses::Remote(remote), with }
            if remote.format_location().eq_ignore_ascii_case(action) =>
        {
            Some(with.get_or_absent("name"))
        }
        _ => None,
    });
    let names = Some(names.collect_vec()).filter(|names| !names.is_empty())?;
    let evaluate_for_cell = |index: usize| {
        let scope = expansion.build_scope(index, scope);
        let env_variables: HashMap<_, _> = [&workflow.env, &steps.env]
            .iter()
            .filter_map(|env| env.evaluate(&scope).ok())
            .flat_map(|env| env.text_entries().collect_vec())
            .collect();
        let scope = scope.with_context("env", Value::from(Object::from_iter(env_variables)));
        names.iter().map(|name: &Template| Some(name.evaluate(&scope).ok()?.to_string())).collect()
    };
    (0..expansion.cells.len()).map(evaluate_for_cell).collect()
}
