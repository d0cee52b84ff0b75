//! The directories that persist across the jobs of one repository: the tool cache and the
//! operator's volumes.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::config::Config;

/// One persistent directory.
#[derive(Clone)]
pub struct Volume {
    /// The environment variable that is set to the volume's path.
    pub variable: Option<String>,
    pub host_path: PathBuf,
    pub container_path: String,
}

/// The volumes of one job.
#[derive(Clone)]
pub struct Volumes {
    tool_cache: Volume,
    configured_volumes: Vec<Volume>,
}

impl Volumes {
    /// Locates the tool cache and the volumes of `config` below `root`, without creating them.
    pub fn new(config: &Config, root: &Path) -> Self {
        let tool_cache = Volume {
            variable: Some("RUNNER_TOOL_CACHE".into()),
            host_path: root.join("tools"),
            container_path: "/__t".into(),
        };
        let configured_volumes = config.volumes.iter().map(|(name, settings)| Volume {
            variable: settings.env.clone(),
            host_path: root.join("volumes").join(name),
            container_path: settings.mount.clone().unwrap_or_else(|| format!("/volumes/{name}")),
        });
        Self { tool_cache, configured_volumes: configured_volumes.collect() }
    }

    pub fn get_tool_cache(&self) -> &Volume {
        &self.tool_cache
    }

    /// Returns the tool cache, followed by the configured volumes.
    pub fn iter(&self) -> impl Iterator<Item = &Volume> {
        std::iter::once(&self.tool_cache).chain(&self.configured_volumes)
    }

    pub fn create_directories(&self) -> Result<()> {
        self.iter().try_for_each(|volume| {
            fs::create_dir_all(&volume.host_path)
                .with_context(|| format!("cannot create {}", volume.host_path.display()))
        })
    }
}
