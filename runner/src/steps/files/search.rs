//! Matches path patterns with the rules of `@actions/glob`.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use globset::{GlobBuilder, GlobMatcher};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use walkdir::{DirEntry, WalkDir};

use crate::workspace::{Workspace, normalize_path};

/// A list of glob patterns and the options for matching them against the file system.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Search {
    /// One pattern per line. `!` excludes, `#` starts a comment, and a directory matches all of its
    /// descendants.
    pub patterns: String,
    pub base: PathBuf,
    pub should_follow_links: bool,
    pub should_skip_hidden: bool,
    /// If true, the results also include directories and symlinks, not only paths that resolve to
    /// regular files.
    pub should_include_non_files: bool,
}

/// The number of matching files, and the file name of the first match.
#[derive(Serialize, Deserialize)]
pub struct MatchSummary {
    pub count: usize,
    pub first_name: String,
}

struct Pattern {
    /// The path before the first segment that contains a wildcard.
    literal_prefix: PathBuf,
    /// One matcher per remaining segment; `None` represents `**`.
    segments: Vec<Option<GlobMatcher>>,
    is_directory_only: bool,
    is_exclusion: bool,
}

pub fn expand_home(path: &str) -> PathBuf {
    match path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/')) {
        Some(rest) => std::env::home_dir().unwrap_or_default().join(rest.trim_start_matches('/')),
        None => path.into(),
    }
}

impl Pattern {
    fn parse(line: &str, base: &Path) -> Result<Self> {
        let text = line.trim_start_matches('!');
        let is_exclusion = (line.len() - text.len()) % 2 == 1;
        let segments = text.trim().split('/').collect_vec();
        let has_wildcard = |segment: &&str| {
            segment.contains(['*', '?']) || (segment.contains('[') && segment.contains(']'))
        };
        let (literal_segments, glob_segments) =
            segments.split_at(segments.iter().position(has_wildcard).unwrap_or(segments.len()));
        let compile_segment = |segment: &&str| {
            // `@actions/glob` treats braces as literal characters.
            let glob = GlobBuilder::new(&segment.replace('{', "[{]").replace('}', "[}]"))
                .allow_unclosed_class(true)
                .build();
            Ok((*segment != "**").then_some(
                glob.with_context(|| format!("the pattern '{line}' is invalid"))?.compile_matcher(),
            ))
        };
        Ok(Self {
            literal_prefix: normalize_path(&base.join(expand_home(
                &literal_segments.iter().map(|segment| format!("{segment}/")).join(""),
            ))),
            segments: glob_segments
                .iter()
                .filter(|segment| !matches!(**segment, "" | "."))
                .map(compile_segment)
                .collect::<Result<_>>()?,
            is_directory_only: text.ends_with('/'),
            is_exclusion,
        })
    }

    /// Returns `(matches, can_match_descendant)`: whether the pattern matches `path` or one of its
    /// ancestors, and whether it could match a descendant of `path`.
    fn match_path(&self, path: &Path, is_directory: bool) -> (bool, bool) {
        let Ok(rest) = path.strip_prefix(&self.literal_prefix) else {
            return (false, self.literal_prefix.starts_with(path));
        };
        // A state is a possible number of consumed segments. `states` is sorted in ascending order.
        let skip_globstars = |states: Vec<usize>| {
            let list_reachable_states = |state: usize| {
                state
                    ..=state
                        + self.segments[state..]
                            .iter()
                            .take_while(|segment| segment.is_none())
                            .count()
            };
            states.into_iter().flat_map(list_reachable_states).sorted().dedup().collect_vec()
        };
        let mut states = skip_globstars(vec![0]);
        for name in rest {
            if states.last() == Some(&self.segments.len()) {
                return (true, true);
            }
            let advance_state = |&state: &usize| match &self.segments[state] {
                Some(glob) => glob.is_match(name).then_some(state + 1),
                None => Some(state),
            };
            states = skip_globstars(states.iter().filter_map(advance_state).collect());
        }
        (
            states.last() == Some(&self.segments.len())
                && (is_directory || !self.is_directory_only),
            !states.is_empty(),
        )
    }
}

impl Search {
    /// Creates a search for the helper, with `patterns` relative to `GITHUB_WORKSPACE`.
    pub fn new(patterns: String, workspace: &Workspace) -> Self {
        Self { patterns, base: workspace.get_repository_path().step_path.into(), ..Self::default() }
    }

    fn parse_patterns(&self) -> Result<Vec<Pattern>> {
        let lines = self
            .patterns
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty() && !line.starts_with('#'));
        lines.map(|line| Pattern::parse(line, &self.base)).collect()
    }

    /// Returns the literal prefixes of the including patterns. Every result equals one of them or
    /// is a descendant of one.
    pub(super) fn list_literal_prefixes(&self) -> Result<Vec<PathBuf>> {
        Ok(self
            .parse_patterns()?
            .into_iter()
            .filter(|pattern| !pattern.is_exclusion)
            .map(|pattern| pattern.literal_prefix)
            .unique()
            .collect())
    }

    /// Returns the root directory that result names are relative to, and the matching paths sorted
    /// by name.
    pub fn find_matches(&self) -> Result<(PathBuf, Vec<PathBuf>)> {
        let (patterns, literal_prefixes) = (self.parse_patterns()?, self.list_literal_prefixes()?);
        let roots = literal_prefixes
            .iter()
            .filter(|prefix| {
                !literal_prefixes
                    .iter()
                    .any(|other_path| other_path != *prefix && prefix.starts_with(other_path))
            })
            .collect_vec();

        let mut matches = Vec::new();
        for root in &roots {
            let should_visit = |entry: &DirEntry| {
                let is_hidden = self.should_skip_hidden
                    && entry.file_name().as_bytes().starts_with(b".")
                    && entry.path() != self.base;
                !is_hidden
                    && patterns.iter().any(|pattern| {
                        !pattern.is_exclusion && pattern.match_path(entry.path(), true).1
                    })
            };
            let walker = WalkDir::new(root)
                .follow_links(self.should_follow_links)
                .follow_root_links(self.should_follow_links)
                .sort_by_file_name();
            for entry in walker.into_iter().filter_entry(should_visit) {
                let entry = match entry {
                    // Skip broken symlinks, symlink cycles and missing paths.
                    Err(error) if error.io_error().is_none_or(is_missing) => continue,
                    entry => entry?,
                };
                let last_matching_pattern = patterns.iter().rfind(|pattern| {
                    pattern.match_path(entry.path(), entry.file_type().is_dir()).0
                });
                if last_matching_pattern.is_some_and(|pattern| !pattern.is_exclusion)
                    && (self.should_include_non_files || entry.path().is_file())
                {
                    matches.push(entry.into_path());
                }
            }
        }
        let is_root = |directory: &&Path| {
            roots.iter().all(|root| root.starts_with(directory))
                && matches.first().is_none_or(|first_match| first_match != directory)
        };
        let root = roots.first().and_then(|first_root| first_root.ancestors().find(is_root));
        Ok((root.unwrap_or(&self.base).to_owned(), matches))
    }

    pub fn count_matches(&self) -> Result<MatchSummary> {
        let (_, matches) = self.find_matches()?;
        let first_name = matches
            .first()
            .and_then(|path| path.file_name())
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        Ok(MatchSummary { count: matches.len(), first_name })
    }
}

fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
        || error.raw_os_error() == Some(rustix::io::Errno::LOOP.raw_os_error())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_match_names(patterns: &str) -> String {
        let directory = tempfile::Builder::new().prefix("base[1]").tempdir().unwrap();
        for file in
            ["a.whl", "dist/b.whl", "dist/deep/c.whl", "dist/deep/c.log", "dist/.hidden", "{x}"]
        {
            let path = directory.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, "").unwrap();
        }
        std::os::unix::fs::symlink("..", directory.path().join("dist/loop")).unwrap();
        std::os::unix::fs::symlink("missing", directory.path().join("dist/broken")).unwrap();
        let search = Search {
            patterns: patterns.into(),
            base: directory.path().into(),
            should_skip_hidden: true,
            ..Search::default()
        };
        let (root, matches) = search.find_matches().unwrap();
        matches.iter().map(|path| path.strip_prefix(&root).unwrap().display()).join(" ")
    }

    #[test]
    fn result_names_are_relative_to_literal_prefix() {
        assert_eq!(list_match_names("dist/deep/c.whl"), "c.whl");
        assert_eq!(list_match_names("./dist/"), "b.whl deep/c.log deep/c.whl");
        assert_eq!(list_match_names("*.whl"), "a.whl");
        assert_eq!(list_match_names("d*/*.whl"), "dist/b.whl");
        assert_eq!(list_match_names("**/*.whl"), "a.whl dist/b.whl dist/deep/c.whl");
        assert_eq!(
            list_match_names("dist/deep/*.log\r\n\n# a comment\na.whl"),
            "dist/deep/c.log a.whl"
        );
        assert_eq!(list_match_names("{x}*"), "{x}");
    }

    #[test]
    fn last_matching_pattern_takes_precedence() {
        assert_eq!(list_match_names("dist\n!**/*.log"), "b.whl deep/c.whl");
        assert_eq!(list_match_names("dist\n!dist/deep\ndist/deep/c.log"), "b.whl deep/c.log");
        assert_eq!(list_match_names("absent\n!dist"), "");
    }
}
