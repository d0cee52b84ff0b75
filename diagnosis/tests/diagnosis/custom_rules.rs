//! Tests the custom rules of a repository.

use gridci_diagnosis::{Kind, MAX_RULES, Reader, Rule, RuleError};

use crate::format_cause;

fn create_rule(kind: Option<Kind>, pattern: &str) -> Rule {
    Rule { kind, pattern: pattern.to_owned() }
}

#[test]
fn custom_rules_take_precedence_over_builtin_rules() {
    let rules = [
        create_rule(None, "^third_party/"),
        create_rule(Some(Kind::Test), r"^DRIFT (?P<file>\S+)@(?P<line>\d+) (?P<message>.*)"),
        create_rule(Some(Kind::Disk), r"(?i)^full$"),
    ];
    let mut reader = Reader::with_rules(&rules).unwrap();
    reader
        .process_chunk(b"third_party/a.c:1:1: error: no\nDRIFT gemm.cu@7 out of memory\nFull\n", 0);
    let causes: Vec<_> = reader.finish(0).causes.iter().map(format_cause).collect();
    assert_eq!(causes, ["test gemm.cu:7: out of memory", "disk Full"]);
}

#[test]
fn invalid_rule_is_rejected_with_reason() {
    for (pattern, expected_error) in [
        ("(open", "the pattern is not a regular expression: unclosed group"),
        ("(?P<msg>a)", "unknown group `msg`; a pattern may name message, file, line"),
        ("a*", "the pattern matches an empty line"),
        (r"(\w{900}){900}", "the pattern is too large; use smaller repeat counts"),
        (&"a".repeat(1001), "the pattern is longer than 1000 bytes"),
    ] {
        assert_eq!(create_rule(None, pattern).validate().unwrap_err().to_string(), expected_error);
    }
    let excess_rules = vec![create_rule(None, "text"); MAX_RULES + 1];
    assert_eq!(Reader::with_rules(&excess_rules).err(), Some(RuleError::TooManyRules));
}
