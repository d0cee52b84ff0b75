//! The `check` and `eval` commands, which need no controller.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use gridci_lang::Value;
use gridci_lang::expr::{self, Scope};
use itertools::Itertools;
use rayon::prelude::*;

use crate::args::{CheckArgs, EvalArgs};
use crate::input::read_text;
use crate::output::{print_json, print_line, print_stderr, to_exit_code};
use crate::workflows;

pub fn check_workflows(args: &CheckArgs) -> Result<ExitCode> {
    let files: Vec<_> = args.files.iter().map(list_workflow_files).flatten_ok().try_collect()?;
    let results = Vec::from_par_iter(files.par_iter().map(|file| workflows::check_file(file)));
    let diagnostics: Vec<_> = results.into_iter().flatten_ok().try_collect()?;
    // Remove duplicates, because a reusable workflow is checked once for each caller.
    let diagnostics = diagnostics
        .into_iter()
        .unique_by(|diagnostic| {
            (diagnostic.file.clone(), diagnostic.position, diagnostic.message.clone())
        })
        .collect_vec();
    let error_count = diagnostics.iter().filter(|diagnostic| diagnostic.is_error()).count();
    if args.json {
        print_json(&diagnostics)?;
    } else {
        diagnostics.iter().for_each(print_stderr);
        let format_count = |number: usize, noun: &str| {
            format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
        };
        print_stderr(format!(
            "{}: {}, {}",
            format_count(files.len(), "file"),
            format_count(error_count, "error"),
            format_count(diagnostics.len() - error_count, "warning")
        ));
    }
    Ok(to_exit_code(error_count == 0))
}

fn list_workflow_files(path: &PathBuf) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.clone()]);
    }
    let is_yaml = |file: &PathBuf| {
        file.extension().is_some_and(|extension| extension == "yml" || extension == "yaml")
    };
    let entries: Vec<_> =
        std::fs::read_dir(path)?.map_ok(|entry| entry.path()).filter_ok(is_yaml).try_collect()?;
    ensure!(!entries.is_empty(), "{} contains no .yml or .yaml file", path.display());
    Ok(entries.into_iter().sorted().collect())
}

pub fn evaluate_expression(args: &EvalArgs) -> Result<ExitCode> {
    let contexts: Value = match &args.context {
        Some(file) => serde_json::from_str(&read_text(file)?)
            .with_context(|| format!("{} is not valid JSON", file.display()))?,
        None => gridci_lang::Object::default().into(),
    };
    ensure!(matches!(contexts, Value::Object(_)), "the context file must contain a JSON object");
    let source = if args.expression == "-" {
        read_text("/dev/stdin".as_ref())?
    } else {
        args.expression.clone()
    };
    let expression = source
        .trim()
        .strip_prefix("${{")
        .and_then(|inner_text| inner_text.strip_suffix("}}"))
        .unwrap_or(&source);
    let allowed_names = contexts
        .entries()
        .map(|(name, _)| name)
        .chain(["always", "cancelled", "failure", "success"])
        .collect_vec();
    let value = expr::parse(expression, &allowed_names)
        .map_err(anyhow::Error::from)
        .and_then(|expr| Ok(expr.evaluate(&Scope::new(contexts.clone()))?));
    match &value {
        Ok(value) => print_line(value.to_json())?,
        Err(error) => print_stderr(format!("gridci: {error}")),
    }
    Ok(to_exit_code(value.is_ok()))
}
