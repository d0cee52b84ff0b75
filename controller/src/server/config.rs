//! The controller's configuration file, and its conversion to each module's settings.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use gridci_common::settings::{deserialize_duration, deserialize_size};
use gridci_engine::EngineConfig;
use gridci_engine::submission::GITHUB_COM;
use gridci_lang::request::{self, LabelMap};
use gridci_proto::decode_duration;
use gridci_report::timing::Prices;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::limits::{Limits, ZeroTimeoutError};
use crate::auth::{PatternError, validate_patterns};
use crate::github::GitHubConfig;
use crate::storage::retention::RetentionConfig;
use crate::storage::tls::TlsConfig;
use crate::{api, github, launchers, runs};

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    /// The certificate and key to use instead of the generated self-signed certificate.
    pub tls: Option<TlsConfig>,
    pub github_url: String,
    pub github: github::Settings,
    /// The base URL of the web interface, used for the links in check runs.
    pub public_url: Option<String>,
    /// Patterns of the repositories whose pages need no authentication. `public_badges` exposes
    /// only the badges.
    #[serde(rename = "public")]
    pub public_repositories: Vec<String>,
    pub public_badges: Vec<String>,
    pub prices: Prices,
    #[serde(deserialize_with = "deserialize_label_map")]
    pub labels: LabelMap,
    /// Maximum time that a runner may be disconnected before its jobs are marked as lost.
    #[serde(deserialize_with = "deserialize_duration")]
    pub lease_timeout: Duration,
    #[serde(deserialize_with = "deserialize_duration")]
    pub queue_timeout: Duration,
    /// Maximum total size of one repository's cache entries, in bytes.
    #[serde(deserialize_with = "deserialize_size")]
    pub cache_size: u64,
    /// Maximum size of one artifact, in bytes.
    #[serde(deserialize_with = "deserialize_size")]
    pub artifact_size: u64,
    pub retention: RetentionConfig,
    pub limits: Limits,
    pub launchers: Vec<launchers::Settings>,
    /// Set by `gridci run` on a host with GPUs: all jobs can access the GPUs unless one of the jobs
    /// requests GPUs.
    #[serde(skip)]
    pub shares_gpus: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error(transparent)]
    GitHub(#[from] github::SettingsError),
    #[error(transparent)]
    Launchers(#[from] launchers::SettingsError),
    #[error(transparent)]
    Limits(#[from] ZeroTimeoutError),
    #[error(transparent)]
    Pattern(#[from] PatternError),
}

impl Default for Config {
    fn default() -> Self {
        Self {
            tls: None,
            github_url: GITHUB_COM.into(),
            github: Default::default(),
            public_url: None,
            public_repositories: Vec::new(),
            public_badges: Vec::new(),
            prices: Default::default(),
            labels: LabelMap::new(),
            lease_timeout: Duration::from_secs(5 * 60),
            queue_timeout: Duration::from_secs(24 * 60 * 60),
            cache_size: 10_000_000_000,
            artifact_size: 100_000_000_000,
            retention: Default::default(),
            limits: Default::default(),
            launchers: Vec::new(),
            shares_gpus: false,
        }
    }
}

impl Config {
    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        self.github.validate()?;
        launchers::validate_settings(&self.launchers, self.public_url.as_deref())?;
        self.limits.validate()?;
        validate_patterns(&self.public_repositories)?;
        Ok(validate_patterns(&self.public_badges)?)
    }

    pub(super) fn to_github_config(&self) -> GitHubConfig {
        GitHubConfig {
            server_url: self.github_url.clone(),
            public_url: self.public_url.clone(),
            settings: self.github.clone(),
        }
    }

    /// Builds the settings of the run services. `is_fleet_fixed` is true for a `gridci run`, to
    /// which no other runner can connect.
    pub(super) fn to_run_settings(&self, is_fleet_fixed: bool) -> runs::Settings {
        let to_time_delta = |duration: Duration| {
            decode_duration(duration.as_millis().try_into().unwrap_or(i64::MAX))
        };
        runs::Settings {
            engine: EngineConfig {
                labels: self.labels.clone(),
                lease_timeout: to_time_delta(self.lease_timeout),
                queue_timeout: to_time_delta(self.queue_timeout),
                is_fleet_fixed,
                shares_gpus: self.shares_gpus,
                ..EngineConfig::default()
            },
            github_url: self.github_url.clone(),
            max_artifact_bytes: self.artifact_size,
            max_cache_bytes: self.cache_size,
            cache_idle_ttl: self.retention.get_cache_idle_ttl(),
        }
    }

    /// Builds the settings of the API. `github_public_url` is the GitHub connection's public URL,
    /// which `gridci github setup` may have stored.
    pub(super) fn to_api_settings(
        &self,
        github_public_url: Option<&str>,
        disk_directory: &Path,
    ) -> api::Settings {
        // Behind a TLS-terminating proxy, only the public URL indicates HTTPS.
        let has_https_url = github_public_url
            .or(self.public_url.as_deref())
            .is_some_and(|url| url.to_ascii_lowercase().starts_with("https://"));
        api::Settings {
            public_repositories: self.public_repositories.clone(),
            public_badges: self.public_badges.clone(),
            prices: self.prices.clone(),
            uses_https: self.tls.is_some() || has_https_url,
            disk_directory: disk_directory.to_owned(),
        }
    }
}

fn deserialize_label_map<'de, D: Deserializer<'de>>(deserializer: D) -> Result<LabelMap, D::Error> {
    let mut map = LabelMap::new();
    for (label, expansion) in BTreeMap::<String, Option<Vec<String>>>::deserialize(deserializer)? {
        let expansion = expansion.unwrap_or_default();
        request::check_labels(&expansion)
            .map_err(|reason| D::Error::custom(format!("{label}: {reason}")))?;
        map.insert(label.to_lowercase(), expansion);
    }
    Ok(map)
}
