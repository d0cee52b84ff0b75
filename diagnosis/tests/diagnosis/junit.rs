//! Tests JUnit XML parsing and `TestSummary`.

use std::io::{BufReader, Read, repeat};

use gridci_diagnosis::junit::{Error, Outcome, TestCase, TestSummary, parse};

fn parse_tests(xml: &str) -> Result<Vec<TestCase>, Error> {
    let mut tests = Vec::new();
    parse(xml.as_bytes(), |test| tests.push(test)).map(|()| tests)
}

fn build_summary(tests: impl IntoIterator<Item = (String, Outcome, f64)>) -> TestSummary {
    let mut summary = TestSummary::default();
    for (name, outcome, seconds) in tests {
        summary.add_test(TestCase { name, outcome, seconds, ..TestCase::default() });
    }
    summary
}

#[test]
fn outcomes_and_messages_are_parsed() {
    let tests = parse_tests(
        r#"<?xml version="1.0"?><testsuites><testsuite>
        <testcase classname="a" name="slow" time="1,200.5" file="a.py" line="3"/>
        <testcase classname="b" name="b" time="NaN"><failure message="1 &lt; 2">trace</failure></testcase>
        <testcase name="c"><error>x &amp; <![CDATA[<y>]]></error><system-out>noise</system-out></testcase>
        <testcase name="d"><skipped/></testcase><testcase name="e" status="notrun"/>
        <testcase name="f"><flakyFailure message="once"/></testcase>
        </testsuite></testsuites>"#,
    )
    .unwrap();
    let actual: Vec<_> =
        tests.iter().map(|test| (&*test.name, test.outcome, test.message.as_deref())).collect();
    let expected = [
        ("a.slow", Outcome::Passed, None),
        ("b", Outcome::Failed, Some("1 < 2")),
        ("c", Outcome::Failed, Some("x & <y>")),
        ("d", Outcome::Skipped, None),
        ("e", Outcome::Skipped, None),
        ("f", Outcome::Flaky, Some("once")),
    ];
    assert_eq!(actual, expected);
    assert_eq!((tests[0].seconds, tests[1].seconds), (1200.5, 0.0));
    assert_eq!((tests[0].file.as_deref(), tests[0].line), (Some("a.py"), Some(3)));
}

#[test]
fn failure_without_message_uses_cause_from_output() {
    let xml = "<testsuite><testcase name='sum'><failure message=''/><system-out>\
               [ RUN      ] Sum.Big\nsum.cc:8: Failure\nExpected: a &lt; b\n[  FAILED  ] Sum.Big\n\
               </system-out></testcase></testsuite>";
    let test = &parse_tests(xml).unwrap()[0];
    assert_eq!(test.message.as_deref(), Some("Sum.Big: Expected: a < b"));
    assert_eq!((test.file.as_deref(), test.line), (Some("sum.cc"), Some(8)));
}

#[test]
fn declared_entities_are_not_expanded() {
    let xml = r#"<!DOCTYPE t [<!ENTITY big "xxxx">]>
        <testsuite><testcase name="&big;"><failure>&big;</failure></testcase></testsuite>"#;
    let test = &parse_tests(xml).unwrap()[0];
    assert_eq!((&*test.name, test.message.as_deref()), ("&big;", Some("&big;")));
}

#[test]
fn invalid_xml_is_rejected() {
    assert_eq!(parse_tests("<html/>"), Err(Error::NotJunit));
    assert_eq!(
        parse_tests("<testsuite>").unwrap_err().to_string(),
        "invalid XML at byte 11: unexpected end of file"
    );
    assert!(
        parse_tests(&"<a>".repeat(100)).unwrap_err().to_string().ends_with("nested too deeply")
    );
    let infinite_input = BufReader::new(b"<testsuite>".chain(repeat(b'x')));
    assert_eq!(parse(infinite_input, drop), Err(Error::TooLarge));
}

#[test]
fn summary_has_exact_counts_and_bounded_lists() {
    let outcomes = [Outcome::Passed, Outcome::Failed, Outcome::Skipped];
    let summary = build_summary((0..300).map(|n| (format!("t{n}"), outcomes[n % 3], n as f64)));
    assert_eq!(
        (summary.passed_count, summary.failed_count, summary.skipped_count),
        (100, 100, 100)
    );
    assert_eq!((summary.failures.len(), summary.slowest_tests.len()), (50, 10));
    assert_eq!(summary.slowest_tests[0].name, "t298");
}

#[test]
fn flaky_test_requires_failure_and_pass() {
    use Outcome::*;
    let summarize_attempt = |outcomes: [Outcome; 4]| {
        build_summary(
            ["a", "b", "c", "d"]
                .into_iter()
                .zip(outcomes)
                .map(|(name, outcome)| (name.into(), outcome, 1.0)),
        )
    };
    let serialized_summary =
        serde_json::to_string(&summarize_attempt([Failed, Passed, Failed, Failed])).unwrap();
    let first_attempt: TestSummary = serde_json::from_str(&serialized_summary).unwrap();
    let second_attempt = summarize_attempt([Passed, Failed, Failed, Skipped]);
    assert_eq!(
        first_attempt
            .find_flaky_tests(&second_attempt)
            .iter()
            .map(|test| &test.name)
            .collect::<Vec<_>>(),
        ["a", "b"]
    );
}
