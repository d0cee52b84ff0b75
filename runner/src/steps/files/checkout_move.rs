//! Moves a completed checkout to its target directory.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::workspace::remove_tree;

/// A request to move a checkout from a temporary directory to its target directory.
#[derive(Serialize, Deserialize)]
pub struct CheckoutMove {
    pub source_directory: PathBuf,
    pub target_directory: PathBuf,
    /// The files of the previous checkout in `target_directory`. If set, only these files and
    /// `.git` are deleted first; otherwise the directory is emptied.
    pub replaced_files: Option<Vec<String>>,
}

impl CheckoutMove {
    pub fn execute(&self) -> Result<()> {
        let move_files = || {
            fs::create_dir_all(&self.target_directory)?;
            match &self.replaced_files {
                Some(files) => {
                    remove_tree(&self.target_directory.join(".git"))?;
                    files
                        .iter()
                        .for_each(|file| drop(fs::remove_file(self.target_directory.join(file))));
                }
                None => clear_directory(&self.target_directory)?,
            }
            // A container's user must own the checkout, so files of another user are copied instead
            // of renamed.
            let can_rename =
                self.source_directory.metadata()?.uid() == rustix::process::geteuid().as_raw();
            merge_directory(&self.source_directory, &self.target_directory, can_rename)
        };
        move_files().with_context(|| {
            format!("cannot move the checkout to {}", self.target_directory.display())
        })
    }
}

pub fn clear_directory(directory: &Path) -> io::Result<()> {
    fs::read_dir(directory)?.try_for_each(|entry| remove_path(&entry?.path()))
}

fn remove_path(path: &Path) -> io::Result<()> {
    if path.symlink_metadata()?.is_dir() { remove_tree(path) } else { fs::remove_file(path) }
}

fn merge_directory(
    source_directory: &Path,
    target_directory: &Path,
    can_rename: bool,
) -> io::Result<()> {
    for entry in fs::read_dir(source_directory)? {
        let entry = entry?;
        let (source, target, file_type) =
            (entry.path(), target_directory.join(entry.file_name()), entry.file_type()?);
        match target.symlink_metadata() {
            Ok(metadata) if metadata.is_dir() && file_type.is_dir() => {
                merge_directory(&source, &target, can_rename)?;
                continue;
            }
            Ok(_) => remove_path(&target)?,
            Err(_) => {}
        }
        if can_rename && fs::rename(&source, &target).is_ok() {
            continue;
        }
        if file_type.is_dir() {
            fs::create_dir(&target)?;
            merge_directory(&source, &target, can_rename)?;
        } else if file_type.is_symlink() {
            std::os::unix::fs::symlink(fs::read_link(&source)?, &target)?;
        } else {
            fs::copy(&source, &target)?;
        }
    }
    Ok(())
}
