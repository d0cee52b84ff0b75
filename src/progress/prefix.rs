//! Interleaves the logs of several jobs line by line, and prefixes each line with its job's name.

use std::collections::HashMap;

use gridci_proto::update::Update;

use crate::output::sanitize_for_terminal;

#[derive(Default)]
pub struct LogPrefixer(HashMap<u32, JobLog>);

#[derive(Default)]
struct JobLog {
    prefix: String,
    partial_line: Vec<u8>,
}

impl LogPrefixer {
    /// Returns the prefixed lines that `update` completes, and buffers any partial line.
    pub fn format_update(&mut self, update: &Update) -> Vec<u8> {
        let mut lines = Vec::new();
        match update {
            Update::Job(job) => {
                self.0.entry(job.number).or_default().prefix =
                    format!("[{}] ", sanitize_for_terminal(&job.name))
            }
            Update::RemovedJob(number) => drop(self.0.remove(number)),
            Update::Log(log_chunk) => {
                let log = self.0.entry(log_chunk.job).or_default();
                lines.reserve(log_chunk.data.len() * 3 / 2);
                let mut start = 0;
                for end in memchr::memchr_iter(b'\n', &log_chunk.data) {
                    lines.extend_from_slice(log.prefix.as_bytes());
                    lines.append(&mut log.partial_line);
                    lines.extend_from_slice(&log_chunk.data[start..=end]);
                    start = end + 1;
                }
                log.partial_line.extend_from_slice(&log_chunk.data[start..]);
            }
        }
        lines
    }
}
