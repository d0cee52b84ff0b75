//! Checks whether a runner and its GPUs meet the requirements of a request, regardless of the
//! current load.

use gridci_lang::gpu_inference::GpuCount;
use gridci_lang::request::{Request, Version, parse_compute_capability};
use gridci_proto::Gpu;

use super::Runner;

/// The per-GPU criteria of a request, in the order in which mismatches are reported.
pub(super) const CRITERIA: [Criterion; 8] = [
    Criterion::Vendor,
    Criterion::Architecture,
    Criterion::Memory,
    Criterion::ComputeCapability,
    Criterion::CudaDriver,
    Criterion::Rocm,
    Criterion::FullGpu,
    Criterion::Health,
];

#[derive(Clone, Copy)]
pub(super) enum Criterion {
    Vendor,
    Architecture,
    Memory,
    ComputeCapability,
    CudaDriver,
    Rocm,
    /// A process can use only one MIG instance.
    FullGpu,
    Health,
}

/// Returns the minimum compute capability that the toolkit version `cuda` supports.
pub(super) fn get_min_compute_capability(cuda: Version) -> u32 {
    match cuda.major {
        ..11 => 0,
        11 => 35,
        12 => 50,
        13.. => 75,
    }
}

impl Runner {
    pub(super) fn has_label(&self, label: &str) -> bool {
        self.labels.contains(label) || (self.matches_any_plain_label && !label.contains('='))
    }

    /// Returns the versions that the operator declared with labels that start with `prefix`, such
    /// as `cuda=12.9`.
    fn iter_declared_versions(&self, prefix: &'static str) -> impl Iterator<Item = &str> {
        self.labels.iter().filter_map(move |label| label.strip_prefix(prefix))
    }

    pub(super) fn iter_rocm_versions(&self) -> impl Iterator<Item = &str> {
        self.hardware.rocm.iter().map(String::as_str).chain(self.iter_declared_versions("rocm="))
    }

    pub(super) fn meets_criterion(
        &self,
        gpu: &Gpu,
        request: &Request,
        criterion: Criterion,
    ) -> bool {
        let arch = gpu.arch.as_deref().unwrap_or_default();
        match criterion {
            Criterion::Vendor => request.vendor.is_none_or(|vendor| vendor == gpu.vendor),
            Criterion::Architecture => {
                request.architectures.is_empty()
                    || request
                        .architectures
                        .iter()
                        .any(|requested_arch| requested_arch.matches(arch))
            }
            Criterion::Memory => {
                gpu.memory_mib.unwrap_or(0).saturating_mul(1 << 20) >= request.gpu_memory
            }
            // If the compute capability is unknown, assumes 5.0, the minimum for CUDA 12.
            Criterion::ComputeCapability => request.cuda.is_none_or(|cuda| {
                parse_compute_capability(arch).unwrap_or(50) >= get_min_compute_capability(cuda)
            }),
            Criterion::CudaDriver => {
                request.cuda.zip(gpu.cuda.as_deref()).is_none_or(|(cuda, driver)| {
                    self.iter_declared_versions("cuda=")
                        .chain([driver])
                        .filter_map(Version::parse)
                        .any(|max_version| cuda <= max_version)
                })
            }
            // The host does not need a ROCm installation, because a job can provide one in its
            // image or its wheels.
            Criterion::Rocm => request.rocm.is_none_or(|rocm| {
                let mut installed_versions =
                    self.iter_rocm_versions().filter_map(Version::parse).peekable();
                request.is_containerized
                    || installed_versions.peek().is_none()
                    || installed_versions.any(|version| rocm.matches(version))
            }),
            Criterion::FullGpu => request.gpus < 2 || !(gpu.is_nvidia() && gpu.parent_id.is_some()),
            Criterion::Health => !self.restrictions.quarantined_gpus.contains_key(&gpu.id),
        }
    }

    pub(super) fn iter_healthy_gpus(&self) -> impl Iterator<Item = &Gpu> {
        self.hardware
            .gpus
            .iter()
            .filter(|gpu| !self.restrictions.quarantined_gpus.contains_key(&gpu.id))
    }

    /// Returns the number of GPUs to lease for `request`. Returns 0 on a runner without discovered
    /// GPUs if the request accepts that, or if the runner's labels declare the GPUs.
    pub(super) fn count_required_gpus(&self, request: &Request) -> usize {
        let needs_no_lease = self.hardware.gpus.is_empty()
            && match request.inferred_count {
                None => request.iter_gpu_labels().all(|label| self.has_label(label)),
                Some(GpuCount::AllIfAny) => true,
                Some(_) => self.declares_gpus,
            };
        if needs_no_lease { 0 } else { request.gpus as usize }
    }

    /// Returns the GPUs that match `request`, grouped by vendor. Vendors with too few matching GPUs
    /// are omitted.
    pub(super) fn iter_gpu_pools<'a>(
        &'a self,
        request: &'a Request,
    ) -> impl Iterator<Item = Vec<&'a Gpu>> {
        let is_match = |gpu: &&Gpu| {
            CRITERIA.iter().all(|&criterion| self.meets_criterion(gpu, request, criterion))
        };
        let vendors = [Gpu::NVIDIA, Gpu::AMD].into_iter().filter(|_| request.gpus > 0);
        vendors
            .map(move |vendor| {
                self.hardware
                    .gpus
                    .iter()
                    .filter(|gpu| gpu.vendor == vendor)
                    .filter(is_match)
                    .collect::<Vec<_>>()
            })
            .filter(|pool| pool.len() >= request.gpus as usize)
    }

    pub(super) fn has_gpus_for(&self, request: &Request) -> bool {
        self.count_required_gpus(request) == 0 || self.iter_gpu_pools(request).next().is_some()
    }

    pub(super) fn can_serve(&self, request: &Request) -> bool {
        request.labels.iter().all(|label| self.has_label(label))
            && !(request.is_untrusted && self.is_trusted_only)
            && request.cpus <= self.hardware.cpus
            && request.memory <= self.hardware.memory_bytes
            && self.has_gpus_for(request)
    }
}
