//! Groups a run's failed cells by cause, and determines the axis values that each cause correlates
//! with.

use gridci_diagnosis::attribution::{self, Outcome, RUNNER_AXIS};
use gridci_lang::Value;
use gridci_proto::{Conclusion, Failure, Findings, Job, Run, RunId};
use itertools::Itertools;

use crate::conversion::{convert_cause, decode_cause};
use crate::findings::JobFindingsExt;

/// Returns the failure groups of `run`. `base` is the id of a run on the base branch and the
/// findings of its failed cells.
pub fn group_failures(run: &Run, base: Option<(RunId, Vec<Findings>)>) -> Vec<Failure> {
    let base = base.map(|(id, all_findings)| {
        let first_causes = all_findings.iter().filter_map(|findings| findings.causes.first());
        (id, first_causes.map(|cause| decode_cause(cause).compute_key()).collect_vec())
    });
    let mut failures = Vec::new();
    // Analyzes each job separately: cells of other jobs run different steps, so their success is no
    // evidence for this job.
    for (_, jobs) in run.jobs.iter().into_group_map_by(|job| &job.id) {
        let is_matrix = jobs.len() > 1;
        let finished_jobs = jobs
            .into_iter()
            .filter(|job| !job.is_lost)
            .map(|job| (job, job.causes().first().map(decode_cause)));
        let finished_jobs = finished_jobs
            .filter(|(job, cause)| cause.is_some() || job.conclusion() == Conclusion::Success)
            .collect_vec();
        let cells = finished_jobs
            .iter()
            .map(|(job, cause)| attribution::Cell {
                axes: list_axis_values(job),
                outcome: cause.as_ref().map_or(Outcome::Passed, Outcome::Failed),
            })
            .collect_vec();
        for group in attribution::attribute_failures(&cells) {
            let keys = group
                .cells
                .iter()
                .filter_map(|&index| Some(finished_jobs[index].1.as_ref()?.compute_key()))
                .collect_vec();
            failures.push(Failure {
                cause: Some(convert_cause(&group.cause)),
                jobs: group.cells.iter().map(|&index| finished_jobs[index].0.number).collect(),
                // A condition needs more than one result, which is not the case if all other cells
                // were cancelled.
                condition: (is_matrix && cells.len() > 1).then(|| group.attribution.to_string()),
                base_run: base
                    .as_ref()
                    .filter(|(_, base_keys)| keys.iter().any(|key| base_keys.contains(key)))
                    .map(|(id, _)| id.0),
                command: build_repro_command(run, finished_jobs[group.cells[0]].0),
            });
        }
    }
    failures.sort_by_key(|failure| (std::cmp::Reverse(failure.jobs.len()), failure.jobs[0]));
    failures
}

fn parse_matrix(job: &Job) -> Value {
    serde_json::from_str(&job.matrix_json).unwrap_or_default()
}

fn list_axis_values(job: &Job) -> Vec<(String, String)> {
    // The cells of a called workflow also differ by caller, so the caller is treated as an axis.
    let caller = job
        .name
        .rsplit_once(" / ")
        .filter(|_| job.id.contains('/'))
        .map(|(caller, _)| ("caller".to_owned(), caller.to_owned()));
    let runner = job.runner.clone().map(|runner| (RUNNER_AXIS.to_owned(), runner));
    parse_matrix(job)
        .entries()
        .map(|(axis, value)| (axis.to_owned(), value.to_label()))
        .chain(caller)
        .chain(runner)
        .collect()
}

/// Returns the command that runs only `job` and its dependencies in a checkout of the run's commit.
pub fn build_repro_command(run: &Run, job: &Job) -> String {
    let top_level_id = job.id.split('/').next().unwrap_or_default();
    let mut arguments =
        ["gridci", "run", &run.path, "--job", top_level_id].map(str::to_owned).to_vec();
    if run.event != "push" {
        arguments.extend(["--event".into(), run.event.clone()]);
    }
    let mut flags = Vec::new();
    // `--matrix` does not apply to the jobs of a called workflow.
    let mut stack =
        Vec::from_iter((top_level_id == job.id).then(|| (String::new(), parse_matrix(job))));
    while let Some((path, value)) = stack.pop() {
        let children = value.entries().map(|(key, value)| {
            (if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") }, value.clone())
        });
        stack.extend(children.collect_vec().into_iter().rev());
        flags.extend((value.is_primitive() && !value.is_null()).then(|| {
            format!(" --matrix {}={}", quote_argument(&path), quote_argument(&value.to_text()))
        }));
    }
    arguments.iter().map(|argument| quote_argument(argument)).join(" ")
        + &flags.concat()
        + " --keep"
}

fn quote_argument(argument: &str) -> String {
    shlex::try_quote(&argument.replace(char::is_control, " ")).map(String::from).unwrap_or_default()
}
