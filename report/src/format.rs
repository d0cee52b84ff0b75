//! Text formatting of refs, times and sizes, shared by all front ends.

use chrono::{DateTime, SecondsFormat, SubsecRound, TimeDelta, Utc};

/// Returns the short name of `git_ref`, such as `main` for `refs/heads/main`.
pub fn shorten_ref(git_ref: &str) -> &str {
    git_ref.splitn(3, '/').last().unwrap_or(git_ref)
}

/// Formats `time` as RFC 3339 with millisecond precision.
pub fn format_timestamp(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Millis, true)
}

/// Formats the Unix milliseconds of a message like [`format_timestamp`].
pub fn format_timestamp_ms(milliseconds: i64) -> String {
    format_timestamp(gridci_proto::decode_timestamp(milliseconds))
}

/// Parses an RFC 3339 time, truncated to the millisecond precision of stored times.
pub fn parse_timestamp(text: &str) -> Option<DateTime<Utc>> {
    text.parse().ok().map(|time: DateTime<Utc>| time.trunc_subsecs(3))
}

/// Formats a duration as GitHub does (`16m 58s`), with more precision below ten seconds.
pub fn format_duration(duration: TimeDelta) -> String {
    format_duration_ms(duration.num_milliseconds())
}

/// Formats the milliseconds of a message like [`format_duration`].
pub fn format_duration_ms(milliseconds: i64) -> String {
    let seconds = milliseconds.saturating_add(500) / 1000;
    match (seconds / 3600, seconds / 60 % 60, seconds % 60) {
        _ if milliseconds < 1000 => format!("{milliseconds}ms"),
        _ if milliseconds < 9950 && milliseconds % 1000 != 0 => {
            format!("{:.1}s", milliseconds as f64 / 1000.0)
        }
        (0, 0, seconds) => format!("{seconds}s"),
        (0, minutes, seconds) => format!("{minutes}m {seconds}s"),
        (hours, minutes, seconds) => format!("{hours}h {minutes}m {seconds}s"),
    }
}

pub fn format_size(bytes: u64) -> String {
    let power = bytes.max(1).ilog(1000).min(4);
    match ["B", "kB", "MB", "GB", "TB"][power as usize] {
        "B" => format!("{bytes} B"),
        unit => format!("{:.1} {unit}", bytes as f64 / 1000_f64.powi(power as i32)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_duration_matches_github() {
        let formatted_durations =
            [12, 1_250, 9_990, 59_600, 1_018_000, 79_807_000].map(format_duration_ms);
        assert_eq!(formatted_durations, ["12ms", "1.2s", "10s", "1m 0s", "16m 58s", "22h 10m 7s"]);
    }

    #[test]
    fn format_duration_accepts_saturated_duration() {
        assert_eq!(format_duration(TimeDelta::MAX), "2562047788015h 12m 55s");
    }

    #[test]
    fn format_size_uses_largest_unit() {
        assert_eq!(
            [0, 999, 1_500, 2_000_000_000].map(format_size),
            ["0 B", "999 B", "1.5 kB", "2.0 GB"]
        );
    }
}
