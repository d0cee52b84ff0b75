//! Masks secrets, including the encodings in which tools commonly print them.

use std::borrow::Cow;
use std::collections::HashSet;
use std::ops::Range;
use std::sync::LazyLock;

use aho_corasick::AhoCorasick;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use itertools::Itertools;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use regex::bytes::Regex;

const URL_STRICT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
/// The characters that JavaScript's `encodeURIComponent` escapes.
const URL_LENIENT: &AsciiSet =
    &URL_STRICT.remove(b'!').remove(b'*').remove(b'\'').remove(b'(').remove(b')');
/// The number of input bytes that `base64` encodes per output line.
const BASE64_LINE_BYTES: usize = 57;
/// The minimum length of a secret prefix that is masked. A shorter prefix is as likely to be the
/// end of an ordinary word.
const MIN_SECRET_PREFIX_BYTES: usize = 4;

static ANSI_ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\x1b(\[[0-?]*[ -/]*[@-~]|[ -/]+[0-~])").expect("the regex literal is valid")
});

/// Replaces registered secrets and their encodings with `***`.
#[derive(Default)]
pub struct Masker {
    patterns: HashSet<String>,
    /// Each searcher has more than twice as many patterns as the next, so adding a secret usually
    /// rebuilds only a small automaton.
    searchers: Vec<(Vec<String>, AhoCorasick)>,
    max_pattern_bytes: usize,
}

impl Masker {
    pub fn add_secrets<'a>(&mut self, secrets: impl IntoIterator<Item = &'a str>) {
        let parts =
            secrets.into_iter().flat_map(|secret| secret.split(['\r', '\n']).chain([secret]));
        let variants = parts
            .flat_map(|part| [part.trim(), part])
            .filter(|part| !part.trim().is_empty())
            .dedup()
            .flat_map(list_encodings);
        // Logs are masked line by line, and each line of a secret is a separate pattern, so
        // multi-line patterns are unnecessary.
        let variants =
            variants.filter(|variant| !variant.is_empty() && !variant.contains(['\r', '\n']));
        let mut patterns =
            variants.filter(|variant| self.patterns.insert(variant.clone())).collect_vec();
        if patterns.is_empty() {
            return;
        }
        self.max_pattern_bytes =
            patterns.iter().map(String::len).fold(self.max_pattern_bytes, usize::max);
        while let Some((smaller_patterns, _)) =
            self.searchers.pop_if(|(other_patterns, _)| other_patterns.len() <= 2 * patterns.len())
        {
            patterns.extend(smaller_patterns);
        }
        let searcher = AhoCorasick::new(&patterns).expect("secrets are limited in size and number");
        self.searchers.push((patterns, searcher));
    }

    /// Returns the sorted byte ranges of the secrets in `text`, with adjacent or overlapping ranges
    /// merged.
    fn find_secret_ranges(&self, text: &[u8]) -> Vec<Range<usize>> {
        let merge_ranges = |range: Range<usize>, next_range: Range<usize>| {
            if next_range.start <= range.end && range.start <= next_range.end {
                Ok(range.start.min(next_range.start)..range.end.max(next_range.end))
            } else {
                Err((range, next_range))
            }
        };
        let searchers = self
            .searchers
            .iter()
            .map(|(_, searcher)| searcher)
            .filter(|searcher| searcher.is_match(text));
        let matches = searchers
            .flat_map(|searcher| searcher.find_overlapping_iter(text))
            .map(|occurrence| occurrence.range());
        matches
            .coalesce(merge_ranges)
            .sorted_by_key(|range| range.start)
            .coalesce(merge_ranges)
            .collect()
    }

    /// Masks the secrets in `text`. If ANSI escape sequences split a secret, as `grep`'s colors do,
    /// they are removed from `text`.
    pub fn mask<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        let masked_text = self.mask_bytes(text);
        if !self.searchers.is_empty()
            && let Cow::Owned(plain_text) = ANSI_ESCAPE.replace_all(&masked_text, b"")
            && let Cow::Owned(plain_text) = self.mask_bytes(&plain_text)
        {
            return plain_text.into();
        }
        masked_text
    }

    fn mask_bytes<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        let ranges = self.find_secret_ranges(text);
        if ranges.is_empty() {
            return text.into();
        }
        let (mut masked_text, mut offset) = (Vec::with_capacity(text.len()), 0);
        for range in ranges {
            masked_text.extend_from_slice(&text[offset..range.start]);
            masked_text.extend_from_slice(b"***");
            offset = range.end;
        }
        masked_text.extend_from_slice(&text[offset..]);
        masked_text.into()
    }

    pub fn mask_text(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.mask(text.as_bytes())).into_owned()
    }

    /// Masks `text`, which may have been truncated inside a secret.
    pub fn mask_excerpt(&self, text: &str) -> String {
        let masked_text = self.mask_text(text);
        let trimmed_text = masked_text.trim_end_matches(['…', char::REPLACEMENT_CHARACTER]);
        let start_offsets = trimmed_text.len().saturating_sub(self.max_pattern_bytes)
            ..=trimmed_text.len().saturating_sub(MIN_SECRET_PREFIX_BYTES);
        let mut splits = start_offsets.filter_map(|start| trimmed_text.split_at_checked(start));
        match splits.find(|(_, tail)| {
            tail.len() >= MIN_SECRET_PREFIX_BYTES
                && self.patterns.iter().any(|variant| variant.starts_with(tail))
        }) {
            Some((prefix, _)) => format!("{prefix}***…"),
            None => masked_text,
        }
    }

    /// Removes and returns, masked, the longest prefix of the incomplete `line` that later bytes
    /// cannot turn into a secret.
    pub fn drain_stable_prefix(&self, line: &mut Vec<u8>) -> Vec<u8> {
        let limit = line.len().saturating_sub(self.max_pattern_bytes);
        let ranges = self.find_secret_ranges(line);
        let split_offset =
            match ranges.iter().find(|range| range.start < limit && limit < range.end) {
                // The line is one contiguous range of secrets. The retained suffix must start at
                // the beginning of a secret.
                Some(secret_range) if secret_range.start == 0 => {
                    let start_offsets = self
                        .searchers
                        .iter()
                        .flat_map(|(_, searcher)| searcher.find_overlapping_iter(&line[..]));
                    let crossing_offsets = start_offsets
                        .filter(|occurrence| occurrence.end() > limit)
                        .map(|occurrence| occurrence.start());
                    line.drain(..crossing_offsets.min().unwrap_or(0).min(limit));
                    return Vec::new();
                }
                Some(secret_range) => secret_range.start,
                None => limit,
            };
        let rest = line.split_off(split_offset);
        self.mask(&std::mem::replace(line, rest)).into_owned()
    }
}

fn list_encodings(secret: &str) -> Vec<String> {
    let json = serde_json::Value::from(secret).to_string();
    let entities =
        [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&quot;"), ("'", "&apos;")];
    let mut variants = vec![
        secret.to_owned(),
        // With collapsed whitespace, as in the messages of failure causes and tests.
        secret.split([' ', '\t']).filter(|word| !word.is_empty()).join(" "),
        json[1..json.len() - 1].to_owned(),
        secret.replace('"', "\\\""),
        secret.replace('\'', "''"),
        secret.replace('\'', r"'\''"),
        utf8_percent_encode(secret, URL_STRICT).to_string(),
        utf8_percent_encode(secret, URL_LENIENT).to_string(),
        entities
            .iter()
            .fold(secret.to_owned(), |text, (character, entity)| text.replace(character, entity)),
    ];
    let unquoted_secret = secret.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    variants.extend(unquoted_secret.filter(|content| content.len() > 6).map(str::to_owned));
    // Inside longer base64 text, the secret may start at any of three byte offsets and may be
    // followed by more data.
    for bytes in (0..3).filter_map(|shift| secret.as_bytes().get(shift..)) {
        variants.push(BASE64_STANDARD.encode(bytes));
        let complete_groups = bytes[..bytes.len() / 3 * 3].chunks(BASE64_LINE_BYTES);
        variants.extend(
            complete_groups
                .filter(|groups| groups.len() >= 6)
                .map(|groups| BASE64_STANDARD.encode(groups)),
        );
    }
    variants
}
