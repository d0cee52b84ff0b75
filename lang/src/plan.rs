//! Lists the cells of a workflow that can be determined before it runs.

use serde::Serialize;

use crate::expr::Scope;
use crate::workflow::Job;
use crate::{Bundle, Pairwise, Value};

/// Maximum number of cells in a run. A called workflow counts once per calling cell.
pub const MAX_CELLS_IN_RUN: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the run has more than the limit of {MAX_CELLS_IN_RUN} cells")]
pub struct CellLimitError;

#[derive(Debug, Serialize)]
pub struct PlanEntry {
    /// The job id, prefixed with the ids of its callers, as in `release/build`.
    pub id: String,
    pub name: String,
    pub matrix: Value,
    pub needs: Vec<String>,
    /// Whether the entry represents a whole job whose matrix is expanded at run time.
    #[serde(rename = "deferred")]
    pub is_deferred: bool,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub jobs: Vec<PlanEntry>,
    /// The names of the cells that pairwise selection would omit for one commit.
    pub omitted_cells: Vec<String>,
}

/// Lists the cells in GitHub's order, ignoring `on` and `if`.
pub fn build_plan(bundle: &Bundle, event: &str) -> Result<Plan, CellLimitError> {
    let mut planner = Planner { bundle, event, plan: Plan::default() };
    planner.plan_file(0, &build_static_scope(bundle, event), None, false)?;
    Ok(planner.plan)
}

/// Returns the contexts that are available before a run starts.
pub fn build_static_scope(bundle: &Bundle, event: &str) -> Scope {
    let scope = Scope::default().with_context("github", Value::object([("event_name", event)]));
    let inputs = bundle
        .get_root_file()
        .workflow
        .triggers
        .get_inputs(event)
        .map(|inputs| inputs.evaluate_defaults(&scope));
    scope.with_context("inputs", inputs.unwrap_or_default())
}

struct Planner<'a> {
    bundle: &'a Bundle,
    event: &'a str,
    plan: Plan,
}

impl Planner<'_> {
    fn plan_file(
        &mut self,
        file: usize,
        scope: &Scope,
        caller: Option<&PlanEntry>,
        has_unknown_inputs: bool,
    ) -> Result<(), CellLimitError> {
        let mut pairwise = Pairwise::for_workflow(self.bundle, file, self.event, "");
        let file = &self.bundle.files[file];
        let qualify_job_id = |job: &Job| {
            caller.map_or_else(|| job.id.clone(), |caller| format!("{}/{}", caller.id, job.id))
        };
        for (index, job) in file.workflow.jobs.iter().enumerate() {
            let needs = match caller {
                Some(caller) if job.needs.is_empty() => caller.needs.clone(),
                _ => job
                    .needs
                    .iter()
                    .map(|&dependency| qualify_job_id(&file.workflow.jobs[dependency]))
                    .collect(),
            };
            let create_entry = |name: &str, matrix: &Value, is_deferred| PlanEntry {
                id: qualify_job_id(job),
                name: caller
                    .map_or_else(|| name.to_owned(), |caller| format!("{} / {name}", caller.name)),
                matrix: matrix.clone(),
                needs: needs.clone(),
                is_deferred,
            };
            let is_deferred = job.has_deferred_matrix()
                || (has_unknown_inputs && !job.strategy.find_accesses("inputs").is_empty());
            // An expression that fails here may succeed with the payload of a real event.
            let Some(expansion) = job.expand_matrix(scope).ok().filter(|_| !is_deferred) else {
                self.push_entry(create_entry(job.get_base_name(), &Value::Null, true))?;
                continue;
            };
            let expand_job = |other_job: usize| {
                Some(&file.workflow.jobs[other_job])
                    .filter(|other_job| !other_job.has_deferred_matrix())?
                    .expand_matrix(scope)
                    .ok()
            };
            let selected_indices = pairwise
                .as_mut()
                .and_then(|pairwise| pairwise.select_cells(self.bundle, file, index, &expand_job));
            for (cell_index, cell) in expansion.cells.iter().enumerate() {
                let scope = expansion.build_scope(cell_index, scope);
                let name = job
                    .format_cell_name(cell, &scope)
                    .unwrap_or_else(|_| job.name.to_source_text());
                let entry = create_entry(&name, &cell.matrix, false);
                if selected_indices.as_ref().is_some_and(|selected_indices| {
                    selected_indices.binary_search(&cell_index).is_err()
                }) {
                    self.plan.omitted_cells.push(entry.name);
                    continue;
                }
                let Some((call, &callee)) = job.as_call().zip(file.callees.get(&index)) else {
                    self.push_entry(entry)?;
                    continue;
                };
                let interface = self.bundle.files[callee].workflow.triggers.call_interface.as_ref();
                let inputs =
                    interface.and_then(|interface| call.evaluate_inputs(interface, &scope).ok());
                let has_unknown_callee_inputs =
                    has_unknown_inputs || inputs.is_none() || call.reads_needs();
                self.plan_file(
                    callee,
                    &scope.with_context("inputs", inputs.unwrap_or_default()),
                    Some(&entry),
                    has_unknown_callee_inputs,
                )?;
            }
        }
        Ok(())
    }

    fn push_entry(&mut self, entry: PlanEntry) -> Result<(), CellLimitError> {
        self.plan.jobs.push(entry);
        if self.plan.jobs.len() > MAX_CELLS_IN_RUN { Err(CellLimitError) } else { Ok(()) }
    }
}
