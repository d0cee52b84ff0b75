//! Parses the JUnit XML of pytest, GoogleTest, CTest, Surefire and compatible tools.

use std::io::BufRead;

use quick_xml::escape::unescape;
use quick_xml::events::{BytesStart, Event};

use super::{Outcome, TestCase};
use crate::Reader;
use crate::text::{MAX_MESSAGE_BYTES, to_printable_line};

pub const MAX_BYTES: u64 = 64 << 20;
const MAX_DEPTH: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the file is larger than {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    #[error("the file has no <testsuite> element")]
    NotJunit,
    #[error("invalid XML at byte {offset}: {reason}")]
    Malformed { offset: u64, reason: String },
}

/// Calls `on_test` for each test case as it is parsed, so the results before a syntax error are
/// kept. Expands only the five predefined entities and character references; a DTD is never read.
pub fn parse(xml: impl BufRead, mut on_test: impl FnMut(TestCase)) -> Result<(), Error> {
    let mut reader = quick_xml::Reader::from_reader(xml.take(MAX_BYTES + 1));
    reader.config_mut().expand_empty_elements = true;
    let (mut buffer, mut state) = (Vec::new(), ParserState::default());
    let syntax_error = loop {
        buffer.clear();
        match reader.read_event_into(&mut buffer) {
            Ok(Event::Start(_)) if state.depth == MAX_DEPTH => {
                break Some("elements are nested too deeply".to_owned());
            }
            Ok(Event::Start(element)) => state.start_element(&element),
            Ok(Event::End(element)) => {
                state.end_element(element.name().0).into_iter().for_each(&mut on_test)
            }
            Ok(Event::Text(text)) => state.append_text(&text),
            Ok(Event::CData(text)) => state.append_text(&text),
            Ok(Event::GeneralRef(name)) => {
                state.append_text(&expand_entities(&format!("&{};", &*name)))
            }
            Ok(Event::Eof) => {
                break (state.depth > 0).then(|| "unexpected end of file".to_owned());
            }
            Ok(_) => {}
            Err(error) => break Some(error.to_string()),
        }
    };
    match syntax_error {
        _ if reader.get_ref().limit() == 0 => Err(Error::TooLarge),
        Some(reason) => Err(Error::Malformed { offset: reader.buffer_position(), reason }),
        None if state.has_suite => Ok(()),
        None => Err(Error::NotJunit),
    }
}

#[derive(Default)]
struct ParserState {
    depth: usize,
    has_suite: bool,
    test: Option<TestCase>,
    /// The accumulated text of an outcome element that has no `message` attribute.
    body: Option<String>,
    /// Diagnoses the `<system-out>` of a failed test that has no failure message, as is usual with
    /// CTest.
    output_reader: Option<Reader>,
}

impl ParserState {
    fn start_element(&mut self, element: &BytesStart<'_>) {
        self.depth += 1;
        let outcome = match element.name().0 {
            "testsuites" | "testsuite" => return self.has_suite = true,
            "testcase" => return self.test = Some(parse_test_case(element)),
            "failure" | "error" => Outcome::Failed,
            "skipped" => Outcome::Skipped,
            "flakyFailure" | "flakyError" => Outcome::Flaky,
            "system-out" if self.test.as_ref().is_some_and(is_failure_without_message) => {
                return self.output_reader = Some(Reader::default());
            }
            _ => return,
        };
        if let Some(test) = self.test.as_mut().filter(|test| outcome > test.outcome) {
            test.outcome = outcome;
            test.message = get_attribute(element, "message");
            self.body = test.message.is_none().then(String::new);
        }
    }

    fn append_text(&mut self, text: &str) {
        if let Some(body) = self.body.as_mut().filter(|body| body.len() < MAX_MESSAGE_BYTES) {
            body.push_str(text);
        }
        if let Some(output_reader) = &mut self.output_reader {
            output_reader.process_chunk(text.as_bytes(), 0);
        }
    }

    fn end_element(&mut self, name: &str) -> Option<TestCase> {
        self.depth = self.depth.saturating_sub(1);
        if let (Some(body), Some(test)) = (self.body.take(), &mut self.test) {
            test.message = Some(to_printable_line(body.as_bytes())).filter(|text| !text.is_empty());
        }
        if let (Some(mut output_reader), Some(test)) = (self.output_reader.take(), &mut self.test) {
            output_reader.end_step(false, 0);
            if let Some(cause) = output_reader.finish(0).causes.into_iter().next() {
                test.message = Some(cause.message);
                if test.file.is_none() {
                    (test.file, test.line) = (cause.file, cause.line);
                }
            }
        }
        self.test.take_if(|_| name == "testcase")
    }
}

fn is_failure_without_message(test: &TestCase) -> bool {
    test.outcome == Outcome::Failed && matches!(test.message.as_deref(), None | Some("Failed"))
}

fn parse_test_case(element: &BytesStart<'_>) -> TestCase {
    let read_attribute = |name| get_attribute(element, name);
    let name = read_attribute("name").unwrap_or_default();
    // Surefire writes thousands separators.
    let seconds = read_attribute("time").and_then(|time| time.replace(',', "").parse::<f64>().ok());
    let is_skipped = matches!(read_attribute("status").as_deref(), Some("notrun" | "disabled"));
    TestCase {
        // CTest repeats `name` as `classname`.
        name: match read_attribute("classname").filter(|class| *class != name) {
            Some(class) => format!("{class}.{name}"),
            None => name,
        },
        seconds: seconds.filter(|seconds| seconds.is_finite()).unwrap_or(0.0).max(0.0),
        outcome: if is_skipped { Outcome::Skipped } else { Outcome::Passed },
        message: None,
        file: read_attribute("file"),
        line: read_attribute("line").and_then(|line| line.parse().ok()),
    }
}

fn get_attribute(element: &BytesStart<'_>, name: &str) -> Option<String> {
    let value = element.try_get_attribute(name).ok()??.value;
    Some(to_printable_line(expand_entities(&value).as_bytes())).filter(|text| !text.is_empty())
}

/// Expands XML entities. Returns `text` unchanged if it contains an unknown entity.
fn expand_entities(text: &str) -> String {
    unescape(text).unwrap_or(text.into()).into_owned()
}
