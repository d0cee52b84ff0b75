//! Infers the GPUs that a job without an explicit request would have had on GitHub.
//!
//! The result depends only on the job's labels and container options, never on the connected runners.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::container_options::{is_gpu_option, parse_options};
use crate::request::MAX_GPUS;

/// A label word that starts with one of these prefixes names a GPU.
const GPU_FAMILIES: &str = "nvidia geforce quadro radeon instinct tesla jetson dgx hgx rtx gtx";
/// Names of GPU platforms, architectures, models and cloud instance types.
const GPU_NAMES: &str = "hip volta turing hopper blackwell \
    k80 t4 l4 l20 l40 l40s p40 a10 a10g a16 a30 a40 a2000 a4000 a5000 a6000 p100 v100 a100 a800 \
    h20 h100 h200 h800 gh200 b100 b200 b300 gb200 gb300 \
    g4dn g4ad g5 g5g g6 g6e p3 p3dn p4d p4de p5 p5e p5en";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GpuCount {
    Exactly(u32),
    /// Every GPU of a runner that has at least one.
    All,
    /// Every GPU of the runner, which may have none.
    AllIfAny,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct InferredGpus {
    pub count: GpuCount,
    /// `nvidia` or `amd`.
    pub vendor: Option<String>,
    /// The container option or the label that implies the GPUs.
    pub source: String,
}

/// Infers a job's GPUs. `container_options` has the `options` text of the job's container and of
/// each service. Options take precedence over `labels`. The containers of a job share its GPUs, so
/// the largest count is used.
pub fn infer_gpus<'a>(
    labels: impl IntoIterator<Item = &'a String>,
    container_options: &[String],
) -> Option<InferredGpus> {
    let option_gpus = container_options.iter().filter_map(|text| infer_from_options(text));
    let get_sort_key = |gpus: &InferredGpus| (gpus.count != GpuCount::AllIfAny, gpus.count);
    option_gpus.max_by_key(get_sort_key).or_else(|| {
        let label = labels.into_iter().find(|label| is_gpu_label(label))?;
        Some(InferredGpus { count: GpuCount::AllIfAny, vendor: None, source: label.clone() })
    })
}

fn is_gpu_label(label: &str) -> bool {
    let label = label.to_lowercase().replace("sm_", "sm");
    let words = label.split(|c: char| !c.is_ascii_alphanumeric());
    let is_negation = |word: &str| matches!(word, "no" | "non" | "without");
    [""].into_iter()
        .chain(words)
        .tuple_windows()
        .any(|(previous_word, word)| !is_negation(previous_word) && is_gpu_word(word))
}

/// Returns true if `word` is a GPU name with an optional count, as in `4gpu`, `8xh100` or `a100x2`.
/// A regex is avoided, because compiling it would measurably slow down a short `gridci run`.
fn is_gpu_word(word: &str) -> bool {
    let name = match word.trim_start_matches(|c: char| c.is_ascii_digit()) {
        name if name == word => name,
        name => name.strip_prefix('x').unwrap_or(name),
    };
    let has_count_suffix =
        |(name, count): (&str, &str)| count.parse::<u32>().is_ok() && is_gpu_name(name);
    is_gpu_name(name) || name.rsplit_once('x').is_some_and(has_count_suffix)
}

fn is_gpu_name(name: &str) -> bool {
    let (stem, rest) = name.split_at(name.find(|c: char| c.is_ascii_digit()).unwrap_or(name.len()));
    let suffix = rest.trim_start_matches(|c: char| c.is_ascii_digit());
    let gpu_prefix = stem.strip_suffix("gpu").or(stem.strip_suffix("gpus"));
    match (stem, rest.len() - suffix.len(), suffix) {
        ("cuda" | "rocm", _, "") | ("cu", 3, "") | ("gfx" | "navi", 1.., _) => true,
        ("sm", 2..=3, "" | "a" | "f") | ("mi", 2..=3, "" | "a" | "x") => true,
        (_, _, "")
            if matches!(
                gpu_prefix,
                Some("" | "multi" | "single" | "dual" | "amd" | "nv" | "v")
            ) =>
        {
            true
        }
        _ => {
            GPU_FAMILIES.split(' ').any(|family| name.starts_with(family))
                || GPU_NAMES.split(' ').contains(&name)
        }
    }
}

/// Infers GPUs from the options in `text`. Returns `None` if there is no GPU option or the options
/// are invalid, which the runner reports.
fn infer_from_options(text: &str) -> Option<InferredGpus> {
    let options = parse_options(text).ok()?.into_iter();
    let options = options
        .filter_map(|(name, value)| Some((name, value?)))
        .filter(|(name, value)| {
            is_gpu_option(name, value) || (name == "runtime" && value == "nvidia")
        })
        .collect_vec();
    let any_value_contains = |text: &str| options.iter().any(|(_, value)| value.contains(text));
    let vendor = if any_value_contains("nvidia") {
        Some("nvidia")
    } else {
        (any_value_contains("/dev/kfd") || any_value_contains("amd.com")).then_some("amd")
    };
    let counts = options.iter().filter_map(|(name, value)| count_gpus(name, value)).collect_vec();
    let total = counts.iter().try_fold(0_u32, |total, count| match count {
        GpuCount::Exactly(count) => Some(total.saturating_add(*count)),
        GpuCount::All | GpuCount::AllIfAny => None,
    });
    let count = match total {
        Some(0) if !counts.is_empty() => return None,
        Some(total @ 1..) => GpuCount::Exactly(total.min(MAX_GPUS)),
        // `/dev/dri` alone may be for video or an integrated GPU, which a runner does not offer.
        _ if vendor.is_none() && options.iter().all(|(name, _)| name == "device") => {
            GpuCount::AllIfAny
        }
        _ => GpuCount::All,
    };
    let source = options.iter().map(|(name, value)| format!("--{name}={value}")).join(" ");
    (!options.is_empty()).then(|| InferredGpus { count, vendor: vendor.map(str::to_owned), source })
}

/// Returns `None` for an option that selects no particular GPUs, such as `--device=/dev/kfd`.
fn count_gpus(name: &str, value: &str) -> Option<GpuCount> {
    if name == "gpus" {
        return Some(parse_gpus_value(value));
    }
    let device = value.split(':').next()?.trim_end_matches('/');
    let has_index =
        |prefix| device.strip_prefix(prefix).is_some_and(|id| id.parse::<u32>().is_ok());
    match device.split_once('=') {
        Some((_, "all")) => Some(GpuCount::All),
        Some(_) => Some(GpuCount::Exactly(1)),
        None if device == "/dev/dri" => Some(GpuCount::All),
        None => (has_index("/dev/nvidia") || has_index("/dev/dri/renderD"))
            .then_some(GpuCount::Exactly(1)),
    }
}

/// Parses the value of `--gpus`, a CSV line such as `all`, `2`, `count=2,capabilities=compute` or
/// `"device=0,1"`.
fn parse_gpus_value(value: &str) -> GpuCount {
    let unquoted_value = value.replace('"', "");
    let fields = unquoted_value.split(',').map(str::trim).collect_vec();
    let parse_count = |field: &&str| match field.trim_start_matches("count=") {
        "all" | "-1" | "device=all" => Some(GpuCount::All),
        count => count.parse().ok().map(GpuCount::Exactly),
    };
    match fields.iter().position(|field| field.starts_with("device=") && *field != "device=all") {
        Some(index) => {
            let other_devices = fields[index + 1..].iter().take_while(|field| !field.contains('='));
            GpuCount::Exactly(1 + other_devices.count() as u32)
        }
        // Docker's default count is 1.
        None => fields.iter().find_map(parse_count).unwrap_or(GpuCount::Exactly(1)),
    }
}

#[cfg(test)]
mod tests {
    use super::GpuCount::{All, AllIfAny, Exactly};
    use super::*;

    #[test]
    fn gpu_labels_imply_all_gpus() {
        let gpu_labels = "GPU NVIDIA cuda rocm cuda12 linux.g5.4xlarge.nvidia.gpu linux.gcp.a100 l40s-4gpu \
            linux-x86-g2-16-l4-1gpu 8xH100 mi300x amdgpu_family gfx90a sm_90 rtx4090 a6000 g4dn.xlarge B200 \
            a100x2 mi250x4 cu128 multigpu navi31";
        for label in gpu_labels.split_whitespace() {
            assert!(is_gpu_label(label), "{label}");
        }
        let other_labels = "self-hosted ubuntu-24.04-arm linux-amd64-cpu16 amd linux.24xlarge no-gpu nogpu \
            t4g.large linux.arm64.m7g.4xlarge linux-x86-n4-16 barracuda microcm ship linux-arm64-c4a-16";
        for label in other_labels.split_whitespace() {
            assert!(!is_gpu_label(label), "{label}");
        }
    }

    #[test]
    fn container_options_imply_gpu_count() {
        for (options, expected) in [
            ("--gpus all --shm-size 8G", Some((All, None))),
            ("--gpus=2", Some((Exactly(2), None))),
            ("--gpus count=3,capabilities=compute", Some((Exactly(3), None))),
            (r#"--gpus 'all,"capabilities=compute,video"'"#, Some((All, None))),
            (r#"--gpus '"device=0,1",capabilities=compute'"#, Some((Exactly(2), None))),
            ("--gpus device=GPU-a --gpus device=GPU-b", Some((Exactly(2), None))),
            ("--gpus capabilities=utility", Some((Exactly(1), None))),
            ("--runtime=nvidia", Some((All, Some("nvidia")))),
            ("--runtime nvidia --gpus 1", Some((Exactly(1), Some("nvidia")))),
            ("--device nvidia.com/gpu=all", Some((All, Some("nvidia")))),
            ("--device /dev/nvidiactl --device /dev/nvidia3", Some((Exactly(1), Some("nvidia")))),
            ("--device=/dev/kfd --device=/dev/dri/", Some((All, Some("amd")))),
            ("--device /dev/kfd --device /dev/dri/renderD128", Some((Exactly(1), Some("amd")))),
            ("--device /dev/dri", Some((AllIfAny, None))),
            ("--gpus 0", None),
            ("--device /dev/fuse -e 'ARGS=--gpus all'", None),
        ] {
            let inferred_gpus = infer_gpus([], &[options.into()]);
            let actual = inferred_gpus.as_ref().map(|gpus| (gpus.count, gpus.vendor.as_deref()));
            assert_eq!(actual, expected, "{options}");
        }
    }

    #[test]
    fn largest_container_count_overrides_label() {
        let options = ["--gpus 1".into(), "--gpus 2".into(), "--device /dev/dri".into()];
        assert_eq!(infer_gpus([&"gpu".into()], &options).unwrap().count, Exactly(2));
    }
}
