//! The event filters in `on`, which determine whether an event triggers the workflow.

use std::sync::OnceLock;

use regex::RegexSet;
use serde::Deserialize;

use crate::template::Template;

/// The attributes of an event that filters are matched against.
#[derive(Clone, Copy, Default)]
pub struct EventAttributes<'a> {
    pub event: &'a str,
    pub action: Option<&'a str>,
    /// The branch; for a pull request, its base branch.
    pub branch: Option<&'a str>,
    pub tag: Option<&'a str>,
    /// `None` if the changed files are unknown, which passes every path filter.
    pub changed_files: Option<&'a [String]>,
    /// For `workflow_run`, the name of the triggering workflow.
    pub workflow: Option<&'a str>,
}

/// The reason that an event does not trigger a workflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mismatch {
    /// The workflow has no trigger for this event or activity type.
    Event,
    Ref,
    Paths,
}

/// GitHub's glob patterns for branches, tags and paths. The last matching pattern determines the
/// result.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Vec<String>")]
pub struct Patterns {
    sources: Vec<String>,
    /// Compiled on first use, because most users of a parsed workflow never match patterns.
    regex_set: OnceLock<Option<RegexSet>>,
}

impl From<Vec<String>> for Patterns {
    fn from(sources: Vec<String>) -> Self {
        Self { sources, regex_set: OnceLock::new() }
    }
}

impl Patterns {
    pub fn matches(&self, text: &str) -> bool {
        let compile_patterns = || {
            let regexes = self
                .sources
                .iter()
                .map(|pattern| convert_glob_to_regex(pattern.strip_prefix('!').unwrap_or(pattern)));
            RegexSet::new(regexes).ok()
        };
        let last_match_index = self
            .regex_set
            .get_or_init(compile_patterns)
            .as_ref()
            .and_then(|set| set.matches(text).into_iter().next_back());
        last_match_index.is_some_and(|index| !self.sources[index].starts_with('!'))
    }
}

/// Converts the glob `pattern` to a regex. `*` does not match `/` and `**` does; `?` and `+`
/// quantify the preceding character.
fn convert_glob_to_regex(pattern: &str) -> String {
    let (mut regex, mut rest, mut can_repeat) = (String::from("(?s)^"), pattern, false);
    let escape_char = |c: char| regex::escape(c.encode_utf8(&mut [0; 4]));
    while let Some(first_char) = rest.chars().next() {
        let remainder = &rest[first_char.len_utf8()..];
        let is_class = |class_body: &str| {
            let is_ordered = class_body
                .as_bytes()
                .windows(3)
                .all(|window| window[1] != b'-' || window[0] <= window[2]);
            !class_body.is_empty()
                && !class_body.contains("--")
                && is_ordered
                && class_body.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let class = remainder
            .split_once(']')
            .filter(|(class_body, _)| first_char == '[' && is_class(class_body));
        let fragment;
        (fragment, rest, can_repeat) = match (first_char, class, remainder.chars().next()) {
            ('*', ..) if remainder.starts_with("*/") => ("(?:.*/)?".into(), &remainder[2..], false),
            ('*', _, Some('*')) => (".*".into(), &remainder[1..], false),
            ('*', ..) => ("[^/]*".into(), remainder, false),
            ('?' | '+', ..) if can_repeat => (first_char.to_string(), remainder, false),
            (_, Some((class_body, remainder)), _) => (format!("[{class_body}]"), remainder, true),
            ('\\', _, Some(next_char)) => {
                (escape_char(next_char), &remainder[next_char.len_utf8()..], true)
            }
            _ => (escape_char(first_char), remainder, true),
        };
        regex += &fragment;
    }
    regex + "$"
}

/// An allowlist of patterns, or a denylist for an `-ignore` key.
#[derive(Debug)]
struct PatternFilter {
    patterns: Patterns,
    is_denylist: bool,
}

#[derive(Debug)]
pub(super) struct Filter {
    types: Vec<String>,
    workflows: Option<PatternFilter>,
    branches: Option<PatternFilter>,
    tags: Option<PatternFilter>,
    paths: Option<PatternFilter>,
    /// Whether a key and its `-ignore` counterpart are both present.
    is_contradictory: bool,
}

impl Filter {
    pub fn read(event: &str, settings: &Template) -> Self {
        let read_list = |key: &str| -> Vec<String> {
            settings
                .get(key)
                .into_iter()
                .flat_map(Template::items)
                .map(|item| item.to_value().to_string())
                .collect()
        };
        let iter_pattern_lists = |key: &str| {
            [(read_list(key), false), (read_list(&format!("{key}-ignore")), true)]
                .into_iter()
                .filter(|(list, _)| !list.is_empty())
        };
        let read_filter = |key, events: &[&str]| {
            let (list, is_denylist) =
                iter_pattern_lists(key).next().filter(|_| events.contains(&event))?;
            Some(PatternFilter { patterns: list.into(), is_denylist })
        };
        let mut types = read_list("types");
        if types.is_empty() && matches!(event, "pull_request" | "pull_request_target") {
            types = ["opened", "synchronize", "reopened"].map(str::to_owned).into();
        }
        Self {
            types,
            workflows: read_filter("workflows", &["workflow_run"]),
            branches: read_filter(
                "branches",
                &["push", "pull_request", "pull_request_target", "merge_group", "workflow_run"],
            ),
            tags: read_filter("tags", &["push"]),
            paths: read_filter("paths", &["push", "pull_request", "pull_request_target"]),
            is_contradictory: ["branches", "tags", "paths"]
                .into_iter()
                .any(|key| iter_pattern_lists(key).count() == 2),
        }
    }

    pub fn has_paths(&self) -> bool {
        self.paths.is_some()
    }

    pub fn match_event(&self, attributes: &EventAttributes) -> Result<(), Mismatch> {
        let passes_filter = |pattern_filter: &Option<PatternFilter>, text: &str| {
            pattern_filter.as_ref().is_none_or(|pattern_filter| {
                pattern_filter.patterns.matches(text) != pattern_filter.is_denylist
            })
        };
        let matches_type =
            |action: &str| self.types.is_empty() || self.types.iter().any(|kind| kind == action);
        let matches_workflow =
            |name| self.workflows.is_some() && passes_filter(&self.workflows, name);
        if self.is_contradictory
            || !attributes.action.is_none_or(matches_type)
            || !attributes.workflow.is_none_or(matches_workflow)
        {
            return Err(Mismatch::Event);
        }
        // A filter on only branches rejects all tags, and vice versa.
        let accepts_ref = |same_kind_filter: &Option<PatternFilter>,
                           other_kind_filter: &Option<PatternFilter>,
                           name| {
            passes_filter(same_kind_filter, name)
                && (same_kind_filter.is_some() || other_kind_filter.is_none())
        };
        let (matches_ref, files) = match (attributes.tag, attributes.branch) {
            (Some(tag), _) => (accepts_ref(&self.tags, &self.branches, tag), None),
            (None, branch) => (
                branch.is_none_or(|branch| accepts_ref(&self.branches, &self.tags, branch)),
                attributes.changed_files,
            ),
        };
        if !matches_ref {
            Err(Mismatch::Ref)
        } else if files
            .filter(|_| self.has_paths())
            .is_some_and(|files| !files.iter().any(|file| passes_filter(&self.paths, file)))
        {
            Err(Mismatch::Paths)
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Workflow;

    #[test]
    fn pattern_matching_follows_github() {
        let cases = [
            ("feature/*", "feature/a", "feature/a/b"),
            ("feature/**", "feature/a/b", "feature"),
            ("**/README.md", "README.md", "a/NOT-README.md"),
            ("docs/**/*.md", "docs/a.md", "docs/a/b.txt"),
            ("**.js", "src/a/b.js", "ajs"),
            ("*.jsx?", "page.js", "page.jsxx"),
            ("v[12].[0-9]+.[0-9]+", "v1.10.1", "v3.0.0"),
            ("c\\+\\+/[x", "c++/[x", "cc/[x"),
            ("[z-a]", "[z-a]", "b"),
            ("** !docs/** docs/keep", "docs/keep", "docs/other"),
        ];
        for (patterns, matching_path, non_matching_path) in cases {
            let list = Patterns::from(Vec::from_iter(patterns.split(' ').map(str::to_owned)));
            assert!(list.matches(matching_path) && !list.matches(non_matching_path), "{patterns}");
        }
    }

    #[test]
    fn event_filters_report_expected_mismatch() {
        let find_mismatch = |trigger_yaml: &str, attributes| {
            let workflow =
                Workflow::parse(&format!("on: {trigger_yaml}\njobs: {{a: {{runs-on: x}}}}"))
                    .unwrap();
            workflow.triggers.match_event(&attributes).err()
        };
        let files = ["docs/a.md".to_owned(), "README".to_owned()];
        let push = EventAttributes {
            event: "push",
            branch: Some("main"),
            changed_files: Some(&files),
            ..EventAttributes::default()
        };
        let tag = EventAttributes { branch: None, tag: Some("v1"), ..push };
        let pull_request =
            |action| EventAttributes { event: "pull_request", action: Some(action), ..push };
        let run = EventAttributes {
            event: "workflow_run",
            action: Some("completed"),
            workflow: Some("CI"),
            ..push
        };
        let cases = [
            ("[push]", tag, None),
            ("pull_request", push, Some(Mismatch::Event)),
            ("{push: {branches: main}}", tag, Some(Mismatch::Ref)),
            ("{push: {tags-ignore: [rc*]}}", push, Some(Mismatch::Ref)),
            ("{push: {branches-ignore: ['m*']}}", push, Some(Mismatch::Ref)),
            ("{push: {paths: [src/**]}}", push, Some(Mismatch::Paths)),
            ("{push: {paths: [src/**]}}", tag, None),
            ("{push: {paths-ignore: [docs/**]}}", push, None),
            ("{push: {paths-ignore: [docs/**, README]}}", push, Some(Mismatch::Paths)),
            ("pull_request", pull_request("reopened"), None),
            ("pull_request", pull_request("labeled"), Some(Mismatch::Event)),
            ("{pull_request: {types: labeled}}", pull_request("labeled"), None),
            ("{workflow_run: {workflows: [CI], types: [completed]}}", run, None),
            ("{workflow_run: {workflows: [Docs]}}", run, Some(Mismatch::Event)),
        ];
        cases.into_iter().for_each(|(trigger_yaml, attributes, expected)| {
            assert_eq!(find_mismatch(trigger_yaml, attributes), expected, "{trigger_yaml}")
        });
    }
}
