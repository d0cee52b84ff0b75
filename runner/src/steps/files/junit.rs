//! Reads the JUnit files that a job has written.

use std::fs::File;
use std::io::BufReader;

use anyhow::{Context, Result, ensure};
use gridci_diagnosis::junit::{self, TestSummary};

use super::Search;

pub fn read_tests(search: &Search) -> Result<TestSummary> {
    let (mut summary, mut file_count) = (TestSummary::default(), 0);
    for path in search.find_matches()?.1 {
        let format_context = || {
            format!("cannot read {}", path.strip_prefix(&search.base).unwrap_or(&path).display())
        };
        junit::parse(BufReader::new(File::open(&path).with_context(format_context)?), |test| {
            summary.add_test(test)
        })
        .with_context(format_context)?;
        file_count += 1;
    }
    ensure!(file_count > 0, "no file matches {}", search.patterns.replace('\n', ", "));
    Ok(summary)
}
