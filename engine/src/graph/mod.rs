//! The job graph of one run: its jobs, their cells, and their expression scopes.

mod cell_map;
pub mod needs;
pub mod pairing;
pub mod permissions;

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use gridci_lang::expr::{ContextAccess, Scope};
use gridci_lang::pairing::Pairing;
use gridci_lang::workflow::Job;
use gridci_lang::{Bundle, File, Pairwise, Value};
use gridci_proto::CellNumber;

use crate::history::History;
use crate::model::{
    Cell, CellKind, CellState, EnvironmentProtection, NodeId, Phase, RunSecrets, Spec,
};
use cell_map::CellMap;
use needs::Outcome;
use pairing::CellGroup;

/// The in-memory state of one unfinished run.
pub struct Graph {
    pub spec: Arc<Spec>,
    pub bundle: Arc<Bundle>,
    pub secrets: RunSecrets,
    /// The `vars` context without environment-specific variables.
    pub vars: Value,
    pub cells: CellMap,
    /// The workflow invocations, by the number of the calling cell.
    pub calls: HashMap<CellNumber, WorkflowCall>,
    pub next_number: CellNumber,
    pub history: History,
    /// True if any cell created so far requests GPUs explicitly. Tracked only if
    /// `EngineConfig::shares_gpus` is set.
    pub has_gpu_request: bool,
}

/// One invocation of a workflow file.
pub struct WorkflowCall {
    pub file_index: usize,
    /// Indexed by job. A job that the run's selection excludes has no cells.
    pub nodes: Vec<Node>,
    pub unfinished_count: usize,
    pub pairwise: Option<Pairwise>,
}

type CellGroups = HashMap<String, Arc<CellGroup>>;

/// The cells, counters and result of one job in one workflow invocation.
#[derive(Default)]
pub struct Node {
    pub cells: Vec<CellNumber>,
    pub throttled_cells: BTreeSet<CellNumber>,
    /// The number of cells that count against `max-parallel`.
    pub active_count: usize,
    pub unfinished_count: usize,
    pub has_failed_fast: bool,
    pub outcome: Option<Outcome>,
    pub pairings: Vec<Pairing>,
    /// Cache of the job's cells grouped by their values on a list of axes. Filled lazily, and
    /// cleared when a cell is added or removed, or is modified after it has finished.
    groups_by_axes: RefCell<HashMap<Vec<String>, CellGroups>>,
}

impl Node {
    /// Invalidates the cached groups of the job's cells.
    pub fn clear_groups(&mut self) {
        self.groups_by_axes.get_mut().clear();
    }

    /// Updates the counters for cell `number`, which enters `phase` if `is_entering` is true and
    /// leaves it otherwise.
    pub fn update_counts(&mut self, number: CellNumber, phase: Phase, is_entering: bool) {
        let adjust_count =
            |count: &mut usize| *count = if is_entering { *count + 1 } else { *count - 1 };
        match phase {
            Phase::Done => return,
            Phase::Blocked => {}
            Phase::Throttled if is_entering => drop(self.throttled_cells.insert(number)),
            Phase::Throttled => drop(self.throttled_cells.remove(&number)),
            Phase::Waiting | Phase::Queued | Phase::Running => adjust_count(&mut self.active_count),
        }
        adjust_count(&mut self.unfinished_count);
    }
}

impl Graph {
    pub fn new(spec: Arc<Spec>, bundle: Bundle, secrets: RunSecrets, history: History) -> Self {
        let (cells, calls) = Default::default();
        Self {
            vars: secrets.build_vars_context(&spec.vars, None),
            spec,
            bundle: bundle.into(),
            secrets,
            cells,
            calls,
            next_number: CellNumber::ROOT,
            history,
            has_gpu_request: false,
        }
    }

    /// Rebuilds a run from its stored `cells`, which must be sorted by position. No expression is
    /// re-evaluated, so earlier decisions are preserved.
    pub fn restore(
        spec: Arc<Spec>,
        bundle: Bundle,
        secrets: RunSecrets,
        history: History,
        cells: Vec<Cell>,
    ) -> Option<Self> {
        let mut graph = Self::new(spec, bundle, secrets, history);
        let mut callers = Vec::new();
        for cell in cells {
            graph.next_number = graph.next_number.max(CellNumber(cell.number.0 + 1));
            let (number, kind, node) = (cell.number, cell.kind, cell.state.node);
            if kind == CellKind::Superseded {
                continue;
            }
            if number != CellNumber::ROOT {
                graph.calls.get(&node.caller)?.nodes.get(node.job)?;
            }
            graph.insert_cell(cell);
            if kind == CellKind::Call {
                graph.add_call(number)?;
                callers.push(number);
            }
        }
        for caller in callers {
            for job in graph.get_file(caller).workflow.topological_order.clone() {
                let id = NodeId { caller, job };
                match graph.get_node(id) {
                    Node { cells, .. } if cells.is_empty() => {}
                    _ if needs::can_finalize_job(&graph, id) => {
                        needs::store_job_outcome(&mut graph, id)
                    }
                    _ => graph.get_call_mut(caller).unfinished_count += 1,
                }
            }
        }
        graph.cells.get(&CellNumber::ROOT).is_some().then_some(graph)
    }

    pub fn insert_cell(&mut self, cell: Cell) {
        if cell.number != CellNumber::ROOT {
            let node = self.get_node_mut(cell.state.node);
            node.cells.push(cell.number);
            node.clear_groups();
            node.update_counts(cell.number, cell.phase, true);
        }
        self.cells.insert(cell);
    }

    pub fn remove_cell(&mut self, number: CellNumber) -> Option<Cell> {
        let cell = self.cells.remove(number)?;
        let node = self.get_node_mut(cell.state.node);
        if let Some(index) = node.cells.iter().rposition(|&other_number| other_number == number) {
            node.cells.remove(index);
        }
        node.clear_groups();
        node.update_counts(number, cell.phase, false);
        Some(cell)
    }

    /// Returns the index of the workflow file that cell `number` calls.
    pub fn get_callee_index(&self, number: CellNumber) -> Option<usize> {
        let node = self.cells[&number].state.node;
        if number == CellNumber::ROOT {
            Some(0)
        } else {
            self.get_file(node.caller).callees.get(&node.job).copied()
        }
    }

    pub fn add_call(&mut self, caller: CellNumber) -> Option<()> {
        let file_index = self.get_callee_index(caller)?;
        let (called_file, tuning, github) =
            (&self.bundle.files[file_index], &self.bundle.tuning, &self.spec.github);
        let nodes = (0..called_file.workflow.jobs.len())
            .map(|job| Node { pairings: tuning.list_pairings(called_file, job), ..Node::default() })
            .collect();
        // Uses the head commit, which is the same for a re-run or a reopened pull request; the
        // merge commit changes with the base branch.
        let commit = Some(github.get_path("event.pull_request.head.sha"))
            .filter(|_| !self.spec.is_submitted())
            .unwrap_or(github.get("sha"));
        let pairwise = Pairwise::for_workflow(
            &self.bundle,
            file_index,
            &github.get("event_name").to_text(),
            &commit.to_text(),
        )
        .filter(|_| self.spec.selection.matrix.is_empty());
        self.calls
            .insert(caller, WorkflowCall { file_index, nodes, unfinished_count: 0, pairwise });
        Some(())
    }

    pub fn get_cell(&self, number: CellNumber) -> &Cell {
        &self.cells[&number]
    }

    pub fn get_file(&self, caller: CellNumber) -> &File {
        &self.bundle.files[self.calls[&caller].file_index]
    }

    pub fn get_job(&self, id: NodeId) -> &Job {
        &self.get_file(id.caller).workflow.jobs[id.job]
    }

    pub fn get_call_mut(&mut self, caller: CellNumber) -> &mut WorkflowCall {
        self.calls.get_mut(&caller).expect("Graph.calls has an entry for every caller")
    }

    pub fn get_node(&self, id: NodeId) -> &Node {
        &self.calls[&id.caller].nodes[id.job]
    }

    pub fn get_node_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.get_call_mut(id.caller).nodes[id.job]
    }

    /// Returns true if job `id` is part of the run and its `if` has not been evaluated for any
    /// cell.
    pub fn is_blocked(&self, id: NodeId) -> bool {
        let cells = &self.get_node(id).cells;
        !cells.is_empty() && cells.iter().all(|number| self.cells[number].phase == Phase::Blocked)
    }

    /// Returns each job that job `id` needs, with its outcome if it has finished.
    pub fn iter_needs(&self, id: NodeId) -> impl Iterator<Item = (&Job, Option<&Outcome>)> {
        let needs = self.get_job(id).needs.iter().map(move |&job| NodeId { job, ..id });
        needs.map(|need| (self.get_job(need), self.get_node(need).outcome.as_ref()))
    }

    /// Returns true if the `if` of job `id` is evaluated for each cell individually.
    pub fn is_paired(&self, id: NodeId) -> bool {
        !self.get_node(id).pairings.is_empty() && self.is_expanded(id)
    }

    pub fn is_expanded(&self, id: NodeId) -> bool {
        self.get_node(id)
            .cells
            .first()
            .is_some_and(|number| self.cells[number].state.strategy.is_some())
    }

    /// Returns true if the matrix of job `id` reads the outputs of `need`.
    pub fn matrix_depends_on(&self, id: NodeId, need: &Job) -> bool {
        self.get_job(id).strategy.find_accesses("needs").iter().any(
            |reference| !matches!(reference, ContextAccess::Property(name) if !name.eq_ignore_ascii_case(&need.id)),
        )
    }

    pub fn can_evaluate_matrix(&self, id: NodeId) -> bool {
        self.iter_needs(id)
            .all(|(need, outcome)| outcome.is_some() || !self.matrix_depends_on(id, need))
    }

    /// Returns the transitive callers of cell `number`, nearest first.
    pub fn iter_callers(&self, number: CellNumber) -> impl Iterator<Item = &Cell> {
        let get_caller = |cell: &&Cell| {
            (cell.number != CellNumber::ROOT).then(|| &self.cells[&cell.state.node.caller])
        };
        std::iter::successors(Some(&self.cells[&number]), get_caller).skip(1)
    }

    /// Returns cell `number` and its transitive callers, excluding the root cell.
    pub fn iter_cell_and_callers(&self, number: CellNumber) -> impl Iterator<Item = &Cell> {
        let cells = [self.get_cell(number)].into_iter().chain(self.iter_callers(number));
        cells.filter(|cell| cell.number != CellNumber::ROOT)
    }

    /// Returns the protection rules of the cell's environment, if any.
    pub fn get_protection(&self, state: &CellState) -> Option<&EnvironmentProtection> {
        self.spec.trust_policy.as_ref()?.environments.get(state.environment.as_ref()?)
    }

    /// Returns the scope for workflow-level expressions.
    pub fn build_workflow_scope(&self, inputs: &Value) -> Scope {
        let mut github = self.spec.github.clone();
        if let Some(Cell {
            attempt, state: CellState { triggering_actor: Some(actor), .. }, ..
        }) = self.cells.get(&CellNumber::ROOT)
        {
            github.set("run_attempt", attempt.to_string());
            github.set("triggering_actor", actor);
        }
        Scope::new(Value::object([("github", &github), ("vars", &self.vars), ("inputs", inputs)]))
    }
}
