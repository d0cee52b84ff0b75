//! The `launchers:` section of the controller's configuration.

use std::time::Duration;

use gridci_common::settings::deserialize_duration;
use gridci_engine::MAX_LAUNCHED_RUNNERS;
use gridci_lang::gpu_inference::GpuCount;
use gridci_lang::request::{Architecture, Request, check_labels};
use serde::Deserialize;

use super::error::InvalidSetting;
use super::{kubernetes, slurm};

/// Maximum length of a launcher name, so that Job names fit Kubernetes' 63-character limit.
pub const MAX_NAME_LENGTH: usize = 30;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    pub(super) name: String,
    /// Maximum number of concurrent runners.
    pub(super) max: usize,
    /// Plain labels are assigned to the runners. Resource labels, such as `gpus=8`, set the maximum
    /// per runner.
    #[serde(default)]
    pub(super) labels: Vec<String>,
    /// The URL at which the runners connect to the controller. Defaults to `public-url`.
    pub(super) url: Option<String>,
    trusted_only: Option<bool>,
    /// The time that a job waits for a busy connected runner before this launcher starts a runner.
    #[serde(default = "get_default_burst_delay", deserialize_with = "deserialize_duration")]
    pub(super) burst_after: Duration,
    #[serde(default)]
    pub(super) runner_flags: Vec<String>,
    pub(super) slurm: Option<slurm::Slurm>,
    pub(super) kubernetes: Option<kubernetes::Settings>,
}

fn get_default_burst_delay() -> Duration {
    Duration::from_secs(60)
}

impl Settings {
    pub(super) fn validate(&self) -> Result<(), InvalidSetting> {
        let is_valid_char = |character: char| {
            character.is_ascii_lowercase() || character.is_ascii_digit() || character == '-'
        };
        if !(1..=MAX_NAME_LENGTH).contains(&self.name.len())
            || !self.name.chars().all(is_valid_char)
        {
            return Err(InvalidSetting::Name);
        }
        if self.max > MAX_LAUNCHED_RUNNERS {
            return Err(InvalidSetting::Max);
        }
        check_labels(&self.labels)?;
        if self.parse_capabilities().labels.iter().any(|label| label.contains(',')) {
            return Err(InvalidSetting::CommaInLabel);
        }
        Ok(())
    }

    /// Returns `trusted-only`. It defaults to true for Slurm, where a job has the privileges of the
    /// user who submits all the other jobs.
    pub(super) fn is_trusted_only(&self) -> bool {
        self.trusted_only.unwrap_or(self.slurm.is_some())
    }

    pub(super) fn parse_capabilities(&self) -> Request {
        Request::new(&self.labels)
    }

    /// Returns true if `capabilities`, the result of
    /// [`parse_capabilities`](Self::parse_capabilities), do not exclude `request`. Unspecified
    /// properties are assumed to match.
    pub(super) fn can_serve(&self, capabilities: &Request, request: &Request) -> bool {
        let has_label = |label: &String| match label.as_str() {
            "self-hosted" | "linux" => true,
            "x64" => !capabilities.labels.contains("arm64"),
            _ => capabilities.labels.contains(label),
        };
        let is_within_limit = |amount: u64, limit: u64| limit == 0 || amount <= limit;
        let is_compatible = |pair: (&Architecture, &Architecture)| match pair {
            (Architecture::Exactly(name), architecture)
            | (architecture, Architecture::Exactly(name)) => architecture.matches(name),
            _ => true,
        };
        let mut pairs =
            itertools::iproduct!(&capabilities.architectures, &request.architectures).peekable();
        request.labels.iter().all(has_label)
            && !(request.is_untrusted && self.is_trusted_only())
            && (request.gpus <= capabilities.gpus
                || request.inferred_count == Some(GpuCount::AllIfAny))
            && request.vendor.zip(capabilities.vendor).is_none_or(
                |(requested_vendor, supported_vendor)| requested_vendor == supported_vendor,
            )
            && (pairs.peek().is_none() || pairs.any(is_compatible))
            && request.cuda.zip(capabilities.cuda).is_none_or(
                |(requested_version, supported_version)| {
                    requested_version <= supported_version
                        || supported_version.matches(requested_version)
                },
            )
            && is_within_limit(request.gpu_memory, capabilities.gpu_memory)
            && is_within_limit(request.cpus.into(), capabilities.cpus.into())
            && is_within_limit(request.memory, capabilities.memory)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use serde_json::{Value, json};

    use super::*;

    pub fn create_settings(name: &str, max: usize, labels: &str) -> Settings {
        let labels = Value::from_iter(labels.split_whitespace());
        serde_json::from_value(json!({ "name": name, "max": max, "labels": labels, "slurm": {} }))
            .unwrap()
    }

    pub fn parse_request(labels: &str) -> Request {
        Request::new(&Vec::from_iter(labels.split_whitespace().map(str::to_owned)))
    }

    #[test]
    fn launcher_serves_requests_compatible_with_labels() {
        let large_labels =
            "big gpus=4 gpu-vendor=nvidia gpu-arch=sm_90 gpu-memory=80GB cuda=12 cpus=64";
        let cases = [
            (large_labels, "self-hosted linux x64 big", true),
            (large_labels, "gpus=4 gpu-arch=sm_80+ cuda=12.8 cpus=64 memory=900GB", true),
            (large_labels, "other", false),
            (large_labels, "arm64", false),
            (large_labels, "gpus=5", false),
            (large_labels, "rocm=6", false),
            (large_labels, "gpu-arch=sm_80|sm_100+", false),
            (large_labels, "gpu-memory=141GB", false),
            (large_labels, "cuda=13", false),
            (large_labels, "cpus=65", false),
            ("gpus=1", "gpu-arch=gfx942 gpu-memory=192GB", true),
            ("arm64", "x64", false),
            ("", "gpus=1", false),
        ];
        for (labels, requested_labels, expected) in cases {
            let settings = create_settings("a", 1, labels);
            assert_eq!(
                settings
                    .can_serve(&settings.parse_capabilities(), &parse_request(requested_labels)),
                expected,
                "{requested_labels}"
            );
        }
    }

    #[test]
    fn slurm_serves_fork_jobs_only_if_trusted_only_is_disabled() {
        let (slurm, fork_request) =
            (create_settings("a", 1, ""), Request { is_untrusted: true, ..parse_request("") });
        let permissive_settings = Settings { trusted_only: Some(false), ..slurm.clone() };
        assert!(
            !slurm.can_serve(&slurm.parse_capabilities(), &fork_request)
                && permissive_settings
                    .can_serve(&permissive_settings.parse_capabilities(), &fork_request)
        );
    }
}
