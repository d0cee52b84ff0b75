//! A bounded summary of a job's test results.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Outcome, TestCase};
use crate::text::hash_parts;

const MAX_LISTED_TESTS: usize = 50;
const MAX_SLOWEST_TESTS: usize = 10;
const MAX_PASSED_NAMES: usize = 20_000;

/// Exact counts and size-limited lists of test results.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TestSummary {
    /// The number of passed tests, including those that passed on a retry.
    #[serde(rename = "passed")]
    pub passed_count: u64,
    #[serde(rename = "failed")]
    pub failed_count: u64,
    #[serde(rename = "skipped")]
    pub skipped_count: u64,
    pub seconds: f64,
    /// The first 50 failed tests.
    pub failures: Vec<TestCase>,
    /// The first 50 tests that the test runner marked as flaky.
    #[serde(rename = "flaky")]
    pub flaky_tests: Vec<TestCase>,
    /// The 10 slowest tests, in descending order of duration.
    #[serde(rename = "slowest")]
    pub slowest_tests: Vec<TestCase>,
    /// Name hashes of the first 20,000 passed tests.
    #[serde(rename = "passed_names")]
    passed_name_hashes: BTreeSet<u32>,
}

impl TestSummary {
    pub fn add_test(&mut self, test: TestCase) {
        self.seconds = (self.seconds + test.seconds).min(f64::MAX);
        match test.outcome {
            Outcome::Skipped => return self.skipped_count += 1,
            Outcome::Failed => self.failed_count += 1,
            Outcome::Passed | Outcome::Flaky => {
                self.passed_count += 1;
                if self.passed_name_hashes.len() < MAX_PASSED_NAMES {
                    self.passed_name_hashes.insert(hash_name(&test.name));
                }
            }
        }
        let rank =
            self.slowest_tests.partition_point(|slow_test| slow_test.seconds >= test.seconds);
        if rank < MAX_SLOWEST_TESTS {
            self.slowest_tests.insert(rank, TestCase { message: None, ..test.clone() });
            self.slowest_tests.truncate(MAX_SLOWEST_TESTS);
        }
        match test.outcome {
            Outcome::Failed if self.failures.len() < MAX_LISTED_TESTS => self.failures.push(test),
            Outcome::Flaky if self.flaky_tests.len() < MAX_LISTED_TESTS => {
                self.flaky_tests.push(test)
            }
            _ => {}
        }
    }

    /// Returns the tests that failed in one of the attempts `self` and `other`, and passed without
    /// a failure in the other.
    pub fn find_flaky_tests<'a>(&'a self, other: &'a Self) -> Vec<&'a TestCase> {
        let find_fixed_tests = |failed_attempt: &'a Self, passed_attempt: &'a Self| {
            failed_attempt.failures.iter().filter(|test| passed_attempt.has_only_passed(&test.name))
        };
        find_fixed_tests(self, other)
            .chain(find_fixed_tests(other, self))
            .unique_by(|test| &test.name)
            .collect()
    }

    /// Returns true if a test called `name` passed and none failed. Test names are not unique, so
    /// both conditions are checked.
    fn has_only_passed(&self, name: &str) -> bool {
        self.passed_name_hashes.contains(&hash_name(name))
            && self.failures.iter().all(|test| test.name != name)
    }
}

fn hash_name(name: &str) -> u32 {
    let hash = hash_parts(&[name.as_bytes()]);
    (hash ^ (hash >> 32)) as u32
}
