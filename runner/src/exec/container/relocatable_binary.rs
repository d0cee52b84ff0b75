//! Copies a host executable with its shared libraries and dynamic loader, so that it runs in any
//! image.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gridci_common::compute_sha256;
use tokio::process::Command;

use super::Mount;
use crate::host::single_flight::SingleFlightCache;

/// The path at which every container mounts the directory of the [`BinaryCache`], read-only.
const MOUNT_PATH: &str = "/__gridci";

/// A copy of a host executable, and the commands that start it.
#[derive(Clone)]
pub struct RelocatableBinary {
    /// The copy's path in a container. Executing it directly uses the image's libraries.
    pub container_path: String,
    /// The command line that starts the copy with the host's loader and libraries. It works in any
    /// image.
    pub loader_command: Vec<String>,
    /// The copy's path on the host.
    pub host_path: String,
}

/// The directory of relocatable binaries, with one subdirectory per version of each program.
pub struct BinaryCache {
    directory: PathBuf,
    binaries: SingleFlightCache<RelocatableBinary>,
}

impl BinaryCache {
    pub fn new(cache_directory: &Path) -> Self {
        Self { directory: cache_directory.join("portable"), binaries: SingleFlightCache::default() }
    }

    /// Returns the mount that makes all binaries of the cache available in a container.
    pub(super) fn to_mount(&self) -> Mount {
        Mount::new_read_only(&self.directory, MOUNT_PATH)
    }

    /// Returns the copy of `program` with the file name `name`, and creates it if it is missing.
    pub async fn prepare_binary(&self, program: &Path, name: &str) -> Result<RelocatableBinary> {
        let metadata =
            fs::metadata(program).with_context(|| format!("cannot read {}", program.display()))?;
        let version = format!(
            "{name}-{}",
            &compute_sha256(
                format!("{} {} {}", metadata.ino(), metadata.len(), metadata.mtime()).as_bytes()
            )[..16]
        );
        fs::create_dir_all(&self.directory)?;
        let binary_directory = self.directory.join(&version);
        let creation = async {
            if !binary_directory.exists() {
                copy_with_libraries(program, name, &binary_directory).await?;
            }
            let container_directory = format!("{MOUNT_PATH}/{version}");
            let container_path = format!("{container_directory}/{name}");
            let loader = [
                format!("{container_directory}/loader"),
                "--library-path".into(),
                format!("{container_directory}/lib"),
            ];
            let loader_command = loader
                .into_iter()
                .filter(|_| binary_directory.join("loader").exists())
                .chain([container_path.clone()])
                .collect();
            Ok(RelocatableBinary {
                container_path,
                loader_command,
                host_path: binary_directory.join(name).to_string_lossy().into_owned(),
            })
        };
        self.binaries.get_or_try_init(version.clone(), creation).await
    }
}

async fn copy_with_libraries(program: &Path, name: &str, destination: &Path) -> Result<()> {
    let temp_directory = tempfile::tempdir_in(
        destination.parent().context("the destination has no parent directory")?,
    )?;
    fs::set_permissions(temp_directory.path(), fs::Permissions::from_mode(0o755))?;
    fs::create_dir(temp_directory.path().join("lib"))?;
    let mut files = vec![(name.to_owned(), program.to_owned())];
    // For a statically linked executable, `ldd` lists no libraries.
    let ldd_output =
        Command::new("ldd").arg(program).output().await.context("cannot start ldd")?.stdout;
    for line in String::from_utf8_lossy(&ldd_output)
        .lines()
        .filter_map(|line| Some(line.trim().rsplit_once(" (")?.0))
    {
        match line.split_once(" => ") {
            Some((library, path)) if !library.starts_with('/') => {
                files.push((format!("lib/{library}"), path.into()))
            }
            _ if line.starts_with('/') => {
                files.push(("loader".into(), line.rsplit(" => ").next().unwrap_or(line).into()))
            }
            _ => {}
        }
    }
    for (name, source) in files {
        let target = temp_directory.path().join(name);
        tokio::fs::copy(&source, &target)
            .await
            .with_context(|| format!("cannot copy {}", source.display()))?;
        fs::set_permissions(target, fs::Permissions::from_mode(0o755))?;
    }
    match fs::rename(temp_directory.path(), destination) {
        Err(error) if !destination.exists() => Err(error.into()),
        _ => Ok(()),
    }
}
