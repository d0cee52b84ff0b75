//! Tests that the stored JSON keeps its field names, field order and units. Existing databases
//! contain this form.

use chrono::TimeDelta;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::*;

/// Parses `json`, which must have no whitespace in strings, and asserts that it serializes to the
/// same text.
fn assert_round_trip<T: Serialize + DeserializeOwned>(json: &str) -> T {
    let value = serde_json::from_str(json).unwrap();
    let expected: String = json.split_whitespace().collect();
    assert_eq!(serde_json::to_string(&value).unwrap(), expected);
    value
}

#[test]
fn spec_preserves_stored_json() {
    assert_round_trip::<Spec>(
        r#"{
            "workflows": [["ci.yml", "source"]], "tuning": "tuning",
            "source": {
                "repository": "a/b", "commit": "c", "refs": {"refs/heads/main": "c"},
                "submodule_commits": ["d"], "shallow": ["e"], "lfs_commit": "f", "is_published": true
            },
            "github": {"sha": "c"}, "inputs": null, "vars": {"A": "b"},
            "selection": {"jobs": ["build"], "matrix": [["n", "1"]]},
            "from_fork": true, "is_late": true, "cache_scopes": ["refs/heads/main"],
            "hosting": {
                "gets_secrets": true, "gets_variables": true, "gets_token": true, "may_write": true,
                "environments": {"production": {"admits_ref": true, "reviewers": ["alice"]}}
            }
        }"#,
    );
}

#[test]
fn cell_state_preserves_stored_json() {
    let state: CellState = assert_round_trip(
        r#"{
            "node": {"caller": 1, "job": 2},
            "strategy": {"fail-fast": true, "job-index": 0, "job-total": 2, "max-parallel": 1},
            "labels": ["x"], "timeout_ms": 1, "cancel_timeout_ms": 2, "continue_on_error": true,
            "gates": [{"group": "deploy", "cancel_in_progress": true, "queue_length": 1}],
            "gates_passed": 1, "gated_at": 1700000000005, "inputs": {"a": "b"},
            "cancel": {"force": true, "reason": "requested"}, "runner_id": "one", "last_report": 7,
            "exposed_secret": true, "silence_timeout_ms": 3, "in_container": true,
            "is_untrusted": true, "environment": "production", "awaits_approval": true,
            "triggering_actor": "alice", "gpus": ["0"], "wants_whole_host": true,
            "retries": ["lost"], "losses": 1, "failures": 2, "allowed_failures": 3,
            "is_safe_to_retry": true, "avoids": "two", "junit": "*.xml",
            "upstream": {"all_succeeded": false, "any_failed": true}, "rank": 5, "estimate_ms": 4,
            "priority": "merge_queue", "supplies": ["a/b"], "omitted": {"00000.": ["build"]}
        }"#,
    );
    assert_eq!(state.no_output_timeout, TimeDelta::milliseconds(3));
    assert_eq!(state.estimate, Some(TimeDelta::milliseconds(4)));
    assert_eq!(state.group_joined_at.timestamp_millis(), 1_700_000_000_005);
}

#[test]
fn cell_state_omits_default_fields() {
    assert_round_trip::<CellState>(
        r#"{
            "node": {"caller": 0, "job": 0}, "strategy": null, "labels": [],
            "timeout_ms": 0, "cancel_timeout_ms": 0, "rank": 0, "supplies": []
        }"#,
    );
}

#[test]
fn runner_restrictions_preserve_stored_json() {
    assert_round_trip::<RunnerRestrictions>(
        r#"{"drained": "a", "quarantined": "b", "quarantines": {"0": "c"}}"#,
    );
}
