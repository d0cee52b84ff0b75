//! Finds the minimum-cost sets of axes that intersect every input set (the hitting set problem) by
//! branch and bound.

/// A bit set with one bit per axis.
pub type Axes = u64;

/// The problem is NP-hard, so the search stops after this many branches and returns the best result
/// so far. A matrix with up to ten axes never reaches the limit.
const MAX_BRANCHES: usize = 2048;

pub fn iter_axes(axes: Axes) -> impl Iterator<Item = usize> {
    (0..(Axes::BITS - axes.leading_zeros()) as usize).filter(move |axis| axes >> axis & 1 == 1)
}

pub fn find_min_cost_covers(sets: &[Axes], costs: &[usize], allowed_axes: Axes) -> Vec<Axes> {
    let mut search =
        Search { costs, best_covers: Vec::new(), best_cost: usize::MAX, branch_count: 0 };
    search.extend_cover(0, 0, sets, allowed_axes);
    search.best_covers
}

struct Search<'a> {
    costs: &'a [usize],
    best_covers: Vec<Axes>,
    best_cost: usize,
    branch_count: usize,
}

impl Search<'_> {
    fn extend_cover(
        &mut self,
        selected_axes: Axes,
        cost: usize,
        uncovered_sets: &[Axes],
        mut allowed_axes: Axes,
    ) {
        let smallest_set =
            uncovered_sets.iter().map(|set| set & allowed_axes).min_by_key(|set| set.count_ones());
        let Some(candidate_axes) = smallest_set else {
            if cost < self.best_cost {
                self.best_covers.clear();
                self.best_cost = cost;
            }
            return self.best_covers.push(selected_axes);
        };
        for axis in iter_axes(candidate_axes) {
            // Later branches exclude `axis`, so no cover is found twice.
            allowed_axes &= !(1 << axis);
            let cost = cost + self.costs[axis];
            if cost <= self.best_cost && self.branch_count < MAX_BRANCHES {
                self.branch_count += 1;
                let uncovered_sets: Vec<_> =
                    uncovered_sets.iter().copied().filter(|set| set >> axis & 1 == 0).collect();
                self.extend_cover(selected_axes | 1 << axis, cost, &uncovered_sets, allowed_axes);
            }
        }
    }
}
