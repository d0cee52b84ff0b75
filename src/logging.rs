//! Logging for long-running processes: one line on standard error per event.

use std::cell::Cell;
use std::fmt;
use std::io::{IsTerminal, stderr};
use std::sync::atomic::{AtomicBool, Ordering};

use tracing::field::Field;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{Writer, debug_fn};
use tracing_subscriber::prelude::*;

use crate::args::{LogArgs, LogFormat, LogLevel};

/// Further lines are dropped until standard error accepts output again.
const MAX_BUFFERED_LINES: usize = 8192;

thread_local! {
    static WRITER_GUARD: Cell<Option<WorkerGuard>> = const { Cell::new(None) };
}

static IS_JSON: AtomicBool = AtomicBool::new(false);

pub fn init(args: &LogArgs) {
    let level = match args.log_level {
        LogLevel::Error => tracing::Level::ERROR,
        LogLevel::Warn => tracing::Level::WARN,
        LogLevel::Info => tracing::Level::INFO,
        LogLevel::Debug => tracing::Level::DEBUG,
    };
    // Limit dependencies to warnings, because their debug output may contain headers or query
    // parameters.
    let filter =
        Targets::new().with_target("gridci", level).with_default(level.min(tracing::Level::WARN));
    // A full pipe must not block the threads that run jobs and handle signals.
    let (writer, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(MAX_BUFFERED_LINES).finish(stderr());
    WRITER_GUARD.set(Some(guard));
    let subscriber =
        tracing_subscriber::fmt().with_writer(writer).with_max_level(level).with_target(false);
    // Internal errors, such as a full disk, are reported with `eprintln!`, which panics if the
    // write fails.
    let subscriber = subscriber.log_internal_errors(false);
    if let LogFormat::Json = args.log_format {
        IS_JSON.store(true, Ordering::Relaxed);
        return subscriber
            .json()
            .flatten_event(true)
            .with_span_list(false)
            .finish()
            .with(filter)
            .init();
    }
    let subscriber = subscriber.fmt_fields(debug_fn(write_field).delimited(" "));
    match stderr().is_terminal() {
        true => subscriber.without_time().finish().with(filter).init(),
        false => subscriber.finish().with(filter).init(),
    }
}

/// Writes the buffered lines, waiting for at most a second. Call it on the thread that called
/// [`init`].
pub fn flush() {
    WRITER_GUARD.take();
}

/// Returns true if the log format is JSON. A fatal error must then also be logged as an event.
pub fn is_json() -> bool {
    IS_JSON.load(Ordering::Relaxed)
}

/// Writes one field with control characters escaped, so that `value` cannot inject line breaks or
/// terminal escape sequences.
fn write_field(writer: &mut Writer, field: &Field, value: &dyn fmt::Debug) -> fmt::Result {
    if field.name() != "message" {
        write!(writer, "{field}=")?;
    }
    format!("{value:?}").chars().try_for_each(|c| match c {
        c if c.is_control() || matches!(c, '\u{2028}' | '\u{2029}') => {
            write!(writer, "{}", c.escape_default())
        }
        c => writer.write_char(c),
    })
}
