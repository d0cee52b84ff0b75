//! Approximates a minimum set cover with a bounded search.
//!
//! A greedy solution is often 20% above the minimum. It is therefore refined by a local search that
//! increases the weight of uncovered elements at each step, until a smaller selection covers them.

use std::cmp::Reverse;

use fastrand::Rng;
use itertools::Itertools;

/// The search budget, counted in element visits so that the result is independent of CPU speed.
const MAX_VISITS: usize = 3_000_000;

struct Search<'a> {
    sets: &'a [Vec<usize>],
    /// Per element: the sets that contain it, the number of selected sets that contain it, and its
    /// weight.
    containing_sets: Vec<Vec<usize>>,
    cover_counts: Vec<u32>,
    weights: Vec<u64>,
    selected_sets: Vec<usize>,
    /// Per set: the value of `visit_count` when it was last added or removed. Ties favor the least
    /// recently changed set.
    last_changed_at: Vec<usize>,
    visit_count: usize,
}

/// Returns the indices of `sets` that form a cover, including `required_sets`. Stops early when the
/// size reaches `lower_bound`.
pub fn find_min_cover(
    sets: &[Vec<usize>],
    required_sets: &[usize],
    lower_bound: usize,
    seed: u64,
) -> Vec<usize> {
    let mut rng = Rng::with_seed(seed);
    let element_count = sets.iter().flatten().max().map_or(0, |max_element| max_element + 1);
    let mut search = Search {
        sets,
        containing_sets: vec![Vec::new(); element_count],
        cover_counts: vec![0; element_count],
        weights: vec![1; element_count],
        selected_sets: Vec::new(),
        last_changed_at: vec![0; sets.len()],
        visit_count: 0,
    };
    let mut order = (0..sets.len()).collect_vec();
    rng.shuffle(&mut order);
    order.into_iter().for_each(|set| {
        sets[set].iter().for_each(|&element| search.containing_sets[element].push(set))
    });
    required_sets.iter().for_each(|&set| search.add_set(set));
    search.selected_sets.clear();
    for element in 0..element_count {
        if search.cover_counts[element] == 0 {
            search.cover_element(element, None);
        }
    }

    let (mut best_cover, mut last_added_set) = (search.selected_sets.clone(), None);
    let visit_limit = search.visit_count + MAX_VISITS;
    while best_cover.len() + required_sets.len() > lower_bound
        && !best_cover.is_empty()
        && search.visit_count < visit_limit
    {
        search.visit_count += element_count;
        let uncovered_elements =
            (0..element_count).filter(|&element| search.cover_counts[element] == 0).collect_vec();
        if uncovered_elements.is_empty() {
            best_cover.clone_from(&search.selected_sets);
            search.remove_min_weight_set(None);
            continue;
        }
        // Occasionally remove a random set, because a search guided only by weights can cycle.
        let random_index = (rng.u8(..64) == 0 && !search.selected_sets.is_empty())
            .then(|| rng.usize(..search.selected_sets.len()));
        let Some(removed_set) = random_index
            .map(|index| search.remove_set(index))
            .or_else(|| search.remove_min_weight_set(last_added_set))
        else {
            break;
        };
        last_added_set = search.cover_element(
            uncovered_elements[rng.usize(..uncovered_elements.len())],
            Some(removed_set),
        );
        (0..element_count)
            .filter(|&element| search.cover_counts[element] == 0)
            .for_each(|element| search.weights[element] += 1);
    }
    best_cover.into_iter().chain(required_sets.iter().copied()).sorted().dedup().collect()
}

impl Search<'_> {
    fn add_set(&mut self, set: usize) {
        self.sets[set].iter().for_each(|&element| self.cover_counts[element] += 1);
        self.selected_sets.push(set);
        self.last_changed_at[set] = self.visit_count;
    }

    /// Returns the total weight of the elements of `set` that exactly `cover_count` selected sets
    /// contain.
    fn sum_weights(&self, set: usize, cover_count: u32) -> u64 {
        self.sets[set]
            .iter()
            .filter(|&&element| self.cover_counts[element] == cover_count)
            .map(|&element| self.weights[element])
            .sum()
    }

    fn cover_element(&mut self, element: usize, tabu_set: Option<usize>) -> Option<usize> {
        let candidate_sets = &self.containing_sets[element];
        self.visit_count += candidate_sets.iter().map(|&set| self.sets[set].len()).sum::<usize>();
        let best_set = candidate_sets.iter().copied().max_by_key(|&set| {
            (Some(set) != tabu_set, self.sum_weights(set, 0), Reverse(self.last_changed_at[set]))
        })?;
        self.add_set(best_set);
        Some(best_set)
    }

    fn remove_min_weight_set(&mut self, tabu_set: Option<usize>) -> Option<usize> {
        self.visit_count +=
            self.selected_sets.iter().map(|&set| self.sets[set].len()).sum::<usize>();
        let index = self
            .selected_sets
            .iter()
            .map(|&set| (Some(set) == tabu_set, self.sum_weights(set, 1)))
            .position_min()?;
        Some(self.remove_set(index))
    }

    fn remove_set(&mut self, index: usize) -> usize {
        let set = self.selected_sets.remove(index);
        self.last_changed_at[set] = self.visit_count;
        self.sets[set].iter().for_each(|&element| self.cover_counts[element] -= 1);
        set
    }
}
