//! Decides which of a workflow's container options and mounts this host allows.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use gridci_lang::container_options::{OptionError, is_gpu_option, parse_options};

use super::gpus;
use crate::host::config::{ContainerConfig, Pattern};
use crate::sys::Env;
use crate::workspace::normalize_path;

/// Options that are allowed by default, because they expose no host resources except the job's
/// GPUs.
const ALLOWED_OPTIONS: &str = "\
    add-host cap-drop cpu-shares cpus cpuset-cpus cpuset-mems dns dns-search entrypoint env \
    expose gpus group-add health-cmd health-interval health-retries health-start-period \
    health-timeout hostname init interactive label memory memory-reservation memory-swap \
    network-alias no-healthcheck pids-limit platform read-only rm shm-size stop-signal \
    stop-timeout tmpfs tty ulimit user workdir";
const ALLOWED_OPTION_VALUES: [&str; 7] = [
    "--cap-add=SYS_PTRACE",
    "--device=/dev/kfd",
    "--device=/dev/dri",
    "--ipc=private",
    "--ipc=shareable",
    "--runtime=nvidia",
    "--security-opt=no-new-privileges",
];

/// Mounting any of these paths is equivalent to root access on the host, so an allow rule for a
/// parent directory does not cover them.
const RESTRICTED_PATHS: [&str; 8] = [
    "/dev",
    "/proc",
    "/sys",
    "/run/docker.sock",
    "/run/podman",
    "/run/containerd",
    "/run/user",
    "/var/run/docker.sock",
];

/// Podman would read images with these transports from the host's file system.
const LOCAL_IMAGE_TRANSPORTS: [&str; 8] = [
    "dir:",
    "oci:",
    "oci-archive:",
    "docker-archive:",
    "docker-daemon:",
    "containers-storage:",
    "tarball:",
    "sif:",
];

/// The reason why a container cannot start as the workflow defines it.
#[derive(Debug, thiserror::Error)]
pub enum PolicyError {
    #[error("'{0}' is not a valid image name")]
    InvalidImage(String),
    #[error("'{0}' is not an image in a registry")]
    LocalImage(String),
    #[error(transparent)]
    InvalidOption(#[from] OptionError),
    #[error("the volume '{0}' must start with a name or an absolute path")]
    InvalidVolume(String),
    #[error("'{0}' is not a port, such as 5432 or 8080:80")]
    InvalidPort(String),
    /// A deny rule matches.
    #[error("the runner's rules deny {0}")]
    Denied(RuleSubject),
    /// An allow rule is required, and none matches.
    #[error(
        "this runner does not allow {0}; its operator can add that to containers.{key}",
        key = .0.get_config_key()
    )]
    NotAllowed(RuleSubject),
    #[error("cannot create {}: {cause}", path.display())]
    CreateDirectory { path: PathBuf, cause: io::Error },
}

type Result<T> = std::result::Result<T, PolicyError>;

/// The option or mount that is matched against the operator's rules.
#[derive(Debug)]
pub enum RuleSubject {
    Option(String),
    Mount(PathBuf),
}

impl RuleSubject {
    /// Returns the key of the config list that can allow this subject.
    fn get_config_key(&self) -> &'static str {
        match self {
            Self::Option(_) => "allow-options",
            Self::Mount(_) => "allow-mounts",
        }
    }
}

impl fmt::Display for RuleSubject {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Option(argument) => write!(formatter, "the container option {argument}"),
            Self::Mount(path) => write!(formatter, "mounting {}", path.display()),
        }
    }
}

/// Validates and rewrites container options, images and mounts according to the operator's rules.
pub struct Policy<'a> {
    pub rules: &'a ContainerConfig,
    /// The environment that a job would inherit if it ran on the host.
    pub inherited_env: &'a Env,
    /// Prefix for named volumes, which isolates repositories from each other. With `None`, named
    /// volumes become anonymous.
    pub volume_prefix: Option<String>,
    /// The job's workspace. Directories below it may be mounted without an allow rule.
    pub workspace: &'a Path,
    /// If true, GPU options are removed, and the leased GPUs are passed instead.
    pub should_restrict_gpus: bool,
    /// One log line for each operator rule that was applied.
    pub log_messages: Vec<String>,
}

/// The options and volumes of one container, after the policy has accepted and rewritten them.
#[derive(Default)]
pub struct ApprovedOptions {
    /// Each option is a single `--name=value` argument, so that the engine parses exactly what was
    /// validated.
    pub arguments: Vec<String>,
    /// The value of the last `--entrypoint`, which is not in `arguments`.
    pub entrypoint: Option<String>,
    /// True if `arguments` select the container's network.
    pub has_network: bool,
    pub requested_access: RequestedAccess,
}

/// The host access that a container's options request.
#[derive(Default)]
pub struct RequestedAccess {
    pub has_gpu_option: bool,
    pub gpu_capabilities: Option<String>,
    /// True if an option or mount lets the container open every GPU of the host.
    pub can_access_all_gpus: bool,
}

/// The result of matching an option or mount against the operator's rules. A deny rule takes
/// precedence.
enum RuleMatch {
    Allowed,
    Denied,
    NoMatch,
}

impl Policy<'_> {
    pub fn resolve_image(&mut self, image: &str) -> Result<String> {
        let image = image.trim_start_matches("docker://");
        if image.starts_with('-') || image.contains(char::is_whitespace) {
            return Err(PolicyError::InvalidImage(image.to_owned()));
        }
        if LOCAL_IMAGE_TRANSPORTS.iter().any(|transport| image.starts_with(transport)) {
            return Err(PolicyError::LocalImage(image.to_owned()));
        }
        let Some((_, mapped_image)) =
            self.rules.images.iter().find(|(pattern, _)| pattern.matches(image))
        else {
            return Ok(image.to_owned());
        };
        self.log_messages
            .push(format!("The runner's rules replace the image {image} with {mapped_image}"));
        Ok(mapped_image.clone())
    }

    /// Validates the command-line options in `text`, followed by `volumes`.
    pub fn check_options(
        &mut self,
        text: &str,
        volumes: impl IntoIterator<Item = String>,
    ) -> Result<ApprovedOptions> {
        let mut options = ApprovedOptions::default();
        for (name, value) in parse_options(text)? {
            self.add_option(&name, value, &mut options)?;
        }
        for volume in volumes {
            options.arguments.push(self.resolve_volume(&volume, &mut options.requested_access)?);
        }
        Ok(options)
    }

    /// Validates the option `--name=value`, and adds its effect to `options`.
    fn add_option(
        &mut self,
        name: &str,
        value: Option<String>,
        options: &mut ApprovedOptions,
    ) -> Result<()> {
        let flag = format!("--{name}");
        let argument =
            value.as_ref().map_or_else(|| flag.clone(), |value| format!("{flag}={value}"));
        let is_matched_by = |patterns: &[Pattern]| {
            patterns.iter().any(|pattern| pattern.matches(&argument) || pattern.matches(&flag))
        };
        if is_matched_by(&self.rules.drop_options) {
            self.log_messages
                .push(format!("The runner's rules drop the container option {argument}"));
            return Ok(());
        }
        let rule_match = RuleMatch::from_matches(
            is_matched_by(&self.rules.allow_options),
            is_matched_by(&self.rules.deny_options),
        );
        let text = value.as_deref().unwrap_or_default();
        let is_replaced_by_lease = self.should_restrict_gpus && is_gpu_option(name, text);
        let is_allowed_by_default = is_replaced_by_lease || is_default_option(name, &argument);
        self.enforce_rule(
            rule_match,
            is_allowed_by_default,
            RuleSubject::Option(argument.clone()),
        )?;

        let access = &mut options.requested_access;
        access.has_gpu_option |= is_replaced_by_lease || argument == "--runtime=nvidia";
        access.can_access_all_gpus |= grants_all_devices(name, text);
        if is_replaced_by_lease {
            access.gpu_capabilities =
                gpus::parse_capabilities(text).or(access.gpu_capabilities.take());
            return Ok(());
        }
        options.has_network |= name == "network" && value.is_some();
        match (name, value) {
            ("volume", Some(volume)) => {
                options.arguments.push(self.resolve_volume(&volume, access)?)
            }
            ("publish", Some(port)) => {
                options.arguments.push(build_publish_argument(&port, false)?)
            }
            // Without a value, the engine would copy the variable from the runner's environment.
            ("env", Some(name)) if !name.contains('=') => {
                let value = self.inherited_env.get(&name);
                options.arguments.extend(value.map(|value| format!("--env={name}={value}")));
            }
            ("entrypoint", Some(program)) => options.entrypoint = Some(program),
            ("rm", _) => {}
            _ => options.arguments.push(argument),
        }
        Ok(())
    }

    /// Validates `volume`, records its effect in `access`, and returns its `--volume` argument.
    fn resolve_volume(&mut self, volume: &str, access: &mut RequestedAccess) -> Result<String> {
        let Some((source, mount_spec)) = volume.split_once(':') else {
            return Ok(format!("--volume={volume}"));
        };
        if !source.starts_with('/') {
            if source.contains('/') || source.starts_with(['.', '~']) {
                return Err(PolicyError::InvalidVolume(volume.to_owned()));
            }
            return Ok(match &self.volume_prefix {
                Some(prefix) => format!("--volume={prefix}{source}:{mount_spec}"),
                None => format!("--volume={}", mount_spec.split(':').next().unwrap_or(mount_spec)),
            });
        }
        let source_path = resolve_path(Path::new(source));
        let is_matched_by = |rule: &PathBuf| source_path.starts_with(resolve_path(rule));
        let is_restricted = RESTRICTED_PATHS.iter().any(|restricted_path| {
            source_path.starts_with(restricted_path)
                || Path::new(restricted_path).starts_with(&source_path)
        });
        let is_allowed_by = |rule: &PathBuf| {
            if is_restricted {
                source_path == resolve_path(rule) && source_path != Path::new("/")
            } else {
                is_matched_by(rule)
            }
        };
        let is_denied_by =
            |rule: &PathBuf| is_matched_by(rule) || resolve_path(rule).starts_with(&source_path);
        let rule_match = RuleMatch::from_matches(
            self.rules.allow_mounts.iter().any(is_allowed_by),
            self.rules.deny_mounts.iter().any(is_denied_by),
        );
        self.enforce_rule(
            rule_match,
            source_path.starts_with(self.workspace),
            RuleSubject::Mount(source_path.clone()),
        )?;
        access.can_access_all_gpus |= is_restricted && !source_path.starts_with("/dev/shm");
        // Docker creates a missing source directory, but Podman does not.
        if !source_path.exists() {
            std::fs::create_dir_all(&source_path).map_err(|cause| {
                PolicyError::CreateDirectory { path: source_path.clone(), cause }
            })?;
        }
        Ok(format!("--volume={}:{mount_spec}", source_path.display()))
    }

    fn enforce_rule(
        &mut self,
        rule_match: RuleMatch,
        is_allowed_by_default: bool,
        subject: RuleSubject,
    ) -> Result<()> {
        match rule_match {
            RuleMatch::Denied => return Err(PolicyError::Denied(subject)),
            _ if is_allowed_by_default => {}
            RuleMatch::Allowed => {
                self.log_messages.push(format!("The runner's rules allow {subject}"))
            }
            RuleMatch::NoMatch => return Err(PolicyError::NotAllowed(subject)),
        }
        Ok(())
    }
}

impl RuleMatch {
    fn from_matches(is_allowed: bool, is_denied: bool) -> Self {
        match (is_allowed, is_denied) {
            (_, true) => Self::Denied,
            (true, _) => Self::Allowed,
            _ => Self::NoMatch,
        }
    }
}

/// Returns true if the option `name`, written as `argument`, needs no allow rule. Volumes and ports
/// are validated separately.
fn is_default_option(name: &str, argument: &str) -> bool {
    let argument = argument.trim_end_matches('/');
    ALLOWED_OPTIONS.split_whitespace().any(|allowed_name| allowed_name == name)
        || ALLOWED_OPTION_VALUES
            .iter()
            .any(|allowed_option| allowed_option.eq_ignore_ascii_case(argument))
        || matches!(name, "volume" | "publish")
}

fn grants_all_devices(name: &str, value: &str) -> bool {
    match name {
        "privileged" => value != "false",
        "device-cgroup-rule" | "volumes-from" => true,
        "cap-add" => {
            ["all", "sys_admin"].iter().any(|capability| value.to_lowercase().contains(capability))
        }
        "mount" => RESTRICTED_PATHS
            .iter()
            .any(|restricted_path| value.contains(&format!("={restricted_path}"))),
        _ => false,
    }
}

/// Normalizes `path`, and resolves the symlinks in its longest existing prefix.
fn resolve_path(path: &Path) -> PathBuf {
    let path = normalize_path(path);
    let resolved_path = path.ancestors().find_map(|ancestor| {
        Some(normalize_path(&ancestor.canonicalize().ok()?.join(path.strip_prefix(ancestor).ok()?)))
    });
    resolved_path.unwrap_or(path)
}

/// Returns the `--publish` argument for `port`, bound to loopback only. With
/// `is_host_port_dynamic`, the engine chooses the host port, so that cells on one host cannot
/// conflict.
pub fn build_publish_argument(port: &str, is_host_port_dynamic: bool) -> Result<String> {
    let (container_port, host_port) = match port.rsplit(':').collect::<Vec<_>>()[..] {
        [container_port] => (container_port, ""),
        [container_port, host_port] | [container_port, host_port, _] => (container_port, host_port),
        _ => return Err(PolicyError::InvalidPort(port.to_owned())),
    };
    Ok(format!(
        "--publish=127.0.0.1:{}:{container_port}",
        if is_host_port_dynamic { "" } else { host_port }
    ))
}

#[cfg(test)]
mod tests;
