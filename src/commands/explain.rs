//! The `explain` command, which finds failure causes in any log file.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use gridci_diagnosis::Reader;
use gridci_lang::Tuning;
use itertools::Itertools;
use serde_json::json;

use crate::args::ExplainArgs;
use crate::input::read_text;
use crate::output::{print_json, print_line, print_stderr, sanitize_for_terminal};

const CHUNK_BYTES: usize = 256 << 10;

pub fn explain_log(args: &ExplainArgs) -> Result<ExitCode> {
    let default_tuning_path = Some(Path::new(Tuning::PATH)).filter(|path| path.exists());
    let mut reader = Reader::default();
    if let Some(path) = args.tuning.as_deref().or(default_tuning_path) {
        let (tuning, diagnostics) = Tuning::parse(&path.to_string_lossy(), &read_text(path)?);
        diagnostics.iter().for_each(print_stderr);
        ensure!(
            !diagnostics.iter().any(|diagnostic| diagnostic.is_error()),
            "the tuning file has an error"
        );
        reader = Reader::with_rules(&tuning.cause_rules)?;
    }
    let path = if args.log == Path::new("-") { Path::new("/dev/stdin") } else { &args.log };
    let format_read_error = || format!("cannot read {}", args.log.display());
    // Decode according to the byte order mark, because PowerShell saves logs as UTF-16.
    let mut log = encoding_rs_io::DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .build(File::open(path).with_context(format_read_error)?);
    let mut chunk = vec![0; CHUNK_BYTES];
    while let byte_count @ 1.. = log.read(&mut chunk).with_context(format_read_error)? {
        reader.process_chunk(&chunk[..byte_count], 0);
    }
    let diagnosis = reader.finish(0);
    if args.json {
        print_json(&json!({ "causes": diagnosis.causes, "warnings": diagnosis.warning_count }))?;
        return Ok(ExitCode::SUCCESS);
    }
    for cause in &diagnosis.causes {
        let details = [
            Some(format!("line {} of the log", cause.log_line)),
            (cause.count > 1).then(|| format!("{} times", cause.count)),
            cause.gpu_target.as_ref().map(|target| format!("for {target}")),
        ];
        print_line(format!(
            "{}: {}\n  {}",
            cause.kind,
            sanitize_for_terminal(&cause.to_string()),
            sanitize_for_terminal(&details.into_iter().flatten().join(", "))
        ))?;
    }
    let summary_prefix = if diagnosis.causes.is_empty() { "No failure cause found. " } else { "" };
    print_line(format!("{summary_prefix}Warnings: {}", diagnosis.warning_count))?;
    Ok(ExitCode::SUCCESS)
}
