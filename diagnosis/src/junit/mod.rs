//! Parses and summarizes test results in JUnit XML.

mod parse;
mod summary;

use serde::{Deserialize, Serialize};

pub use self::parse::{Error, MAX_BYTES, parse};
pub use summary::TestSummary;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    #[default]
    Passed,
    /// The test passed after the test runner retried it.
    Flaky,
    Skipped,
    /// The test case has a `<failure>` or `<error>` element.
    Failed,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TestCase {
    /// The qualified name, `classname.name`.
    pub name: String,
    pub seconds: f64,
    pub outcome: Outcome,
    pub message: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
}
