//! A job's resource requirements, merged from its labels, the operator's label map and the tuning
//! file.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use itertools::Itertools;

use crate::diagnostic::sanitize_text;
use crate::gpu_inference::{GpuCount, InferredGpus};

/// The keys of the `key=value` labels that are resource requests.
pub const REQUEST_KEYS: [&str; 8] =
    ["gpus", "gpu-vendor", "gpu-arch", "gpu-memory", "cuda", "rocm", "cpus", "memory"];

const VENDORS: [&str; 2] = ["nvidia", "amd"];

/// Maximum number of GPUs per runner, and therefore per job.
pub const MAX_GPUS: u32 = 512;

/// Maps a lowercase label to the labels that replace it.
pub type LabelMap = BTreeMap<String, Vec<String>>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LabelError {
    #[error("'{}' needs {expected}", sanitize_text(.label))]
    InvalidValue { label: String, expected: ValueFormat },
    #[error("the labels {} require both an NVIDIA and an AMD GPU", .labels.join(" and "))]
    ConflictingVendors { labels: Vec<String> },
}

/// The format that the value of a request key must have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueFormat {
    GpuCount,
    CpuCount,
    Size,
    CudaVersion,
    RocmVersion,
    Vendor,
    Architectures,
}

impl fmt::Display for ValueFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::GpuCount => return write!(formatter, "a whole number up to {MAX_GPUS}"),
            Self::CpuCount => "a whole number",
            Self::Size => "a size such as 40GB",
            Self::CudaVersion => "a version such as 12.4",
            Self::RocmVersion => "a version such as 6.4",
            Self::Vendor => "nvidia or amd",
            Self::Architectures => "an architecture such as sm_90, sm_80+ or gfx90a|gfx942",
        })
    }
}

/// The labels and resources that a job requires of a runner.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Request {
    /// Labels that a runner must match exactly. All strings in this struct are lowercase.
    pub labels: BTreeSet<String>,
    /// The original label for each request key.
    pub source_labels: BTreeMap<&'static str, String>,
    pub gpus: u32,
    pub vendor: Option<&'static str>,
    /// The acceptable architectures; a GPU must match one of them.
    pub architectures: Vec<Architecture>,
    pub gpu_memory: u64,
    pub cuda: Option<Version>,
    pub rocm: Option<Version>,
    pub cpus: u32,
    pub memory: u64,
    /// Whether the job requires every GPU of the host.
    pub requires_whole_host: bool,
    /// Set if `gpus` was inferred from a container option or a label.
    pub inferred_count: Option<GpuCount>,
    /// Whether the job's code or event comes from a fork.
    pub is_untrusted: bool,
    /// Whether the job runs in a container, whose image provides the toolkit, so the host's toolkit
    /// is irrelevant.
    pub is_containerized: bool,
}

/// A GPU architecture requirement: exact (`sm_90`) or a minimum (`sm_90+`).
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Architecture {
    Exactly(String),
    AtLeast(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    pub major: u32,
    pub minor: Option<u32>,
}

impl Version {
    /// Parses `major[.minor]`. The patch level is ignored, because it does not affect placement.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('.');
        let major = parts.next()?.parse().ok()?;
        Some(Self { major, minor: parts.next().map(str::parse).transpose().ok()? })
    }

    /// Returns true if `other` has the same major version, and the same minor version if `self`
    /// specifies one.
    pub fn matches(self, other: Self) -> bool {
        self.major == other.major && (self.minor.is_none() || self.minor == other.minor)
    }
}

/// Returns the compute capability of `architecture`, such as 90 for `sm_90`.
pub fn parse_compute_capability(architecture: &str) -> Option<u32> {
    architecture.strip_prefix("sm_")?.trim_end_matches(['a', 'f']).parse().ok()
}

impl Architecture {
    fn parse(text: &str) -> Option<Self> {
        let is_amd = |name: &str| {
            name.strip_prefix("gfx").is_some_and(|digits| u32::from_str_radix(digits, 16).is_ok())
        };
        match (text.strip_suffix('+'), parse_compute_capability(text)) {
            (Some(minimum), _) => parse_compute_capability(minimum).map(Self::AtLeast),
            (None, Some(capability)) => Some(Self::Exactly(format!("sm_{capability}"))),
            (None, None) => is_amd(text).then(|| Self::Exactly(text.to_owned())),
        }
    }

    pub fn matches(&self, architecture: &str) -> bool {
        match self {
            Self::Exactly(name) => name.eq_ignore_ascii_case(architecture),
            Self::AtLeast(minimum) => parse_compute_capability(architecture)
                .is_some_and(|capability| capability >= *minimum),
        }
    }
}

fn split_label(label: &str) -> Option<(&'static str, &str)> {
    let (key, value) = label.split_once('=')?;
    Some((
        REQUEST_KEYS.into_iter().find(|candidate| candidate.eq_ignore_ascii_case(key.trim()))?,
        value.trim(),
    ))
}

/// Parses a size in bytes. A number below 1024 without a unit means gigabytes; a larger one is
/// ambiguous and is rejected.
fn parse_size(text: &str) -> Option<u64> {
    match text.parse::<f64>() {
        Ok(gigabytes) => (0.0..1024.0).contains(&gigabytes).then_some((gigabytes * 1e9) as u64),
        Err(_) => text.parse::<bytesize::ByteSize>().ok().map(|size| size.as_u64()),
    }
}

impl Request {
    /// Parses `labels`. A request that [`check_labels`] rejects is treated as a plain label. If
    /// a key is repeated, the last value applies.
    pub fn new(labels: &[String]) -> Self {
        let mut request = Self::default();
        for label in labels.iter().map(|label| label.to_lowercase()) {
            if let Some((key, value)) = split_label(&label)
                && request.set_requirement(key, value).is_ok()
            {
                request.source_labels.insert(key, label);
            } else {
                request.labels.insert(label);
            }
        }
        let implied_vendor = request.cuda.map(|_| "nvidia").or(request.rocm.map(|_| "amd"));
        request.vendor = request.vendor.or(implied_vendor);
        if !request.source_labels.contains_key("gpus") && request.iter_gpu_labels().next().is_some()
        {
            request.gpus = 1;
        }
        request
    }

    /// Adds `inferred_gpus` to a request that has no GPU key.
    pub fn with_inferred_gpus(mut self, inferred_gpus: Option<&InferredGpus>) -> Self {
        let Some(InferredGpus { count, vendor, source }) = inferred_gpus else { return self };
        (self.gpus, self.requires_whole_host) = match count {
            GpuCount::Exactly(count) => (*count, false),
            GpuCount::All | GpuCount::AllIfAny => (1, true),
        };
        self.inferred_count = Some(*count);
        self.vendor = VENDORS.into_iter().find(|candidate| Some(*candidate) == vendor.as_deref());
        self.source_labels.insert("gpus", source.clone());
        self
    }

    /// Sets `key` to `value`. The error is the expected format.
    fn set_requirement(&mut self, key: &str, value: &str) -> Result<(), ValueFormat> {
        let parse_bytes = || parse_size(value).ok_or(ValueFormat::Size);
        match key {
            "gpus" => {
                let count = value.parse().ok().filter(|count| *count <= MAX_GPUS);
                self.gpus = count.ok_or(ValueFormat::GpuCount)?;
            }
            "cpus" => self.cpus = value.parse().or(Err(ValueFormat::CpuCount))?,
            "gpu-memory" => self.gpu_memory = parse_bytes()?,
            "memory" => self.memory = parse_bytes()?,
            "cuda" => self.cuda = Some(Version::parse(value).ok_or(ValueFormat::CudaVersion)?),
            "rocm" => self.rocm = Some(Version::parse(value).ok_or(ValueFormat::RocmVersion)?),
            "gpu-vendor" => {
                let vendor = VENDORS.into_iter().find(|vendor| *vendor == value);
                self.vendor = Some(vendor.ok_or(ValueFormat::Vendor)?);
            }
            _ => {
                let architectures =
                    value.split(['|', ',', ';']).map(|name| Architecture::parse(name.trim()));
                self.architectures =
                    architectures.collect::<Option<_>>().ok_or(ValueFormat::Architectures)?;
            }
        }
        Ok(())
    }

    /// Returns the original labels of the GPU requirements.
    pub fn iter_gpu_labels(&self) -> impl Iterator<Item = &String> {
        let source_labels = self.source_labels.iter();
        source_labels.filter(|(key, _)| !matches!(**key, "cpus" | "memory")).map(|(_, label)| label)
    }
}

/// Returns an error for the first invalid or contradictory request in `labels`.
pub fn check_labels(labels: &[String]) -> Result<(), LabelError> {
    let request = Request::new(labels);
    for label in labels {
        let lowercase_label = label.to_lowercase();
        if let Some((key, value)) = split_label(&lowercase_label)
            && let Err(expected) = Request::default().set_requirement(key, value)
        {
            return Err(LabelError::InvalidValue { label: label.clone(), expected });
        }
    }
    let vendors = [request.cuda.map(|_| "nvidia"), request.rocm.map(|_| "amd"), request.vendor];
    if !vendors.into_iter().flatten().all_equal() {
        let labels = request.iter_gpu_labels().cloned().collect();
        return Err(LabelError::ConflictingVendors { labels });
    }
    Ok(())
}

/// Converts a `key=value` request to the plain label `key:value`, which requests no resources.
pub fn to_plain_label(label: &str) -> String {
    label.replace('=', ":")
}

/// Returns the labels of a cell. For each key, `tuning_labels` override `runs_on`, which overrides
/// `label_map`.
pub fn merge_labels(
    runs_on: Vec<String>,
    label_map: &LabelMap,
    tuning_labels: Vec<String>,
) -> Vec<String> {
    let get_replacement = |label: &String| label_map.get(&label.to_lowercase());
    let mapped_labels = runs_on.iter().filter_map(get_replacement).flatten();
    let unmapped_labels = runs_on.iter().filter(|label| get_replacement(label).is_none());
    let compute_deduplication_key = |label: &&String| {
        split_label(label).map_or_else(|| label.to_lowercase(), |(key, _)| format!("{key}="))
    };
    let mut labels = mapped_labels
        .chain(unmapped_labels)
        .chain(&tuning_labels)
        .rev()
        .unique_by(compute_deduplication_key)
        .cloned()
        .collect_vec();
    labels.reverse();
    // Drop GPU requirements if `gpus=0`: CPU cells of a matrix often have a placeholder `cuda`
    // value such as `none`.
    if labels.iter().any(|label| split_label(label) == Some(("gpus", "0"))) {
        labels.retain(|label| {
            split_label(label).is_none_or(|(key, _)| matches!(key, "gpus" | "cpus" | "memory"))
        });
    }
    labels
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split_labels(text: &str) -> Vec<String> {
        text.split_whitespace().map(str::to_owned).collect()
    }

    #[test]
    fn gpu_requirement_implies_one_gpu() {
        let request =
            Request::new(&split_labels("Linux CUDA=12.4.1 gpu-memory=40 zone=a memory=1GiB"));
        assert_eq!((request.gpus, request.vendor), (1, Some("nvidia")));
        assert_eq!(request.cuda, Some(Version { major: 12, minor: Some(4) }));
        assert_eq!((request.gpu_memory, request.memory), (40_000_000_000, 1 << 30));
        assert_eq!(request.labels.iter().join(" "), "linux zone=a");
        assert_eq!(Request::new(&split_labels("cpus=8")).gpus, 0);
    }

    #[test]
    fn architectures_compare_numerically() {
        let is_match = |requested, actual| Architecture::parse(requested).unwrap().matches(actual);
        assert!(
            is_match("sm_90+", "sm_100")
                && is_match("sm_90a", "sm_90")
                && is_match("gfx90a", "gfx90a")
        );
        assert!(
            !is_match("sm_100+", "sm_90")
                && !is_match("sm_80", "sm_86")
                && !is_match("sm_50+", "gfx942")
        );
    }

    #[test]
    fn invalid_request_is_named_in_error() {
        for invalid_label in [
            "gpus=two",
            "gpus=-1",
            "gpus=9999",
            "gpu-memory=40960",
            "cuda=",
            "gpu-arch=hopper",
            "gpu-vendor=intel",
        ] {
            assert!(
                check_labels(&split_labels(invalid_label))
                    .unwrap_err()
                    .to_string()
                    .contains(invalid_label),
                "{invalid_label}"
            );
        }
        let labels = split_labels("cuda=12 rocm=6");
        assert_eq!(check_labels(&labels), Err(LabelError::ConflictingVendors { labels }));
    }

    #[test]
    fn label_precedence_is_tuning_then_runs_on_then_map() {
        let label_map = LabelMap::from([
            ("g5".into(), split_labels("gpus=1 cuda=12 pool")),
            ("any".into(), vec![]),
        ]);
        let merge_to_string = |runs_on, tuning_labels| {
            merge_labels(split_labels(runs_on), &label_map, split_labels(tuning_labels)).join(" ")
        };
        assert_eq!(merge_to_string("gpus=4 G5 any linux", "cuda=13"), "pool gpus=4 linux cuda=13");
        assert_eq!(merge_to_string("g5 cpus=2", "gpus=0 cuda=none"), "pool cpus=2 gpus=0");
    }
}
