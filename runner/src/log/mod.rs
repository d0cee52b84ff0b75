//! A job's log. All output is masked here before it is stored or sent.

mod clock;
mod command;
mod diagnosis;
mod interpret;
mod mask;
mod matcher;
mod writer;

#[cfg(test)]
mod tests;

use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gridci_common::lock_mutex;
use gridci_proto::Annotation;
use memchr::{memchr, memmem, memrchr2};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::watch;

use crate::sys::Env;
use crate::workspace::Workspace;
pub use clock::JobClock;
pub use diagnosis::{LogAnalyzer, SharedProgress};
use mask::Masker;
use matcher::Matcher;
pub use writer::LogError;
use writer::LogWriter;

/// Longer lines are split to bound memory usage.
const MAX_LINE_BYTES: usize = 4 << 20;
const READ_BUFFER_BYTES: usize = 64 << 10;

/// A shared handle that writes a job's log and interprets its workflow commands.
#[derive(Clone)]
pub struct Console(Arc<Mutex<ConsoleState>>);

/// The values that a step set through workflow commands.
#[derive(Default)]
pub struct CommandResults {
    pub outputs: Env,
    pub state: Env,
    pub env: Env,
    pub path: Vec<String>,
    /// True if one of the step's commands was rejected.
    pub has_failed: bool,
}

struct ConsoleState {
    writer: Arc<LogWriter>,
    /// The masked output of the current operation, which is queued when the operation ends.
    write_buffer: Vec<u8>,
    /// The time of the most recent process output, including a partial line.
    last_output_at: Instant,
    masker: Masker,
    analyzer: LogAnalyzer,
    matchers: Vec<Matcher>,
    workspace: Option<Arc<Workspace>>,
    annotations: Vec<Annotation>,
    command_results: CommandResults,
    /// Incremented after each process. Only commands from the current process are executed.
    process_index: u64,
    resume_token: Option<String>,
    should_echo_commands: bool,
    is_debug_enabled: bool,
    should_allow_unsecure_commands: bool,
}

impl Console {
    /// Creates a console that writes to `log` and publishes the number of bytes written through
    /// `log_length`. Must be called inside a tokio runtime.
    pub fn new(log: File, log_length: watch::Sender<u64>, analyzer: LogAnalyzer) -> Self {
        Self(Arc::new(Mutex::new(ConsoleState {
            writer: LogWriter::new(log, log_length),
            write_buffer: Vec::new(),
            last_output_at: Instant::now(),
            masker: Masker::default(),
            analyzer,
            matchers: Vec::new(),
            workspace: None,
            annotations: Vec::new(),
            command_results: CommandResults::default(),
            process_index: 0,
            resume_token: None,
            should_echo_commands: false,
            is_debug_enabled: false,
            should_allow_unsecure_commands: false,
        })))
    }

    fn with_state<T>(&self, operation: impl FnOnce(&mut ConsoleState) -> T) -> T {
        let state = &mut *lock_mutex(&self.0);
        let result = operation(state);
        state.analyzer.analyze_output(&state.write_buffer);
        state.queue_write();
        result
    }

    fn get_writer(&self) -> Arc<LogWriter> {
        lock_mutex(&self.0).writer.clone()
    }

    /// Sets the workspace in which the paths from commands and matchers are resolved.
    pub fn set_workspace(&self, workspace: Arc<Workspace>) {
        self.with_state(|state| state.workspace = Some(workspace));
    }

    pub fn enable_debug(&self) {
        self.with_state(|state| state.is_debug_enabled = true);
    }

    pub fn add_masks<'a>(&self, secrets: impl IntoIterator<Item = &'a str>) {
        self.with_state(|state| state.masker.add_secrets(secrets));
    }

    pub fn mask(&self, text: &str) -> String {
        self.with_state(|state| state.masker.mask_text(text))
    }

    pub fn contains_secret(&self, text: &str) -> bool {
        self.mask(text) != text
    }

    pub fn mask_excerpt(&self, text: &str) -> String {
        self.with_state(|state| state.masker.mask_excerpt(text))
    }

    /// Logs a message from the runner. `text` is never interpreted as a workflow command.
    pub fn log_line(&self, text: impl AsRef<str>) {
        self.with_state(|state| {
            state.log_line(text.as_ref());
            state.analyzer.skip_output(&state.write_buffer);
            state.queue_write();
        });
    }

    pub fn log_error(&self, message: impl Into<String>) {
        self.log_error_annotation(message);
    }

    /// Logs `message` as an error, and returns the index of its annotation in the result of the
    /// next [`take_annotations`](Self::take_annotations). Returns `None` if no annotation was added.
    pub fn log_error_annotation(&self, message: impl Into<String>) -> Option<usize> {
        self.with_state(|state| {
            let index = state.annotations.len();
            state.log_annotation("error", message.into());
            (index < state.annotations.len()).then_some(index)
        })
    }

    pub fn log_warning(&self, message: impl Into<String>) {
        self.with_state(|state| state.log_annotation("warning", message.into()));
    }

    /// Logs `message` as an error and fails the current step, regardless of its exit code.
    pub fn fail_step(&self, message: impl Into<String>) {
        self.with_state(|state| state.fail_step(message.into()));
    }

    /// Returns the offset of the next line in the log. It includes bytes that are still queued.
    pub fn get_log_length(&self) -> u64 {
        self.get_writer().get_accepted_length()
    }

    /// Waits until all logged lines are written, and returns the length of the log file.
    pub async fn flush(&self) -> u64 {
        self.get_writer().flush().await
    }

    /// Waits for `readers`, which completes when a set of [`log_stream`](Self::log_stream) futures
    /// has ended. `timeout` starts after the queued output is written: until then backpressure may
    /// block the readers, and dropping them would lose the output that remains in their pipes.
    pub async fn wait_for_readers(&self, readers: impl Future, timeout: Duration) {
        let timer = async {
            self.flush().await;
            tokio::time::sleep(timeout).await;
        };
        tokio::select! {
            biased;
            _ = readers => {}
            () = timer => {}
        }
    }

    /// Waits until no process has produced output for `timeout`, and returns `timeout`. Never
    /// completes if `timeout` is `None`.
    pub async fn wait_for_output_timeout(&self, timeout: Option<Duration>) -> Duration {
        let Some(timeout) = timeout else { return std::future::pending().await };
        let mut idle_time = Duration::ZERO;
        while idle_time < timeout {
            tokio::time::sleep(timeout - idle_time).await;
            idle_time = self.with_state(|state| state.last_output_at.elapsed());
        }
        timeout
    }

    /// Returns the error that made the log incomplete. Call [`flush`](Self::flush) first, because a
    /// queued write may still fail.
    pub fn get_write_error(&self) -> Option<LogError> {
        self.get_writer().get_error()
    }

    pub fn take_annotations(&self) -> Vec<Annotation> {
        self.with_state(|state| std::mem::take(&mut state.annotations))
    }

    /// Starts accepting workflow commands from the next process.
    pub fn begin_process(&self, should_allow_unsecure_commands: bool) {
        self.with_state(|state| {
            (state.should_allow_unsecure_commands, state.resume_token) =
                (should_allow_unsecure_commands, None);
            state.matchers.iter_mut().for_each(Matcher::reset);
        });
    }

    /// Stops accepting commands from the current process and returns their results. Later output
    /// from its children is only logged.
    pub fn end_process(&self) -> CommandResults {
        self.with_state(|state| {
            state.process_index += 1;
            std::mem::take(&mut state.command_results)
        })
    }

    /// Logs the output `stream` of a process until it closes.
    pub fn log_stream<R: AsyncRead + Unpin>(
        &self,
        mut stream: R,
    ) -> impl Future<Output = ()> + use<R> {
        let mut splitter = LineSplitter {
            console: self.clone(),
            process_index: self.with_state(|state| state.process_index),
            partial_line: Vec::new(),
            is_after_carriage_return: false,
        };
        let writer = self.get_writer();
        async move {
            let mut buffer = Vec::with_capacity(READ_BUFFER_BYTES);
            while stream.read_buf(&mut buffer).await.is_ok_and(|byte_count| byte_count > 0) {
                splitter.push_chunk(&buffer);
                buffer.clear();
                writer.wait_for_capacity().await;
            }
        }
    }
}

/// Splits one output stream into lines. As on GitHub, a carriage return also ends a line.
struct LineSplitter {
    console: Console,
    process_index: u64,
    partial_line: Vec<u8>,
    is_after_carriage_return: bool,
}

impl LineSplitter {
    fn push_chunk(&mut self, data: &[u8]) {
        let has_trailing_carriage_return = data.ends_with(b"\r");
        let data =
            data.strip_prefix(b"\n").filter(|_| self.is_after_carriage_return).unwrap_or(data);
        self.is_after_carriage_return = has_trailing_carriage_return;
        let (complete_lines, remainder) =
            data.split_at(memrchr2(b'\n', b'\r', data).map_or(0, |end| end + 1));
        self.console.with_state(|state| {
            state.last_output_at = Instant::now();
            if !complete_lines.is_empty() {
                self.partial_line.extend_from_slice(complete_lines);
                state.process_output(&self.partial_line, self.process_index);
                self.partial_line.clear();
            }
            self.partial_line.extend_from_slice(remainder);
            if self.partial_line.len() > MAX_LINE_BYTES {
                let stable_prefix = state.masker.drain_stable_prefix(&mut self.partial_line);
                state.write_buffer.extend(stable_prefix.into_iter().chain([b'\n']));
            }
        });
    }
}

impl Drop for LineSplitter {
    fn drop(&mut self) {
        if !self.partial_line.is_empty() {
            self.push_chunk(b"\n");
        }
    }
}

impl ConsoleState {
    /// Processes `block`, which must consist of complete lines, from the process `process_index`.
    fn process_output(&mut self, block: &[u8], process_index: u64) {
        let has_command =
            memmem::find(block, b"::").is_some() || memmem::find(block, b"##[").is_some();
        if !has_command && self.matchers.is_empty() && memchr(b'\r', block).is_none() {
            return self.append_masked(block);
        }
        let text = String::from_utf8_lossy(block).replace("\r\n", "\n");
        for line in text.split_terminator(['\n', '\r']) {
            self.interpret_line(line, process_index == self.process_index);
        }
    }

    fn append_masked(&mut self, text: &[u8]) {
        self.write_buffer.extend_from_slice(&self.masker.mask(text));
    }

    fn log_line(&mut self, text: &str) {
        self.append_masked(text.as_bytes());
        self.write_buffer.push(b'\n');
    }

    fn queue_write(&mut self) {
        if !self.write_buffer.is_empty() {
            self.writer.append(&self.write_buffer);
            self.write_buffer.clear();
        }
    }
}
