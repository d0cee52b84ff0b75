//! Builds a `ScheduleModel` from the unfinished cells of a run.

use std::collections::HashMap;

use chrono::{DateTime, Utc};
use gridci_lang::request::Request;
use gridci_proto::{CellNumber, RunId};
use indexmap::IndexSet;

use super::schedule_model::{ResourceClass, ScheduleModel, Task};
use crate::graph::{Graph, pairing};
use crate::model::{Cell, NodeId, Phase};
use crate::scheduling::placement::{Placement, compute_capacity};

pub struct ScheduleModelBuilder<'a> {
    graph: &'a Graph,
    now: DateTime<Utc>,
    pub model: ScheduleModel,
    /// The task index of each cell, by cell number.
    pub task_indexes: HashMap<CellNumber, usize>,
    requests: IndexSet<Request>,
    pub has_unservable_request: bool,
}

impl<'a> ScheduleModelBuilder<'a> {
    pub fn new(run: RunId, graph: &'a Graph, placement: &Placement, now: DateTime<Utc>) -> Self {
        let mut builder = Self {
            graph,
            now,
            model: ScheduleModel::default(),
            task_indexes: HashMap::new(),
            requests: IndexSet::new(),
            has_unservable_request: false,
        };
        builder.add_call(CellNumber::ROOT, None);
        let (pools, resource_classes) = compute_capacity(placement, run, &builder.requests);
        builder.model.pools = pools;
        for (pools, units) in resource_classes {
            builder.has_unservable_request |= pools.is_empty();
            builder.model.resource_classes.push(ResourceClass { pools, units });
        }
        // A request that no runner can serve gets a separate unlimited pool, because a future
        // runner for it will not be shared with the other requests.
        for resource_class in builder
            .model
            .resource_classes
            .iter_mut()
            .filter(|resource_class| resource_class.pools.is_empty())
        {
            resource_class.pools.push(builder.model.pools.len());
            builder.model.pools.push(u32::MAX);
        }
        builder
    }

    /// Returns a task that finishes when the last of `needs` finishes.
    fn add_join_task(&mut self, needs: Vec<usize>) -> Option<usize> {
        if needs.len() > 1 {
            Some(self.model.add_task(Task::default(), needs))
        } else {
            needs.first().copied()
        }
    }

    /// Adds the jobs of the workflow that `caller` calls, and returns the task that marks its
    /// completion.
    fn add_call(&mut self, caller: CellNumber, start: Option<usize>) -> Option<usize> {
        let graph = self.graph;
        let workflow = &graph.get_file(caller).workflow;
        let mut end_tasks = vec![None; workflow.jobs.len()];
        for &job in &workflow.topological_order {
            let id = NodeId { caller, job };
            let mut join_tasks = HashMap::new();
            let mut job_tasks = Vec::<usize>::new();
            for cell in graph
                .get_node(id)
                .cells
                .iter()
                .map(|number| &graph.cells[number])
                .filter(|cell| cell.phase != Phase::Done)
            {
                let mut needs = Vec::from_iter(start);
                for &need in
                    workflow.jobs[job].needs.iter().filter(|_| cell.phase == Phase::Blocked)
                {
                    needs.extend(match pairing::find_paired_cells(graph, cell, need) {
                        Some(paired_cells) => {
                            *join_tasks.entry(paired_cells[0]).or_insert_with(|| {
                                self.add_join_task(
                                    paired_cells
                                        .iter()
                                        .filter_map(|paired_number| {
                                            self.task_indexes.get(paired_number).copied()
                                        })
                                        .collect(),
                                )
                            })
                        }
                        None => end_tasks[need],
                    });
                }
                let max_parallel = cell.state.get_max_parallel();
                needs.extend(
                    job_tasks
                        .len()
                        .checked_sub(max_parallel)
                        .filter(|_| max_parallel > 0 && cell.phase <= Phase::Throttled)
                        .map(|earlier_index| job_tasks[earlier_index]),
                );
                let task = if graph.calls.contains_key(&cell.number) {
                    let start = self.add_join_task(needs);
                    self.add_call(cell.number, start)
                } else {
                    let task = self.build_task(cell);
                    Some(self.model.add_task(task, needs))
                };
                job_tasks.extend(task);
                self.task_indexes.extend(task.map(|task| (cell.number, task)));
            }
            job_tasks.extend(
                workflow.jobs[job]
                    .needs
                    .iter()
                    .filter(|_| graph.is_paired(id))
                    .filter_map(|&need| end_tasks[need]),
            );
            end_tasks[job] = self.add_join_task(job_tasks);
        }
        self.add_join_task(end_tasks.into_iter().flatten().collect())
    }

    fn build_task(&mut self, cell: &Cell) -> Task {
        let estimate_ms = cell
            .state
            .estimate
            .or(self.graph.history.get_median_duration())
            .unwrap_or_default()
            .num_milliseconds();
        let is_running = cell.phase == Phase::Running;
        // The remaining time of an overdue cell is assumed to equal the time by which it has
        // exceeded its estimate.
        let remaining_ms = cell.started_at.filter(|_| is_running).map_or(estimate_ms, |start| {
            (estimate_ms - (self.now - start).num_milliseconds()).abs().max(estimate_ms / 20)
        });
        let resource_class = (!cell.state.labels.is_empty())
            .then(|| self.requests.insert_full(cell.state.build_request()).0);
        Task { duration_ms: remaining_ms, resource_class, is_running, ..Task::default() }
    }
}
