//! Truncates messages and normalizes them for comparison between runs.

use itertools::Itertools;

pub const MAX_MESSAGE_BYTES: usize = 1000;

/// Converts the start of `bytes` to a single line of printable text.
pub fn to_printable_line(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(2 * MAX_MESSAGE_BYTES)]);
    let is_separator = |c: char| c == ' ' || c.is_control();
    let mut words = String::with_capacity(text.len());
    for word in text.split(is_separator).filter(|word| !word.is_empty()) {
        append_with_space(&mut words, word);
    }
    truncate_with_ellipsis(&mut words, MAX_MESSAGE_BYTES);
    words
}

/// Appends `suffix` to `text`, separated by a space.
pub fn append_with_space(text: &mut String, suffix: &str) {
    if !text.is_empty() {
        text.push(' ');
    }
    text.push_str(suffix);
}

pub fn truncate_with_ellipsis(text: &mut String, max_bytes: usize) {
    if text.len() > max_bytes {
        text.truncate(text.floor_char_boundary(max_bytes.saturating_sub('…'.len_utf8())));
        text.push('…');
    }
}

pub fn get_file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Parses the decimal number at the start of `bytes`. Returns it and the remaining bytes.
pub fn parse_leading_number(bytes: &[u8]) -> Option<(u32, &[u8])> {
    let (digits, rest) = bytes.split_at(bytes.iter().take_while(|b| b.is_ascii_digit()).count());
    let push_digit =
        |number: u32, digit: &u8| number.checked_mul(10)?.checked_add((digit - b'0').into());
    digits.first().and(digits.iter().try_fold(0, push_digit)).map(|number| (number, rest))
}

/// Computes the FNV-1a hash of `parts`. Keys are persisted, so the hash must be stable across Rust
/// releases, which the standard hasher is not.
pub fn hash_parts(parts: &[&[u8]]) -> u64 {
    let bytes = parts.iter().flat_map(|part| part.iter().chain(&[0xff]));
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

/// Returns the words of `message` without directories, numbers, addresses, temporary file names and
/// punctuation. Identifiers keep their digits, so `sm_90` differs from `sm_80`.
pub fn normalize_message(message: &str) -> String {
    message
        .split(|c: char| c.is_whitespace() || "'\"`‘’()[]<>,;=".contains(c))
        .map(get_file_name)
        .flat_map(|name| name.split(|c: char| !c.is_alphanumeric() && c != '_'))
        .filter(|word| !word.is_empty() && !is_volatile_word(word))
        .join(" ")
}

fn is_volatile_word(word: &str) -> bool {
    let has_numbered_prefix = |prefix| {
        word.strip_prefix(prefix)
            .is_some_and(|suffix| parse_leading_number(suffix.as_bytes()).is_some())
    };
    let is_hash = word.len() >= 6
        && word.bytes().all(|b| b.is_ascii_hexdigit())
        && word.bytes().any(|b| b.is_ascii_digit());
    // The temporary file name patterns of gcc, nvcc and Python.
    let is_temporary =
        (word.len() == 8 && word.starts_with("cc")) || (word.len() >= 9 && word.starts_with("tmp"));
    word.starts_with(|c: char| c.is_ascii_digit())
        || is_hash
        || is_temporary
        || ["rank", "gw", "cp", "py", "python"].into_iter().any(has_numbered_prefix)
        || ["bytes", "KiB", "MiB", "GiB"].contains(&word)
}

/// Returns the first GPU target name in `message`.
pub fn find_gpu_target(message: &str) -> Option<&str> {
    message.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').find(|word| {
        let mut models =
            ["gfx", "sm_", "compute_"].into_iter().filter_map(|prefix| word.strip_prefix(prefix));
        models.any(|model| parse_leading_number(model.as_bytes()).is_some())
    })
}
