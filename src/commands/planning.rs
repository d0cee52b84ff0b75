//! The `plan` and `simulate` commands, which need no controller.

use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result};
use chrono::TimeDelta;
use gridci_controller::{Storage, find_last_scenario, load_scenario, save_simulation};
use gridci_engine::RankingMode;
use gridci_engine::simulation::{JobInterval, Scenario, TuningSuggestion};
use gridci_lang::Bundle;
use gridci_lang::workflow::Triggers;
use gridci_proto::Submission;
use gridci_report::format::format_duration;
use itertools::Itertools;
use serde_json::{Value, json};

use crate::args::{JobOrder, PlanArgs, SimulateArgs};
use crate::input::read_text;
use crate::output::{print_json, print_line, print_stderr, print_table, sanitize_for_terminal};
use crate::submission::to_workflow_files;
use crate::times::read_times;
use crate::workflows::{Loader, require_valid_bundle};

pub fn print_plan(args: &PlanArgs) -> Result<ExitCode> {
    Triggers::check_event_name(&args.event)?;
    let loader = Loader::open(&args.file)?.with_tuning(args.tuning.as_ref())?;
    let bundle = require_valid_bundle(loader.load_offline())?;
    let plan = gridci_lang::plan::build_plan(&bundle, &args.event)?;
    let mut suggestion = TuningSuggestion::new(&bundle, &args.event);
    if let Some(suggestion) = &mut suggestion
        && let Some(scenario) = find_plan_scenario(args, &loader, &bundle)?
    {
        suggestion.simulate_effect(scenario)?;
    }
    if args.json {
        let to_json = |suggestion: TuningSuggestion| {
            let saved_time = suggestion
                .simulated_effect
                .map(|effect| effect.wall_time_before - effect.wall_time_after);
            json!({ "lines": suggestion.yaml, "saved_s": saved_time.map(to_json_seconds) })
        };
        print_json(
            &json!({ "jobs": plan.jobs, "omitted": plan.omitted_cells, "suggestion": suggestion.map(to_json) }),
        )?;
        return Ok(ExitCode::SUCCESS);
    }
    let format_note = |is_deferred| {
        if is_deferred { "its matrix is known only at run time" } else { "" }.to_owned()
    };
    print_table(
        ["JOB", "NEEDS", "NOTE"],
        plan.jobs
            .into_iter()
            .map(|entry| [entry.name, entry.needs.join(", "), format_note(entry.is_deferred)]),
    )?;
    if !plan.omitted_cells.is_empty() {
        print_stderr(format!(
            "\nPairwise coverage omits {} cells; the selection depends on the commit.",
            plan.omitted_cells.len()
        ));
    }
    if let Some(suggestion) = suggestion {
        let hint = if suggestion.simulated_effect.is_none() {
            " Add --times and --fleet to estimate the time saved."
        } else {
            ""
        };
        print_stderr(format!("\n{}{hint}\n\n{}", suggestion.format_message(), suggestion.yaml));
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns the scenario of `--times` and `--fleet` or, without them, of the last stored run of
/// `bundle`. A missing or unreadable data directory gives `None`.
fn find_plan_scenario(
    args: &PlanArgs,
    loader: &Loader,
    bundle: &Bundle,
) -> Result<Option<Scenario>> {
    let Some(times_path) = &args.times else {
        let storage =
            args.data.resolve_path().ok().and_then(|path| Storage::open_existing(&path).ok());
        return Ok(storage.and_then(|storage| find_last_scenario(&storage, bundle).ok()?));
    };
    let mut scenario = build_scenario(loader, bundle, &args.event, "", times_path)?;
    scenario.fleet.clone_from(&args.fleet);
    Ok(Some(scenario))
}

fn build_scenario(
    loader: &Loader,
    bundle: &Bundle,
    event: &str,
    commit: &str,
    times_path: &Path,
) -> Result<Scenario> {
    let tuning = loader.tuning.clone().map(|(_, source)| source);
    let submission = Submission {
        workflows: to_workflow_files(bundle),
        event: event.to_owned(),
        tuning,
        ..Submission::default()
    };
    Ok(Scenario::new(submission, commit, &read_times(times_path)?)?)
}

pub fn run_simulation(args: SimulateArgs) -> Result<ExitCode> {
    let mut scenario = match (&args.file, &args.times) {
        (Some(file), Some(times_path)) => {
            let loader = Loader::open(file)?.with_tuning(args.tuning.as_ref())?;
            build_scenario(
                &loader,
                &require_valid_bundle(loader.load_offline())?,
                args.event.as_deref().unwrap_or("push"),
                &args.commit,
                times_path,
            )?
        }
        _ => {
            let storage = Storage::open_existing(&args.data.resolve_path()?)?;
            let mut stored_scenario = load_scenario(
                &storage,
                args.run.context("specify a workflow with --times, or a stored run with --run")?,
            )?;
            args.tuning
                .as_deref()
                .map(read_text)
                .transpose()?
                .into_iter()
                .for_each(|tuning| stored_scenario.set_tuning(tuning));
            if let Some(event) = &args.event {
                Triggers::check_event_name(event)?;
                stored_scenario.set_event(event);
            }
            stored_scenario
        }
    };
    if !args.fleet.is_empty() {
        scenario.fleet = args.fleet;
    }
    if args.order == JobOrder::File {
        scenario.ranking_mode = RankingMode::File;
    }
    if let Some(estimates_path) = &args.estimates {
        scenario.set_estimates(&read_times(estimates_path)?)?;
    }
    let start = Instant::now();
    let mut result = scenario.simulate_with_timer(|| start.elapsed())?;
    result
        .warnings
        .iter()
        .for_each(|warning| print_stderr(format!("warning: {}", sanitize_for_terminal(warning))));
    if args.save {
        let storage = Storage::open(&args.data.create_if_missing()?)?;
        let id = save_simulation(&storage, &scenario, &result)?;
        print_stderr(format!("Saved as run {id}; `gridci report {id}` prints its page."));
    }
    if args.profile {
        result.decision_latencies.sort();
        let get_percentile = |percent: usize| {
            result
                .decision_latencies
                .get(result.decision_latencies.len() * percent / 100)
                .map_or(0, |time| time.as_micros())
        };
        print_stderr(format!(
            "{} decisions: median {} us, 99th percentile {} us",
            result.decision_latencies.len(),
            get_percentile(50),
            get_percentile(99)
        ));
    }

    if args.json {
        let to_json = |job: &JobInterval| json!({ "name": job.name, "runner": job.runner, "start_s": to_json_seconds(job.start), "end_s": to_json_seconds(job.end) });
        print_json(
            &json!({ "makespan_s": to_json_seconds(result.makespan), "jobs": result.jobs.iter().map(to_json).collect_vec(), "omitted": result.omitted_cells }),
        )?;
        return Ok(ExitCode::SUCCESS);
    }
    let to_row = |job: &JobInterval| {
        [job.name.clone(), job.runner.clone(), format_duration(job.start), format_duration(job.end)]
    };
    print_table(
        ["JOB", "RUNNER", ">START", ">END"],
        result.jobs.iter().sorted_by_key(|job| job.start).map(to_row),
    )?;
    let machine_time = format_duration(result.jobs.iter().map(|job| job.end - job.start).sum());
    let omitted_note = if result.omitted_cells.is_empty() {
        String::new()
    } else {
        format!(", with {} omitted", result.omitted_cells.len())
    };
    let fleet = scenario
        .fleet
        .iter()
        .map(|(labels, count)| format!("{}={count}", sanitize_for_terminal(labels)))
        .join(" ");
    print_line(format!(
        "\n{} jobs{omitted_note}: {} of wall time ({} s) and {machine_time} of machine time, on {fleet}",
        result.jobs.len(),
        format_duration(result.makespan),
        to_json_seconds(result.makespan)
    ))?;
    Ok(ExitCode::SUCCESS)
}

/// Converts `duration` to seconds, as a JSON integer if there is no fractional part.
fn to_json_seconds(duration: TimeDelta) -> Value {
    let milliseconds = duration.num_milliseconds();
    if milliseconds % 1000 == 0 {
        json!(milliseconds / 1000)
    } else {
        json!(milliseconds as f64 / 1000.0)
    }
}
