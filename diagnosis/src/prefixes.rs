//! Strips the escape sequences and prefixes that terminals, CI systems and launchers add to a
//! tool's output.

use memchr::{memchr, memchr2, memmem};

use crate::lines::Position;
use crate::text::parse_leading_number;

const ESCAPE: u8 = 0x1b;
const BELL: u8 = 0x07;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A log line after prefix removal.
pub struct Line<'a> {
    /// The text without escape sequences, prefixes and surrounding whitespace.
    pub text: &'a [u8],
    pub indent: usize,
    /// The test number with which `ctest --verbose` prefixes output lines.
    pub ctest_id: Option<u32>,
    /// Whether the line has the `##[error]` annotation prefix.
    pub has_error_annotation: bool,
    /// Whether GitHub or gridci echoes the line as part of the script that it is about to run.
    pub is_script: bool,
    pub position: Position,
}

impl<'a> Line<'a> {
    pub fn new(raw_line: &'a [u8], position: Position, scratch_buffer: &'a mut Vec<u8>) -> Self {
        let is_script = strip_timestamp(raw_line)
            .is_some_and(|rest| rest.starts_with(b" \x1b[36;1m"))
            || [&b"$ "[..], b"==> Run ", b"--> Run "]
                .iter()
                .any(|marker| raw_line.starts_with(marker));
        let text = match strip_job_and_step(raw_line) {
            // `gh` writes the escape character in caret notation (`^[`).
            Some(rest) if memchr(ESCAPE, rest).is_none() => {
                strip_escapes(rest, |text| memmem::find(text, b"^["), 2, scratch_buffer)
            }
            rest => strip_escapes(
                rest.unwrap_or(raw_line),
                |text| memchr(ESCAPE, text),
                1,
                scratch_buffer,
            ),
        };
        let mut text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
        let mut ctest_id = None;
        loop {
            if let Some(rest) = strip_timestamp(text).or_else(|| strip_launcher_prefix(text)) {
                text = rest;
            } else if let Some((number, [b':', rest @ ..])) = parse_leading_number(text)
                && matches!(rest, [] | [b' ', ..])
            {
                (ctest_id, text) = (Some(number), rest);
            } else {
                break;
            }
            text = text.strip_prefix(b" ").unwrap_or(text);
        }
        let annotation = text.strip_prefix(b"##[error]");
        let text = annotation.or_else(|| text.strip_prefix(b"##[warning]")).unwrap_or(text);
        let text = strip_group_bar(text).unwrap_or(text);
        let indent = text.len() - text.trim_ascii_start().len();
        Self {
            text: text.trim_ascii(),
            indent,
            ctest_id,
            has_error_annotation: annotation.is_some(),
            is_script,
            position,
        }
    }

    /// Returns true for source code that a compiler quotes, as in `12 | int x;`.
    pub fn is_quoted_source(&self) -> bool {
        let rest =
            parse_leading_number(self.text).map_or(self.text, |(_, rest)| rest.trim_ascii_start());
        matches!(rest, [b'|'] | [b'|', b' ', ..])
    }
}

/// Removes escape sequences. `find_escape` returns the index of the next escape character, which is
/// `escape_len` bytes long.
fn strip_escapes<'a>(
    mut raw_line: &'a [u8],
    find_escape: impl Fn(&[u8]) -> Option<usize>,
    escape_len: usize,
    scratch_buffer: &'a mut Vec<u8>,
) -> &'a [u8] {
    if find_escape(raw_line).is_none() {
        return raw_line;
    }
    scratch_buffer.clear();
    while let Some(start) = find_escape(raw_line) {
        scratch_buffer.extend_from_slice(&raw_line[..start]);
        let sequence = &raw_line[start + escape_len..];
        let last_index = match sequence {
            [b'[', rest @ ..] => rest.iter().position(|b| (b'@'..=b'~').contains(b)).map(|i| i + 1),
            // A window title, hyperlink or Buildkite timestamp, terminated by BEL or by another
            // escape sequence.
            [b']' | b'_', ..] => {
                memchr2(BELL, ESCAPE, sequence).map(|i| i - usize::from(sequence[i] == ESCAPE))
            }
            [b'(', ..] => Some(1),
            _ => Some(0),
        };
        raw_line =
            last_index.and_then(|last_index| sequence.get(last_index + 1..)).unwrap_or_default();
    }
    scratch_buffer.extend_from_slice(raw_line);
    scratch_buffer
}

/// Strips the vertical bar that Python prints beside exception groups and rattler-build prints
/// beside script output.
fn strip_group_bar(text: &[u8]) -> Option<&[u8]> {
    ["  | ", "    | ", " │ "].iter().find_map(|bar| text.strip_prefix(bar.as_bytes()))
}

/// Strips the tab-separated job and step names that `gh run view --log` prints before the
/// timestamp.
fn strip_job_and_step(text: &[u8]) -> Option<&[u8]> {
    let step = &text[memchr(b'\t', text)? + 1..];
    let rest = &step[memchr(b'\t', step)? + 1..];
    strip_timestamp(rest.strip_prefix(BYTE_ORDER_MARK).unwrap_or(rest)).and(Some(rest))
}

/// Strips a timestamp such as `2024-05-01T10:00:00.1234567Z`. Jenkins encloses it in brackets, and
/// pip's log omits the time zone.
fn strip_timestamp(text: &[u8]) -> Option<&[u8]> {
    let text = text.strip_prefix(b"[").unwrap_or(text);
    let [b'0'..=b'9', _, _, _, b'-', _, _, b'-', _, _, b'T', _, _, b':', rest @ ..] = text else {
        return None;
    };
    let length = rest.iter().take_while(|b| matches!(b, b'0'..=b':' | b'.' | b',')).count();
    let rest = rest[length..].strip_prefix(b"Z").unwrap_or(&rest[length..]);
    Some(rest.strip_prefix(b"]").unwrap_or(rest))
}

/// Strips a launcher prefix: torchrun's `[rank0]:`, mpirun's `[1,0]<stderr>:`, TeamCity's
/// `[10:00:00]`, Ray's and vLLM's `(Worker pid=7)`, or BuildKit's `#7 12.34`.
fn strip_launcher_prefix(text: &[u8]) -> Option<&[u8]> {
    match text {
        [b'[', b'r' | b'd', ..] => {
            let rank = text.strip_prefix(b"[rank").or_else(|| text.strip_prefix(b"[default"))?;
            parse_leading_number(rank)?.1.strip_prefix(b"]:")
        }
        [b'[', b'0'..=b'9', b',', ..] => {
            Some(&text[memmem::find(&text[..text.len().min(20)], b">:")? + 2..])
        }
        [b'[', b'0'..=b'2', _, b':', _, _, b':', _, _, b']', b'\t' | b' ', rest @ ..] => Some(rest),
        [b'(', rest @ ..] => {
            let name = &rest[..memchr(b')', rest)?];
            memmem::find(name, b" pid=").map(|_| &rest[name.len() + 1..])
        }
        [b'#', rest @ ..] => {
            let seconds = parse_leading_number(rest)?.1.strip_prefix(b" ")?;
            Some(parse_leading_number(parse_leading_number(seconds)?.1.strip_prefix(b".")?)?.1)
        }
        _ => None,
    }
}
