//! The helper process, which performs the file operations of built-in actions.
//!
//! It runs in the same environment and as the same user as the job's steps. It therefore has access
//! to their files, creates files that they own, and has no additional privileges.

use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::files::{self, ArchiveFormat, Search};
use crate::exec::container::{self, entrypoints};

/// A file operation for the helper. Relative paths are resolved against the helper's working
/// directory.
#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Prints a [`files::MatchSummary`] as JSON.
    CountFiles(Search),
    /// Prints a summary of the matching JUnit files as JSON.
    ReadTests(Search),
    /// Writes an archive of the matching files to stdout.
    Pack(Search, ArchiveFormat),
    /// Extracts `archive` into `destination`, and then deletes `archive`. If `name` is set,
    /// `archive` is a single raw file instead of a zip file.
    Unzip {
        archive: PathBuf,
        destination: String,
        name: Option<String>,
    },
    Untar(PathBuf, Search),
    MoveCheckout(files::CheckoutMove),
}

/// The entry point of the helper, which the binary must call for `HELPER_COMMAND`.
/// `arguments` is either the path of a file that contains a [`Task`], or a container or GPU
/// subcommand.
pub fn helper_main(arguments: &[String]) -> Result<()> {
    let task = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["idle"] => entrypoints::run_init(),
        ["exec", file] => return entrypoints::run_step(Path::new(file)),
        ["launch", file] => return entrypoints::exec_invocation(Path::new(file)),
        ["signal", file, signal] => {
            return entrypoints::send_signal(Path::new(file), signal.parse()?);
        }
        ["relay", socket] => return entrypoints::run_relay(Path::new(socket)),
        ["remove-containers", program, label] => {
            return container::remove_orphaned_containers(program, label);
        }
        ["watch-gpu", gpu] => return crate::host::gpu::run_watcher(gpu),
        ["empty", directory] => return Ok(files::clear_directory(Path::new(directory))?),
        _ => serde_json::from_slice(&std::fs::read(arguments.concat())?)?,
    };
    let stdout = std::fs::File::from(io::stdout().as_fd().try_clone_to_owned()?);
    // A larger pipe buffer reduces context switches between this process and the runner.
    let _ = rustix::pipe::fcntl_setpipe_size(&stdout, 1 << 20);
    let mut output = BufWriter::with_capacity(1 << 18, stdout);
    match task {
        Task::CountFiles(search) => serde_json::to_writer(&mut output, &search.count_matches()?)?,
        Task::ReadTests(search) => {
            serde_json::to_writer(&mut output, &files::read_tests(&search)?)?
        }
        Task::Pack(search, format) => files::pack_archive(&search, format, &mut output)?,
        Task::Unzip { archive, destination, name } => {
            let destination = files::expand_home(&destination);
            files::unpack_artifact(&archive, &destination, name.as_deref())?;
            write!(output, "{}", std::path::absolute(destination)?.display())?;
            let _ = std::fs::remove_file(archive);
        }
        Task::Untar(archive, search) => {
            files::unpack_cache(&archive, &search)?;
            let _ = std::fs::remove_file(archive);
        }
        Task::MoveCheckout(checkout_move) => checkout_move.execute()?,
    }
    Ok(output.flush()?)
}
