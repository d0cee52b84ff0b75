//! Searches for the task order that minimizes the makespan of a `ScheduleModel`.
//!
//! No single heuristic is good on every fleet: with few GPUs, short builds must run first to keep
//! the GPUs busy, and with many GPUs the longest dependency chains must. The search therefore takes
//! the best of several heuristics and improves it by simulated annealing.

use itertools::Itertools;

use super::schedule_model::{ScheduleModel, SimulationState};

/// The search budget is counted in simulated tasks, so that the result is machine-independent.
/// These values correspond to about 0.1% of the run's duration, and at most 30 ms.
const BUDGET_PER_MS: i64 = 50;
const MAX_BUDGET: i64 = 400_000;
/// Fractions of the run's duration: the initial annealing tolerance, the weight of early results
/// for urgent tasks, and the weight of early results for all tasks.
const INITIAL_TOLERANCE: f64 = 0.002;
const URGENCY_WEIGHT: f64 = 0.05;
const SMOOTHING_WEIGHT: f64 = 0.2;
/// An improvement below this fraction is within the estimation error, so the preferred order is
/// kept.
const MIN_IMPROVEMENT: f64 = 0.002;

/// Returns the best ranks found. `preferred_ranks` has one rank per task and breaks ties.
pub fn optimize_ranks(
    model: &ScheduleModel,
    preferred_ranks: Vec<u32>,
    is_approximate: bool,
) -> Vec<u32> {
    let tasks = &model.tasks;
    let mut state = SimulationState::default();
    let pending_tasks = (0..tasks.len())
        .filter(|&index| tasks[index].resource_class.is_some() && !tasks[index].is_running)
        .collect_vec();
    let urgent_tasks =
        pending_tasks.iter().copied().filter(|&index| tasks[index].is_urgent).collect_vec();
    // Returns `(cost, smoothed_cost)`. The smoothed cost also reflects changes that do not alter
    // the makespan.
    let mut evaluate_ranks = |ranks: &[u32]| {
        let makespan = model.simulate(ranks, &mut state).max(1) as f64;
        let mean_urgent_start = urgent_tasks
            .iter()
            .map(|&index| state.finish_times[index] - tasks[index].duration_ms)
            .sum::<i64>() as f64
            / urgent_tasks.len().max(1) as f64;
        let cost = makespan + URGENCY_WEIGHT * mean_urgent_start;
        let lateness: f64 = pending_tasks
            .iter()
            .map(|&index| (state.finish_times[index] as f64 / makespan).powi(16))
            .sum();
        (
            cost,
            cost * (1.0 - SMOOTHING_WEIGHT)
                + SMOOTHING_WEIGHT * makespan * lateness.powf(1.0 / 16.0),
        )
    };
    let baseline_cost = evaluate_ranks(&preferred_ranks).0;
    let tails = compute_tails(model);
    let critical_path_ms =
        tasks.iter().zip(&tails).map(|(task, tail)| task.duration_ms + tail.0).max();
    // The critical path is a lower bound for every order, and any order reaches it if there are
    // enough machines.
    if baseline_cost * (1.0 - MIN_IMPROVEMENT) <= critical_path_ms.unwrap_or(0) as f64 {
        return preferred_ranks;
    }
    let candidates = apply_heuristics(model, &tails, &preferred_ranks)
        .into_iter()
        .chain([preferred_ranks.clone()])
        .map(|ranks| (evaluate_ranks(&ranks), ranks));
    let Some(((mut best_cost, mut smoothed_cost), mut ranks)) =
        candidates.min_by(|a, b| a.0.1.total_cmp(&b.0.1))
    else {
        return preferred_ranks;
    };
    let mut best_ranks = ranks.clone();

    let tasks_by_pool = pending_tasks.iter().copied().into_group_map_by(|&index| {
        tasks[index]
            .resource_class
            .map(|resource_class| model.resource_classes[resource_class].pools.first())
    });
    let step_count = if pending_tasks.len() < 2 {
        0
    } else {
        (best_cost as i64 * BUDGET_PER_MS).min(if is_approximate {
            MAX_BUDGET / 10
        } else {
            MAX_BUDGET
        }) / tasks.len() as i64
    };
    let mut rng = fastrand::Rng::with_seed(0);
    for step in 0..step_count {
        let first_task = pending_tasks[rng.usize(..pending_tasks.len())];
        let group = &tasks_by_pool[&tasks[first_task]
            .resource_class
            .map(|resource_class| model.resource_classes[resource_class].pools.first())];
        let second_task = group[rng.usize(..group.len())];
        ranks.swap(first_task, second_task);
        let (cost, new_smoothed_cost) = evaluate_ranks(&ranks);
        let tolerance =
            INITIAL_TOLERANCE * best_cost * (1.0 - step as f64 / step_count as f64) * rng.f64();
        if cost < best_cost {
            best_cost = cost;
            best_ranks.clone_from(&ranks);
        }
        if new_smoothed_cost <= smoothed_cost + tolerance {
            smoothed_cost = new_smoothed_cost
        } else {
            ranks.swap(first_task, second_task)
        }
    }
    if best_cost < baseline_cost * (1.0 - MIN_IMPROVEMENT) { best_ranks } else { preferred_ranks }
}

/// Returns, for each task, the duration of the longest chain of its dependents, and whether the
/// task or any transitive dependent is urgent.
fn compute_tails(model: &ScheduleModel) -> Vec<(i64, bool)> {
    let tasks = &model.tasks;
    let mut tails = vec![(0, false); tasks.len()];
    for (index, task) in tasks.iter().enumerate().rev() {
        let chains = task.dependents.iter().map(|&dependent| {
            (tasks[dependent].duration_ms + tails[dependent].0, tails[dependent].1)
        });
        tails[index] = chains.fold((0, task.is_urgent), |longest_chain, chain| {
            (longest_chain.0.max(chain.0), longest_chain.1 || chain.1)
        });
    }
    tails
}

/// Computes a task's sort key from its duration and the duration of the longest chain of its
/// dependents.
type Heuristic = fn(i64, i64) -> (bool, i64);

fn apply_heuristics(
    model: &ScheduleModel,
    tails: &[(i64, bool)],
    preferred_ranks: &[u32],
) -> Vec<Vec<u32>> {
    let tasks = &model.tasks;
    let heuristics: [Heuristic; 3] = [
        |duration_ms, tail| (false, -duration_ms - tail),
        // Johnson's rule, which is optimal for a two-machine flow shop.
        |duration_ms, tail| {
            if duration_ms < tail { (false, duration_ms) } else { (true, -tail * 8 - duration_ms) }
        },
        |duration_ms, tail| {
            (tail == 0, if tail == 0 { -duration_ms } else { -tail * 1000 / duration_ms.max(1) })
        },
    ];
    let rank_tasks = |heuristic: Heuristic, prioritizes_urgent: bool| {
        let order = (0..tasks.len()).sorted_by_key(|&index| {
            (
                prioritizes_urgent && !tails[index].1,
                heuristic(tasks[index].duration_ms, tails[index].0),
                preferred_ranks[index],
            )
        });
        compute_ranks(order, tasks.len())
    };
    itertools::iproduct!(heuristics, [true, false])
        .map(|(heuristic, prioritizes_urgent)| rank_tasks(heuristic, prioritizes_urgent))
        .collect()
}

pub fn compute_ranks(order: impl IntoIterator<Item = usize>, task_count: usize) -> Vec<u32> {
    let mut ranks = vec![0; task_count];
    order.into_iter().zip(0..).for_each(|(index, rank)| ranks[index] = rank);
    ranks
}
