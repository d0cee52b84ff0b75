//! Selects which of a host's free GPUs to allocate to a job.

use std::cmp::Reverse;
use std::collections::HashSet;

use gridci_proto::Gpu;
use itertools::Itertools;

/// Returns `requested_count` GPUs, preferring identical models and direct links. On a tie, selects
/// the GPUs with the least memory in the group with the fewest free GPUs, which keeps large GPUs
/// and complete groups free for the jobs that need them.
pub fn select_gpus(free_gpus: &[&Gpu], requested_count: usize) -> Option<Vec<String>> {
    if free_gpus.len() <= requested_count {
        return (free_gpus.len() == requested_count)
            .then(|| free_gpus.iter().map(|gpu| gpu.id.clone()).collect());
    }
    let links: HashSet<_> =
        free_gpus.iter().flat_map(|gpu| gpu.links.iter().map(|peer| (&gpu.id, peer))).collect();
    let is_linked =
        |a: &Gpu, b: &Gpu| links.contains(&(&a.id, &b.id)) || links.contains(&(&b.id, &a.id));
    let compute_affinity = |a: &Gpu, b: &Gpu| {
        let is_same_model = (&a.model, &a.arch) == (&b.model, &b.arch);
        4 * usize::from(is_same_model)
            + 2 * usize::from(is_linked(a, b))
            + usize::from(a.parent_id.is_some() && a.parent_id == b.parent_id)
    };
    let affinities = free_gpus
        .iter()
        .map(|a| free_gpus.iter().map(|b| compute_affinity(a, b)).collect_vec())
        .collect_vec();
    let compute_cost =
        |index: usize| (free_gpus[index].memory_mib, affinities[index].iter().sum::<usize>());
    let costs = (0..free_gpus.len()).map(compute_cost).collect_vec();

    let select_greedily = |seed: usize| {
        let (mut selected_indexes, mut score) = (vec![seed], 0);
        // For each unselected GPU, its total affinity to the selected GPUs.
        let mut affinity_sums = affinities[seed].iter().copied().map(Some).collect_vec();
        affinity_sums[seed] = None;
        while selected_indexes.len() < requested_count {
            let candidates = affinity_sums
                .iter()
                .enumerate()
                .filter_map(|(index, affinity_sum)| Some((index, (*affinity_sum)?)));
            let (next_index, affinity_sum) = candidates
                .min_by_key(|&(index, affinity_sum)| (Reverse(affinity_sum), costs[index]))?;
            (affinity_sums[next_index], score) = (None, score + affinity_sum);
            affinity_sums.iter_mut().zip(&affinities[next_index]).for_each(
                |(affinity_sum, increment)| {
                    *affinity_sum = affinity_sum.map(|affinity_sum| affinity_sum + increment)
                },
            );
            selected_indexes.push(next_index);
        }
        Some((Reverse(score), costs[seed], selected_indexes))
    };
    let (.., selected_indexes) = (0..free_gpus.len()).filter_map(select_greedily).min()?;
    Some(selected_indexes.into_iter().sorted().map(|index| free_gpus[index].id.clone()).collect())
}
