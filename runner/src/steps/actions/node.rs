//! Finds or downloads the Node version that an action requires.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use gridci_common::Sha256;
use itertools::Itertools;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::host::config::NodeConfig;
use crate::steps::StepContext;
use crate::sys::find_programs;

/// GitHub runs actions that request an older Node version on this version.
const MIN_MAJOR_VERSION: u32 = 20;

/// The Node executable that was selected for a requested version.
#[derive(Clone)]
pub(super) struct NodeProgram {
    path: PathBuf,
    /// Set if the program is older than the requested version.
    warning: Option<String>,
}

impl From<PathBuf> for NodeProgram {
    fn from(path: PathBuf) -> Self {
        Self { path, warning: None }
    }
}

/// Returns the command prefix that runs a script with Node `major_version`, with paths that are
/// valid for the job's steps.
pub(super) async fn get_node_command(
    context: &mut StepContext<'_>,
    major_version: u32,
) -> Result<Vec<String>> {
    if let Some(command) = context.actions.node_commands.get(&major_version) {
        return Ok(command.clone());
    }
    let shared_resources = context.shared_resources;
    let key = format!("{} {major_version}", context.job.key.run);
    let search = find_node(
        &shared_resources.config.node,
        &shared_resources.directories.cache,
        major_version,
    );
    let NodeProgram { path, warning } =
        shared_resources.action_cache.node_programs.get_or_try_init(key, search).await?;
    if let Some(warning) = warning {
        context.console.log_warning(warning);
    }
    let command = match context.runtime.executor.get_container() {
        Some(container) => container.mount_node(&shared_resources.container_runtime, &path).await?,
        // The job user cannot access `path`, e.g. if a version manager installed it in root's home
        // directory.
        None if shared_resources.job_user.as_ref().is_some_and(|user| !user.can_access(&path)) => {
            vec![shared_resources.container_runtime.copy_node(&path).await?]
        }
        None => vec![path.to_string_lossy().into_owned()],
    };
    context.actions.node_commands.insert(major_version, command.clone());
    Ok(command)
}

async fn find_node(
    settings: &NodeConfig,
    cache_directory: &Path,
    requested_version: u32,
) -> Result<NodeProgram> {
    let major_version = requested_version.max(MIN_MAJOR_VERSION);
    if let Some(program) =
        settings.programs.get(&requested_version).or(settings.programs.get(&major_version))
    {
        return Ok(program.clone().into());
    }
    let download_path = cache_directory.join(format!("node/{major_version}/node"));
    if download_path.exists() {
        return Ok(download_path.into());
    }
    let mut installed_nodes = Vec::new();
    for program in find_programs("node") {
        installed_nodes.extend(query_node_version(&program).await);
    }
    installed_nodes.sort();
    if let Some((_, program)) =
        installed_nodes.iter().find(|(version, _)| *version >= major_version)
    {
        return Ok(program.clone().into());
    }
    let download_result = match &settings.mirror {
        Some(mirror) => download_node(mirror, major_version, &download_path).await,
        None => Err(anyhow!("downloads are disabled")),
    };
    let Err(error) = download_result else { return Ok(download_path.into()) };
    let message = format!(
        "this action needs Node {major_version}, which is not installed on the runner and could not be downloaded ({error:#}). \
         Add it to the runner's PATH, or set node.programs in the runner's config"
    );
    let (version, path) = installed_nodes.pop().with_context(|| message.clone())?;
    Ok(NodeProgram { path, warning: Some(format!("{message}. Trying Node {version}")) })
}

/// Returns the major version of `program`, and the path of the actual binary behind any version
/// manager's wrapper.
pub async fn query_node_version(program: &Path) -> Option<(u32, PathBuf)> {
    let mut command = Command::new(program);
    command
        .args(["-p", "process.versions.node + ' ' + process.execPath"])
        .env_remove("NODE_OPTIONS")
        .kill_on_drop(true);
    let stdout = String::from_utf8(command.output().await.ok()?.stdout).ok()?;
    let (version, path) = stdout.trim_end().split_once(' ')?;
    Some((version.split('.').next()?.parse().ok()?, path.into()))
}

async fn download_node(mirror: &str, major_version: u32, destination: &Path) -> Result<()> {
    let client = reqwest::Client::builder()
        .connect_timeout(Duration::from_secs(10))
        .read_timeout(Duration::from_secs(60))
        .build()?;
    let release_url = format!("{}/latest-v{major_version}.x", mirror.trim_end_matches('/'));
    let get_file = |name: &str| {
        let response = client.get(format!("{release_url}/{name}")).send();
        async { response.await?.error_for_status() }
    };
    let suffix =
        format!("-linux-{}.tar.gz", if cfg!(target_arch = "aarch64") { "arm64" } else { "x64" });
    let checksums = get_file("SHASUMS256.txt").await?.text().await?;
    let mut checksum_entries =
        checksums.lines().filter_map(|line| line.split_whitespace().collect_tuple());
    let (expected_digest, name) = checksum_entries
        .find(|(_, name)| name.ends_with(&suffix))
        .context("the mirror has no build for this CPU architecture")?;

    let directory = destination.parent().context("the download path has no parent directory")?;
    fs::create_dir_all(directory)?;
    let temp_directory = tempfile::tempdir_in(directory)?;
    let (archive, program) =
        (temp_directory.path().join("archive"), temp_directory.path().join("node"));
    let (mut file, mut digest, mut response) =
        (tokio::fs::File::create(&archive).await?, Sha256::default(), get_file(name).await?);
    while let Some(chunk) = response.chunk().await? {
        digest.update(&chunk);
        file.write_all(&chunk).await?;
    }
    file.flush().await?;
    ensure!(digest.into_hex() == expected_digest, "{name} does not match its SHA-256");
    tokio::task::block_in_place(|| {
        let mut tar = tar::Archive::new(flate2::read::GzDecoder::new(File::open(&archive)?));
        let is_node = |entry: &tar::Entry<_>| {
            entry.header().entry_type().is_file()
                && entry.path().is_ok_and(|path| path.ends_with("bin/node"))
        };
        tar.entries()?
            .flatten()
            .find(is_node)
            .context("the download has no bin/node")?
            .unpack(&program)?;
        File::open(&program)?.sync_all()?;
        Ok(fs::rename(program, destination)?)
    })
}
