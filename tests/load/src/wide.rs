//! Measures whether a job costs the controller more CPU time in a large run than in a run of one
//! tenth the size.

use std::path::Path;

use anyhow::{Result, ensure};
use gridci_proto::{Conclusion, Submission};

use crate::deployment::{Deployment, create_pair};
use crate::fleet::Fleet;
use crate::report::Report;

const SMALL_RUN_COUNT: usize = 10;
/// A cost that is quadratic in the number of jobs gives a ratio of 10.
const MAX_COST_RATIO: f64 = 2.0;
const JOBS_PER_SHARD: usize = 4;
/// Few runners, so that the jobs finish in many small batches.
const RUNNER_COUNT: usize = 2;

const STAGES_WORKFLOW: &str = include_str!("../workflows/stages.yml");
/// The name, the workflow and the `needs-cell` axes of each scenario.
const SCENARIOS: [(&str, &str, Option<&str>); 4] = [
    ("two matrices", STAGES_WORKFLOW, None),
    ("each cell needs one cell", STAGES_WORKFLOW, Some("compiler, shard")),
    ("each cell needs half a matrix", STAGES_WORKFLOW, Some("compiler")),
    ("a matrix of calls", include_str!("../workflows/calls.yml"), None),
];

#[derive(clap::Args)]
pub struct Options {
    /// Number of jobs in the large run
    #[arg(long, default_value_t = 2560, value_parser = clap::value_parser!(u16).range(40..=20_000))]
    jobs: u16,
}

pub async fn measure_wide_runs(binary: &Path, options: &Options) -> Result<Report> {
    let mut report = Report::default();
    let small_shard_count = usize::from(options.jobs) / JOBS_PER_SHARD / SMALL_RUN_COUNT;
    for (name, workflow, axes) in SCENARIOS {
        let deployment = Deployment::start(binary).await?;
        let fleet = Fleet::start(&deployment, RUNNER_COUNT, None).await?;
        let mut submission = deployment.build_submission("wide.yml", workflow);
        let called_workflow = include_str!("../workflows/called.yml");
        submission.workflows.push(create_pair(".github/workflows/called.yml", called_workflow));
        submission.tuning = axes.map(|axes| {
            let tuning = "workflows: {wide.yml: {jobs: {test: {needs-cell: {build: [AXES]}}}}}";
            tuning.replace("AXES", axes)
        });
        let mut measure_cost = async |run_count: usize, shard_count: usize| {
            let (mut seconds, job_count) = (0.0, shard_count * JOBS_PER_SHARD);
            let vars = vec![create_pair("SHARDS", format!("{:?}", Vec::from_iter(0..shard_count)))];
            for _ in 0..run_count {
                let submission = Submission { vars: vars.clone(), ..submission.clone() };
                seconds +=
                    measure_run_cpu_seconds(&deployment, &fleet, submission, job_count).await?;
            }
            let micros = seconds * 1e6 / (run_count * job_count) as f64;
            report.add(format!("CPU time for one of {job_count} jobs, {name}"), micros, "µs");
            anyhow::Ok(micros)
        };
        let small_run_cost = measure_cost(SMALL_RUN_COUNT, small_shard_count).await?;
        let large_run_cost = measure_cost(1, small_shard_count * SMALL_RUN_COUNT).await?;
        report
            .add(format!("Cost ratio, {name}"), large_run_cost / small_run_cost, "")
            .set_upper_bound(MAX_COST_RATIO);
    }
    Ok(report)
}

/// Returns the controller's CPU time from the submission of `run` until its last job has finished.
async fn measure_run_cpu_seconds(
    deployment: &Deployment,
    fleet: &Fleet,
    run: Submission,
    job_count: usize,
) -> Result<f64> {
    let initial_cpu_seconds = deployment.controller.read_cpu_seconds()?;
    let run = deployment.start_run(run).await?;
    fleet.finish_jobs(job_count).await?;
    let seconds = deployment.controller.read_cpu_seconds()? - initial_cpu_seconds;
    ensure!(
        deployment.get_run(run).await?.conclusion() == Conclusion::Success,
        "run {run} did not succeed"
    );
    Ok(seconds)
}
