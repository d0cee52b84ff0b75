//! Helpers that embed untrusted text in GitHub Markdown.

/// Escapes Markdown and HTML syntax in `text`, and replaces control characters with spaces.
pub fn escape_markdown(text: &str) -> String {
    let mut escaped_text = String::new();
    for character in text.chars() {
        if "\\`*_[]<>|#!&~$@".contains(character) {
            escaped_text.push('\\');
        }
        escaped_text.push(if character.is_control() { ' ' } else { character });
    }
    escaped_text
}

pub fn format_code_block(text: &str) -> String {
    let max_backticks = text.split(|character| character != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(max_backticks.max(2) + 1);
    format!("{fence}\n{text}\n{fence}\n")
}

/// Truncates `text` to at most `max_bytes` bytes, including a trailing `...`.
pub fn truncate_text(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        text.to_owned()
    } else {
        format!("{}...", &text[..text.floor_char_boundary(max_bytes - 3)])
    }
}
