//! Builds the dependency graph that `needs` defines between the jobs of one file.

use std::collections::HashMap;

use itertools::Itertools;

use super::Job;
use crate::diagnostic::{Problems, Suggestion, sanitize_text};
use crate::template::{Kind, Template};

/// Sets the `needs` and `dependants` of each job, and returns the job indices in topological order.
pub(super) fn build_dependency_graph(
    jobs: &mut [Job],
    node: &Template,
    problems: &mut Problems,
) -> Vec<usize> {
    let indices: HashMap<_, _> = jobs.iter().map(|job| job.id.to_lowercase()).zip(0..).collect();
    let mut edges = Vec::new();
    let mut has_root_job = false;
    for (index, (id, _, job)) in node.entries().enumerate() {
        let needs = job.get("needs").map(Template::items).unwrap_or_default();
        has_root_job |= needs.is_empty();
        for (name, position) in
            needs.iter().filter_map(|dependency| Some((dependency.as_str()?, dependency.position)))
        {
            match indices.get(&name.to_lowercase()) {
                Some(&dependency) => edges.push((index, dependency, position)),
                None => {
                    let suggestion = Suggestion::new(name, jobs.iter().map(|job| job.id.as_str()));
                    problems.add_error(
                        position,
                        format!(
                            "job '{id}' needs the unknown job '{}'{suggestion}",
                            sanitize_text(name)
                        ),
                    );
                }
            }
        }
    }
    if !has_root_job && matches!(node.kind, Kind::Mapping(_)) {
        problems.add_error(node.position, "a workflow needs at least one job without 'needs'");
    }
    for &(job, dependency, _) in edges.iter().unique_by(|edge| (edge.0, edge.1)) {
        jobs[job].needs.push(dependency);
        jobs[dependency].dependants.push(job);
    }

    let mut unmet_counts = jobs.iter().map(|job| job.needs.len()).collect_vec();
    let mut order = unmet_counts.iter().positions(|&count| count == 0).collect_vec();
    let mut next_index = 0;
    while let Some(&sorted_job) = order.get(next_index) {
        for &dependant in &jobs[sorted_job].dependants {
            unmet_counts[dependant] -= 1;
            order.extend((unmet_counts[dependant] == 0).then_some(dependant));
        }
        next_index += 1;
    }
    for (job, dependency, position) in edges.into_iter().filter(|edge| unmet_counts[edge.1] > 0) {
        let (job, dependency) = (&jobs[job].id, &jobs[dependency].id);
        problems.add_error(
            position,
            format!("job '{job}' needs '{dependency}', which leads to a cycle"),
        );
    }
    order
}
