//! Builds the message that explains why a queued cell has not started.

use std::cmp::Reverse;
use std::fmt;

use gridci_lang::request::Request;
use gridci_proto::Gpu;
use gridci_report::format::format_size;
use itertools::Itertools;

use super::matching::{CRITERIA, Criterion, get_min_compute_capability};
use super::queue::Queue;
use super::{LaunchStatus, Placement, Runner};
use crate::model::CellState;

/// The reason why a queued cell has not started.
pub struct QueueWait {
    pub kind: WaitKind,
    message: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitKind {
    /// The cell will start when a runner has capacity or has been launched.
    Capacity,
    /// Only a launched runner can serve the cell's request, and the launcher is failing.
    LauncherFailing,
    /// No runner can currently serve the cell's request.
    Unservable,
}

impl fmt::Display for QueueWait {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

pub fn explain_wait(placement: &Placement, state: &CellState) -> QueueWait {
    let (request, label_list) = (state.build_request(), state.labels.join(", "));
    let queue = placement.queues.get(&request);
    let capacity_message = queue.and_then(|queue| describe_shortage(queue, &request, &label_list));
    let (kind, message) = match (capacity_message, placement.launch_statuses.get(&request)) {
        (Some(message), Some(Some(status))) => {
            (WaitKind::Capacity, format!("{message}; {}", status.message))
        }
        (Some(message), _) => (WaitKind::Capacity, message),
        (None, Some(Some(LaunchStatus { message, is_failing }))) => {
            let kind = if *is_failing { WaitKind::LauncherFailing } else { WaitKind::Capacity };
            (kind, message.clone())
        }
        (None, status) => {
            let message =
                describe_nearest_runner(placement.runners.values(), &request, &label_list);
            let suffix = if status.is_some() { "; no launcher serves these labels" } else { "" };
            (WaitKind::Unservable, message + suffix)
        }
    };
    QueueWait { kind, message }
}

/// Describes the resource that the cells of `queue` wait for. Returns `None` if no runner can serve
/// `request`.
fn describe_shortage(queue: &Queue, request: &Request, label_list: &str) -> Option<String> {
    let best_offer = queue.offers.first()?;
    let sharing_suffix = match queue.count_other_runs() {
        0 => String::new(),
        1 => ", shared with another run".into(),
        run_count => format!(", shared with {run_count} other runs"),
    };
    let resource = match request.gpus {
        _ if best_offer.has_capacity() => "an earlier, larger job".into(),
        _ if request.requires_whole_host => "all the GPUs".into(),
        0 => "a free slot".into(),
        1 => "a free GPU".into(),
        gpu_count => format!("{gpu_count} free GPUs"),
    };
    Some(format!("waiting for {resource} on a runner with the labels {label_list}{sharing_suffix}"))
}

/// Returns the connected runner that matches `request` most closely, and its unmet requirements.
pub(super) fn find_nearest_runner<'a>(
    runners: impl Iterator<Item = &'a Runner>,
    request: &Request,
) -> Option<(&'a Runner, Vec<String>)> {
    let (runner, (unmet_requirements, _)) = runners
        .filter(|runner| runner.disconnected_at.is_none())
        .map(|runner| (runner, runner.find_unmet_requirements(request)))
        .min_by_key(|(_, (requirements, match_score))| {
            (requirements.len(), Reverse(*match_score))
        })?;
    Some((runner, unmet_requirements))
}

/// Describes why none of `runners` can serve `request`.
fn describe_nearest_runner<'a>(
    runners: impl Iterator<Item = &'a Runner>,
    request: &Request,
    label_list: &str,
) -> String {
    let Some((runner, unmet_requirements)) = find_nearest_runner(runners, request) else {
        return format!("no runner is connected; it needs one with the labels {label_list}");
    };
    let name = &runner.name;
    if unmet_requirements.is_empty() {
        let (state, reason) = runner.get_state();
        let state = [state.as_str()].into_iter().chain(reason).join(": ");
        format!(
            "no runner with the labels {label_list} accepts jobs; the nearest, {name}, is {state}"
        )
    } else {
        let requirements = unmet_requirements.join(", ");
        format!(
            "no connected runner has the labels {label_list}; the nearest, {name}, lacks {requirements}"
        )
    }
}

impl Runner {
    /// Returns the requirements of `request` that this runner does not meet, and a score for how
    /// closely its GPUs match.
    pub(super) fn find_unmet_requirements(
        &self,
        request: &Request,
    ) -> (Vec<String>, (usize, usize)) {
        let mut unmet_requirements =
            request.labels.iter().filter(|label| !self.has_label(label)).cloned().collect_vec();
        unmet_requirements.extend(
            (request.is_untrusted && self.is_trusted_only)
                .then(|| "permission to run a fork's job".into()),
        );
        let mut add_unmet_requirement = |keys: &[&str], detail: String| {
            let label = keys
                .iter()
                .find_map(|key| request.source_labels.get(key))
                .or(request.iter_gpu_labels().next());
            unmet_requirements.extend(label.map(|label| format!("{label} ({detail})")));
        };
        if request.cpus > self.hardware.cpus {
            add_unmet_requirement(&["cpus"], format!("it has {}", self.hardware.cpus));
        }
        if request.memory > self.hardware.memory_bytes {
            add_unmet_requirement(
                &["memory"],
                format!("it has {}", format_size(self.hardware.memory_bytes)),
            );
        }
        let mut candidate_gpus = self.hardware.gpus.iter().collect_vec();
        if self.has_gpus_for(request) {
            return (unmet_requirements, (usize::MAX, 0));
        } else if candidate_gpus.len() < request.gpus as usize {
            add_unmet_requirement(
                &["gpus"],
                if candidate_gpus.is_empty() {
                    "it has no GPU".into()
                } else {
                    format!("it has {}", candidate_gpus.len())
                },
            );
            return (unmet_requirements, (0, candidate_gpus.len()));
        }
        for (passed_count, criterion) in CRITERIA.into_iter().enumerate() {
            let rejected_gpus;
            (candidate_gpus, rejected_gpus) = candidate_gpus
                .into_iter()
                .partition(|gpu| self.meets_criterion(gpu, request, criterion));
            if candidate_gpus.len() < request.gpus as usize {
                let (keys, detail) = self.describe_mismatch(&rejected_gpus, request, criterion);
                add_unmet_requirement(
                    keys,
                    if candidate_gpus.is_empty() {
                        detail
                    } else {
                        format!("only {} match; for the others, {detail}", candidate_gpus.len())
                    },
                );
                return (unmet_requirements, (passed_count + 1, candidate_gpus.len()));
            }
        }
        add_unmet_requirement(&["gpus"], "it has too few GPUs of any single vendor".into());
        (unmet_requirements, (CRITERIA.len() + 1, 0))
    }

    /// Returns the label keys that may have set `criterion`, and a description of the actual
    /// properties of `rejected_gpus`.
    fn describe_mismatch(
        &self,
        rejected_gpus: &[&Gpu],
        request: &Request,
        criterion: Criterion,
    ) -> (&'static [&'static str], String) {
        let join_properties = |get_property: &dyn Fn(&Gpu) -> Option<String>| {
            rejected_gpus
                .iter()
                .map(|gpu| get_property(gpu).unwrap_or_else(|| "unknown".into()))
                .unique()
                .join(", ")
        };
        let architectures = join_properties(&|gpu| gpu.arch.clone());
        match criterion {
            Criterion::Vendor => (
                &["gpu-vendor", "cuda", "rocm"],
                format!("its GPUs are {}", join_properties(&|gpu| Some(gpu.vendor.clone()))),
            ),
            Criterion::Architecture => (&["gpu-arch"], format!("its GPUs are {architectures}")),
            Criterion::Memory => {
                let sizes = join_properties(&|gpu| {
                    Some(format_size(gpu.memory_mib?.saturating_mul(1 << 20)))
                });
                (&["gpu-memory"], format!("its GPUs' memory is {sizes}"))
            }
            Criterion::ComputeCapability => {
                let min_capability = request.cuda.map_or(0, get_min_compute_capability);
                (
                    &["cuda"],
                    format!(
                        "it requires sm_{min_capability} or later, and its GPUs are {architectures}"
                    ),
                )
            }
            Criterion::CudaDriver => (
                &["cuda"],
                format!(
                    "its driver supports up to CUDA {}",
                    join_properties(&|gpu| gpu.cuda.clone())
                ),
            ),
            Criterion::Rocm => {
                (&["rocm"], format!("it has ROCm {}", self.iter_rocm_versions().join(", ")))
            }
            Criterion::FullGpu => (&["gpus"], "a job can use only one MIG instance".into()),
            Criterion::Health => {
                let describe_quarantine = |gpu: &Gpu| {
                    Some(format!(
                        "{} is quarantined: {}",
                        gpu.id,
                        self.restrictions.quarantined_gpus.get(&gpu.id)?
                    ))
                };
                (&["gpus"], join_properties(&describe_quarantine))
            }
        }
    }
}
