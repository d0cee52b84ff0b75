//! Tests the parsing of each tool's message format.

use gridci_diagnosis::{Kind, Progress, Reader};
use serde_json::json;

use crate::{assert_cases, diagnose_log};

#[test]
fn tool_messages_yield_kind_location_and_text() {
    assert_cases(include_str!("formats.txt"));
}

#[test]
fn repeated_errors_are_counted_with_hipcc_target() {
    let log = "[1/2] hipcc\na.hip:3:1: error: no 'f'\na.hip:4:1: error: no 'f'\n\
               2 errors generated when compiling for gfx908.\n";
    let diagnosis = serde_json::to_value(diagnose_log(log)).unwrap();
    let cause = json!({"kind": "compile", "message": "no 'f'", "file": "a.hip", "line": 3,
                       "count": 2, "log_line": 2, "offset": 12, "gpu_target": "gfx908"});
    assert_eq!((&diagnosis["causes"], &diagnosis["warnings"]), (&json!([cause]), &json!(0)));
}

#[test]
fn suggestion_suffix_is_ignored_in_deduplication() {
    let diagnosis =
        diagnose_log("a.c:1:1: error: no 'f'; did you mean 'g'?\na.c:2:1: error: no 'f'\n");
    assert_eq!(diagnosis.causes.iter().map(|cause| cause.count).collect::<Vec<_>>(), [2]);
}

#[test]
fn kind_round_trips_through_string() {
    assert_eq!(Kind::GpuMemory.to_string().parse(), Ok(Kind::GpuMemory));
    assert!("gpu".parse::<Kind>().unwrap_err().to_string().contains("`gpu-fault`"));
}

#[test]
fn warning_count_excludes_summary_lines() {
    let diagnosis = diagnose_log(
        "a.c:1:2: warning: unused 'x'\na.c:9:2: warning: unused 'x'\n2 warnings generated.\n\
         k.cu(4): warning #177-D: unused\nCMake Warning at CMakeLists.txt:7 (message):\n\
         a.rst:5: CRITICAL: bad title\na.py:3: DeprecationWarning: old\nwarning: unused import\n\
         warning: `a` (lib) generated 1 warning\ncc -Wno-warning -c warning.c\n",
    );
    let locations: Vec<_> = diagnosis
        .distinct_warnings
        .iter()
        .map(|warning| (warning.file.as_deref(), warning.line, warning.count))
        .collect();
    assert_eq!(diagnosis.warning_count, 7);
    assert_eq!(
        locations,
        [
            (Some("a.c"), Some(1), 2),
            (Some("k.cu"), Some(4), 1),
            (Some("CMakeLists.txt"), Some(7), 1),
            (Some("a.rst"), Some(5), 1),
            (Some("a.py"), Some(3), 1),
            (None, None, 1),
        ]
    );
}

#[test]
fn moved_warning_is_not_new() {
    let base = diagnose_log("/w/1/a.c:1:2: warning: unused 'x'\n");
    let head =
        diagnose_log("/w/2/a.c:8:2: warning: unused 'x'\n/w/2/a.c:9:2: warning: unused 'y'\n");
    let new_warnings =
        head.find_new_warnings(base.distinct_warnings.iter().map(|warning| warning.key));
    assert_eq!(
        new_warnings.iter().map(|warning| &warning.message).collect::<Vec<_>>(),
        ["unused 'y'"]
    );
}

#[test]
fn progress_tracks_latest_tool() {
    let mut reader = Reader::default();
    for (line, completed, total) in [
        ("[3/40] Building a.o\n", 3, 40),
        ("[  7%] Building a.o\n", 7, 100),
        ("\x1b[2K\x1b[01mreading sources... \x1b[0m[ 12%] index\r", 12, 100),
        ("test_a.py ..s. [ 50%]\n", 50, 100),
        ("[gw1] [ 60%] PASSED test_a.py::test_a\n", 60, 100),
        ("[5/0] and [9/3] are no progress\n", 60, 100),
    ] {
        reader.process_chunk(line.as_bytes(), 0);
        assert_eq!(reader.progress(), Some(Progress { completed, total }), "{line}");
    }
    reader.end_step(true, 0);
    assert_eq!(reader.progress(), None);
}

#[test]
fn phases_record_start_and_end_times() {
    let mut reader = Reader::default();
    reader.start_step(0);
    reader.process_chunk(
        b"::group::emerge\n>>> Unpacking source...\n>>> Unpacking a.tar to /w\n",
        10,
    );
    reader.process_chunk(b">>> Source unpacked in /w\n>>> Compiling source in /w ...\n", 25);
    reader.end_step(false, 90);
    reader.start_step(90);
    reader.process_chunk(b"##[group]upload\n", 95);
    reader.process_chunk(b"##[endgroup]\n", 99);
    let phases = reader.finish(120).phases;
    let times: Vec<_> = phases
        .iter()
        .map(|phase| (&*phase.name, phase.step, phase.started_ms, phase.ended_ms))
        .collect();
    let expected = [
        ("emerge", 0, 10, 90),
        ("unpack", 0, 10, 25),
        ("compile", 0, 25, 90),
        ("upload", 1, 95, 99),
    ];
    assert_eq!(times, expected);
}
