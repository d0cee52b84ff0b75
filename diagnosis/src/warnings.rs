//! Counts warnings and collects the distinct ones.
//!
//! A build can print a warning on every third line, so they are parsed by hand: a regular
//! expression with capture groups is too slow.

use std::collections::HashMap;
use std::hash::BuildHasher;

use memchr::{memchr, memmem, memrchr};
use serde::{Deserialize, Serialize};

use crate::Key;
use crate::text::{parse_leading_number, to_printable_line, truncate_with_ellipsis};

const MAX_DISTINCT_WARNINGS: usize = 500;
const MAX_CACHE_ENTRIES: usize = 8 * MAX_DISTINCT_WARNINGS;
const MAX_MESSAGE_BYTES: usize = 300;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    /// A key that is independent of line numbers and of the checkout directory.
    pub key: Key,
    pub message: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub count: u64,
    pub log_line: u64,
}

#[derive(Default)]
pub struct WarningCollector {
    pub total_count: u64,
    pub distinct_warnings: Vec<Warning>,
    pub has_omitted_warnings: bool,
    /// Maps a hash of the raw file name and message to an index into `distinct_warnings`, which
    /// avoids recomputing the key.
    index_cache: HashMap<u64, usize>,
}

struct ParsedWarning<'a> {
    file: Option<&'a [u8]>,
    line: Option<u32>,
    message: &'a [u8],
}

impl WarningCollector {
    /// Records `text` and returns true if it is a warning. `keyword_offset` points into the
    /// severity keyword.
    pub fn process_line(&mut self, text: &[u8], keyword_offset: usize, log_line: u64) -> bool {
        let Some(parsed_warning) = parse_warning(text, keyword_offset) else { return false };
        self.total_count += 1;
        match self.get_or_insert(&parsed_warning, log_line) {
            Some(index) => self.distinct_warnings[index].count += 1,
            None => self.has_omitted_warnings = true,
        }
        true
    }

    fn get_or_insert(
        &mut self,
        parsed_warning: &ParsedWarning<'_>,
        log_line: u64,
    ) -> Option<usize> {
        let message_prefix =
            &parsed_warning.message[..parsed_warning.message.len().min(MAX_MESSAGE_BYTES + 1)];
        let cache_key = self.index_cache.hasher().hash_one((parsed_warning.file, message_prefix));
        if let Some(&index) = self.index_cache.get(&cache_key) {
            return Some(index);
        }
        if self.has_omitted_warnings || self.index_cache.len() == MAX_CACHE_ENTRIES {
            return None;
        }
        let (file, mut message) =
            (parsed_warning.file.map(to_printable_line), to_printable_line(message_prefix));
        truncate_with_ellipsis(&mut message, MAX_MESSAGE_BYTES);
        let key = Key::new("warning", file.as_deref(), &message);
        let existing_index = self.distinct_warnings.iter().position(|warning| warning.key == key);
        let index = existing_index.or(Some(self.distinct_warnings.len())
            .filter(|&next_index| next_index < MAX_DISTINCT_WARNINGS))?;
        if existing_index.is_none() {
            self.distinct_warnings.push(Warning {
                key,
                message,
                file,
                line: parsed_warning.line,
                count: 0,
                log_line,
            });
        }
        self.index_cache.insert(cache_key, index);
        Some(index)
    }
}

fn parse_warning(text: &[u8], keyword_offset: usize) -> Option<ParsedWarning<'_>> {
    if text.starts_with(b"CMake ") {
        return Some(parse_cmake(text));
    }
    let keyword_start =
        text[..keyword_offset].iter().rposition(|b| !b.is_ascii_alphabetic()).map_or(0, |i| i + 1);
    let (prefix, rest) = text.split_at(keyword_start);
    let (keyword, suffix) = rest.split_at(rest.iter().position(|b| !b.is_ascii_alphabetic())?);
    // Between the keyword and the colon, nvcc prints a number and ptxas prints spaces.
    let colon_index = memchr(b':', &suffix[..suffix.len().min(12)])?;
    if suffix[..colon_index].iter().any(u8::is_ascii_lowercase) {
        return None;
    }
    let message = suffix[colon_index + 1..].trim_ascii_start();
    let (file, line) = prefix.strip_suffix(b": ").map_or((None, None), parse_location);
    let is_warning = match keyword {
        b"warning" => {
            file.is_some()
                || [&b"nvcc "[..], b"ptxas ", b"nvlink "].contains(&prefix)
                || (prefix.is_empty() && !is_cargo_summary(message))
        }
        b"WARNING" => prefix.is_empty() || file.is_some_and(|file| is_in_document(prefix, file)),
        b"ERROR" | b"CRITICAL" => file.is_some_and(|file| is_in_document(prefix, file)),
        _ => keyword.ends_with(b"Warning") && line.is_some(),
    };
    is_warning.then_some(ParsedWarning { file, line, message })
}

/// Parses a line such as `CMake Warning (dev) at file:3 (command):`.
fn parse_cmake(text: &[u8]) -> ParsedWarning<'_> {
    let location = text.split(|&b| b == b' ').skip_while(|word| word != b"at").nth(1);
    let (file, line) = location.map_or((None, None), parse_location);
    ParsedWarning { file, line, message: text }
}

/// Parses the last word of `text` as `file`, `file:3`, `file:3:7` or `file(3)`.
fn parse_location(text: &[u8]) -> (Option<&[u8]>, Option<u32>) {
    let mut file = text.strip_suffix(b")").or_else(|| text.strip_suffix(b":")).unwrap_or(text);
    let mut line = None;
    while let Some(end) = file.iter().rposition(|b| !b.is_ascii_digit())
        && matches!(file[end], b':' | b'(' | b',')
    {
        line = parse_leading_number(&file[end + 1..]).map(|(number, _)| number).or(line);
        file = &file[..end];
    }
    (Some(&file[memrchr(b' ', file).map_or(0, |space| space + 1)..]), line)
}

/// Returns true if `file` is a Sphinx document location rather than a logger's source file.
fn is_in_document(prefix: &[u8], file: &[u8]) -> bool {
    let extensions = [".rst", ".md", ".txt", ".ipynb", ".inc", ".rest", "<unknown>"];
    extensions.iter().any(|extension| file.ends_with(extension.as_bytes()))
        || memmem::find(prefix, b"docstring of ").is_some()
}

/// Returns true for cargo's summary lines: `` `name` (lib) generated 3 warnings ``, "build failed,
/// waiting for other jobs" and "3 warnings emitted".
fn is_cargo_summary(message: &[u8]) -> bool {
    (message.starts_with(b"`") && memmem::find(message, b") generated ").is_some())
        || message.starts_with(b"build failed")
        || message.ends_with(b" emitted")
}
