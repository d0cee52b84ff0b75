//! Packs and unpacks archives. Artifacts are zip files, as the actions toolkit expects. Caches are
//! zstd-compressed tar files.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cap_std::fs::Dir;
use serde::{Deserialize, Serialize};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::Search;

const BUFFER_BYTES: usize = 1 << 18;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum ArchiveFormat {
    Zip {
        level: u8,
    },
    /// The single file that the search matches, without an archive.
    Raw,
    Cache,
}

pub fn pack_archive(search: &Search, format: ArchiveFormat, output: &mut impl Write) -> Result<()> {
    let (root, paths) = search.find_matches()?;
    match format {
        ArchiveFormat::Raw => {
            paths.iter().try_for_each(|path| Ok(_ = io::copy(&mut open_buffered(path)?, output)?))
        }
        ArchiveFormat::Zip { level } => write_zip(&root, &paths, level, output),
        ArchiveFormat::Cache => write_tar(&search.base, &paths, output),
    }
}

fn open_buffered(path: &Path) -> Result<BufReader<File>> {
    Ok(BufReader::with_capacity(
        BUFFER_BYTES,
        File::open(path).with_context(|| format!("cannot read {}", path.display()))?,
    ))
}

fn write_zip(root: &Path, files: &[PathBuf], level: u8, output: &mut impl Write) -> Result<()> {
    let mut zip = ZipWriter::new_stream(output);
    for path in files {
        let name = path
            .strip_prefix(root)?
            .to_str()
            .with_context(|| format!("the name of {} is not UTF-8", path.display()))?;
        let mut file = open_buffered(path)?;
        let metadata = file.get_ref().metadata()?;
        let options = SimpleFileOptions::default()
            .unix_permissions(metadata.mode())
            .large_file(metadata.len() >= u64::from(u32::MAX / 2));
        let options = if level == 0 || is_already_compressed(file.fill_buf()?) {
            options.compression_method(CompressionMethod::Stored)
        } else {
            options
                .compression_method(CompressionMethod::Deflated)
                .compression_level(Some(level.into()))
        };
        zip.start_file(name, options)?;
        io::copy(&mut file, &mut zip)?;
    }
    zip.finish()?;
    Ok(())
}

/// Returns true if the file prefix `prefix` is incompressible. GPU libraries mostly upload wheels,
/// which deflate cannot shrink.
fn is_already_compressed(prefix: &[u8]) -> bool {
    prefix.len() == BUFFER_BYTES
        && zstd::bulk::compress(prefix, 1)
            .is_ok_and(|compressed_bytes| compressed_bytes.len() > prefix.len() / 100 * 97)
}

/// Extracts `archive` into `destination`, or copies it to the file `raw_name` if that is set. No
/// entry can escape `destination` through its name or through a symlink, and no symlink is created.
pub fn unpack_artifact(archive: &Path, destination: &Path, raw_name: Option<&str>) -> Result<()> {
    fs::create_dir_all(destination)
        .with_context(|| format!("cannot create {}", destination.display()))?;
    let directory = Dir::open_ambient_dir(destination, cap_std::ambient_authority())?;
    let write_file = |name: &Path, content: &mut dyn io::Read| -> io::Result<()> {
        if let Some(parent) = name.parent().filter(|parent| *parent != Path::new("")) {
            directory.create_dir_all(parent)?;
        }
        let mut file = BufWriter::with_capacity(BUFFER_BYTES, directory.create(name)?);
        io::copy(content, &mut file)?;
        file.flush()
    };
    if let Some(name) = raw_name {
        return write_file(Path::new(name), &mut open_buffered(archive)?)
            .with_context(|| format!("cannot write {name}"));
    }
    let mut zip = ZipArchive::new(BufReader::new(File::open(archive)?))
        .context("the artifact is not a zip file")?;
    for index in 0..zip.len() {
        let mut entry = zip.by_index(index)?;
        let name = PathBuf::from(&*entry.name()?);
        let is_contained = name
            .components()
            .all(|component| matches!(component, Component::Normal(_) | Component::CurDir));
        ensure!(
            is_contained,
            "the artifact has the entry '{}', which is outside the destination directory",
            name.display()
        );
        let write_result = if entry.is_dir() {
            directory.create_dir_all(&name)
        } else {
            write_file(&name, &mut entry)
        };
        write_result.with_context(|| format!("cannot write {}", name.display()))?;
    }
    Ok(())
}

/// Returns the base directories of cache entries, each with its prefix in the archive. The
/// workspace and home directories differ between jobs.
fn list_base_directories(workspace: &Path) -> [(&'static str, PathBuf); 4] {
    let get_env_path = |name| std::env::var_os(name).map_or_else(|| "/".into(), PathBuf::from);
    [
        ("workspace", workspace.to_owned()),
        ("temp", get_env_path("RUNNER_TEMP")),
        ("home", get_env_path("HOME")),
        ("root", "/".into()),
    ]
}

fn write_tar(workspace: &Path, paths: &[PathBuf], output: &mut impl Write) -> Result<()> {
    let mut tar = tar::Builder::new(zstd::Encoder::new(output, 3)?);
    tar.follow_symlinks(false);
    let base_directories = list_base_directories(workspace);
    for path in paths {
        let kind = fs::symlink_metadata(path)?.file_type();
        let name = base_directories.iter().find_map(|(archive_prefix, directory)| {
            Some(Path::new(archive_prefix).join(path.strip_prefix(directory).ok()?))
        });
        if let Some(name) = name.filter(|_| kind.is_file() || kind.is_dir() || kind.is_symlink()) {
            tar.append_path_with_name(path, name)
                .with_context(|| format!("cannot read {}", path.display()))?;
        }
    }
    tar.into_inner()?.finish()?;
    Ok(())
}

/// Extracts `archive`. Rejects entries that `search` could not have saved, and entries below a
/// symlink from the same archive.
pub fn unpack_cache(archive: &Path, search: &Search) -> Result<()> {
    let (base_directories, literal_prefixes) =
        (list_base_directories(&search.base), search.list_literal_prefixes()?);
    let mut links = std::collections::HashSet::new();
    let mut tar = tar::Archive::new(zstd::Decoder::new(File::open(archive)?)?);
    for entry in tar.entries()? {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        let path = base_directories
            .iter()
            .find_map(|(archive_prefix, directory)| {
                Some(directory.join(name.strip_prefix(archive_prefix).ok()?))
            })
            .unwrap_or_default();
        let kind = entry.header().entry_type();
        let is_contained =
            literal_prefixes.iter().any(|literal_prefix| path.starts_with(literal_prefix))
                && !path.components().any(|component| component == Component::ParentDir)
                && !path.ancestors().any(|ancestor| links.contains(ancestor))
                && (kind.is_file() || kind.is_dir() || kind.is_symlink() || kind.is_gnu_sparse());
        ensure!(
            is_contained,
            "the cache has the entry '{}', which is outside the cached paths or has an unsupported type",
            name.display()
        );
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        if kind.is_dir() {
            // Add owner permissions, because the archived mode could prevent writing the
            // directory's files.
            fs::create_dir_all(&path)?;
            let _ = fs::set_permissions(
                &path,
                fs::Permissions::from_mode(entry.header().mode()? & 0o777 | 0o700),
            );
        } else {
            entry.unpack(&path).with_context(|| format!("cannot write {}", path.display()))?;
        }
        links.extend(kind.is_symlink().then_some(path));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_and_unpack_zip(
        add_entries: impl FnOnce(&mut ZipWriter<File>),
        destination: &Path,
    ) -> Result<()> {
        let archive = tempfile::NamedTempFile::new().unwrap();
        let mut zip = ZipWriter::new(archive.reopen().unwrap());
        add_entries(&mut zip);
        zip.finish().unwrap();
        unpack_artifact(archive.path(), destination, None)
    }

    #[test]
    fn artifact_entry_cannot_escape_destination() {
        let parent_directory = tempfile::tempdir().unwrap();
        let destination = parent_directory.path().join("destination");
        let options = SimpleFileOptions::default();
        for name in [
            "../escaped".to_owned(),
            "a/../../escaped".to_owned(),
            format!("{}/escaped", parent_directory.path().display()),
        ] {
            assert!(
                build_and_unpack_zip(|zip| zip.start_file(&name, options).unwrap(), &destination)
                    .is_err(),
                "{name}"
            );
        }
        let add_symlink_traversal = |zip: &mut ZipWriter<File>| {
            zip.add_symlink("link", "..", options).unwrap();
            zip.start_file("link/escaped", options).unwrap();
        };
        assert!(build_and_unpack_zip(add_symlink_traversal, &destination).is_err());
        std::os::unix::fs::symlink("..", destination.join("existing-link")).unwrap();
        assert!(
            build_and_unpack_zip(
                |zip| zip.start_file("existing-link/escaped", options).unwrap(),
                &destination
            )
            .is_err()
        );
        assert!(!parent_directory.path().join("escaped").exists());
    }

    #[test]
    fn cache_entry_cannot_escape_cached_paths() {
        let workspace = tempfile::tempdir().unwrap();
        let build_and_unpack_tar = |entries: &[(&str, Option<&str>)]| {
            let archive = tempfile::NamedTempFile::new().unwrap();
            let mut tar =
                tar::Builder::new(zstd::Encoder::new(archive.reopen().unwrap(), 1).unwrap());
            for (name, target) in entries {
                let mut header = tar::Header::new_gnu();
                header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
                header.set_size(0);
                header.set_mode(0o644);
                if let Some(target) = target {
                    header.set_entry_type(tar::EntryType::Symlink);
                    header.set_link_name(target).unwrap();
                }
                header.set_cksum();
                tar.append(&header, io::empty()).unwrap();
            }
            tar.into_inner().unwrap().finish().unwrap();
            unpack_cache(
                archive.path(),
                &Search {
                    patterns: "store".into(),
                    base: workspace.path().into(),
                    ..Search::default()
                },
            )
        };
        build_and_unpack_tar(&[("workspace/store/valid", None)]).unwrap();
        assert!(workspace.path().join("store/valid").exists());
        assert!(build_and_unpack_tar(&[("workspace/escaped", None)]).is_err());
        assert!(build_and_unpack_tar(&[("workspace/store/../escaped", None)]).is_err());
        assert!(
            build_and_unpack_tar(&[
                ("workspace/store/link", Some("..")),
                ("workspace/store/link/escaped", None)
            ])
            .is_err()
        );
        assert!(!workspace.path().join("escaped").exists());
    }
}
