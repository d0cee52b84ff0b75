//! File system helpers for the data directory.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use super::{Result, StorageError};

/// Creates `path` and its missing parents, accessible only to their owner.
pub fn create_private_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Atomically writes `content` to `path`, readable only by the file's owner.
pub fn write_private_file(path: &Path, content: &[u8]) -> Result<()> {
    let write_file = || {
        let directory = path.parent().unwrap_or(path);
        create_private_directory(directory)?;
        let mut temp_file = tempfile::NamedTempFile::new_in(directory)?;
        temp_file.write_all(content)?;
        temp_file.as_file().sync_all()?;
        temp_file.persist(path)?;
        File::open(directory)?.sync_all()
    };
    write_file().map_err(StorageError::for_file("write", path))
}

/// Maps a `NotFound` error to `Ok(None)`.
pub fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
