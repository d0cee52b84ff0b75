//! Lists the objects that a sender can omit from a pack for a store.
//!
//! Listing commits is not sufficient: a new shallow clone has none of the stored commits, and no
//! sender keeps the commits of its earlier snapshots. Both still have most trees and blobs of those
//! commits.

use std::cmp::Reverse;

use itertools::Itertools;

use crate::Store;
use crate::error::Result;

const MAX_TIPS: usize = 2000;
/// Chosen so that the list, including the tips, fits in a gRPC message of 4 MiB.
const MAX_TREES_AND_BLOBS: usize = 80_000;
/// The number of newest tips, and of most recently used shallow boundaries, whose entries are
/// listed.
const RECENT_TIP_COUNT: usize = 16;
const RECENT_BOUNDARY_COUNT: usize = 4;

const TREE_MODE: &str = "040000";
/// The file modes of a submodule commit and of a deleted path.
const MODES_WITHOUT_OBJECT: [&str; 2] = ["160000", "000000"];

/// The mode and the id of a tree or a blob.
type TreeEntry = (String, String);

impl Store {
    /// Returns ids of objects that this store contains together with all objects that they
    /// reference. Trees and blobs are listed only if one of `requested_tips` is not a stored tip.
    pub async fn list_known_objects(&self, requested_tips: &[String]) -> Result<Vec<String>> {
        let (root_store, is_shallow) = (self.without_boundary(), self.path() != self.root());
        let complete_tips = root_store.list_tips().await?;
        let mut known_objects = if is_shallow { self.list_tips().await? } else { Vec::new() };
        known_objects.extend(complete_tips.iter().cloned());
        if requested_tips.iter().all(|tip| known_objects.contains(tip)) {
            return Ok(known_objects);
        }
        let recent_tips = &complete_tips[..complete_tips.len().min(RECENT_TIP_COUNT)];
        let mut entries = root_store.list_changed_entries(recent_tips).await?;
        if is_shallow {
            let get_last_used_time =
                |store: &Store| store.path().join("refs/kept").metadata().ok()?.modified().ok();
            let boundaries = self.list_boundaries().into_iter();
            let boundaries =
                boundaries.filter_map(|store| Some((Reverse(get_last_used_time(&store)?), store)));
            for (_, store) in
                boundaries.sorted_by_key(|(time, _)| *time).take(RECENT_BOUNDARY_COUNT)
            {
                let commits =
                    store.git().run_with_lines(&["rev-list", "--all", "-1000"], [""; 0]).await?;
                entries.extend(store.list_all_entries(commits.first()).await);
                entries.extend(store.list_changed_entries(&commits).await?);
            }
            entries.extend(root_store.list_all_entries(complete_tips.first()).await);
        }
        entries.retain(|(mode, _)| !MODES_WITHOUT_OBJECT.contains(&mode.as_str()));
        // A tree implies all of its contents, so trees are sorted first.
        entries.sort_by_key(|(mode, _)| mode != TREE_MODE);
        known_objects
            .extend(entries.into_iter().map(|(_, id)| id).unique().take(MAX_TREES_AND_BLOBS));
        Ok(known_objects)
    }

    /// Returns the commits and tags that are stored with their complete history, newest first.
    async fn list_tips(&self) -> Result<Vec<String>> {
        let count_option = format!("--count={MAX_TIPS}");
        let arguments =
            ["for-each-ref", "--sort=-creatordate", &count_option, "--format=%(objectname)"];
        self.git().run_with_lines(&arguments, [""; 0]).await
    }

    /// Returns the trees and blobs that `commits` change relative to their parents.
    async fn list_changed_entries(&self, commits: &[String]) -> Result<Vec<TreeEntry>> {
        if commits.is_empty() {
            return Ok(Vec::new());
        }
        let arguments = ["diff-tree", "--stdin", "-r", "-t", "--root", "--no-commit-id"];
        let lines = self.git().run_with_lines(&arguments, commits).await?;
        let parse_entry = |line: &String| {
            let (_, mode, _, id) = line.strip_prefix(':')?.split(' ').next_tuple()?;
            Some((mode.to_owned(), id.to_owned()))
        };
        Ok(lines.iter().filter_map(parse_entry).collect())
    }

    /// Returns all trees and blobs of `tip`. The result is empty if `tip` has no tree, such as a
    /// tag of a blob.
    async fn list_all_entries(&self, tip: Option<&String>) -> Vec<TreeEntry> {
        let Some(tip) = tip else { return Vec::new() };
        let output = self.git().run(&["ls-tree", "-r", "-t", tip]).await.unwrap_or_default();
        let parse_entry = |line: &str| {
            let (mode, _, id) = line.split([' ', '\t']).next_tuple()?;
            Some((mode.to_owned(), id.to_owned()))
        };
        output.lines().filter_map(parse_entry).collect()
    }
}
