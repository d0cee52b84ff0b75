//! Filters the discovered GPUs by the visibility variables that this process inherited, for example
//! from Slurm or Kubernetes.

use gridci_proto::Gpu;
use itertools::Itertools;

pub fn filter_nvidia_gpus(
    gpus: Vec<Gpu>,
    get_variable: impl Fn(&str) -> Option<String>,
) -> Vec<Gpu> {
    select_gpus(gpus, get_variable("CUDA_VISIBLE_DEVICES").as_deref())
}

/// Applies ROCr's device list and then HIP's, whose indexes refer to the result of ROCr's.
pub fn filter_amd_gpus(gpus: Vec<Gpu>, get_variable: impl Fn(&str) -> Option<String>) -> Vec<Gpu> {
    let rocr_list = get_variable("ROCR_VISIBLE_DEVICES");
    let hip_list =
        get_variable("HIP_VISIBLE_DEVICES").or_else(|| get_variable("CUDA_VISIBLE_DEVICES"));
    // Slurm sets all of these variables to the same list, which must be applied only once.
    select_gpus(
        select_gpus(gpus, rocr_list.as_deref()),
        hip_list.filter(|hip_list| Some(hip_list) != rocr_list.as_ref()).as_deref(),
    )
}

/// Returns the `gpus` that the comma-separated `list` selects. Each entry is an index or a unique
/// ID prefix. As in the drivers, an invalid entry ends the list.
pub(super) fn select_gpus(gpus: Vec<Gpu>, list: Option<&str>) -> Vec<Gpu> {
    let Some(list) = list else { return gpus };
    // CUDA indexes cards, whereas ROCr indexes partitions.
    let get_device_id = |gpu: &Gpu| {
        gpu.parent_id.clone().filter(|_| gpu.is_nvidia()).unwrap_or_else(|| gpu.id.clone())
    };
    let device_ids = gpus.iter().map(get_device_id).dedup().collect_vec();
    let resolve_entry = |entry: &str| {
        let has_prefix = |id: &&String| id.to_lowercase().starts_with(&entry.to_lowercase());
        let ids = device_ids.iter().chain(gpus.iter().map(|gpu| &gpu.id)).unique();
        match entry.parse::<usize>() {
            Ok(index) => device_ids.get(index),
            Err(_) if entry.is_empty() => None,
            Err(_) => ids
                .clone()
                .find(|id| *id == entry)
                .or_else(|| ids.filter(has_prefix).exactly_one().ok()),
        }
    };
    let mut selected_gpus = Vec::<Gpu>::new();
    for name in list.split(',').map(str::trim).map_while(resolve_entry) {
        let matching_gpus =
            gpus.iter().filter(|gpu| gpu.id == *name || get_device_id(gpu) == *name).collect_vec();
        if matching_gpus.iter().any(|gpu| selected_gpus.contains(gpu)) {
            break;
        }
        selected_gpus.extend(matching_gpus.into_iter().cloned());
    }
    selected_gpus
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_visible_ids(vendor: &str, ids: &str, variables: &[(&str, &str)]) -> String {
        let create_gpu = |id: &str| Gpu {
            vendor: vendor.into(),
            id: id.into(),
            parent_id: id.starts_with("MIG").then(|| "GPU-m".into()),
            ..Gpu::default()
        };
        let get_variable = |name: &str| {
            variables.iter().find(|pair| name.starts_with(pair.0)).map(|pair| pair.1.into())
        };
        let filter_gpus = if vendor == Gpu::NVIDIA { filter_nvidia_gpus } else { filter_amd_gpus };
        filter_gpus(ids.split(' ').map(create_gpu).collect(), &get_variable)
            .iter()
            .map(|gpu| &gpu.id)
            .join(" ")
    }

    #[test]
    fn cuda_visible_devices_follows_cuda_semantics() {
        let cases = [
            ("", ""),
            ("NoDevFiles", ""),
            ("2,0", "GPU-b2 GPU-b1"),
            ("0,7,2", "GPU-b1"),
            ("GPU-b2, GPU-b", "GPU-b2"),
            ("1", "MIG-x MIG-y"),
            ("MIG-y", "MIG-y"),
        ];
        for (list, expected) in cases {
            assert_eq!(
                list_visible_ids("nvidia", "GPU-b1 MIG-x MIG-y GPU-b2", &[("CUDA", list)]),
                expected,
                "{list}"
            );
        }
    }

    #[test]
    fn amd_device_lists_apply_in_sequence() {
        let list_amd_ids =
            |variables| list_visible_ids("amd", "GPU-a GPU-b GPU-c:0 GPU-c:1", variables);
        assert_eq!(list_amd_ids(&[]), "GPU-a GPU-b GPU-c:0 GPU-c:1");
        assert_eq!(list_amd_ids(&[("ROCR", "3,1"), ("HIP", "1"), ("CUDA", "0")]), "GPU-b");
        assert_eq!(list_amd_ids(&[("ROCR", "2"), ("CUDA", "2")]), "GPU-c:0");
        assert_eq!(list_amd_ids(&[("ROCR", "GPU-a,GPU-c,1")]), "GPU-a");
        assert_eq!(list_amd_ids(&[("ROCR", "1,1,0")]), "GPU-b");
    }
}
