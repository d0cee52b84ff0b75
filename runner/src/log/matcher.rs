//! Problem matchers, which convert log lines into annotations.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use fancy_regex::{Regex, RegexBuilder};
use gridci_lang::Value;
use gridci_proto::Annotation;

const FIELDS: [&str; 7] = ["file", "fromPath", "line", "column", "severity", "code", "message"];
const BACKTRACK_LIMIT: usize = 100_000;

type Fields = HashMap<&'static str, String>;

/// A problem matcher: a sequence of patterns that match consecutive lines.
pub struct Matcher {
    pub owner: String,
    defaults: Fields,
    patterns: Vec<Pattern>,
    /// Element `i` contains the fields that patterns `0..=i` captured on the immediately preceding
    /// lines.
    partial_matches: Vec<Option<Fields>>,
}

struct Pattern {
    regex: Regex,
    groups: Vec<(&'static str, usize)>,
    is_loop: bool,
}

impl Matcher {
    pub fn parse_all(json: &str) -> Result<Vec<Self>> {
        let file: Value = serde_json::from_str(json.trim_start_matches('\u{feff}'))?;
        file.get("problemMatcher").items().iter().map(Self::from_value).collect()
    }

    fn from_value(matcher: &Value) -> Result<Self> {
        let owner = matcher.get("owner").to_string();
        let parse_pattern = |pattern: &Value| {
            let source = pattern.get("regexp").to_text();
            let regex = RegexBuilder::new(&source).backtrack_limit(BACKTRACK_LIMIT).build();
            let groups = FIELDS.into_iter().filter(|field| !pattern.get(field).is_null());
            Ok(Pattern {
                regex: regex.with_context(|| format!("the pattern {source} is invalid"))?,
                groups: groups
                    .map(|field| (field, pattern.get(field).to_number() as usize))
                    .collect(),
                is_loop: pattern.get("loop").is_truthy(),
            })
        };
        let patterns =
            matcher.get("pattern").items().iter().map(parse_pattern).collect::<Result<Vec<_>>>()?;
        ensure!(!owner.is_empty(), "a matcher has no owner");
        let has_message = patterns
            .iter()
            .flat_map(|pattern| &pattern.groups)
            .any(|(field, _)| *field == "message");
        ensure!(patterns.is_empty() || has_message, "no pattern of '{owner}' has a message");
        let defaults =
            ["severity", "fromPath"].map(|field| (field, matcher.get(field).to_string())).into();
        Ok(Self { owner, defaults, partial_matches: vec![None; patterns.len()], patterns })
    }

    pub fn reset(&mut self) {
        self.partial_matches.fill(None);
    }

    /// Matches `line` against the patterns and returns the annotation that it completes, if any.
    pub fn match_line(&mut self, line: &str) -> Option<Annotation> {
        let last_index = self.patterns.len().checked_sub(1)?;
        for index in (0..=last_index).rev() {
            let previous_fields = if index == 0 {
                Some(&self.defaults)
            } else {
                self.partial_matches[index - 1].as_ref()
            };
            let captured_fields = previous_fields.and_then(|previous_fields| {
                self.patterns[index].capture_fields(previous_fields, line)
            });
            match captured_fields {
                Some(fields) if index == last_index => {
                    let prefix_fields = index
                        .checked_sub(1)
                        .and_then(|previous_index| self.partial_matches[previous_index].take());
                    self.reset();
                    if self.patterns[last_index].is_loop && last_index > 0 {
                        self.partial_matches[last_index - 1] = prefix_fields;
                    }
                    return build_annotation(&fields);
                }
                captured_fields => self.partial_matches[index] = captured_fields,
            }
        }
        None
    }
}

impl Pattern {
    fn capture_fields(&self, previous_fields: &Fields, line: &str) -> Option<Fields> {
        let captures = self.regex.captures(line).ok()??;
        let captured_fields = self
            .groups
            .iter()
            .filter_map(|&(field, group)| Some((field, captures.get(group)?.as_str().to_owned())));
        Some(
            previous_fields
                .clone()
                .into_iter()
                .chain(captured_fields.filter(|(_, text)| !text.is_empty()))
                .collect(),
        )
    }
}

fn build_annotation(fields: &Fields) -> Option<Annotation> {
    let get_field =
        |name| fields.get(name).map(String::as_str).filter(|text| !text.trim().is_empty());
    let level = get_field("severity").unwrap_or("error").to_lowercase();
    let base = get_field("fromPath")
        .and_then(|project| Path::new(project).parent())
        .unwrap_or(Path::new(""));
    matches!(&*level, "error" | "warning" | "notice").then_some(Annotation {
        level,
        message: get_field("message")?.to_owned(),
        title: get_field("code").map(str::to_owned),
        file: get_field("file").map(|file| base.join(file).to_string_lossy().into_owned()),
        line: get_field("line").and_then(|line| line.parse().ok()),
        column: get_field("column").and_then(|column| column.parse().ok()),
        ..Annotation::default()
    })
}

pub fn strip_colors(line: &str) -> Cow<'_, str> {
    static COLOR_ESCAPE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("\x1b\\[[0-9;]*[mK]").expect("the regex literal is valid"));
    if line.contains('\x1b') { COLOR_ESCAPE.replace_all(line, "") } else { line.into() }
}
