//! Sets the environment variables that restrict a job to its leased GPUs.

use gridci_proto::Gpu;
use itertools::Itertools;

use super::inherited::select_gpus;
use crate::sys::Env;

const CUDA_VARIABLE: &str = "CUDA_VISIBLE_DEVICES";
const HIP_VARIABLE: &str = "HIP_VISIBLE_DEVICES";
const ROCR_VARIABLE: &str = "ROCR_VISIBLE_DEVICES";
const TOOLKIT_VARIABLE: &str = "NVIDIA_VISIBLE_DEVICES";

/// The GPUs that a job may use, and how the other GPUs are hidden from it.
#[derive(Clone, Default)]
pub struct Visibility {
    /// The leased GPUs in inventory order, which is ROCr's order.
    pub leased_gpus: Vec<Gpu>,
    /// True if the job reserved no GPU, and shares `leased_gpus` with other jobs.
    pub is_shared: bool,
    /// True if the job cannot open the other GPUs, so that ROCr indexes only the leased ones.
    pub is_enforced: bool,
    /// True if the host has NVIDIA GPUs that only an environment variable hides from the job.
    pub should_hide_nvidia: bool,
}

impl Visibility {
    /// Jobs never inherit these variables from the runner, because the runner's values refer to all
    /// of its GPUs.
    pub const VARIABLES: [&str; 5] =
        [CUDA_VARIABLE, HIP_VARIABLE, ROCR_VARIABLE, TOOLKIT_VARIABLE, "GPU_DEVICE_ORDINAL"];

    /// Adapts to a job container, which can open only the job's reserved GPUs.
    pub fn enter_container(&mut self) {
        if self.is_shared {
            self.leased_gpus.clear();
        }
        (self.is_enforced, self.should_hide_nvidia) = (true, false);
    }

    /// Sets the visibility variables in `env`. A value that the workflow has set can only select
    /// among the leased GPUs.
    pub fn apply_to_env(&self, env: &mut Env) {
        let (nvidia_gpus, amd_gpus): (Vec<_>, Vec<_>) =
            self.leased_gpus.iter().cloned().partition(Gpu::is_nvidia);
        let join_ids = |gpus: &[Gpu]| gpus.iter().map(|gpu| &gpu.id).join(",");
        let select_requested = |env: &Env, name, gpus: &[Gpu]| {
            select_gpus(gpus.to_vec(), env.get(name).map(String::as_str))
        };
        env.insert(
            TOOLKIT_VARIABLE.into(),
            if nvidia_gpus.is_empty() { "void".into() } else { join_ids(&nvidia_gpus) },
        );

        let format_selector = |gpu: &Gpu| match gpu.index {
            Some(_) if self.is_enforced => {
                amd_gpus.iter().take_while(|other_gpu| other_gpu.id != gpu.id).count().to_string()
            }
            Some(index) => index.to_string(),
            None => gpu.id.clone(),
        };
        let selected_gpus = select_requested(env, ROCR_VARIABLE, &amd_gpus);
        env.insert(ROCR_VARIABLE.into(), selected_gpus.iter().map(format_selector).join(","));

        if amd_gpus.is_empty() || self.should_hide_nvidia || !nvidia_gpus.is_empty() {
            // If `HIP_VISIBLE_DEVICES` is unset, HIP falls back to `CUDA_VISIBLE_DEVICES`.
            if !amd_gpus.is_empty() && !env.contains_key(HIP_VARIABLE) {
                let workflow_list =
                    env.get(CUDA_VARIABLE).filter(|_| nvidia_gpus.is_empty()).cloned();
                env.insert(
                    HIP_VARIABLE.into(),
                    workflow_list.unwrap_or_else(|| (0..selected_gpus.len()).join(",")),
                );
            }
            env.insert(
                CUDA_VARIABLE.into(),
                join_ids(&select_requested(env, CUDA_VARIABLE, &nvidia_gpus)),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_visible_devices(
        visibility: Visibility,
        workflow_variables: &[(&str, &str)],
    ) -> String {
        let mut env = workflow_variables
            .iter()
            .map(|(name, value)| (name.to_string(), value.to_string()))
            .collect();
        visibility.apply_to_env(&mut env);
        env.iter()
            .sorted()
            .map(|(name, value)| format!("{}={value}", name.replace("_VISIBLE_DEVICES", "")))
            .join(" ")
    }

    fn create_visibility(vendor: &str, gpus: &[(&str, Option<u32>)]) -> Visibility {
        let create_gpu = |&(id, index): &(&str, _)| Gpu {
            vendor: vendor.into(),
            id: id.into(),
            index,
            ..Gpu::default()
        };
        Visibility { leased_gpus: gpus.iter().map(create_gpu).collect(), ..Visibility::default() }
    }

    #[test]
    fn workflow_device_list_selects_within_lease() {
        let lease_two_gpus = || create_visibility("nvidia", &[("GPU-c", None), ("GPU-f", None)]);
        assert_eq!(
            format_visible_devices(lease_two_gpus(), &[]),
            "CUDA=GPU-c,GPU-f NVIDIA=GPU-c,GPU-f ROCR="
        );
        assert_eq!(
            format_visible_devices(
                lease_two_gpus(),
                &[(CUDA_VARIABLE, "1,2,3"), (TOOLKIT_VARIABLE, "all")]
            ),
            "CUDA=GPU-f NVIDIA=GPU-c,GPU-f ROCR="
        );
        assert_eq!(
            format_visible_devices(
                Visibility::default(),
                &[(CUDA_VARIABLE, "0"), (ROCR_VARIABLE, "0")]
            ),
            "CUDA= NVIDIA=void ROCR="
        );
    }

    #[test]
    fn amd_variables_do_not_filter_out_leased_gpus() {
        let lease_partitions =
            || create_visibility("amd", &[("GPU-a:1", Some(5)), ("GPU-a:2", Some(6))]);
        assert_eq!(
            format_visible_devices(create_visibility("amd", &[("GPU-a", None)]), &[]),
            "NVIDIA=void ROCR=GPU-a"
        );
        assert_eq!(format_visible_devices(lease_partitions(), &[]), "NVIDIA=void ROCR=5,6");
        assert_eq!(
            format_visible_devices(Visibility { is_enforced: true, ..lease_partitions() }, &[]),
            "NVIDIA=void ROCR=0,1"
        );
        assert_eq!(
            format_visible_devices(
                Visibility { should_hide_nvidia: true, ..lease_partitions() },
                &[]
            ),
            "CUDA= HIP=0,1 NVIDIA=void ROCR=5,6"
        );
    }
}
