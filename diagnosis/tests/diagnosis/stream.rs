//! Tests that chunking and line prefixes do not affect the result, and that size limits hold for
//! any log.

use gridci_diagnosis::Reader;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::{diagnose_log, format_cause, format_root_cause};

/// Generates logs from complete and truncated fixture lines, mixed with arbitrary bytes.
fn generate_logs() -> impl Strategy<Value = Vec<u8>> {
    let cases = concat!(include_str!("formats.txt"), include_str!("root_cause.txt"));
    let line = select(
        cases.split_inclusive('\n').map(|line| line.as_bytes().to_vec()).collect::<Vec<_>>(),
    );
    let markers =
        ["\r", "\r\n", "\x1b[1m", "\x1b]", "\x1b", "::group::é\n", "a.c:1: warning: é\n", "7: "];
    let fragment = prop_oneof![
        40 => line.clone(),
        10 => (line, 0..60usize).prop_map(|(line, length)| line.into_iter().take(length).collect()),
        10 => select(markers.to_vec()).prop_map(|marker| marker.as_bytes().to_vec()),
        10 => prop::collection::vec(any::<u8>(), 0..6),
        1 => (16_300..16_400usize).prop_map(|length| vec![b'x'; length]),
    ];
    prop::collection::vec(fragment, 0..60).prop_map(|fragments| fragments.concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn result_is_independent_of_chunking(log in generate_logs(), sizes in prop::collection::vec(1..200usize, 1..6)) {
        let (mut reader, mut rest) = (Reader::default(), log.as_slice());
        for size in sizes.iter().cycle() {
            let Some(chunk) = rest.split_off(..rest.len().min(*size)).filter(|c| !c.is_empty()) else { break };
            reader.process_chunk(chunk, 0);
        }
        let expected = diagnose_log(&log);
        prop_assert!(expected.causes.iter().all(|cause| cause.message.len() <= 1000));
        prop_assert_eq!(reader.finish(0), expected);
    }
}

#[test]
fn line_prefixes_and_escapes_are_stripped() {
    for prefix in [
        "\u{feff}2030-01-02T03:04:05.1234567Z ",
        "build\tRun make\t2030-01-02T03:04:05.1234567Z ##[error]",
        "\x1b[1m\x1b]8;;https://example.org\x1b\\\x1b[K",
        "[ 5%] downloading\r",
        "12: [rank0]:   ",
        "#8 1.25 ",
        "[1,0]<stderr>:",
    ] {
        let log = format!("{prefix}nvlink error   : no 'f'\x1b[0m\r\n");
        assert_eq!(format_root_cause(&log), "link no 'f'", "{prefix:?}");
    }
}

#[test]
fn positions_count_line_feeds_and_raw_bytes() {
    let cause = &diagnose_log(b"\xff\xfe\r\n1%\r2%\r\n\na.c:1:1: error: bad \xff").causes[0];
    assert_eq!((cause.log_line, cause.offset), (4, 12));
    assert_eq!(format_cause(cause), "compile a.c:1: bad \u{fffd}");
}

#[test]
fn error_is_found_in_log_without_line_breaks() {
    let padding = "building ".repeat(5000);
    let root_cause = format_root_cause(&format!("{padding}a.c:3:1: error: no 'f' {padding}"));
    assert!(root_cause.starts_with("compile a.c:3: no 'f'"), "{root_cause}");
}

#[test]
fn large_log_keeps_first_error_and_exact_counts() {
    let lines =
        (0..1000).map(|n| format!("::group::g\na.c:1:1: error: e{n}\na.c:1:1: warning: w{n}\n"));
    let diagnosis = diagnose_log(lines.collect::<String>());
    assert_eq!((diagnosis.causes.len(), &*diagnosis.causes[0].message), (20, "e0"));
    assert_eq!((diagnosis.warning_count, diagnosis.distinct_warnings.len()), (1000, 500));
    assert_eq!((diagnosis.has_omitted_warnings, diagnosis.phases.len()), (true, 200));
}
