//! The runner's configuration file, which the operator of the host writes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use gridci_common::settings::{deserialize_duration, deserialize_size};
use gridci_lang::workflow::Uses;
use indexmap::IndexMap;
use serde::Deserialize;

/// The contents of the file that `--config` names.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    /// Additional environment variables that jobs inherit from the daemon.
    pub inherit_env: Vec<String>,
    /// Maps a pattern for a step's `uses` to the rule that overrides the action. The first match
    /// applies.
    pub actions: IndexMap<Pattern, ActionRule>,
    pub containers: ContainerConfig,
    pub volumes: BTreeMap<String, VolumeConfig>,
    pub node: NodeConfig,
    /// The user that jobs run as if the runner is root.
    pub user: Option<String>,
    pub allow_sudo: bool,
    pub health: HealthConfig,
    pub disk: DiskConfig,
    /// Maximum time for which a step may produce no output.
    #[serde(deserialize_with = "deserialize_duration")]
    pub no_output_timeout: Option<Duration>,
}

/// Settings of the GPU health checks.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct HealthConfig {
    /// A shell command that runs with one GPU visible, and exits non-zero if that GPU is faulty.
    pub probe: Option<String>,
    /// Timeout for `probe` and for each query to the GPU driver.
    #[serde(deserialize_with = "deserialize_duration")]
    pub timeout: Duration,
    /// Maximum bytes of GPU memory that may be in use while no job runs on the GPU.
    #[serde(deserialize_with = "deserialize_size")]
    #[serde(rename = "leftover-memory")]
    pub max_idle_memory: u64,
}

impl Default for HealthConfig {
    fn default() -> Self {
        Self { probe: None, timeout: Duration::from_secs(60), max_idle_memory: 2_000_000_000 }
    }
}

/// Settings for free disk space and cache retention.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct DiskConfig {
    #[serde(deserialize_with = "deserialize_size")]
    pub min_free: Option<u64>,
    /// A shell command that frees disk space.
    pub clean_up: Option<String>,
    #[serde(deserialize_with = "deserialize_duration")]
    pub mirror_age: Option<Duration>,
}

/// The operator's override for an action: skip it, load it from a directory, or use another action.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub enum ActionRule {
    Skip,
    Directory(PathBuf),
    Replace(Uses),
}

/// The container engine, and the rules for images, options and mounts.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct ContainerConfig {
    /// The `docker` or `podman` command. Defaults to the first of the two that works.
    pub engine: Option<String>,
    pub images: IndexMap<Pattern, String>,
    /// Patterns of allowed container options, matched against both `--name` and `--name=value`.
    pub allow_options: Vec<Pattern>,
    pub deny_options: Vec<Pattern>,
    /// Patterns of options that are removed. Unlike a denied option, they do not fail the job.
    pub drop_options: Vec<Pattern>,
    /// Host directories that may be mounted, including their subdirectories.
    pub allow_mounts: Vec<PathBuf>,
    pub deny_mounts: Vec<PathBuf>,
}

/// A directory that persists across the jobs of one repository on this host.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct VolumeConfig {
    /// The environment variable that is set to the volume's path.
    pub env: Option<String>,
    /// The volume's mount path in a container.
    pub mount: Option<String>,
}

/// Sources of the Node.js executables that run JavaScript actions.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NodeConfig {
    /// Maps a major version to the path of its `node` executable.
    pub programs: BTreeMap<u32, PathBuf>,
    /// URL of a download mirror with the layout of nodejs.org/dist. `null` disables downloads.
    pub mirror: Option<String>,
}

impl Default for NodeConfig {
    fn default() -> Self {
        Self { programs: BTreeMap::new(), mirror: Some("https://nodejs.org/dist".into()) }
    }
}

/// An invalid value in a [`Config`].
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("health.timeout must be longer than 0s")]
    ZeroHealthTimeout,
    #[error("the volume name '{0}' must consist of letters, digits, '-' and '_'")]
    InvalidVolumeName(String),
    #[error("volumes.{0}.mount must be an absolute path")]
    RelativeVolumeMount(String),
    #[error("the mount rule '{}' must be an absolute path", .0.display())]
    RelativeMountRule(PathBuf),
    #[error("expected skip, an absolute path, or an action in the syntax of `uses`; found '{0}'")]
    InvalidActionRule(String),
}

impl Config {
    pub fn validate(&self) -> Result<(), ConfigError> {
        if self.health.timeout.is_zero() {
            return Err(ConfigError::ZeroHealthTimeout);
        }
        for (name, volume) in &self.volumes {
            let is_valid_character = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
            if name.is_empty() || !name.chars().all(is_valid_character) {
                return Err(ConfigError::InvalidVolumeName(name.clone()));
            }
            if volume.mount.as_ref().is_some_and(|path| !path.starts_with('/')) {
                return Err(ConfigError::RelativeVolumeMount(name.clone()));
            }
        }
        let mut mount_rules =
            self.containers.allow_mounts.iter().chain(&self.containers.deny_mounts);
        match mount_rules.find(|path| path.is_relative()) {
            Some(path) => Err(ConfigError::RelativeMountRule(path.clone())),
            None => Ok(()),
        }
    }

    /// Relaxes the rules for `gridci run`, where the workflow is trusted: allows mounting
    /// any directory, and allows the container options that GPU images recommend.
    pub fn with_local_permissions(mut self) -> Self {
        let options = ["--ipc=host", "--network=host", "--security-opt=seccomp?unconfined"];
        self.containers
            .allow_options
            .extend(options.iter().filter_map(|option| Pattern::try_from(option.to_string()).ok()));
        self.containers.allow_mounts.push("/".into());
        self
    }
}

impl TryFrom<String> for ActionRule {
    type Error = ConfigError;

    fn try_from(text: String) -> Result<Self, ConfigError> {
        match text.as_str() {
            "skip" => Ok(Self::Skip),
            directory if directory.starts_with('/') => Ok(Self::Directory(directory.into())),
            reference => Uses::parse(reference)
                .map(Self::Replace)
                .map_err(|_| ConfigError::InvalidActionRule(reference.to_owned())),
        }
    }
}

/// A case-insensitive glob pattern, in which `*` matches any text.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern(globset::GlobMatcher);

impl Pattern {
    pub fn matches(&self, text: &str) -> bool {
        self.0.is_match(text)
    }
}

impl TryFrom<String> for Pattern {
    type Error = globset::Error;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Ok(Self(globset::GlobBuilder::new(&text).case_insensitive(true).build()?.compile_matcher()))
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.glob() == other.0.glob()
    }
}

impl Eq for Pattern {}

impl std::hash::Hash for Pattern {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.glob().hash(state);
    }
}
