//! `GITHUB_ENV`, `GITHUB_OUTPUT` and the other environment files through which a step passes data
//! to the runner.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use cap_std::fs::{Dir, MetadataExt};

use crate::sys::Env;
use crate::workspace::{TEMP_DIRECTORY, TEMP_FILE_MODE, Workspace, WorkspacePath};

const MAX_FILE_BYTES: u64 = 32 << 20;
const MAX_SUMMARY_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EnvFileKind {
    Env,
    Output,
    Path,
    State,
    Summary,
}

impl EnvFileKind {
    const ALL: [Self; 5] = [Self::Env, Self::Output, Self::Path, Self::State, Self::Summary];

    /// Returns the property of the `github` context that contains the file's path.
    pub fn get_property_name(self) -> &'static str {
        match self {
            Self::Env => "env",
            Self::Output => "output",
            Self::Path => "path",
            Self::State => "state",
            Self::Summary => "step_summary",
        }
    }

    pub(super) fn format_variable_name(self) -> String {
        format!("GITHUB_{}", self.get_property_name().to_uppercase())
    }

    pub(super) fn get_max_bytes(self) -> u64 {
        if self == Self::Summary { MAX_SUMMARY_BYTES } else { MAX_FILE_BYTES }
    }
}

pub type EnvFiles = Vec<(EnvFileKind, WorkspacePath)>;

/// Provides each process of a job with empty environment files. The files that a process did not
/// modify are renamed for the next one, which is much cheaper than creating and deleting files.
#[derive(Default)]
pub struct EnvFilePool {
    process_count: u32,
    reusable_files: EnvFiles,
}

impl EnvFilePool {
    /// Returns the paths that the files of the next process will have.
    pub fn list_next_files(&self, workspace: &Workspace) -> EnvFiles {
        let get_path = |kind: EnvFileKind| {
            let name = format!("_{}-{}", kind.get_property_name(), self.process_count);
            workspace.resolve_path(Path::new(TEMP_DIRECTORY).join(name))
        };
        EnvFileKind::ALL.into_iter().map(|kind| (kind, get_path(kind))).collect()
    }

    /// Creates the files for the next process.
    pub(super) fn create_files(&mut self, workspace: &Workspace) -> Result<EnvFiles> {
        let files = self.list_next_files(workspace);
        let reusable_files = std::mem::take(&mut self.reusable_files);
        self.process_count += 1;
        let directory = open_temp_directory(workspace);
        for (kind, path) in &files {
            let reusable_file = reusable_files.iter().find(|(other_kind, _)| other_kind == kind);
            let is_reused =
                reusable_file.zip(directory.as_ref()).is_some_and(|((_, old_path), directory)| {
                    directory.rename(&*old_path.file_name(), directory, &*path.file_name()).is_ok()
                });
            if !is_reused {
                workspace.write_temp_file(&path.file_name(), "")?;
            }
        }
        Ok(files)
    }

    /// Returns those of `files` that the process modified. If `can_reuse` is true, the others are
    /// retained for the next process.
    pub(super) fn release_files(
        &mut self,
        files: EnvFiles,
        can_reuse: bool,
        workspace: &Workspace,
    ) -> EnvFiles {
        let directory = open_temp_directory(workspace);
        let (unmodified_files, modified_files) = files.into_iter().partition(|(_, path)| {
            directory.as_ref().is_some_and(|directory| is_unmodified(directory, path))
        });
        if can_reuse {
            self.reusable_files = unmodified_files;
        }
        modified_files
    }
}

fn open_temp_directory(workspace: &Workspace) -> Option<Dir> {
    workspace.open_directory(&workspace.resolve_path(TEMP_DIRECTORY)).ok()
}

fn is_unmodified(directory: &Dir, file_path: &WorkspacePath) -> bool {
    directory.symlink_metadata(&*file_path.file_name()).is_ok_and(|metadata| {
        metadata.is_file()
            && (metadata.len(), metadata.nlink(), metadata.mode() & 0o777) == (0, 1, TEMP_FILE_MODE)
    })
}

/// Parses `name=value` lines and `name<<DELIMITER` blocks from `text` into `variables`.
pub(super) fn parse_env_file(text: &str, variables: &mut Env) -> Result<()> {
    let mut lines = text.split('\n');
    while let Some(line) = lines.next() {
        let (name, value) = match (line.split_once('='), line.split_once("<<")) {
            _ if line.is_empty() => continue,
            (Some((name, value)), _) if !name.contains("<<") => (name, value.to_owned()),
            (_, Some((name, delimiter))) if !delimiter.is_empty() => {
                let line_count = lines.clone().position(|line| line == delimiter);
                let line_count = line_count.with_context(|| {
                    format!("the closing delimiter '{delimiter}' of '{name}' is missing")
                })?;
                let value = itertools::join(lines.by_ref().take(line_count), "\n");
                lines.next();
                (name, value)
            }
            _ => bail!("the line '{line}' is neither name=value nor name<<DELIMITER"),
        };
        ensure!(!name.is_empty(), "the line '{line}' has no name");
        variables.insert(name.to_owned(), value);
    }
    Ok(())
}
