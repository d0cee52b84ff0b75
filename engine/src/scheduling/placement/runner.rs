//! The controller's view of one runner: its resources and their allocation.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use chrono::{DateTime, Utc};
use gridci_lang::request::Request;
use gridci_proto::{CellKey, Gpu, Hardware, Hello, RunnerId};
use itertools::Itertools;

use super::gpu_selection;
use crate::model::RunnerRestrictions;

const MAX_CACHED_KEYS: usize = 32;

#[derive(Default)]
pub struct Runner {
    pub name: String,
    /// In lowercase, because label matching is case-insensitive.
    pub labels: BTreeSet<String>,
    pub hardware: Hardware,
    pub restrictions: RunnerRestrictions,
    pub is_shutting_down: bool,
    /// The reason that the runner reported for pausing, or empty if it is not paused.
    pub pause_reason: String,
    pub(super) matches_any_plain_label: bool,
    /// True if the labels include a GPU key, such as `gpus=1`.
    pub(super) declares_gpus: bool,
    pub(super) is_ephemeral: bool,
    pub(super) is_trusted_only: bool,
    pub(super) jobs: BTreeMap<CellKey, Allocation>,
    pub(super) disconnected_at: Option<DateTime<Utc>>,
    slot_count: usize,
    /// The locality keys of the runner's most recent jobs, newest last.
    cached_keys: VecDeque<String>,
    /// The job that leases each GPU, by GPU id.
    gpu_leases: BTreeMap<String, CellKey>,
    /// The total load of all jobs. `gpu_load` counts only the jobs with GPUs.
    load: Load,
    gpu_load: Load,
}

/// The state of a runner. Only a `Connected` runner is assigned jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunnerState {
    Connected,
    Disconnected,
    ShuttingDown,
    Paused,
    Drained,
    Quarantined,
}

impl RunnerState {
    /// Returns the documented name of the state.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Connected => "connected",
            Self::Disconnected => "away",
            Self::ShuttingDown => "leaving",
            Self::Paused => "paused",
            Self::Drained => "drained",
            Self::Quarantined => "quarantined",
        }
    }
}

/// The resources allocated to one job.
pub(super) struct Allocation {
    gpus: Vec<String>,
    load: Load,
}

#[derive(Clone, Copy, Default)]
struct Load {
    job_count: usize,
    cpu_count: u64,
    memory_bytes: u128,
}

/// A runner's suitability for a request. The best runner sorts first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Offer {
    /// The number of GPUs currently missing, and whether the slots, CPUs or memory are exhausted.
    shortage: (usize, bool),
    /// Fewer is better, to keep entire hosts free for large jobs and GPU hosts free for GPU jobs.
    spare_gpus: usize,
    /// Fewer is better, to prefer the least specialized runner.
    label_count: usize,
    free_slots: Reverse<usize>,
    pub runner_id: RunnerId,
}

impl Offer {
    pub fn has_capacity(&self) -> bool {
        self.shortage == (0, false)
    }

    pub fn has_equal_score(&self, other: &Self) -> bool {
        (self.spare_gpus, self.label_count, self.free_slots)
            == (other.spare_gpus, other.label_count, other.free_slots)
    }
}

impl Allocation {
    pub fn new(request: &Request, gpus: Vec<String>) -> Self {
        Self {
            gpus,
            load: Load {
                job_count: 1,
                cpu_count: request.cpus.into(),
                memory_bytes: request.memory.into(),
            },
        }
    }
}

impl Runner {
    pub(super) fn apply_hello(&mut self, hello: &Hello, name: String) {
        self.labels = hello.labels.iter().map(|label| label.to_lowercase()).collect();
        (self.name, self.hardware) = (name, hello.hardware.clone().unwrap_or_default());
        (self.slot_count, self.matches_any_plain_label) =
            (hello.slots as usize, hello.matches_any_plain_label);
        (self.is_ephemeral, self.pause_reason, self.disconnected_at) =
            (hello.is_ephemeral, hello.pause_reason.clone(), None);
        self.declares_gpus = Request::new(&hello.labels).gpus > 0;
        self.is_trusted_only = hello.is_trusted_only;
        self.is_shutting_down =
            hello.is_draining || hello.slots == 0 || (hello.is_ephemeral && !self.jobs.is_empty());
    }

    pub(super) fn allocate_resources(&mut self, key: CellKey, allocation: Allocation) {
        self.gpu_leases.extend(allocation.gpus.iter().map(|gpu| (gpu.clone(), key)));
        for load in self.iter_loads_mut(&allocation) {
            load.job_count += allocation.load.job_count;
            load.cpu_count += allocation.load.cpu_count;
            load.memory_bytes += allocation.load.memory_bytes;
        }
        self.jobs.insert(key, allocation);
    }

    pub(super) fn record_cached_keys(&mut self, locality_keys: Vec<String>) {
        self.cached_keys.retain(|cached_key| !locality_keys.contains(cached_key));
        self.cached_keys.extend(locality_keys);
        self.cached_keys.drain(..self.cached_keys.len().saturating_sub(MAX_CACHED_KEYS));
    }

    pub(super) fn count_cache_misses(&self, locality_keys: &[String]) -> usize {
        locality_keys.iter().filter(|key| !self.cached_keys.contains(key)).count()
    }

    /// Returns how many jobs with `request` the runner can run concurrently. The runner must be
    /// able to serve `request`.
    pub(super) fn compute_max_concurrency(&self, request: &Request) -> u32 {
        let gpu_count = self.iter_gpu_pools(request).map(|pool| pool.len() as u64).sum();
        let limits = [
            (gpu_count, if request.requires_whole_host { gpu_count } else { request.gpus.into() }),
            (self.hardware.cpus.into(), request.cpus.into()),
            (self.hardware.memory_bytes, request.memory),
        ];
        limits
            .into_iter()
            .filter_map(|(capacity, per_job): (u64, u64)| capacity.checked_div(per_job))
            .fold(self.slot_count as u64, u64::min)
            .max(1) as u32
    }

    pub(super) fn release_resources(&mut self, key: CellKey) {
        let Some(allocation) = self.jobs.remove(&key) else { return };
        self.gpu_leases.retain(|_, holder| *holder != key);
        for load in self.iter_loads_mut(&allocation) {
            load.job_count -= allocation.load.job_count;
            load.cpu_count -= allocation.load.cpu_count;
            load.memory_bytes -= allocation.load.memory_bytes;
        }
    }

    /// Returns the load totals that `allocation` contributes to.
    fn iter_loads_mut(
        &mut self,
        allocation: &Allocation,
    ) -> impl Iterator<Item = &mut Load> + use<'_> {
        [&mut self.load]
            .into_iter()
            .chain((!allocation.gpus.is_empty()).then_some(&mut self.gpu_load))
    }

    /// Returns the runner's state and the reason for it, if any.
    pub(super) fn get_state(&self) -> (RunnerState, Option<&str>) {
        let quarantine_reason = self.restrictions.quarantine_reason.as_deref();
        let drain_reason = self.restrictions.drain_reason.as_deref();
        if self.disconnected_at.is_some() {
            (RunnerState::Disconnected, quarantine_reason.or(drain_reason))
        } else if quarantine_reason.is_some() {
            (RunnerState::Quarantined, quarantine_reason)
        } else if drain_reason.is_some() {
            (RunnerState::Drained, drain_reason)
        } else if self.is_shutting_down {
            (RunnerState::ShuttingDown, None)
        } else if !self.pause_reason.is_empty() {
            (RunnerState::Paused, Some(&self.pause_reason))
        } else {
            (RunnerState::Connected, None)
        }
    }

    pub(super) fn accepts_jobs(&self) -> bool {
        self.get_state().0 == RunnerState::Connected
    }

    pub(super) fn is_gpu_free(&self, gpu: &Gpu) -> bool {
        !self.gpu_leases.contains_key(&gpu.id)
    }

    /// Returns the runner's offer for `request`, or `None` if it could not serve the request even
    /// when idle.
    pub(super) fn build_offer(&self, id: &RunnerId, request: &Request) -> Option<Offer> {
        if !self.accepts_jobs() || !self.can_serve(request) {
            return None;
        }
        let requested_count = self.count_required_gpus(request);
        let free_counts = self
            .iter_gpu_pools(request)
            .map(|pool| pool.into_iter().filter(|gpu| self.is_gpu_free(gpu)).count());
        let missing_gpus = match request.requires_whole_host {
            true => self.gpu_leases.len(),
            false if requested_count == 0 => 0,
            false => requested_count.saturating_sub(free_counts.max().unwrap_or(0)),
        };
        // A GPU job competes only with other GPU jobs, so that CPU-only jobs never leave a GPU
        // idle.
        let competing_load = if requested_count > 0 { self.gpu_load } else { self.load };
        let exceeds_capacity = |used_count: u128, requested_count: u64, capacity: u64| {
            requested_count > 0 && used_count + u128::from(requested_count) > capacity.into()
        };
        let is_full = competing_load.job_count >= self.slot_count
            || exceeds_capacity(
                competing_load.cpu_count.into(),
                request.cpus.into(),
                self.hardware.cpus.into(),
            )
            || exceeds_capacity(self.load.memory_bytes, request.memory, self.hardware.memory_bytes);
        let gpu_count = self.hardware.gpus.len();
        Some(Offer {
            shortage: (missing_gpus, is_full),
            spare_gpus: match requested_count {
                // A runner without GPUs is ranked last for a job that uses GPUs if they are
                // available.
                0 if request.inferred_count.is_some() => usize::MAX,
                0 => gpu_count,
                _ => gpu_count.saturating_sub(self.gpu_leases.len()),
            },
            label_count: self.labels.len(),
            free_slots: Reverse(self.slot_count.saturating_sub(self.load.job_count)),
            runner_id: id.clone(),
        })
    }

    /// Selects the GPUs for `request`, for which the runner must have capacity. Returns `None` if
    /// that would use resources that `older_requests` are waiting for.
    pub(super) fn select_lease_gpus(
        &self,
        request: &Request,
        older_requests: &[&Request],
    ) -> Option<Vec<String>> {
        let is_conflicting = |older_request: &&Request| {
            (older_request.cpus > 0
                && request.cpus > 0
                && (older_request.gpus > 0 || request.gpus == 0))
                || (older_request.memory > 0 && request.memory > 0)
                || (older_request.requires_whole_host && request.gpus > 0)
                || (older_request.gpus > 0 && request.requires_whole_host)
        };
        let requested_count = self.count_required_gpus(request);
        if older_requests.iter().any(is_conflicting) {
            None
        } else if request.requires_whole_host {
            Some(self.iter_healthy_gpus().map(|gpu| gpu.id.clone()).collect())
        } else if requested_count == 0 {
            Some(Vec::new())
        } else {
            let reserved_gpus = older_requests
                .iter()
                .flat_map(|older_request| self.iter_gpu_pools(older_request))
                .flatten();
            let reserved_gpus: BTreeSet<_> = reserved_gpus.map(|gpu| &gpu.id).collect();
            self.iter_gpu_pools(request).find_map(|pool| {
                let free_gpus = pool
                    .into_iter()
                    .filter(|gpu| self.is_gpu_free(gpu) && !reserved_gpus.contains(&gpu.id));
                gpu_selection::select_gpus(&free_gpus.collect_vec(), requested_count)
            })
        }
    }

    pub(super) fn to_proto(&self) -> gridci_proto::Runner {
        let (state, reason) = self.get_state();
        gridci_proto::Runner {
            name: self.name.clone(),
            labels: self.labels.iter().cloned().collect(),
            slots: self.slot_count as u32,
            running_job_count: self.jobs.len() as u32,
            is_connected: self.disconnected_at.is_none(),
            hardware: Some(self.hardware.clone()),
            state: state.as_str().into(),
            reason: reason.map(str::to_owned),
            jobs_by_gpu: self
                .gpu_leases
                .iter()
                .map(|(gpu, &key)| (gpu.clone(), key.into()))
                .collect(),
            quarantine_reasons: self.restrictions.quarantined_gpus.clone(),
        }
    }
}
