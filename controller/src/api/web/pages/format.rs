//! Formatting helpers for the templates. Most take a `Borrow`, because templates pass both values
//! and references.

use std::borrow::Borrow;

use chrono::TimeDelta;
use gridci_proto::{Run, decode_timestamp};
use gridci_report::format;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

pub fn encode_path(text: &str) -> String {
    const ENCODED_CHARACTERS: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');
    utf8_percent_encode(text, ENCODED_CHARACTERS).to_string()
}

/// Returns the percent-encoded path of the workflow of `run`, relative to `/workflows/` or
/// `/badges/`.
pub fn format_workflow_path(run: &Run) -> String {
    encode_path(&format!("{}/{}", run.repository, run.path))
}

/// Formats `duration`, or zero if it is negative.
pub fn format_duration(duration: impl Borrow<TimeDelta>) -> String {
    format_duration_ms(duration.borrow().num_milliseconds())
}

pub fn format_optional_duration(duration: impl Borrow<Option<TimeDelta>>) -> String {
    duration.borrow().map(format_duration).unwrap_or_default()
}

/// Like [`format_duration`], for a field of a message or of a serialized report.
pub fn format_duration_ms(milliseconds: impl Borrow<i64>) -> String {
    format::format_duration_ms((*milliseconds.borrow()).max(0))
}

pub fn format_optional_duration_ms(milliseconds: impl Borrow<Option<i64>>) -> String {
    milliseconds.borrow().map(format_duration_ms).unwrap_or_default()
}

/// Returns the `data-sort` value of a table cell with `duration`. A missing duration sorts first.
pub fn to_sort_key(duration: impl Borrow<Option<TimeDelta>>) -> i64 {
    duration.borrow().map_or(-1, |duration| duration.num_milliseconds())
}

pub fn format_timestamp_ms(unix_ms: impl Borrow<i64>) -> String {
    decode_timestamp(*unix_ms.borrow()).format("%Y-%m-%d %H:%M UTC").to_string()
}

/// Formats `fraction` as a signed percentage.
pub fn format_signed_percent(fraction: impl Borrow<f64>) -> String {
    match (fraction.borrow() * 100.0).round() as i64 {
        0 => "0%".into(),
        percentage => format!("{percentage:+}%").replace('-', "−"),
    }
}

/// Formats `value / total` as a CSS percentage.
pub fn format_css_percent(value: i64, total: i64) -> String {
    format!("{:.2}%", 100.0 * value.max(0) as f64 / total.max(1) as f64)
}

/// Abbreviates `commit` to 7 digits. Returns `""` for the null SHA of a run without a commit.
pub fn abbreviate_commit(commit: &str) -> &str {
    commit.get(..7).filter(|prefix| *prefix != "0000000").unwrap_or_default()
}

pub fn format_size(bytes: &u64) -> String {
    format::format_size(*bytes)
}
