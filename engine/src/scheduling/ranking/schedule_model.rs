//! A list-scheduling model of a run's remaining work, reduced to durations, dependencies and
//! machines so that an order can be evaluated in microseconds.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

#[derive(Default)]
pub struct ScheduleModel {
    /// In topological order.
    pub tasks: Vec<Task>,
    pub resource_classes: Vec<ResourceClass>,
    /// The number of slots or GPUs in each group of equivalent runners.
    pub pools: Vec<u32>,
}

#[derive(Clone, Default)]
pub struct Task {
    pub duration_ms: i64,
    /// If `None`, the task uses no machine and starts as soon as its dependencies have finished.
    pub resource_class: Option<usize>,
    pub is_running: bool,
    /// True if the task's result should be available early.
    pub is_urgent: bool,
    pub dependency_count: u32,
    pub dependents: Vec<usize>,
}

/// The resources used by tasks with the same request: the eligible pools and the units per task.
pub struct ResourceClass {
    pub pools: Vec<usize>,
    pub units: u32,
}

/// The state of one simulation of a `ScheduleModel`. Its buffers are reused by the next simulation.
#[derive(Default)]
pub struct SimulationState {
    pub finish_times: Vec<i64>,
    pending_dependencies: Vec<u32>,
    free_units: Vec<u32>,
    /// For each resource class, a min-heap of `(rank, task_index)`.
    ready_tasks: Vec<BinaryHeap<Reverse<(u32, u32)>>>,
    /// Min-heap of `(finish_time, task_index, pool_index)`.
    running_tasks: BinaryHeap<Reverse<(i64, u32, u32)>>,
}

impl ScheduleModel {
    pub fn add_task(&mut self, task: Task, needs: impl IntoIterator<Item = usize>) -> usize {
        let (index, mut dependency_count) = (self.tasks.len(), 0);
        for need in needs {
            self.tasks[need].dependents.push(index);
            dependency_count += 1;
        }
        self.tasks.push(Task { dependency_count, ..task });
        index
    }

    /// Simulates the schedule and returns the makespan. As in the engine, a free machine takes the
    /// ready task with the lowest rank.
    pub fn simulate(&self, ranks: &[u32], state: &mut SimulationState) -> i64 {
        state.finish_times.resize(self.tasks.len(), 0);
        state.ready_tasks.resize_with(self.resource_classes.len(), BinaryHeap::new);
        state.free_units.clone_from(&self.pools);
        state.pending_dependencies.clear();
        state.pending_dependencies.extend(self.tasks.iter().map(|task| task.dependency_count));
        let mark_ready =
            |state: &mut SimulationState, index: usize, now: i64| match &self.tasks[index] {
                Task { resource_class: None, duration_ms, .. } => {
                    state.running_tasks.push(Reverse((now + duration_ms, index as u32, 0)))
                }
                Task { resource_class: Some(resource_class), is_running, .. } => state.ready_tasks
                    [*resource_class]
                    .push(Reverse((if *is_running { 0 } else { ranks[index] + 1 }, index as u32))),
            };
        (0..self.tasks.len())
            .filter(|&index| self.tasks[index].dependency_count == 0)
            .for_each(|index| mark_ready(state, index, 0));
        let mut now = 0;
        loop {
            while let Some(&Reverse((_, index, pool))) =
                state.running_tasks.peek().filter(|next_task| next_task.0.0 <= now)
            {
                state.running_tasks.pop();
                let task = &self.tasks[index as usize];
                state.finish_times[index as usize] = now;
                task.resource_class.inspect(|&resource_class| {
                    state.free_units[pool as usize] += self.resource_classes[resource_class].units
                });
                for &dependent in &task.dependents {
                    state.pending_dependencies[dependent] -= 1;
                    if state.pending_dependencies[dependent] == 0 {
                        mark_ready(state, dependent, now);
                    }
                }
            }
            while let Some(((_, index), resource_class, pool)) = self.find_next_start(state) {
                state.ready_tasks[resource_class].pop();
                state.free_units[pool] -= self.resource_classes[resource_class].units;
                state.running_tasks.push(Reverse((
                    now + self.tasks[index as usize].duration_ms,
                    index,
                    pool as u32,
                )));
            }
            match state.running_tasks.peek() {
                Some(next_task) => now = next_task.0.0,
                None => return now,
            }
        }
    }

    fn find_next_start(&self, state: &SimulationState) -> Option<((u32, u32), usize, usize)> {
        let candidates =
            self.resource_classes.iter().zip(&state.ready_tasks).enumerate().filter_map(
                |(index, (resource_class, ready_tasks))| {
                    let first_task = ready_tasks.peek()?.0;
                    Some((
                        first_task,
                        index,
                        *resource_class
                            .pools
                            .iter()
                            .find(|&&pool| state.free_units[pool] >= resource_class.units)?,
                    ))
                },
            );
        candidates.min()
    }
}
