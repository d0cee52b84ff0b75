//! The `hashFiles()` expression function.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::Path;

use anyhow::Result;
use gridci_common::Sha256;
use itertools::Itertools;

use super::Search;
use crate::workspace::Workspace;

/// Returns the SHA-256 of the matching files' SHA-256 digests, or an empty string if no file in the
/// repository matches.
pub fn hash_files(workspace: &Workspace, arguments: &[String]) -> Result<String> {
    let should_follow_links =
        arguments.first().is_some_and(|argument| argument == "--follow-symbolic-links");
    let repository = workspace.get_repository_path();
    let prefix = format!("{}/", repository.step_path);
    let patterns = arguments
        .iter()
        .skip(should_follow_links.into())
        .map(|pattern| pattern.replace(&prefix, ""))
        .join("\n");
    let (_, files) =
        Search { patterns, base: repository.host_path, should_follow_links, ..Search::default() }
            .find_matches()?;
    let is_in_workspace = |file: &&Path| {
        file.starts_with(workspace.get_repository_path().host_path)
            && file
                .canonicalize()
                .is_ok_and(|canonical_path| canonical_path.starts_with(workspace.root()))
    };
    let mut combined_hasher = None;
    for file in files.iter().map(AsRef::as_ref).filter(is_in_workspace) {
        let mut file_hasher = Sha256::default();
        io::copy(&mut BufReader::with_capacity(1 << 16, File::open(file)?), &mut file_hasher)?;
        combined_hasher
            .get_or_insert_with(Sha256::default)
            .update(file_hasher.into_digest().as_ref());
    }
    Ok(combined_hasher.map(Sha256::into_hex).unwrap_or_default())
}
